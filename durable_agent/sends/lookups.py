"""What became of a call whose outcome is in doubt.

There are three parts. A call that may have been made unseen, as before a restore, is recorded as
unknown. The task's `lookup=` asks the provider about it. And `observe()` takes the provider's own
report, as from a webhook.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from durable_agent import codec, db
from durable_agent.celery import wakeups
from durable_agent.errors import InvalidValue
from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import Observation, Operation, Run
from durable_agent.rules import causes, recovery, withdrawals
from durable_agent.rules.causes import Stop
from durable_agent.rules.policies import Absent, Found
from durable_agent.rules.states import AFTER_A_RESTORE, OperationState, Presumed
from durable_agent.sends import forerunners, ledger, outages
from durable_agent.sends.ledger import Effect
from durable_agent.steps import context, option_errors
from durable_agent.steps.call import Call, Suspend
from durable_agent.steps.context import PastAttempt
from durable_agent.steps.spec import StepSpec, find_spec
from durable_agent.store import receipts, transitions
from durable_agent.store.loaded import LoadedRun, locked
from durable_agent.store.loaded_operation import LoadedOperation
from durable_agent.text import storable

MAX_REF = 500

# Calls that the ledger did not see


def admit_doubt(call: Call) -> LoadedOperation:
    """Return the step's operation, after making it unknown if it may have been called unseen.

    That is so if the step arrived as a Celery retry, or the database was restored from a backup.
    """
    while (operation := call.operation).row.state in (
        OperationState.PENDING,
        OperationState.UNKNOWN,
    ):
        restored_at = call.lease.run.row.restored_at
        if call.node.options.get("in_doubt") and not operation.attempts:
            _presume(call, Presumed.RETRY, 0.0)
        elif restored_at and not any(one.started_at >= restored_at for one in operation.attempts):
            _presume(call, Presumed.RESTORE, call.spec.settle)
        else:
            break
    return operation


def has_caught_up(call: Call, operation: LoadedOperation) -> bool:
    """Whether this step's effect takes a restored run further than it can have got before.

    A chain stops at a call that had no effect, so once that call is made, the rest is new. Until
    then the doubt stays, because the call may have failed before and started an errback. A workflow
    can catch the failure and go on, so none of its steps proves anything about the next.
    """
    cleared = operation.attempts[: operation.row.cleared_count]
    is_in_a_chain = call.lease.plan.nodes[call.step.node_index].task == call.step.task
    return is_in_a_chain and any(one.presumed in AFTER_A_RESTORE for one in cleared)


def _presume(call: Call, why: Presumed, settle: float) -> None:
    operation_id, revision = call.operation.id, call.operation.row.revision

    def decide(run: LoadedRun) -> None:
        if (operation := run.operation(operation_id)).row.revision == revision:
            ledger.presume_attempt(run, operation, why, settle)

    call.lease.commit(decide)


# Asking the provider


def ask_before_calling(call: Call) -> None:
    """Ask about every attempt at this work that was ever in doubt, even if it was cleared since.

    A provider may apply a call long after it had no trace of it, and a repeat may come days after
    the answer that allowed it. If the lookup cannot tell any more, a person's word stands, but the
    lookup's own earlier word does not.
    """
    if not call.spec.lookup:
        return
    is_asked_now = admit_doubt(call).row.state == OperationState.UNKNOWN
    ask_if_unknown(call)
    if (own := call.operation).row.state != OperationState.PENDING:
        return
    for row in call.lease.read(partial(forerunners.of, own.row, is_revised=call.predecessors > 0)):
        _ask_about_forerunner(call, LoadedOperation(row, call.lease.run))
    if is_asked_now or not own.was_in_doubt:
        return
    if isinstance(answer := _answer(call, call.spec, own), Absent):
        return
    if answer:
        _record_found(call, own.row, answer)
    elif own.is_absent_by_lookup:
        _presume(call, Presumed.RECHECK, 0)


def ask_if_unknown(call: Call) -> None:
    """Ask the task's `lookup=`, and record its answer."""
    operation = call.operation
    row, asked_at = operation.row, call.lease.run.now
    if not call.spec.lookup or row.state != OperationState.UNKNOWN or row.dispute:
        return
    revision, absence_counts = row.revision, _would_absence_count(operation)

    def record_absence(run: LoadedRun) -> None:
        if (current := run.operation(row.id)).row.revision == revision:
            ledger.add_absence(run, current, Observation.LOOKUP, asked_at)
            facts = {"source": Observation.LOOKUP, "absentAfterAttempt": row.attempt_count}
            receipts.append(run, ReceiptKind.OBSERVATION, current.row, **facts)

    answer = _answer(call, call.spec, operation)
    if not isinstance(answer, Absent):
        if answer:
            _record_found(call, row, answer)
    elif absence_counts:
        call.lease.commit(record_absence)


def unknown_stop(call: Call, operation: LoadedOperation) -> Stop:
    """Why the run stops at an operation that stays unknown, and when its lookup is next asked."""
    if not call.spec.lookup:
        if (lost := operation.unknowns) > call.spec.repeat_unknown > 0:
            return causes.ANSWERS_LOST(step=call.step.name, times=lost)
        return causes.UNKNOWN_OUTCOME(step=call.step.name)
    again = recovery.ask_again_in(operation.open_attempts, operation.run.now)
    return causes.UNKNOWN_WITH_LOOKUP(step=call.step.name).for_seconds(again)


def _would_absence_count(operation: LoadedOperation) -> bool:
    """Whether a lookup that is asked now, and finds nothing, proves that there is no effect."""
    counts_from = recovery.absence_counts_from(operation.open_attempts)
    # After a restore, another run with the same business key may have made the lost call, under an
    # idempotency key that the lookup does not search for.
    is_restored = any(one.presumed == Presumed.RESTORE for one in operation.open_attempts)
    is_blind = operation.row.key_hash and is_restored
    return not is_blind and counts_from is not None and operation.run.now >= counts_from


def _ask_about_forerunner(call: Call, earlier: LoadedOperation) -> None:
    """Return if that earlier operation leaves room for this one. Otherwise raise `Suspend`."""
    lease, own, other, step = call.lease, call.operation.row, earlier.row, call.step.name
    if other.state != OperationState.DONE:
        answer = _answer(call, find_spec(other.task), earlier)
        if isinstance(answer, Absent):
            return
        if not answer:
            if lease.read(partial(forerunners.is_cleared_by_person, own, earlier)):
                return
            raise Suspend(causes.FORERUNNER_IN_DOUBT(step=step, operation=other.id))
        _record_found(call, other, answer)
    if lease.read(partial(forerunners.is_repeat_wanted, own, other)):
        return
    if own.key_hash and own.key_hash == other.key_hash:
        _hand_key_back(call, other)
        raise Suspend(causes.LOOK_AGAIN())
    raise Suspend(causes.FORERUNNER_TOOK_EFFECT(step=step, operation=other.id))


def _hand_key_back(call: Call, earlier: Operation) -> None:
    """Give the business key back to the operation that turned out to have the effect.

    The step then shares that one's result, as with any key that is held.
    """
    own_id = call.operation.id

    def release(run: LoadedRun) -> None:
        if (own := run.operation(own_id)).row.state == OperationState.PENDING:
            ledger.void_approval(run, own, withdrawals.ALREADY_SENT)
            ledger.change(run, own, held_key=None)

    def take() -> None:
        with locked(earlier.run_id) as run:
            ledger.settle(run, run.operation(earlier.id))

    call.lease.commit(release)
    call.lease.read(take)


def _answer(call: Call, spec: StepSpec | None, operation: LoadedOperation) -> list[Found] | Absent:
    """What the lookup says of the operation. An empty list means that it cannot tell.

    Every attempt in doubt carried the last attempt's key. But a restore may have lost attempts with
    later keys, so an absence that would allow a repeat must then hold for each of those too.
    """
    if spec is None or operation.payload.is_erased:
        return []
    numbers = [operation.attempts[-1].key_number]
    is_restored = any(one.presumed == Presumed.RESTORE for one in operation.attempts)
    allows_repeat = operation.row.state != OperationState.UNKNOWN or _would_absence_count(operation)
    if spec.provider_key and is_restored and allows_repeat:
        numbers += range(numbers[0] + 1, recovery.MAX_KEYS)
    call.lease.flush()
    for number in numbers:
        if not isinstance(answer := _answer_for_key(call, spec, operation, number), Absent):
            return answer
    return Absent()


def _answer_for_key(
    call: Call, spec: StepSpec, operation: LoadedOperation, key_number: int
) -> list[Found] | Absent:
    """Ask the lookup about one idempotency key. An empty list means that it cannot tell."""
    if spec.lookup is None:
        return []
    row, source = operation.row, f"lookup= of {spec.types.task}"
    past = (PastAttempt(str(one.result), one.error_type) for one in operation.attempts)
    current = replace(
        call.current(row.attempt_count),
        run_id=row.run_id,
        step=row.step_name,
        operation_id=row.id,
        key_number=key_number,
        past_attempts=tuple(past),
        deadline=time.monotonic() + spec.timeout,
    )
    try:
        with context.inside(current):
            answer: Any = spec.ask(spec.lookup, operation.payload.arguments)
    except Exception as error:
        option_errors.report(call.lease.run_id, source, error)
        return []
    if isinstance(answer, Absent):
        return answer
    answers = list(answer) if isinstance(answer, list | tuple) else [answer]
    if answer is None or all(isinstance(one, Found) for one in answers):
        return [] if answer is None else answers
    finding = f"{source} must answer Found, a list of those, Absent() or None"
    option_errors.report_finding(call.lease.run_id, finding)
    return []


# Being told by the provider


def observe(idempotency_key: str | UUID, found: Found) -> Operation | None:
    if not isinstance(found, Found):
        raise InvalidValue(f"observe() was given a {type(found).__name__}. Give Found(ref).")
    try:
        operation = Operation.with_key(UUID(str(idempotency_key))).get()
    except (ValueError, Operation.DoesNotExist):
        return None
    was_unknown = operation.state == OperationState.UNKNOWN
    effects = [effect_of(found, operation.run_id)]
    run, operation = _add_effects(operation, effects, Observation.OUTSIDE)
    wakeups.announce(run)
    if was_unknown:  # After the commit, since the pauses are never locked after a run.
        db.on_commit(partial(outages.note_answer, operation.channel))
    return operation


def effect_of(found: Found, run_id: UUID | None = None) -> Effect:
    """The effect that was found. It is recorded even if its result cannot be stored."""
    result_json = None
    with suppress(InvalidValue):
        result_json = codec.dumps(codec.encode(found.result), run=run_id)
    return Effect(storable(str(found.ref).strip(), MAX_REF), result_json)


def _record_found(call: Call, operation: Operation, answer: list[Found]) -> None:
    """Record what a lookup found. Evidence needs no lease, and may be about another run's call."""
    effects = [effect_of(found, operation.run_id) for found in answer]
    call.lease.read(partial(_add_effects, operation, effects, Observation.LOOKUP))
    call.lease.read(partial(outages.note_answer, operation.channel))
    call.lease.reload()


def _add_effects(row: Operation, effects: Sequence[Effect], source: str) -> tuple[Run, Operation]:
    """Record those effects that this source has not reported before, and wake the run."""
    with locked(row.run_id) as run:
        operation = run.operation(row.id)
        before = operation.standing
        for effect in effects:
            if effect.ref not in operation.refs_from(source):
                ledger.add_effect(run, operation, effect, source, operation.row.attempt_count)
                facts = {"source": source, "effect": effect.ref}
                receipts.append(run, ReceiptKind.OBSERVATION, operation.row, **facts)
        if operation.row.state == OperationState.PENDING:
            ledger.void_approval(run, operation, withdrawals.ALREADY_SENT)
        ledger.settle(run, operation)
        if operation.standing != before:
            transitions.wake(run)
    return run.row, operation.row
