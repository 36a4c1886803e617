"""A person settles an unknown outcome or a dispute."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from django.db.models import QuerySet

from durable_agent.errors import Conflict, Refused
from durable_agent.models import Attempt, Observation, Operation, Run, Step
from durable_agent.rules.people import Person
from durable_agent.rules.states import ENDED, FINAL, Action, OperationState, Reason, RunState
from durable_agent.sends import ledger
from durable_agent.sends.ledger import Effect
from durable_agent.steps.spec import find_spec
from durable_agent.store import receipts, transitions
from durable_agent.store.loaded import LoadedRun, locked
from durable_agent.store.loaded_operation import LoadedOperation


def allowed(operation: Operation, run: Run | None = None) -> list[Action]:
    """The resolutions that fit the operation as it stands. A resend may still have to wait.

    Giving its `run` spares an unknown operation the only query that it needs.
    """
    if operation.state == OperationState.UNKNOWN:
        run = run or Run.objects.only("state", "erased_at").get(pk=operation.run_id)
        is_over = run.state in FINAL or run.erased_at
        resend = [] if is_over and not operation.held_key else [Action.RESEND]
        return [Action.HAPPENED, *resend, Action.ABANDON]
    if holds_orphaned_key(operation):
        return [Action.HAPPENED, Action.RESEND]
    lacks_result = operation.steps.filter(run__reason=Reason.UNUSABLE_RESULT, result_json=None)
    missed = lacks_result | _given_none(operation)
    if operation.state == OperationState.DONE and (operation.dispute or missed.exists()):
        return [Action.HAPPENED]
    return []


def why_not(
    operation: Operation, action: Action, run: Run, attempts: Sequence[Attempt], now: datetime
) -> str | None:
    """Why this resolution is refused now, if it is. Whoever offers one asks this first."""
    if action not in (fitting := allowed(operation, run)):
        if operation.state == OperationState.UNKNOWN:
            return (
                f"The run of {operation} is {run.state}, so nothing would send it again. "
                "If it did not happen, abandon it."
            )
        ways = " or ".join(fitting)
        advice = f"it can only be resolved as {ways}" if fitting else "nothing to resolve"
        return f"{operation} is {operation.state}, not unknown: {advice}."
    open_attempts = attempts[operation.cleared_count :]
    if action == Action.RESEND and (until := resend_waits_until(operation, open_attempts, now)):
        return (
            f"Attempt {operation.attempt_count} of {operation} may still reach the provider. "
            f"Wait {math.ceil((until - now).total_seconds())} s, check there again, and only then "
            "resend."
        )
    return None


def holds_orphaned_key(operation: Operation) -> bool:
    """Whether the operation keeps its business key although it will never be tried again.

    It was once in doubt, so only a person may free that key.
    """
    if not operation.held_key or operation.state == OperationState.DONE:
        return False
    given_up = operation.state in (OperationState.REFUSED, OperationState.ABANDONED)
    return given_up or Run.objects.filter(pk=operation.run_id, state__in=ENDED).exists()


def resend_waits_until(
    operation: Operation, open_attempts: Iterable[Attempt], now: datetime
) -> datetime | None:
    """Until when a resend is refused because an attempt may still land, or None.

    A task with `repeat_unknown` need not wait, since its repeat only costs money.
    """
    if (spec := find_spec(operation.task)) and spec.repeat_unknown:
        return None
    return max((one.settles_at for one in open_attempts if one.settles_at > now), default=None)


def happened(row: Operation, attempt: int, person: Person, note: str, effect: Effect) -> Run:
    """Record that it took effect. If it is done already, the person accepts its effects."""
    with _resolving(row, attempt, Action.HAPPENED) as (run, operation):
        if effect.ref not in operation.effects:
            seen = (one for one in operation.observations if one.kind == Observation.EFFECT)
            if not all(one.is_stand_in for one in seen):
                raise Conflict(
                    f"{effect.ref!r} is not an effect of {row}. "
                    f"Name the one that stays: {', '.join(operation.effects)}."
                )
            ledger.add_effect(run, operation, effect, Observation.PERSON, attempt)
        if effect.result_json is not None:
            ledger.change_payload(run, operation, result_json=effect.result_json)
            unaware = _given_none(operation.row).filter(run=run.id).values_list("pk", flat=True)
            Step.objects.filter(pk__in=list(unaware)).update(result_json=effect.result_json)
        ledger.settle(run, operation, dispute="", accepted_effects=len(operation.effects))
        facts = {"attempt": attempt, "effect": effect.ref}
        receipts.record_decision(run, operation.row, Action.HAPPENED, person, note, None, **facts)
    return run.row


def resend(row: Operation, attempt: int, person: Person, note: str) -> Run:
    """Record that it did not happen. If its run will not retry it, this frees its business key."""
    with _resolving(row, attempt, Action.RESEND) as (run, operation):
        held_key = None if holds_orphaned_key(operation.row) else operation.row.held_key
        fields = {"restarted_count": attempt, "held_key": held_key}
        ledger.add_absence(run, operation, Observation.PERSON, run.now, **fields)
        receipts.record_decision(run, operation.row, Action.RESEND, person, note, attempt=attempt)
    return run.row


def abandon(row: Operation, attempt: int, person: Person, note: str) -> Run:
    with _resolving(row, attempt, Action.ABANDON) as (run, operation):
        ledger.abandon(run, operation, Refused(f"Abandoned by {person.name}: {note}"))
        receipts.record_decision(run, operation.row, Action.ABANDON, person, note, attempt=attempt)
    return run.row


def record_compensation(
    operation: Operation, person: Person, note: str, effect: str, undoing: Run
) -> None:
    with locked(operation.run_id) as run:
        facts = {"effect": effect, "byRun": str(undoing.id)}
        receipts.record_decision(run, operation, Action.COMPENSATE, person, note, None, **facts)


@contextmanager
def _resolving(
    row: Operation, attempt: int, action: Action
) -> Iterator[tuple[LoadedRun, LoadedOperation]]:
    with locked(row.run_id) as run:
        row = (operation := run.operation(row.id)).row
        if attempt != row.attempt_count and action in allowed(row, run.row):
            raise Conflict(
                f"You looked at attempt {attempt} of {row}, but the last one is "
                f"{row.attempt_count}. Check that one with the provider, and quote it."
            )
        if refusal := why_not(row, action, run.row, operation.attempts, run.now):
            raise Conflict(refusal)
        yield run, operation
        transitions.wake(run)


def _given_none(operation: Operation) -> QuerySet[Step]:
    """The steps of failed runs that were given None because nobody knew the call's result."""
    if not operation.accepted_effects and operation.attempts.filter(reported="success").exists():
        return operation.steps.none()
    return operation.steps.filter(run__state=RunState.FAILED, result_json="null")
