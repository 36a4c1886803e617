"""Steps outside the ledger: a `StepTask`, or a plain Celery task in a durable chain."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery.exceptions import Retry

from durable_agent import codec
from durable_agent.celery.execution import Execution, cause_of, countdown_of
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue
from durable_agent.models import Step
from durable_agent.rules import causes, failures
from durable_agent.rules.failures import Failure
from durable_agent.rules.http import retry_after
from durable_agent.rules.outages import says_away
from durable_agent.rules.states import Kind, StepState
from durable_agent.sends import limits, spending
from durable_agent.steps.call import Call, Suspend
from durable_agent.store.loaded import LoadedRun


def perform(call: Call) -> Tree:
    """Run the step's body and return its result. Raises `Suspend` for a retry, or `StepFailed`."""
    step, spec, node = call.step, call.spec, call.node
    if step.state == StepState.RUNNING:
        raise Suspend(causes.INTERRUPTED(step=step.name))
    trees = codec.loads(step.retry_call_json) if step.retry_call_json else None
    try:
        args, kwargs = spec.types.arguments(*(trees or (node.args, node.kwargs)))
    except InvalidValue as error:
        call.fail(error)
    with limits.slot(call, lambda: spec.types.payload(node.args, node.kwargs)):
        return _execute(call, args, kwargs)


def _execute(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    step, spec = call.step, call.spec
    step.attempts += 1
    call.retries = step.failures
    if spec.kind == Kind.PLAIN:
        # Nothing says that it is safe to repeat, so a crash must leave a mark.
        step.state = StepState.RUNNING
        call.save()
    # A `StepTask` stores nothing before its body, so the run's crashes count as tries of this step.
    crashes = call.lease.crashes if spec.kind == Kind.STEP and call.is_first_since_claim else 0
    step.attempts += crashes
    call.lease.confirm()
    call.tidy_connections(keep_for=1.0)
    with Execution(call, call.current(step.attempts), args, kwargs) as execution:
        try:
            if spec.atomic:
                with call.lease.in_callers_transaction(for_a_body=True):
                    value, result = _run(call, execution)
                    call.save(_charge(call, execution))
            else:
                value, result = _run(call, execution)
        except Exception as error:
            if not (spec.atomic and step.state == StepState.COMPLETED and _is_stored(call)):
                raise _after_error(call, execution, error) from None
        if not spec.atomic:
            call.save(_charge(call, execution))
        execution.succeeded(value)
    return result


def _run(call: Call, execution: Execution) -> tuple[object, Tree]:
    value = execution.run()
    result = call.spec.types.conform(value)
    what = f"The result of {call.step.task}"
    call.mark_completed(codec.dumps(result, what, run=call.lease.run_id))
    call.step.seconds = execution.seconds
    return value, result


def _charge(call: Call, execution: Execution) -> Callable[[LoadedRun], None] | None:
    """A decision that stores what the body reported with `spend()`, if it reported anything."""
    step, cost = call.step, execution.current.cost
    if cost is None:
        return None
    return partial(spending.charge, position=step.position, attempt=step.attempts, cost=cost)


def _is_stored(call: Call) -> bool:
    """Whether an atomic step has committed, although it raised.

    That happens if the database's answer is lost, or an `on_commit` hook raises.
    """
    call.lease.reload()  # The run's lock makes this wait for a commit that is still on its way.
    row = Step.objects.filter(run=call.step.run_id, position=call.step.position)
    return call.lease.read(row.filter(state=StepState.COMPLETED).exists)


def _after_error(call: Call, execution: Execution, error: Exception) -> BaseException:
    """Store the error. Returns what stops the run: a wait for the next try, or a failure."""
    step, now = call.step, call.lease.run.now
    step.result_json, step.seconds = None, execution.seconds
    step.failures += 1
    step.failing_since = step.failing_since or now
    delay = None
    if isinstance(error, Retry):
        try:
            _keep_new_arguments(call, execution, error)
            delay = countdown_of(error)
        except InvalidValue as invalid:
            error = invalid
    elif call.spec.kind == Kind.STEP and failures.may_pass(error):
        retries, elapsed = call.spec.retries, (now - step.failing_since).total_seconds()
        step.outages += says_away(error)
        left = retries.tries_left(step.failures, outages=step.outages, elapsed=elapsed)
        if left > 0 and not execution.is_out_of_retries:
            asked = max(map(retry_after, (error, *failures.leaves(error))))
            delay = retries.wait(step.failures, elapsed=elapsed, at_least=asked)
    failure = Failure.of(cause_of(error))
    if delay is None:
        failed = call.store_failure(failure, _charge(call, execution))
        execution.failed(error)
        return failed
    step.state, step.error_json = StepState.PENDING, failure.dumps()
    call.save(_charge(call, execution))
    execution.will_retry(error)
    return call.retry_after(delay, failure)


def _keep_new_arguments(call: Call, execution: Execution, retry: Retry) -> None:
    """Store the arguments that the body gave to `retry()`, for the next try."""
    again = retry.sig
    if again and (tuple(again.args), again.kwargs) != (execution.args, execution.kwargs):
        what = f"The retry of {call.step.task}"
        kwargs = {name: codec.encode(value, what) for name, value in again.kwargs.items()}
        trees = [codec.encode(again.args, what), kwargs]
        call.step.retry_call_json = codec.dumps(trees, what, run=call.lease.run_id)
