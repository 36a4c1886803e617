"""From an effect that is done to its step's result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.engine import option_errors
from durable_agent.engine.call import Call, Suspend
from durable_agent.engine.lookups import effect_of
from durable_agent.engine.patience import patiently
from durable_agent.errors import InvalidValue
from durable_agent.models import Attempt, Operation
from durable_agent.rules import holds
from durable_agent.rules.failures import Failure
from durable_agent.rules.policies import Found
from durable_agent.rules.states import Hold, Outcome
from durable_agent.store import observations
from durable_agent.store.attempt_rows import Report
from durable_agent.store.observations import Effect
from durable_agent.store.operations import Snapshot


def report_success(call: Call, attempt: Attempt, value: Any) -> Report:
    """Also completes the step, if the result is fit. The effect is done, so nothing here raises."""
    effect = _name_effect(call, attempt, value)
    try:
        result, result_json = _conform(call, value, call.spec.types.conform)
    except Exception as error:
        with suppress(Exception):  # Kept, so that mending the annotation is enough.
            kept = codec.dumps(codec.encode(value), run=call.lease.run_id)
            effect = replace(effect, result_json=kept)
        return Report(Outcome.SUCCESS, effect, Failure.of(error))
    if is_meant := _is_meant(call, result):
        call.mark_completed(result_json)
    return Report(Outcome.SUCCESS, replace(effect, result_json=result_json), is_wrong=not is_meant)


def reuse(call: Call, seen: Snapshot) -> Tree:
    """Take the result that a late worker, a lookup, a person or another run has supplied."""
    operation, stored = seen.operation, seen.payload.result_json
    stop_if_disputed(call.step.name, operation)
    try:
        if stored is None and not operation.accepted_effects:
            raise InvalidValue(str(seen.payload.error or "It could not be stored."))
        tree = codec.loads(stored or "null")
        if tree is None and call.step.needs_result and not call.spec.types.may_return_none():
            raise InvalidValue(
                "The evidence of it came with no result, and the next step needs one."
            )
        result, result_json = _conform(call, tree, call.spec.types.conform_stored)
    except InvalidValue as error:
        raise awaiting(holds.unusable_result(call.step.name, str(error)), operation) from None
    if not operation.accepted_effects and not _is_meant(call, result):
        disputed = patiently(lambda: observations.dispute_outcome(operation.id, operation.run_id))
        stop_if_disputed(call.step.name, disputed)
    call.mark_completed(result_json)
    call.save()
    return result


def stop_if_disputed(step: str, operation: Operation) -> None:
    if operation.dispute:
        raise awaiting(holds.disputed(step, operation.dispute), operation)


def awaiting(hold: Hold, operation: Operation) -> Suspend:
    return Suspend(replace(hold, awaits=(operation.id, operation.revision)))


def _name_effect(call: Call, attempt: Attempt, value: Any) -> Effect:
    """The provider's id for the effect or, if `ref=` gives none, one that stands in for it."""
    try:
        if call.spec.ref and (ref := call.spec.ref(value)) is not None:
            return Effect(effect_of(Found(ref)).ref)
    except Exception as error:
        option_errors.report(call.lease.run_id, f"ref= of {call.step.task}", error)
    # Under one provider key, every success is the same effect.
    under_key = attempt.key_expires_at and attempt.settles_at <= attempt.key_expires_at
    which = f"key:{attempt.key_scope}" if under_key else f"attempt:{attempt.number}"
    return Effect(f"unnamed:{attempt.operation_id}:{which}", is_stand_in=True)


def _conform(call: Call, value: Any, conform: Callable[[Any], Tree]) -> tuple[Tree, str]:
    """No result always fits: whoever reports an effect may not know it."""
    result = None if value is None else conform(value)
    return result, codec.dumps(result, f"The result of {call.step.task}", run=call.lease.run_id)


def _is_meant(call: Call, result: Tree) -> bool:
    try:
        return not call.spec.outcome or bool(call.spec.outcome(call.spec.types.result(result)))
    except Exception as error:
        option_errors.report(call.lease.run_id, f"outcome= of {call.step.task}", error)
        return False
