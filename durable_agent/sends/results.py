"""Turning the effect of a paid call or a send into its step's result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue
from durable_agent.models import Attempt, Operation
from durable_agent.rules import causes, mail
from durable_agent.rules.failures import Classifier, Failure
from durable_agent.rules.policies import Found
from durable_agent.rules.states import Kind, Outcome, Reason
from durable_agent.sends import ledger
from durable_agent.sends.ledger import Effect, Report
from durable_agent.sends.lookups import effect_of
from durable_agent.steps import option_errors
from durable_agent.steps.call import Call, Suspend
from durable_agent.store.loaded import locked


def report_success(call: Call, attempt: Attempt, value: Any) -> Report:
    """The report on a body that returned. It also completes the step, if the result is valid.

    The effect is done and must be recorded, so nothing here raises.
    """
    effect = _name_effect(call, attempt, value)
    try:
        result, result_json = _conform(call, value, call.spec.types.conform)
        refused = call.spec.kind == Kind.SEND and mail.refused_recipients(codec.decode(result))
    except Exception as error:
        # Store the value anyway, so that mending the annotation is enough to go on.
        with suppress(Exception):
            kept = codec.dumps(codec.encode(value), run=call.lease.run_id)
            effect = replace(effect, result_json=kept)
        return Report(Outcome.SUCCESS, effect, Failure.of(error))
    if is_meant := _is_meant(call, result):
        call.mark_completed(result_json)
    effect = Effect(effect.ref, result_json, effect.is_stand_in)
    return Report(Outcome.SUCCESS, effect, is_wrong=not is_meant, is_partial=bool(refused))


def reuse(call: Call) -> Tree:
    """Take the result that a late worker, a lookup, a person or another run has supplied."""
    call.lease.flush()
    operation, payload = call.operation.row, call.operation.payload
    stop_if_disputed(call.step.name, operation)
    try:
        if payload.result_json is None and not operation.accepted_effects:
            raise InvalidValue(str(payload.error or "It could not be stored."))
        tree = codec.loads(payload.result_json or "null")
        if tree is None and call.step.needs_result and not call.spec.types.may_return_none():
            raise InvalidValue(
                "The evidence of it came with no result, and the next step needs one."
            )
        result, result_json = _conform(call, tree, call.spec.types.conform_stored)
    except InvalidValue as error:
        stop = causes.UNUSABLE_RESULT(step=call.step.name, finding=str(error))
        raise Suspend(stop.until_changed(operation)) from None
    if not operation.accepted_effects and not _is_meant(call, result):
        disputed = call.lease.read(partial(_dispute_outcome, operation.id, operation.run_id))
        stop_if_disputed(call.step.name, disputed)
    call.mark_completed(result_json)
    call.save()
    return result


def stop_if_disputed(step: str, operation: Operation) -> None:
    if operation.dispute:
        raise Suspend(ledger.dispute_stop(step, operation))


def classifier(call: Call) -> Classifier | None:
    """The task's `errors=`. If that raises, it proves nothing about the call."""
    if (classify := call.spec.errors) is None:
        return None

    def classify_or_report(error: BaseException) -> object:
        try:
            return classify(error)
        except Exception as raised:
            option_errors.report(call.lease.run_id, f"errors= of {call.step.task}", raised)
            return None

    return classify_or_report


def _dispute_outcome(operation_id: UUID, run_id: UUID) -> Operation:
    """Mark a wrong outcome, under the lock of the operation's own run, which may be another."""
    with locked(run_id) as run:
        operation = run.operation(operation_id)
        if not operation.row.accepted_effects:
            ledger.settle(run, operation, dispute=Reason.WRONG_OUTCOME)
    return operation.row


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
    """Validate and encode a result. None passes, since a person may not know the result."""
    result = None if value is None else conform(value)
    return result, codec.dumps(result, f"The result of {call.step.task}", run=call.lease.run_id)


def _is_meant(call: Call, result: Tree) -> bool:
    try:
        return not call.spec.outcome or bool(call.spec.outcome(call.spec.types.result(result)))
    except Exception as error:
        option_errors.report(call.lease.run_id, f"outcome= of {call.step.task}", error)
        return False
