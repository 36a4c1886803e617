"""Learning from the provider what became of a call: by asking it, or by being told."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import UUID

from durable_agent import codec
from durable_agent.engine import context, option_errors, outages, wakeups
from durable_agent.engine.call import Call, Suspend
from durable_agent.engine.context import PastAttempt
from durable_agent.engine.patience import patiently
from durable_agent.engine.spec import StepSpec, find_spec
from durable_agent.errors import InvalidValue
from durable_agent.models import Observation, Operation
from durable_agent.rules import holds, recovery
from durable_agent.rules.policies import Absent, Found
from durable_agent.rules.states import Hold, OperationState, Presumed
from durable_agent.store import attempts, forerunners, observations
from durable_agent.store.observations import Effect
from durable_agent.store.operations import Snapshot
from durable_agent.text import storable

MAX_REF = 500


def ask(call: Call, seen: Snapshot) -> Snapshot:
    """If the operation is unknown, ask its lookup and record the answer."""
    operation = seen.operation
    if not call.spec.lookup or operation.state != OperationState.UNKNOWN or operation.dispute:
        return seen
    answer = _answer(call, call.spec, seen)
    if isinstance(answer, Absent):
        patiently(lambda: observations.absent(seen))
    elif answer:
        _record(operation, answer)
    return call.look()


def ask_before_calling(call: Call, seen: Snapshot) -> Snapshot:
    """Ask about every attempt at this work that was ever in doubt, even if it was cleared since.

    A provider may apply a call long after it had no trace of it, and a repeat may come days after
    the answer that allowed it. If the lookup cannot tell any more, a person's word stands, but the
    lookup's own earlier word does not.
    """
    is_asked_now, seen = seen.operation.state == OperationState.UNKNOWN, ask(call, seen)
    if not call.spec.lookup or seen.operation.state != OperationState.PENDING:
        return seen
    for earlier in patiently(lambda: forerunners.of(seen, is_revised=call.predecessors > 0)):
        _ask_about_forerunner(call, seen, earlier)
    if is_asked_now or not seen.was_in_doubt:
        return seen
    answer = _answer(call, call.spec, seen)
    if isinstance(answer, Absent):
        return seen
    if answer:
        _record(seen.operation, answer)
    elif patiently(lambda: observations.is_absent_by_lookup(seen.operation)):
        patiently(lambda: attempts.presume(call.lease, seen, Presumed.RECHECK, 0))
    return call.look()


def _ask_about_forerunner(call: Call, seen: Snapshot, earlier: Snapshot) -> None:
    """Return if that earlier operation leaves room for this one. Otherwise raise `Suspend`."""
    own, other, step = seen.operation, earlier.operation, call.step.name
    if other.state != OperationState.DONE:
        answer = _answer(call, find_spec(other.task), earlier)
        if isinstance(answer, Absent):
            return
        if not answer:
            if patiently(lambda: forerunners.is_cleared_by_person(own, earlier)):
                return
            raise Suspend(holds.forerunner_in_doubt(step, other.id))
        _record(other, answer)
    if patiently(lambda: forerunners.is_repeat_wanted(own, other)):
        return
    if own.key_hash and own.key_hash == other.key_hash:
        patiently(lambda: forerunners.hand_key_back(call.lease, own, other))
        raise Suspend(holds.look_again())
    raise Suspend(holds.forerunner_took_effect(step, other.id))


def hold(call: Call, seen: Snapshot) -> Hold:
    """How an operation that stays unknown waits."""
    again = recovery.ask_again_in(seen.open_attempts, seen.now) if call.spec.lookup else None
    return holds.unknown_outcome(call.step.name, ask_again_in=again)


def observe(idempotency_key: str | UUID, found: Found) -> Operation | None:
    if not isinstance(found, Found):
        raise InvalidValue(f"observe() was given a {type(found).__name__}. Give Found(ref).")
    try:
        operation = Operation.with_key(UUID(str(idempotency_key))).get()
    except (ValueError, Operation.DoesNotExist):
        return None
    was_unknown = operation.state == OperationState.UNKNOWN
    effect = effect_of(found, operation.run_id)
    run, operation = observations.found(operation, [effect], Observation.OUTSIDE)
    wakeups.announce(run)
    if was_unknown:
        outages.note_recovery(operation.channel)
    return operation


def effect_of(found: Found, run_id: UUID | None = None) -> Effect:
    """The effect counts even if its result cannot be stored."""
    result_json = None
    with suppress(InvalidValue):
        result_json = codec.dumps(codec.encode(found.result), run=run_id)
    return Effect(storable(str(found.ref).strip(), MAX_REF), result_json)


def _record(operation: Operation, answer: list[Found]) -> None:
    effects = [effect_of(found, operation.run_id) for found in answer]
    patiently(lambda: observations.found(operation, effects, Observation.LOOKUP))
    outages.note_recovery(operation.channel)


def _answer(call: Call, spec: StepSpec | None, seen: Snapshot) -> list[Found] | Absent:
    """What the lookup says of the operation in `seen`. An empty list means that it cannot tell.

    Every attempt in doubt carried the last attempt's key. But a restore may have lost attempts with
    later keys, so an absence that would allow a repeat must then hold for each of those too.
    """
    if spec is None or seen.payload.is_erased:
        return []
    numbers = [seen.attempts[-1].key_number]
    is_restored = any(one.presumed == Presumed.RESTORE for one in seen.attempts)
    is_decisive = seen.operation.state != OperationState.UNKNOWN
    if (
        spec.provider_key
        and is_restored
        and (is_decisive or observations.would_absence_count(seen))
    ):
        numbers += range(numbers[0] + 1, recovery.MAX_KEYS)
    for number in numbers:
        if not isinstance(answer := _answer_for_key(call, spec, seen, number), Absent):
            return answer
    return Absent()


def _answer_for_key(
    call: Call, spec: StepSpec, seen: Snapshot, key_number: int
) -> list[Found] | Absent:
    """An error, None and an empty list all prove nothing."""
    if spec.lookup is None:
        return []
    operation, source = seen.operation, f"lookup= of {spec.types.task}"
    current = replace(
        call.current(operation.attempt_count),
        run_id=operation.run_id,
        step=operation.step_name,
        operation_id=operation.id,
        key_number=key_number,
        past_attempts=tuple(PastAttempt(str(one.result), one.error_type) for one in seen.attempts),
        deadline=time.monotonic() + spec.timeout,
    )
    try:
        with context.inside(current):
            answer: Any = spec.ask(spec.lookup, seen.payload.arguments)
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
