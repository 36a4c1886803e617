"""An operation's life outside its attempts: stage 1 of a send, its business key and its state."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

from django.db import IntegrityError

from durable_agent.codec import Tree, columns, storage
from durable_agent.errors import NotSent
from durable_agent.evidence.hashes import payload_hash, sha256
from durable_agent.models import Approval, Attempt, Operation, Payload, Run, Step
from durable_agent.rules import recovery
from durable_agent.rules.failures import Failure
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.states import FINAL, IN_DOUBT, Kind, OperationState, Outcome, Reason
from durable_agent.store import db, history, leases, notices
from durable_agent.store.leases import Lease
from durable_agent.text import storable


@dataclass(frozen=True)
class Intent:
    arguments: Mapping[str, Tree]
    volatile: Sequence[str]
    channel: str
    key_hash: str  # Empty with no business key.
    text: str  # The arguments as JSON.


@dataclass(frozen=True)
class Snapshot:
    """An operation with what belongs to it. For a run's own, the run's lock makes these agree."""

    operation: Operation
    attempts: list[Attempt]
    approval: Approval | None
    run: Run  # The run that looks, which shares the operation if it does not own it.

    @property
    def payload(self) -> Payload:
        return self.operation.payload

    @property
    def now(self) -> datetime:
        return self.run.now

    @property
    def open_attempts(self) -> list[Attempt]:
        return self.attempts[self.operation.cleared_count :]

    @property
    def tries(self) -> list[Attempt]:
        """The attempts that count against `retries`."""
        return [one for one in self.attempts[self.operation.restarted_count :] if not one.presumed]

    @property
    def elapsed(self) -> float:
        return (self.now - self.tries[0].started_at).total_seconds() if self.tries else 0.0

    @property
    def failure(self) -> Failure:
        return self.payload.error or Failure.of(NotSent("None of its attempts had an effect."))

    @property
    def has_released_its_key(self) -> bool:
        """And wants it back: a refusal stands only until the run is resumed."""
        operation = self.operation
        is_released = bool(operation.key_hash) and not operation.held_key
        return is_released and operation.state == OperationState.PENDING

    @property
    def is_payload_intact(self) -> bool:
        return self.operation.payload_hash == self.payload.hash_of(self.payload.arguments)

    @property
    def was_in_doubt(self) -> bool:
        return any(attempt.result in IN_DOUBT for attempt in self.attempts)

    def facts(self, key: ProviderKey | None, needs: float) -> recovery.Facts:
        """For the recovery table. Another attempt would `need` so many seconds to settle."""
        operation = self.operation
        return recovery.Facts(
            operation.state,
            [attempt.result for attempt in self.open_attempts],
            len(self.tries),
            self.elapsed,
            recovery.key_covers(key, self.attempts, operation.cleared_count, self.now, needs),
        )

    @property
    def may_be_forgotten(self) -> bool:
        """A restore may have lost attempts of it, and that is not on record yet."""
        since = self.run.restored_at
        return since is not None and not any(one.started_at >= since for one in self.attempts)


def inherits_doubt(run: Run) -> bool:
    """Whether a restored run started this one, which makes it younger than its `restored_at`.

    If the same work was started before the restore, it had another id and other idempotency keys.
    """
    return run.restored_at is not None and run.created_at >= run.restored_at


def persist(lease: Lease, step: Step, intent: Intent) -> Snapshot:
    """Give the step the operation that holds its business key, or else its own. Safe to repeat."""
    for _ in range(2):
        try:
            return _persist(lease, step, intent)
        except IntegrityError:  # Another run took the key at the same moment.
            continue
    return _persist(lease, step, intent)


def _persist(lease: Lease, step: Step, intent: Intent) -> Snapshot:
    with db.transaction():
        run = leases.lock(lease)
        known = Operation.objects.select_related("payload")
        operation = known.filter(held_key=intent.key_hash).first() if intent.key_hash else None
        if operation is None and (operation := known.filter(pk=id_for(step)).first()):
            change(operation, held_key=intent.key_hash or None)
        step.operation = operation = operation or _insert(lease, run, step, intent)
        leases.checkpoint(lease, step)
        seen = _snapshot(run, operation)
    history.remember(lease, seen.payload)
    return seen


def id_for(step: Step) -> UUID:
    """The same after a restore from backup, so that a lookup can find what the backup lacks."""
    unique = int(sha256(f"{step.run_id}:{step.position}:{step.name}"), 16) % 2**62
    return UUID(int=step.run_id.int >> 62 << 62 | unique)


def build(lease: Lease, now: datetime, step: Step, intent: Intent) -> tuple[Operation, Payload]:
    """The step's rows, unsaved. Once they are committed, pass the payload to `history.remember`.

    It makes no query, but for the first large paid payload of a pass that resumes a run.
    """
    salt = secrets.token_hex(16)
    operation = Operation(
        id=id_for(step),
        run_id=lease.run_id,
        step_name=step.name,
        task=step.task,
        kind=step.kind,
        channel=storable(intent.channel),
        key_hash=intent.key_hash,
        held_key=intent.key_hash or None,
        payload_hash=payload_hash(salt, intent.arguments, intent.volatile),
        state=OperationState.PENDING,
        created_at=now,
    )
    payload = Payload(
        operation=operation,
        salt=salt,
        volatile=list(intent.volatile),
        original_hash=operation.payload_hash,
    )
    if step.kind == Kind.PAID and len(intent.text) >= history.SMALL:
        history.write(lease, payload, step.position, intent.text)
    else:
        payload.arguments_json = columns.place(intent.text, lease.run_id)
    return operation, payload


def _insert(lease: Lease, run: Run, step: Step, intent: Intent) -> Operation:
    operation, payload = build(lease, run.now, step, intent)
    for row in (operation, payload):
        row.save(force_insert=True, using=db.connection().alias)
    operation.run = run
    return operation


def snapshot(lease: Lease, operation_id: UUID) -> Snapshot:
    with db.transaction():
        return _snapshot(leases.lock(lease), fetch(operation_id))


def _snapshot(run: Run, operation: Operation) -> Snapshot:
    attempts = list(operation.attempts.all()) if operation.attempt_count else []
    return Snapshot(operation, attempts, operation.approvals.order_by("id").last(), run)


def fetch(operation_id: UUID) -> Operation:
    return Operation.objects.select_related("payload").get(pk=operation_id)


def standing(operation: Operation) -> object:
    """All that its run's next move depends on. When this changes, that run is woken."""
    return operation.state, operation.dispute, operation.payload.result_json


def change(row: Operation | Payload | Approval, **fields: Any) -> None:
    if isinstance(row, Payload) and row.is_erased:
        # Late evidence still counts, but brings no value back.
        if fields.get("result_json", "").startswith(storage.PREFIX):
            db.on_commit(partial(storage.delete, row.operation.run_id))
        return
    if isinstance(row, Operation):
        fields["revision"] = row.revision + 1
    vars(row).update(fields)
    row.save(update_fields=fields, using=db.connection().alias)


def abandon(run: Run, operation: Operation, error: Exception) -> None:
    """Nothing more will be tried. `error` is what its step then raises."""
    change(operation.payload, error_json=Failure.of(error).dumps())
    settle(run, operation, state=OperationState.ABANDONED)


def settle(run: Run, operation: Operation, **fields: Any) -> None:
    """Set `fields`, and then the state, dispute and key that the evidence supports."""
    vars(operation).update(fields)
    results = [attempt.result for attempt in operation.attempts.all()]
    outcomes, effects = results[operation.cleared_count :], len(operation.effects)
    abandoned = operation.state == OperationState.ABANDONED
    state = recovery.state_after(outcomes, has_effect=bool(effects), abandoned=abandoned)
    if state == OperationState.PENDING and run.state in FINAL:
        state = OperationState.ABANDONED
    dispute = operation.dispute if operation.dispute == Reason.WRONG_OUTCOME else ""
    if effects > max(operation.accepted_effects, 1):
        dispute = Reason.DUPLICATE
    elif state == OperationState.UNKNOWN and Outcome.KEY_CONFLICT in outcomes:
        dispute = Reason.KEY_CONFLICT
    is_over = state in (OperationState.REFUSED, OperationState.ABANDONED) or (
        state == OperationState.PENDING and run.has_ended
    )
    if is_over and not any(result in IN_DOUBT for result in results):
        fields["held_key"] = None
    elif (
        (effects or state == OperationState.UNKNOWN)
        and operation.key_hash
        and not operation.held_key
    ):
        # Released too soon, as late evidence or a restore shows.
        is_free = not Operation.objects.filter(held_key=operation.key_hash).exists()
        fields["held_key"] = operation.key_hash if is_free else None
    change(operation, **{**fields, "state": state, "dispute": dispute})
    notices.note_operation(run, operation)
