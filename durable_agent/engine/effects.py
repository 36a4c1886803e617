"""Steps in the ledger: a paid call or a send, from its stored payload to its receipt.

The operation's stored state decides each move, so a worker can die at any line and the next one
goes on from the right place.
"""

import time
from dataclasses import replace

from celery.exceptions import Retry

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.codec.types import Arguments
from durable_agent.engine import (
    context,
    flights,
    gate,
    intents,
    limits,
    lookups,
    option_errors,
    outages,
    outcomes,
    wakeups,
)
from durable_agent.engine.call import Call, Suspend
from durable_agent.engine.execution import Execution, cause_of, countdown_of
from durable_agent.engine.flights import Flight, terms_of
from durable_agent.engine.patience import patiently
from durable_agent.errors import InvalidValue, LeaseLost, NotSent
from durable_agent.evidence import keys
from durable_agent.models import Attempt, Operation
from durable_agent.rules import holds, recovery
from durable_agent.rules.failures import Classifier, Failure, outcome_of
from durable_agent.rules.gate import Clearance, key_hold
from durable_agent.rules.http import retry_after
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.recovery import Move
from durable_agent.rules.states import Hold, OperationState, Outcome, StepState
from durable_agent.store import attempts, shortcuts
from durable_agent.store.attempt_rows import Report, Terms
from durable_agent.store.operations import Snapshot

_CALLS = (Move.CALL, Move.CALL_UNDER_KEY)


def perform(call: Call) -> Tree:
    intent = None if call.step.operation_id else intents.of(call)
    if intent and (flight := flights.begin_at_once(call, intent)):
        return _fly(call, flight)
    seen = intents.operation_for(call, intent)
    if seen.operation.state == OperationState.DONE:
        return outcomes.reuse(call, seen)
    if hold := key_hold(seen.run.signing_key_id, keys.trusted()):
        raise Suspend(hold)
    key = _provider_key(call, seen)
    seen = lookups.ask_before_calling(call, intents.admit_doubt(call, seen))
    while (move := _next_move(call, seen, key)) in _CALLS:
        if not seen.is_payload_intact:
            raise Suspend(holds.payload_changed(call.step.name))
        try:
            arguments = call.spec.types.exactly(seen.payload.arguments)
        except InvalidValue as error:
            if seen.operation.state == OperationState.UNKNOWN:
                break
            call.fail(error)
        if clearance := gate.clear(call, seen):
            with limits.slot(call, seen.payload.arguments.copy):
                unknowns = sum(one.result == Outcome.UNKNOWN for one in seen.open_attempts)
                terms = terms_of(call.spec, key, unknowns, move == Move.CALL_UNDER_KEY)
                return _attempt(call, seen, clearance, terms, arguments)
        seen = intents.admit_doubt(call, call.look())
    if move == Move.REUSE:
        return outcomes.reuse(call, seen)
    raise _stop(call, seen)


def _provider_key(call: Call, seen: Snapshot) -> ProviderKey | None:
    key = call.spec.provider_key
    if not callable(key):
        return key
    current = call.current(seen.operation.attempt_count + 1)
    with context.inside(current), gate.holding_on_error(call, "provider_key"):
        given = call.spec.ask(key, seen.payload.arguments)
        if given is None or isinstance(given, ProviderKey):
            return given
        raise InvalidValue(f"It gave a {type(given).__name__}. Give a ProviderKey or None.")


def _next_move(call: Call, seen: Snapshot, key: ProviderKey | None) -> Move:
    spec, operation = call.spec, seen.operation
    if operation.state == OperationState.UNKNOWN and operation.key_hash and not operation.held_key:
        return Move.STOP  # Another run has taken its business key.
    facts = seen.facts(key, spec.timeout + spec.settle)
    return recovery.next_move(facts, spec.retries, spec.repeat_unknown)


def _attempt(
    call: Call, seen: Snapshot, clearance: Clearance, terms: Terms, arguments: Arguments
) -> Tree:
    deadline = time.monotonic() + terms.timeout
    attempt = patiently(lambda: attempts.begin(call.lease, call.step, seen, clearance, terms))
    if isinstance(attempt, Hold):
        raise Suspend(attempt)
    call.retries = len(seen.tries)
    return _fly(call, Flight(attempt, terms, arguments, deadline, seen.was_in_doubt))


def _fly(call: Call, flight: Flight) -> Tree:
    attempt, terms, arguments, deadline, was_in_doubt = flight
    current = call.current(attempt.number)
    current.deadline, current.key_number = deadline, attempt.key_number
    call.step.state = StepState.PENDING
    with Execution(call, current, *arguments) as execution:
        try:
            if not current.remaining:
                raise NotSent("The deadline passed before the call was made.")
            value = execution.run()
        except Exception as error:
            raise _after_error(call, attempt, terms, execution, error) from None
        report = outcomes.report_success(call, attempt, value)
        operation = _attest(call, attempt, execution, report)
        if was_in_doubt:
            outages.note_recovery(operation.channel)
        if report.failure:
            hold = holds.unusable_result(call.step.name, report.failure.message)
            raise outcomes.awaiting(hold, operation)
        execution.succeeded(value)
    outcomes.stop_if_disputed(call.step.name, operation)
    result_json = call.step.result_json
    return outcomes.reuse(call, call.look()) if result_json is None else codec.loads(result_json)


def _after_error(
    call: Call, attempt: Attempt, terms: Terms, execution: Execution, error: Exception
) -> BaseException:
    cause = cause_of(error)
    failure = Failure.of(cause)
    outcome = outcome_of(cause, _classifier(call), call.spec.kind)
    _attest(call, attempt, execution, Report(outcome, failure=failure))
    seen = lookups.ask(call, call.look())
    move = _next_move(call, seen, terms.key)
    delay = 0.0 if move == Move.REUSE else None
    if move in _CALLS and not execution.is_out_of_retries:
        delay = call.spec.retries.wait(
            len(seen.tries),
            elapsed=seen.elapsed,
            at_least=retry_after(cause),
            exactly=countdown_of(error) if isinstance(error, Retry) else None,
        )
    if delay is not None:
        execution.will_retry(error)
        return Suspend(holds.retry(call.step.name, failure.name, delay))
    stop = _stop(call, seen)
    execution.failed(cause)
    return stop


def _classifier(call: Call) -> Classifier | None:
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


def _attest(call: Call, attempt: Attempt, execution: Execution, report: Report) -> Operation:
    step = call.step
    step.seconds = execution.seconds
    step.error_json = report.failure.dumps() if report.failure else None
    report = replace(report, cost=execution.current.cost)
    if shortcuts.attest(call.lease, attempt, report, step):
        return attempt.operation
    # Only this process knows the outcome, so it keeps trying for as long as it lives.
    run, operation, ours = patiently(
        lambda: attempts.attest(call.lease, attempt, report, step), forever=True
    )
    if report.outcome == Outcome.UNKNOWN:
        outages.note_unknown(operation.channel)
    if not ours:
        wakeups.announce(run)
        raise LeaseLost
    return operation


def _stop(call: Call, seen: Snapshot) -> BaseException:
    """No further attempt: the step fails if no effect is in doubt, and otherwise blocks."""
    operation = seen.operation
    if operation.dispute:
        return outcomes.awaiting(holds.disputed(call.step.name, operation.dispute), operation)
    if operation.state in (OperationState.UNKNOWN, OperationState.IN_FLIGHT):
        return Suspend(lookups.hold(call, seen))
    return call.store_failure(seen.failure)
