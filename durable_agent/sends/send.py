"""A paid call or a send, through its seven stages.

1. Persist the operation with its payload.   `persist`
2. Score it.                                 `gate.AtGate.score`
3. Open a review.                            `gate.reviewed` asks for it, and `_obey` opens it.
4. A person approves.                        `approvals.approve`, while the run waits.
5. Pass the gate.                            `gate.CHECKS`
6. Commit the attempt, and then call.        `commit_attempt` and `call_provider`
7. Attest what came of it.                   `attest`

Stages 2 and 3 are prompted by the gate, which objects to a send that has no approval.

The operation's stored state decides each move. So a worker can die at any line, or the run can wait
for days, and the next pass comes through `perform` again and goes on from the right place.
"""

import time
from functools import partial

from celery.exceptions import Retry

from durable_agent import codec
from durable_agent.celery.execution import Execution, cause_of, countdown_of
from durable_agent.codec import Tree
from durable_agent.codec.types import Arguments
from durable_agent.errors import InvalidValue, LeaseLost, NotSent
from durable_agent.models import Attempt
from durable_agent.rules import causes, recovery
from durable_agent.rules.causes import Stop
from durable_agent.rules.failures import Failure, outcome_of
from durable_agent.rules.http import retry_after
from durable_agent.rules.outages import says_away
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.recovery import Move
from durable_agent.rules.states import Kind, OperationState, Outcome, StepState
from durable_agent.sends import (
    approvals,
    gate,
    ledger,
    limits,
    lookups,
    outages,
    results,
    spending,
)
from durable_agent.sends.ledger import Report, Terms
from durable_agent.sends.persisting import persist
from durable_agent.steps import streaming
from durable_agent.steps.call import Call, Suspend
from durable_agent.store import identifiers, transitions
from durable_agent.store.loaded import LoadedRun

_CALLS = (Move.CALL, Move.CALL_UNDER_KEY)


def perform(call: Call) -> Tree:
    """Returns the step's result. Raises `Suspend` if the run must wait, or `StepFailed`."""
    persist(call)
    if call.operation.row.state == OperationState.DONE:
        return results.reuse(call)
    # First, since a copy of the production database must not even ask the provider's lookup.
    if stop := gate.signing_key_is_trusted(gate.AtGate(call)):
        raise Suspend(stop)
    key = _provider_key(call)
    lookups.ask_before_calling(call)
    while (move := _next_move(call, key)) in _CALLS:
        arguments = _arguments(call)
        if objection := gate.check(send := gate.AtGate(call, key)):
            _obey(call, objection)
            continue
        with limits.slot(call, lambda: call.operation.payload.arguments):
            terms = _terms(send, relies_on_key=move == Move.CALL_UNDER_KEY)
            return call_provider(call, commit_attempt(call, send, terms), terms, arguments)
    if move == Move.REUSE:
        return results.reuse(call)
    raise _give_up(call)


def review_only(call: Call) -> Tree:
    """A workflow's `approval()`: stages 1 to 4, with nothing to send."""
    persist(call)
    while (operation := call.operation).row.state == OperationState.PENDING:
        if objection := gate.reviewed(gate.AtGate(call)):
            _obey(call, objection)
            continue
        content = operation.payload.arguments["content"]
        call.mark_completed(codec.dumps(content, run=call.lease.run_id))
        call.save(
            lambda run: ledger.change(run, run.operation(operation.id), state=OperationState.DONE)
        )
        return content
    raise call.store_failure(operation.failure)


def _obey(call: Call, objection: gate.Objection) -> None:
    """Do what the gate asks for. Returns if the operation needs another look."""
    lease, operation_id = call.lease, call.operation.id
    match objection:
        case Stop():
            raise Suspend(objection)
        case gate.NeedsReview(request, because):
            replacing = call.operation.approval
            lease.commit(partial(approvals.ask, operation_id, request, replacing, because))
            if not request.expires_at_once:
                raise Suspend(request.wait(call.operation.row))
            # It has expired already. Closing it needs its id, which only a reload gives.
            lease.reload()
        case gate.ReviewExpired():
            lease.commit(partial(approvals.expire, operation_id))
        case gate.NoLongerWanted(stale):
            lease.commit(partial(approvals.withdraw, operation_id, stale))


def commit_attempt(call: Call, send: gate.AtGate, terms: Terms) -> Attempt:
    """Stage 6. From this commit on, the call counts as made until something shows otherwise.

    The gate is checked once more as part of the decision, so all that it reads is fenced: a pause,
    a cancel or an edit that commits first stops the attempt. The user's functions are not asked
    again, since `send` has kept their answers.
    """

    def decide(run: LoadedRun) -> Attempt | Stop:
        if not send.is_unchanged_in(run):
            return causes.LOOK_AGAIN()
        seconds = send.spec.seconds_to_land
        if terms.relies_on_key and not send.operation.facts(terms.key, seconds).key_covers:
            return causes.LOOK_AGAIN()
        if send.is_in_an_outage:
            run.require_lock()  # Without the lock, every worker could take the same turn to probe.
        if objection := gate.check(send):
            return objection if isinstance(objection, Stop) else causes.LOOK_AGAIN()
        if call.spec.kind == Kind.PAID:
            spending.open_call(run)
        attempt = ledger.begin_attempt(run, send.operation, terms, send.clearance())
        run.save_step(call.step, state=StepState.RUNNING, attempts=attempt.number)
        return attempt

    call.retries = len(call.operation.tries)
    if isinstance(attempt := call.lease.commit(decide), Stop):
        raise Suspend(attempt)
    call.step.attempts = attempt.number
    return attempt


def call_provider(call: Call, attempt: Attempt, terms: Terms, arguments: Arguments) -> Tree:
    """Run the task's body, and store what came of it before any handler hears of that."""
    current = call.current(attempt.number)
    current.deadline = time.monotonic() + call.lease.clock.seconds_until(attempt.deadline)
    current.key_number = attempt.key_number
    call.tidy_connections()
    with Execution(call, current, *arguments) as execution:
        try:
            if not current.remaining:
                raise NotSent("The deadline passed before the call was made.")
            with streaming.around_body(call, current):
                value = execution.run()
        except Exception as error:
            raise _after_error(call, attempt, terms, execution, error) from None
        report = results.report_success(call, attempt, value)
        dispute = attest(call, attempt, terms, execution, report)
        if report.failure:
            stop = causes.UNUSABLE_RESULT(step=call.step.name, finding=report.failure.message)
            raise Suspend(stop.until_changed(call.operation.row))
        execution.succeeded(value)
    if dispute or call.step.result_json is None:
        return results.reuse(call)
    return codec.loads(call.step.result_json)


def attest(call: Call, attempt: Attempt, terms: Terms, execution: Execution, report: Report) -> str:
    """Stage 7: the evidence, its receipt, the cost and the checkpoint, in one commit.

    Evidence needs no lease, because a worker that was given up for dead still knows what it saw.
    A success shares the commit of whatever follows it, such as the run's end, unless the user's
    code comes first. Returns the operation's dispute, if it now has one.
    """
    lease, step, cost = call.lease, call.step, execution.current.cost
    step.seconds = execution.seconds
    if report.failure:
        step.error_json = report.failure.dumps()
    stored, end_text = step.snapshot(), streaming.after_attempt(call, execution.current)

    def decide(run: LoadedRun) -> str:
        operation = run.operation(attempt.operation_id)
        before = operation.standing
        if ledger.record_outcome(run, operation, attempt.number, report):
            if step.kind == Kind.PAID:
                spending.close_call(run, report.outcome, cost)
            spending.charge(run, step.position, attempt.number, cost)
            if report.effect and run.row.restored_at and lookups.has_caught_up(call, operation):
                run.change(run.row, restored_at=None)
        identifiers.add_provider_ids(run, operation.id, execution.current.provider_ids)
        if lease.holds(run):
            run.save_step(stored)
            if end_text:
                end_text(run)
        elif operation.standing != before:
            transitions.wake(run)
        return operation.row.dispute

    if step.state == StepState.COMPLETED and not terms.is_probe:
        return lease.commit_later(decide, is_evidence=True)
    tell_breaker = partial(outages.note, call.operation.row.channel, report.outcome, terms.is_probe)
    try:
        dispute = lease.commit(decide, is_evidence=True)
    # The sweeper took the run, as after a timeout. The breaker must still hear of the outcome.
    except LeaseLost:
        lease.read(tell_breaker)
        raise
    lease.read(tell_breaker)
    lease.run.forget_pauses()
    return dispute


def _after_error(
    call: Call, attempt: Attempt, terms: Terms, execution: Execution, error: Exception
) -> BaseException:
    """Attest the error. Returns what stops the run: a retry's wait, a block or a failure."""
    cause = cause_of(error)
    failure = Failure.of(cause)
    outcome = outcome_of(cause, results.classifier(call), call.spec.kind)
    is_outage = execution.has_begun and (outcome == Outcome.NOT_SENT or says_away(cause))
    attest(call, attempt, terms, execution, Report(outcome, failure=failure, is_outage=is_outage))
    lookups.ask_if_unknown(call)
    move, operation = _next_move(call, terms.key), call.operation
    delay = 0.0 if move == Move.REUSE else None
    if move in _CALLS and not execution.is_out_of_retries:
        retries = call.spec.retries
        is_away = partial(outages.is_away, operation.row.channel)
        # If the breaker has tripped, the call goes straight back to the gate. The breaker holds it
        # there, and sets the pace for all such calls.
        will_be_held = is_outage and retries.patience and retries.deadline is None
        exactly = 0.0 if will_be_held and call.lease.read(is_away) else None
        delay = retries.wait(
            len(operation.tries),
            elapsed=operation.elapsed,
            at_least=retry_after(cause),
            exactly=countdown_of(error) if isinstance(error, Retry) else exactly,
        )
    if delay is not None:
        execution.will_retry(error)
        return call.retry_after(delay, failure)
    stop = _give_up(call)
    execution.failed(cause)
    return stop


def _give_up(call: Call) -> BaseException:
    """No further attempt is made. The step fails if no effect is in doubt, and otherwise blocks."""
    operation = call.operation
    if operation.row.dispute:
        return Suspend(ledger.dispute_stop(call.step.name, operation.row))
    if operation.row.state in (OperationState.UNKNOWN, OperationState.IN_FLIGHT):
        return Suspend(lookups.unknown_stop(call, operation))
    return call.store_failure(operation.failure)


def _next_move(call: Call, key: ProviderKey | None) -> Move:
    """Whether to call, to reuse a result or to stop, by the table in `rules.recovery`."""
    spec, operation = call.spec, lookups.admit_doubt(call)
    row = operation.row
    if row.state == OperationState.UNKNOWN and row.key_hash and not row.held_key:
        return Move.STOP  # Another run has taken its business key.
    facts = operation.facts(key, spec.seconds_to_land)
    return recovery.next_move(facts, spec.retries, spec.repeat_unknown)


def _arguments(call: Call) -> Arguments:
    """The body's arguments. They come from the stored payload, which was hashed and approved."""
    operation = call.operation
    payload = operation.payload.arguments
    if not operation.is_new and operation.payload.hash_of(payload) != operation.row.payload_hash:
        raise Suspend(causes.PAYLOAD_CHANGED(step=call.step.name))
    try:
        return call.spec.types.exactly(payload)
    except InvalidValue as error:
        if operation.row.state == OperationState.UNKNOWN:
            raise _give_up(call) from None
        call.fail(error)


def _provider_key(call: Call) -> ProviderKey | None:
    if not callable(key := call.spec.provider_key):
        return key
    operation = call.operation
    with call.asking("provider_key", operation.row.attempt_count + 1):
        given = call.spec.ask(key, operation.payload.arguments)
        if given is None or isinstance(given, ProviderKey):
            return given
        raise InvalidValue(f"It gave a {type(given).__name__}. Give a ProviderKey or None.")


def _terms(send: gate.AtGate, *, relies_on_key: bool) -> Terms:
    spec, key = send.spec, send.key
    recoverable = bool(key or spec.lookup or spec.repeat_unknown)
    is_probe = send.is_in_an_outage
    is_risky = is_probe and send.stake != recovery.Stake.NOTHING
    return Terms(spec.timeout, spec.settle, recoverable, key, relies_on_key, is_probe, is_risky)
