"""Steps outside the ledger: a `StepTask`, or a plain Celery task in a durable chain."""

from typing import Any

from celery.exceptions import Retry

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.engine import limits
from durable_agent.engine.call import Call, Suspend
from durable_agent.engine.execution import Execution, cause_of, countdown_of
from durable_agent.engine.patience import patiently
from durable_agent.errors import InvalidValue
from durable_agent.rules import failures, holds
from durable_agent.rules.failures import Failure
from durable_agent.rules.http import retry_after
from durable_agent.rules.states import Kind, StepState
from durable_agent.store import db, leases, sharing, spending


def perform(call: Call) -> Tree:
    step, spec = call.step, call.spec
    if step.state == StepState.RUNNING:
        raise Suspend(holds.interrupted(step.name))
    trees = codec.loads(step.retry_call_json) if step.retry_call_json else None
    try:
        args, kwargs = spec.types.arguments(*(trees or (call.link.args, call.link.kwargs)))
    except InvalidValue as error:
        call.fail(error)
    with limits.slot(call, lambda: spec.types.payload(call.link.args, call.link.kwargs)):
        return _execute(call, args, kwargs)


def _execute(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    step, spec = call.step, call.spec
    step.attempts += 1
    call.retries = step.failures
    if spec.kind == Kind.PLAIN:
        # Nothing says that it is safe to repeat, so a crash must leave a mark.
        step.state = StepState.RUNNING
        call.save()
    crashes = call.lease.crashes if spec.kind == Kind.STEP and call.is_first_since_claim else 0
    step.attempts += crashes
    with Execution(call, call.current(step.attempts), args, kwargs) as execution:
        try:
            if spec.atomic:
                sharing.reclaim()
                with db.transaction(for_a_body=True):
                    value, result = _run(call, execution)
                    spending.checkpoint(call.lease, step, call.cost)
            else:
                value, result = _run(call, execution)
        except Exception as error:
            if not (spec.atomic and step.state == StepState.COMPLETED and _committed(call)):
                raise _after_error(call, execution, error) from None
        if not spec.atomic:
            call.save()
        execution.succeeded(value)
    return result


def _run(call: Call, execution: Execution) -> tuple[object, Tree]:
    value = execution.run()
    call.cost = execution.current.cost
    result = call.spec.types.conform(value)
    what = f"The result of {call.step.task}"
    call.mark_completed(codec.dumps(result, what, run=call.lease.run_id))
    call.step.seconds = execution.seconds
    return value, result


def _committed(call: Call) -> bool:
    """An error can follow a commit: its answer was lost, or an `on_commit` hook raised."""
    return patiently(lambda: leases.is_stored(call.lease, call.step.position))


def _after_error(call: Call, execution: Execution, error: Exception) -> BaseException:
    step = call.step
    now = patiently(lambda: leases.now(call.lease))
    step.result_json, step.seconds, call.cost = None, execution.seconds, execution.current.cost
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
        elapsed = (now - step.failing_since).total_seconds()
        if not execution.is_out_of_retries:
            retries = call.spec.retries
            asked = max(map(retry_after, (error, *failures.leaves(error))))
            delay = retries.delay(step.failures, elapsed=elapsed, at_least=asked)
    failure = Failure.of(cause_of(error))
    if delay is None:
        failed = call.store_failure(failure)
        execution.failed(error)
        return failed
    step.state, step.error_json = StepState.PENDING, failure.dumps()
    call.save()
    execution.will_retry(error)
    return Suspend(holds.retry(step.name, failure.name, delay))


def _keep_new_arguments(call: Call, execution: Execution, retry: Retry) -> None:
    again = retry.sig
    if again and (tuple(again.args), again.kwargs) != (execution.args, execution.kwargs):
        what = f"The retry of {call.step.task}"
        kwargs = {name: codec.encode(value, what) for name, value in again.kwargs.items()}
        trees = [codec.encode(again.args, what), kwargs]
        call.step.retry_call_json = codec.dumps(trees, what, run=call.lease.run_id)
