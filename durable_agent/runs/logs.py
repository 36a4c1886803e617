"""The log's line about a run that has stopped.

It names tasks, the step and the class of an error. An error's message and the other parameters of a
cause may hold personal data, so they stay in the database.
"""

import logging

from durable_agent.models import Run, Step
from durable_agent.rules.causes import Stop
from durable_agent.rules.failures import Failure
from durable_agent.rules.states import RunState, StepState

log = logging.getLogger(__name__)


def parked(run: Run, stop: Stop, step: Step | None) -> None:
    """`step` is the one that the run had reached. The cause may name an earlier one."""
    name = stop.params.get("step") or (step.name if step else None)
    step = step if step and step.name == name else None
    task = stop.params.get("task") or (step.task if step else None)
    error = step.shown_error if step and step.state != StepState.COMPLETED else None
    level = logging.WARNING if stop.state == RunState.BLOCKED else logging.INFO
    _say(level, run, f"is {stop.state} ({stop.reason})", name, task, error)


def ended(run: Run, name: str, step: Step | None, failure: Failure) -> None:
    task = step.task if step and step.name == name else None
    how = "failed" if failure.ends == RunState.FAILED else f"was {failure.ends}"
    _say(logging.WARNING, run, how, name, task, failure)


def _say(
    level: int, run: Run, what: str, step: str | None, task: str | None, error: Failure | None
) -> None:
    where = f" at step {step}" if step else ""
    where += f" in task {task}" if task and task != step else ""
    why = f", after {error.name}" if error else ""
    log.log(level, "Run %s of %s %s%s%s.", run.id, run.task, what, where, why)
