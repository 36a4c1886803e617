"""Filing a step's error in Sentry under its own task, and not the wake-up that the worker took.

Sentry's Celery integration reports whatever leaves a task's function, as an error of the message
at hand. That would include each try that the engine repeats, and miss the errors of `async def`.
So in a step's scope those reports are dropped, and the engine reports the error that is final.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import current_task
from celery.exceptions import Ignore, Reject, Retry

from durable_agent.steps.context import Current


def is_on() -> bool:
    """Whether Sentry's Celery integration is set up. This never imports the library itself."""
    sdk = sys.modules.get("sentry_sdk")
    if sdk is None or not hasattr(sdk, "isolation_scope"):  # That came with version 2.
        return False
    return sdk.get_client().get_integration("celery") is not None


@contextmanager
def scope_of(task: Any, task_id: str, step: Current) -> Iterator[None]:
    """A Sentry scope in which events are filed under the step, with the tags its body sets."""
    import sentry_sdk

    def name_the_step(event: Any, hint: Any) -> Any:
        if _is_in_another_task():
            return event
        event["transaction"] = task.name
        tags = {"celery_task_id": task_id, "durable.run_id": str(step.run_id)}
        event.setdefault("tags", {}).update(tags, **{"durable.step": step.step})
        event.setdefault("extra", {})["celery-job"] = {"task_name": task.name}
        return event

    def drop_celerys_report(event: Any, _: Any) -> Any:
        raised = event.get("exception", {}).get("values", ())
        is_celerys = any((one.get("mechanism") or {}).get("type") == "celery" for one in raised)
        return None if is_celerys and not _is_in_another_task() else event

    with sentry_sdk.isolation_scope() as scope:
        scope.add_event_processor(name_the_step)
        scope.add_error_processor(drop_celerys_report)
        yield


def _is_in_another_task() -> bool:
    """Whether a step's body has called a plain task with `apply()`, which Sentry files itself."""
    request = current_task.request if current_task else None
    return bool(request and request.is_eager and not request.get("durable"))


def report(task: Any, error: Exception) -> None:
    """Report a step's final error, unless it is Celery's control flow or in the task's `throws`."""
    import sentry_sdk
    from sentry_sdk.utils import event_from_exception

    if not isinstance(error, (Ignore, Reject, Retry, *task.throws)):
        mechanism = {"type": "durable_agent", "handled": False}
        event, hint = event_from_exception(error, mechanism=mechanism)
        sentry_sdk.capture_event(event, hint=hint)


def expect(*kinds: type[BaseException]) -> None:
    """Tell Sentry that these exceptions are control flow, so they do not fail a span."""
    utils = sys.modules.get("sentry_sdk.utils")
    if register := getattr(utils, "_register_control_flow_exception", None):  # Since version 3.
        register(list(kinds))
