"""The step, task or event at which a run has stopped, from the parameters of its cause.

Each function gives None if the run has stopped for another cause, or the parameters are unreadable.
"""

import re

from durable_agent.models import Run, Step
from durable_agent.rules import causes
from durable_agent.rules.causes import Cause
from durable_agent.rules.states import Kind, Reason, StepState


def changed(run: Run) -> Step | None:
    """The stored step to which a replay has given other input."""
    return _step_named_by(run, causes.INPUT_CHANGED)


def sent_with_other_input(run: Run) -> Step | None:
    """The step that a person must now keep or send again."""
    return _step_named_by(run, causes.SENT_WITH_OTHER_INPUT)


def skipped(run: Run) -> Step | None:
    """The attempted step that the run's code no longer reaches."""
    return _step_named_by(run, causes.OPERATION_SKIPPED)


def awaited_event(run: Run) -> str | None:
    # The cause does not name it if another branch waits for it, or version 0.1.0 parked the run.
    if run.waits_for(Reason.EVENT) and run.cause != causes.EVENT.code:
        waiting = run.steps.filter(kind=Kind.EVENT, state=StepState.PENDING).order_by("position")
        step = waiting.last()
        return re.sub(r"^wait_for:|#\d+$", "", step.name) if step else None
    return _param(run, causes.EVENT, "name")


def unknown_task(run: Run) -> str | None:
    return _param(run, causes.UNKNOWN_TASK, "task")


def _step_named_by(run: Run, cause: Cause) -> Step | None:
    if (name := _param(run, cause, "step")) is None:
        return None
    steps = run.steps.filter(name=name).current()
    return next((step for step in steps if step.name == name), None)  # MariaDB ignores case.


def _param(run: Run, cause: Cause, name: str) -> str | None:
    stop = run.stop
    return str(stop.params[name]) if stop and stop.cause is cause else None
