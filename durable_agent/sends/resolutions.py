"""A person settles an unknown outcome or a dispute."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from django.db.models import Q, QuerySet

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


def allowed(operation: Operation) -> list[Action]:
    """The resolutions that fit the operation as it stands. A resend may still have to wait."""
    if operation.state == OperationState.UNKNOWN:
        resend = [] if _is_never_tried_again(operation) else [Action.RESEND]
        return [Action.HAPPENED, *resend, Action.ABANDON]
    if holds_orphaned_key(operation):
        return [Action.HAPPENED, Action.RESEND]
    lacks_result = operation.steps.filter(run__reason=Reason.UNUSABLE_RESULT, result_json=None)
    missed = lacks_result | _given_none(operation)
    if operation.state == OperationState.DONE and (operation.dispute or missed.exists()):
        return [Action.HAPPENED]
    return []


def holds_orphaned_key(operation: Operation) -> bool:
    """It will not be tried again, but it was once in doubt, so only a person frees its key."""
    if not operation.held_key or operation.state == OperationState.DONE:
        return False
    given_up = operation.state in (OperationState.REFUSED, OperationState.ABANDONED)
    return given_up or Run.objects.filter(pk=operation.run_id, state__in=ENDED).exists()


def resend_waits_until(
    operation: Operation, open_attempts: Iterable[Attempt], now: datetime
) -> datetime | None:
    """While an attempt may still land. A repeat that only costs money need not wait."""
    if (spec := find_spec(operation.task)) and spec.repeat_unknown:
        return None
    return max((one.settles_at for one in open_attempts if one.settles_at > now), default=None)


def happened(row: Operation, attempt: int, person: Person, note: str, effect: Effect) -> Run:
    """For an operation that is done already, the person accepts its effects as they are."""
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
    """It did not happen. If its run will not try it again, that frees its business key."""
    with _resolving(row, attempt, Action.RESEND) as (run, operation):
        if until := resend_waits_until(row, operation.open_attempts, run.now):
            wait = (until - run.now).total_seconds()
            raise Conflict(
                f"Attempt {attempt} of {row} may still reach the provider. "
                f"Wait {math.ceil(wait)} s, check there again, and only then resend."
            )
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
        if action not in (fitting := allowed(row)):
            if row.state == OperationState.UNKNOWN:
                raise Conflict(
                    f"The run of {row} is {run.row.state}, so nothing would send it again. "
                    "If it did not happen, abandon it."
                )
            ways = " or ".join(fitting)
            advice = f"it can only be resolved as {ways}" if fitting else "nothing to resolve"
            raise Conflict(f"{row} is {row.state}, not unknown: {advice}.")
        if attempt != row.attempt_count:
            raise Conflict(
                f"You looked at attempt {attempt} of {row}, but the last one is "
                f"{row.attempt_count}. Check that one with the provider, and quote it."
            )
        yield run, operation
        transitions.wake(run)


def _is_never_tried_again(operation: Operation) -> bool:
    over = Run.objects.filter(Q(state__in=FINAL) | Q(erased_at__isnull=False), pk=operation.run_id)
    return not operation.held_key and over.exists()


def _given_none(operation: Operation) -> QuerySet[Step]:
    """Where a workflow was given None for a result that nobody knew, and then failed."""
    if not operation.accepted_effects and operation.attempts.filter(reported="success").exists():
        return operation.steps.none()
    return operation.steps.filter(run__state=RunState.FAILED, result_json="null")
