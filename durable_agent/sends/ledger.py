"""Every change to an operation: its attempts, the evidence of its effects, and its state.

Workers, people and the sweeper all go through these functions, each of which is part of a decision.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from uuid import uuid4

from durable_agent import codec, db
from durable_agent.codec import Tree, storage
from durable_agent.errors import Conflict
from durable_agent.evidence.hashes import sha256
from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import Approval, Attempt, Observation, Operation
from durable_agent.rules import causes, recovery
from durable_agent.rules.causes import Stop
from durable_agent.rules.failures import Failure
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.states import (
    APPROVAL_MOVES,
    FINAL,
    OPERATION_MOVES,
    ApprovalState,
    Kind,
    OperationState,
    Outcome,
    Presumed,
    Reason,
)
from durable_agent.store import feed, notices, receipts
from durable_agent.store.loaded import LoadedRun
from durable_agent.store.loaded_operation import LoadedOperation

_PRESUMED_BECAUSE = {
    Presumed.RETRY: "it arrived as a Celery retry",
    Presumed.RESTORE: "the database was restored from a backup",
    Presumed.REMAKE: "its run was started by one that was restored from a backup",
    Presumed.RECHECK: "its lookup no longer confirms that it had no effect",
}


@dataclass(frozen=True)
class Terms:
    """The conditions under which an attempt is made."""

    timeout: float
    settle_seconds: float
    recoverable: bool = False  # If its answer is lost, a worker may go on with no person.
    key: ProviderKey | None = None
    relies_on_key: bool = False  # It repeats an unknown attempt, which only that key makes safe.
    is_probe: bool = False  # Its channel is in an outage, which an answer would end.
    is_risky_probe: bool = False  # It is a probe whose own failure may need a person.


@dataclass(frozen=True)
class Effect:
    """Something that happened at the provider. A stand-in `ref` is one that we made up."""

    ref: str
    result_json: str | None = None
    is_stand_in: bool = False


@dataclass(frozen=True)
class Report:
    """What a worker saw of its own call."""

    outcome: Outcome
    effect: Effect | None = None
    failure: Failure | None = None
    is_wrong: bool = False  # Its `outcome=` check says that this is not the effect that was meant.
    is_partial: bool = False  # Its result says that some recipients were refused.
    is_outage: bool = False  # Its error says that the provider is away.


# Attempts


def begin_attempt(
    run: LoadedRun,
    operation: LoadedOperation,
    terms: Terms,
    clearance: dict[str, Tree],
    presumed: str = "",
) -> Attempt:
    """The intent: a row and a receipt that say that this call is about to be made."""
    row, earlier, key = operation.row, operation.attempts, terms.key
    deadline = run.now + timedelta(seconds=terms.timeout)
    attempt = Attempt.unsaved(
        operation_id=row.id,
        number=row.attempt_count + 1,
        payload_hash=row.payload_hash,
        channel_hash=channel_index_key(row.channel),
        lease_token=uuid4() if presumed else run.row.lease_token,
        presumed=presumed,
        is_risky_probe=terms.is_risky_probe,
        key_number=recovery.next_key_number(earlier),
        key_scope=key.scope if key else "",
        key_expires_at=recovery.key_expiry(key, earlier, run.now) if key else None,
        clearance_json=codec.canonical(clearance),
        started_at=run.now,
        deadline=deadline,
        settles_at=deadline + timedelta(seconds=terms.settle_seconds),
    )
    operation.load_observations()
    earlier.append(attempt)
    run.add(attempt)
    in_flight: dict[str, Any] = {"deadline": deadline, "recoverable": terms.recoverable}
    if row.state == OperationState.UNKNOWN and not (terms.relies_on_key or presumed):
        in_flight["paid_again"] = max(row.paid_again, operation.unknowns)
    change(
        run, operation, state=OperationState.IN_FLIGHT, attempt_count=attempt.number, **in_flight
    )
    expiry = attempt.key_expires_at
    facts: dict[str, Any] = {
        "deadline": receipts.timestamp(deadline),
        "providerKey": expiry
        and {"scope": attempt.key_scope, "expiresAt": receipts.timestamp(expiry)},
        **({"idempotencyKey": attempt.idempotency_key} if attempt.key_number else {}),
        **({"paidAgain": row.paid_again} if row.paid_again else {}),
    }
    _sign(run, operation, ReceiptKind.INTENT, attempt, **facts)
    return attempt


def record_outcome(run: LoadedRun, operation: LoadedOperation, number: int, report: Report) -> bool:
    """Record what the attempt's worker saw. Returns False if it has reported already."""
    attempt, row = operation.attempts[number - 1], operation.row
    if attempt.reported:
        return False
    error = report.failure and report.failure.name
    run.change(attempt, reported=report.outcome, reported_at=run.now, error_type=error or "")
    if report.is_outage:
        run.change(attempt, is_outage=True)
    if report.is_partial:
        run.change(row, is_partial=True)
    if report.effect:
        add_effect(run, operation, report.effect, Observation.WORKER, number)
    if report.failure and row.state != OperationState.ABANDONED:
        change_payload(run, operation, error_json=report.failure.dumps())
    is_wrong = report.is_wrong and not row.accepted_effects
    settle(run, operation, dispute=Reason.WRONG_OUTCOME if is_wrong else row.dispute)
    facts = {"result": report.outcome, "effect": report.effect and report.effect.ref}
    _sign(run, operation, ReceiptKind.OUTCOME, attempt, **facts, error=error)
    return True


def lose_attempt(run: LoadedRun, operation: LoadedOperation, why: str) -> None:
    """The attempt in flight becomes unknown. Its worker may still report on it later."""
    attempt = operation.attempts[-1]
    run.change(attempt, lost_at=run.now)
    if operation.row.kind == Kind.PAID:
        feed.take_back_text_of(run, operation.id)
    settle(run, operation)
    _sign(run, operation, ReceiptKind.OUTCOME, attempt, result=Outcome.UNKNOWN, because=why)


def presume_attempt(
    run: LoadedRun, operation: LoadedOperation, why: Presumed, settle_seconds: float
) -> None:
    """Record that this call may have been made where the ledger did not see it."""
    if why == Presumed.RESTORE and run.row.inherits_doubt:
        why = Presumed.REMAKE
    begin_attempt(run, operation, Terms(0, settle_seconds), {}, presumed=why)
    lose_attempt(run, operation, _PRESUMED_BECAUSE[why])


def in_flight(run: LoadedRun) -> list[LoadedOperation]:
    return [one for one in run.open_operations() if one.row.state == OperationState.IN_FLIGHT]


def channel_index_key(name: str) -> str:
    return sha256(name)[:16]


def _sign(
    run: LoadedRun, operation: LoadedOperation, kind: ReceiptKind, attempt: Attempt, **facts: Any
) -> None:
    clearance = codec.loads(attempt.clearance_json)
    receipts.append(run, kind, operation.row, attempt=attempt.number, **clearance, **facts)


# Evidence


def add_effect(
    run: LoadedRun, operation: LoadedOperation, effect: Effect, source: str, attempt: int
) -> None:
    """Record evidence of an effect. The caller must `settle` the operation afterwards."""
    ref = effect.ref
    if source == Observation.WORKER and operation.row.attempt_count == 1 and not effect.is_stand_in:
        # A person may have spelled the id of this one effect in another way.
        ref = next(iter(operation.refs_from(Observation.PERSON)), ref)
    facts = {"ref": ref, "is_stand_in": effect.is_stand_in, "attempt_number": attempt}
    _observe(run, operation, kind=Observation.EFFECT, source=source, observed_at=run.now, **facts)
    lacks_result = operation.payload.result_json in (None, "null", codec.ERASED)
    if effect.result_json is not None and lacks_result:
        change_payload(run, operation, result_json=effect.result_json)


def add_absence(
    run: LoadedRun, operation: LoadedOperation, source: str, at: datetime, **fields: Any
) -> None:
    """Record that no attempt so far had an effect."""
    tried = operation.row.attempt_count
    facts = {"source": source, "attempt_number": tried, "observed_at": at}
    _observe(run, operation, kind=Observation.ABSENCE, **facts)
    settle(run, operation, cleared_count=tried, **fields)


def _observe(run: LoadedRun, operation: LoadedOperation, **facts: Any) -> None:
    operation.observations.append(row := Observation.unsaved(operation_id=operation.id, **facts))
    run.add(row)


# State


def settle(
    run: LoadedRun, operation: LoadedOperation, *, give_up: bool = False, **fields: Any
) -> None:
    """Set `fields`, and then the state, dispute and business key that the evidence supports."""
    row = operation.row
    vars(row).update(fields)
    outcomes = [attempt.result for attempt in operation.open_attempts]
    effects = len(operation.effects)
    abandoned = give_up or row.state == OperationState.ABANDONED
    state = recovery.state_after(outcomes, has_effect=bool(effects), abandoned=abandoned)
    if state == OperationState.PENDING and run.row.state in FINAL:
        state = OperationState.ABANDONED

    dispute = row.dispute if row.dispute == Reason.WRONG_OUTCOME else ""
    if recovery.is_duplicate(effects, row.accepted_effects, row.paid_again):
        dispute = Reason.DUPLICATE
    elif state == OperationState.UNKNOWN and Outcome.KEY_CONFLICT in outcomes:
        dispute = Reason.KEY_CONFLICT

    is_over = state in (OperationState.REFUSED, OperationState.ABANDONED) or (
        state == OperationState.PENDING and run.row.has_ended
    )
    may_have_effect = effects or state == OperationState.UNKNOWN
    if is_over and not operation.was_in_doubt:
        fields["held_key"] = None
    elif may_have_effect and row.key_hash and not row.held_key:
        # Its business key was released too soon, as late evidence or a restore shows. Take it back,
        # unless another operation has it by now.
        is_taken = run.read(Operation.objects.filter(held_key=row.key_hash).exists)
        fields["held_key"] = None if is_taken else row.key_hash
    change(run, operation, **{**fields, "state": state, "dispute": dispute})
    notices.note_operation(run, row)


def abandon(run: LoadedRun, operation: LoadedOperation, error: Exception) -> None:
    """Nothing more will be tried. `error` is what its step then raises."""
    change_payload(run, operation, error_json=Failure.of(error).dumps())
    settle(run, operation, give_up=True)


def change(run: LoadedRun, operation: LoadedOperation, **fields: Any) -> None:
    """Change the operation and raise its revision, which wakes the runs that wait for it."""
    row = operation.row
    state = fields.get("state", row.state)
    if state != row.state and (row.state, state) not in OPERATION_MOVES:
        raise Conflict(f"{row} is {row.state}, so it cannot become {state}.")
    run.change(row, **fields, revision=row.revision + 1)


def change_payload(run: LoadedRun, operation: LoadedOperation, **fields: str) -> None:
    """Change the payload, unless it is erased. Late evidence must not bring a value back."""
    if not operation.payload.is_erased:
        run.change(operation.payload, **fields)
    elif fields.get("result_json", "").startswith(storage.PREFIX):
        db.on_commit(partial(storage.delete, run.id))


def void_approval(run: LoadedRun, operation: LoadedOperation, because: str) -> None:
    approval = operation.approval
    if approval and (approval.state, ApprovalState.VOID) in APPROVAL_MOVES:
        close_approval(run, approval, ApprovalState.VOID, void_because=because)


def close_approval(run: LoadedRun, approval: Approval, state: ApprovalState, **fields: str) -> None:
    if (approval.state, state) not in APPROVAL_MOVES:
        raise Conflict(f"{approval} is {approval.state}, so it cannot become {state}.")
    run.change(approval, state=state, closed_at=run.now, **fields)
    notices.note_changed(run, approval)


def dispute_stop(step: str, operation: Operation) -> Stop:
    return causes.DISPUTED[operation.dispute](step=step).until_changed(operation)
