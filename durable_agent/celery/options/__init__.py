"""The options of a durable task, checked when it is defined. None is silently ignored."""

from durable_agent.celery.options.reading import describe, read

__all__ = ["describe", "read"]
