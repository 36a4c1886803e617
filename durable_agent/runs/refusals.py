"""Why a run cannot be resumed, revised or cancelled.

Each action asks here under the run's lock. Pages and commands ask the same functions before they
offer it, so they offer nothing that would be refused. Nothing here writes or locks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from django.db.models import Q
from django.utils.text import capfirst

from durable_agent import db
from durable_agent.errors import Conflict, Unreadable
from durable_agent.models import Operation, Run, Step
from durable_agent.models.querysets import NEEDS_RESOLVING, OUTCOME_COLUMNS
from durable_agent.rules.permissions import RESOLVE, REVISE
from durable_agent.rules.states import PARKED, Kind, OperationState, Reason, RunState, StepState
from durable_agent.store import ancestry
from durable_agent.text import short_name

#: How many failed children are looked into ahead of time. Resuming itself checks every one.
MAX_CHILDREN = 500


@dataclass(frozen=True)
class Refusal:
    #: The message. It names the run as `{run}`, and the operation in the way as `{call}`.
    template: str
    #: The run that is in the way, which may be a descendant of the one that was asked about.
    run_id: UUID
    call: Operation | None = None
    #: The permissions that it takes to follow its advice.
    advice_needs: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self._fill(f"the run {self.run_id}", str(self.call))

    def told_of(self, run_id: UUID) -> str:
        """The message for a viewer of that run, without ids that they may not be allowed to see."""
        if run_id != self.run_id:
            return "A run below it must be dealt with first. That run's page says how."
        return self._fill("the run", short_name(self.call.step_name) if self.call else "")

    def _fill(self, run: str, call: str) -> str:
        return self.template.format(run=run, Run=capfirst(run), call=call)


def enforce(refusal: Refusal | None) -> None:
    if refusal:
        raise Conflict(str(refusal))


def of_cancelling(run: Run) -> Refusal | None:
    if run.has_ended:
        return Refusal(f"{{Run}} is already {run.state}: nothing is left to cancel.", run.pk)
    return None


def of_revising(run: Run, family: Sequence[UUID]) -> Refusal | None:
    """Why the run cannot be revised. `family` has its id and those of its descendants."""
    if run.state == RunState.CANCELLED:
        return Refusal("{Run} is cancelled. To do it again, start a new run.", run.pk)
    if refusal := _of_going_on([run]).get(run.pk):
        return refusal
    for ids in db.chunks(family):
        if call := Operation.objects.unsettled().filter(run__in=ids).first():
            state = (call.dispute or call.state).replace("_", " ")
            advice = "Wait for its outcome, or resolve it."
            said = f"{{call}} is {state}, so the run cannot be revised yet. {advice}"
            return Refusal(said, call.run_id, call, (RESOLVE,))
    if run.state == RunState.RUNNING and run.steps.filter(state=StepState.RUNNING).exists():
        return Refusal("{Run} is inside a plain task. Revise it when that has ended.", run.pk)
    return None


def of_resuming(runs: Sequence[Run], now: datetime) -> dict[UUID, Refusal]:
    """By id, why each run cannot be resumed. It takes a few queries, and ignores children."""
    found = _of_going_on(runs)
    for run in runs:
        if run.state not in (*PARKED, RunState.FAILED):
            said = f"{{Run}} is {run.state}. To do it again, start a new run."
            found[run.pk] = Refusal(said, run.pk)
        elif run.deadline_at and run.deadline_at <= now:
            said = "{Run} is past its deadline. To go on anyway, revise it."
            found.setdefault(run.pk, Refusal(said, run.pk, None, (REVISE,)))
    for refusal in _of_calls([run for run in runs if run.pk not in found]):
        found.setdefault(refusal.run_id, refusal)
    return found


def of_resuming_with_children(runs: Sequence[Run], now: datetime) -> dict[UUID, Refusal]:
    """Resuming a run resumes the children that failed it, and is refused if one of them is."""
    found = of_resuming(runs, now)
    failed = [run for run in runs if run.state == RunState.FAILED and run.pk not in found]
    steps = [step for step in steps_to_reopen(failed) if step.kind == Kind.CHILDREN]
    if fan_outs := {(step.run_id, step.position) for step in steps}:
        rows = Run.objects.filter(parent__in={pk for pk, _ in fan_outs}, state=RunState.FAILED)
        latest = rows.defer(*OUTCOME_COLUMNS).order_by("-parent_position", "place")[:MAX_CHILDREN]
        children = [one for one in latest if (one.parent_id, one.parent_position) in fan_outs]
        below = of_resuming_with_children(children, now)
        for child in children:
            if child.parent_id and child.pk in below:
                found.setdefault(child.parent_id, below[child.pk])
    return found


def steps_to_reopen(runs: Sequence[Run]) -> list[Step]:
    """The steps that a resume tries again. One whose error the workflow caught stays failed."""
    failed = {run.pk: run.failed_steps for run in runs if run.state != RunState.WAITING}
    states = [StepState.PENDING, StepState.RUNNING, StepState.FAILED]
    rows = Step.objects.filter(run__in=failed, state__in=states)
    return [
        step
        for step in rows.only("run", "position", "name", "kind", "state", "operation")
        if step.state != StepState.FAILED or step.name in failed[step.run_id]
    ]


def _of_going_on(runs: Sequence[Run]) -> dict[UUID, Refusal]:
    """The refusals that hold for both resuming and revising."""
    found, above = {}, ancestry.of_each([run for run in runs if not run.erased_at])
    for run in runs:
        if run.erased_at:
            said = "The payloads of {run} are erased, so it cannot go on. Start a new run."
        elif problem := _problem_with_plan(run):
            said = "{Run} cannot go on: " + problem.replace("{", "{{").replace("}", "}}")
        elif above[run.pk].is_disowned:
            said = (
                "{Run} stems from one that has cancelled or replaced it. "
                "To do its work anyway, start a new run."
            )
        else:
            continue
        found[run.pk] = Refusal(said, run.pk)
    return found


def _problem_with_plan(run: Run) -> str | None:
    try:
        is_unrunnable = run.plan.nodes[0].options.get("unrunnable")
    except Unreadable as error:
        return f"its input cannot be read. {error}"
    return "its message could not be run at all." if is_unrunnable else None


def _of_calls(runs: Sequence[Run]) -> Iterator[Refusal]:
    """Refuse to resume a run if that could repeat a call which may have had an effect."""
    stopped = {run.pk: run for run in runs if run.state != RunState.WAITING}
    in_doubt = NEEDS_RESOLVING | Q(state=OperationState.ABANDONED)
    calls = list(Operation.objects.filter(in_doubt, run__in=stopped).order_by("-dispute", "pk"))
    steps = steps_to_reopen([stopped[pk] for pk in {call.run_id for call in calls}])
    reopened = {(step.run_id, step.operation_id) for step in steps}
    for call in calls:
        run = stopped[call.run_id]
        if call.dispute:
            said = f"{{call}} is disputed ({call.dispute}). Resolve it instead."
            yield Refusal(said, run.pk, call, (RESOLVE,))
        elif (run.pk, call.pk) not in reopened:
            continue
        elif call.state == OperationState.ABANDONED:
            is_send = call.kind == Kind.SEND
            said = (
                "{call} was abandoned, and it may have had an effect, so {run} cannot be resumed. "
                f"To {'send' if is_send else 'pay for'} it again, revise the run and "
                f"{'resend' if is_send else 'redo'} that step, or start a new run."
            )
            yield Refusal(said, run.pk, call, (REVISE, RESOLVE) if is_send else (REVISE,))
        elif run.reason == Reason.UNKNOWN_OUTCOME:
            said = (
                "Nobody knows whether {call} took effect, so resuming could repeat it. "
                "Resolve the operation instead."
            )
            yield Refusal(said, run.pk, call, (RESOLVE,))
