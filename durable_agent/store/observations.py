"""Evidence of effects. It needs no lease: whoever saw something may say so."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from durable_agent import codec
from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import Observation, Operation, Run
from durable_agent.rules import recovery
from durable_agent.rules.states import OperationState, Presumed, Reason
from durable_agent.store import approvals, db, operations, receipts, runs
from durable_agent.store.operations import Snapshot


@dataclass(frozen=True)
class Effect:
    ref: str
    result_json: str | None = None
    is_stand_in: bool = False


def found(operation: Operation, effects: Sequence[Effect], source: str) -> tuple[Run, Operation]:
    """A lookup, or the provider itself, names effects. Safe to repeat."""
    with db.transaction():
        run = runs.lock(operation.run_id)
        operation = operations.fetch(operation.id)
        before = operations.standing(operation)
        for effect in effects:
            if effect.ref not in _refs_from(operation, source):
                add_effect(run, operation, effect, source, operation.attempt_count)
                facts = {"source": source, "effect": effect.ref}
                receipts.append(run, ReceiptKind.OBSERVATION, operation, **facts)
        if operation.state == OperationState.PENDING:
            approvals.void_all(run, operation, "The provider already has this effect.")
        operations.settle(run, operation)
        if operations.standing(operation) != before:
            runs.signal(run)
    return run, operation


def would_absence_count(seen: Snapshot) -> bool:
    """Whether a lookup that is asked now, and finds nothing, proves that there is no effect."""
    counts_from = recovery.absence_counts_from(seen.open_attempts)
    # After a restore, another run with the same business key may have made the lost call, under an
    # idempotency key that the lookup does not search for.
    is_restored = any(one.presumed == Presumed.RESTORE for one in seen.open_attempts)
    is_blind = seen.operation.key_hash and is_restored
    return not is_blind and counts_from is not None and seen.now >= counts_from


def absent(seen: Snapshot) -> None:
    """A lookup asked after `seen` found nothing. That counts only if it was late enough."""
    if not would_absence_count(seen):
        return
    with db.transaction():
        run = runs.lock(seen.operation.run_id)
        operation = operations.fetch(seen.operation.id)
        if operation.revision == seen.operation.revision:
            add_absence(run, operation, Observation.LOOKUP, seen.now)
            facts = {"source": Observation.LOOKUP, "absentAfterAttempt": operation.attempt_count}
            receipts.append(run, ReceiptKind.OBSERVATION, operation, **facts)


def is_absent_by_lookup(operation: Operation) -> bool:
    """Whether the last word that it had no effect is a lookup's, and not a person's."""
    last = operation.observations.filter(kind=Observation.ABSENCE).last()
    return last is not None and last.source == Observation.LOOKUP


def dispute_outcome(operation_id: UUID, run_id: UUID) -> Operation:
    with db.transaction():
        run = runs.lock(run_id)
        operation = operations.fetch(operation_id)
        if not operation.accepted_effects:
            operations.settle(run, operation, dispute=Reason.WRONG_OUTCOME)
    return operation


def add_effect(run: Run, operation: Operation, effect: Effect, source: str, attempt: int) -> None:
    """The caller holds the run's lock, and settles the operation afterwards."""
    ref = effect.ref
    if source == Observation.WORKER and operation.attempt_count == 1 and not effect.is_stand_in:
        # A person may have spelled the id of this one effect in another way.
        ref = next(iter(_refs_from(operation, Observation.PERSON)), ref)
    Observation.objects.create(
        operation=operation,
        attempt_number=attempt,
        kind=Observation.EFFECT,
        ref=ref,
        is_stand_in=effect.is_stand_in,
        source=source,
        observed_at=run.now,
    )
    lacks_result = operation.payload.result_json in (None, "null", codec.ERASED)
    if effect.result_json is not None and lacks_result:
        operations.change(operation.payload, result_json=effect.result_json)


def add_absence(
    run: Run, operation: Operation, source: str, at: datetime, **fields: object
) -> None:
    """Record that no attempt so far had an effect."""
    tried = operation.attempt_count
    Observation.objects.create(
        operation=operation,
        attempt_number=tried,
        kind=Observation.ABSENCE,
        source=source,
        observed_at=at,
    )
    operations.settle(run, operation, cleared_count=tried, **fields)


def _refs_from(operation: Operation, source: str) -> list[str]:
    """Compared in Python, because MariaDB would ignore their case."""
    named = operation.observations.filter(kind=Observation.EFFECT, source=source)
    return list(named.values_list("ref", flat=True))
