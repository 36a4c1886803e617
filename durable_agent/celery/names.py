"""The names of the Celery tasks that carry this app's own messages."""

WAKE = "durable_agent.wake"
REPORT = "durable_agent.report"
PASS = "durable_agent.pass"  # Never published: it carries a run's headers within a worker.


def wake_task_for(rate_limited_task: str | None) -> str:
    """Celery applies a rate limit by task name, so each limited task has a wake-up of its own."""
    return f"{WAKE}:{rate_limited_task}" if rate_limited_task else WAKE
