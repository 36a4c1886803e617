"""The log's line about a run that has stopped.

It names tasks, the step and the class of an error. An error's message and the other parameters of a
cause may hold personal data, so they stay in the database.
"""

import logging
from typing import NamedTuple

from durable_agent.models import Run, Step
from durable_agent.rules.causes import Stop
from durable_agent.rules.failures import Failure
from durable_agent.rules.states import RunState, StepState

log = logging.getLogger(__name__)


class Reached(NamedTuple):
    """The step that a pass had come to. It has no row until it is found, or about to run."""

    name: str
    task: str
    row: Step | None = None


def parked(run: Run, stop: Stop, reached: Reached | None) -> None:
    """The cause may name another step than the one that was reached, such as one it skipped."""
    name = stop.params.get("step") or (reached.name if reached else None)
    _, task, step = reached if reached and reached.name == name else (name, None, None)
    task = stop.params.get("task") or task
    error = step.shown_error if step and step.state != StepState.COMPLETED else None
    level = logging.WARNING if stop.state == RunState.BLOCKED else logging.INFO
    _say(level, run, f"is {stop.state} ({stop.reason})", name, task, error)


def ended(run: Run, name: str, reached: Reached | None, failure: Failure) -> None:
    task = reached.task if reached and reached.name == name else None
    how = "failed" if failure.ends == RunState.FAILED else f"was {failure.ends}"
    _say(logging.WARNING, run, how, name, task, failure)


def _say(
    level: int, run: Run, what: str, step: str | None, task: str | None, error: Failure | None
) -> None:
    if step and not task:  # Such as `wait_for:` and an event's name, which may hold anything.
        step = step.partition(":")[0]
    where = f" at step {step}" if step else ""
    where += f" in task {task}" if task and task != step else ""
    why = f", after {error.name}" if error else ""
    log.log(level, "Run %s of %s %s%s%s.", run.id, run.task, what, where, why)
