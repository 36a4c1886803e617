"""Running a workflow's function. It starts from the top each time, and its steps are replayed.

`perform` runs the function. Each step that it calls comes to `Flow.take`, which runs the step on
the calling thread or, in an event loop, hands it to `branches.py`. `calls.py` explains what ends a
pass.
"""

import asyncio
import contextvars
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from durable_agent import codec, db, hooks
from durable_agent.celery import routing
from durable_agent.celery.execution import Execution
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.models import Run, Step
from durable_agent.rules.failures import Failure, leaves
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.states import RunState
from durable_agent.runs import children, set_orders, side_effects
from durable_agent.runs.branches import Branches
from durable_agent.runs.calls import Called, Calls, EngineError
from durable_agent.runs.replay import Replay, StepRequest
from durable_agent.steps import context, sentry
from durable_agent.steps.call import StepFailed, Suspend
from durable_agent.steps.spec import StepSpec
from durable_agent.steps.turns import Turn
from durable_agent.store.leases import StartOver

_CONTROL_FLOW = (Suspend, StartOver, set_orders.Strayed)

# The pass in which this thread last took a step, and whether that step had to wait.
_last_step: contextvars.ContextVar[tuple[Calls, bool] | None] = contextvars.ContextVar(
    "durable_agent.last_step", default=None
)


class Flow:
    """One pass of a workflow's function, which calls its steps through here.

    A step that must wait raises through the function and ends the pass. The flow remembers that, so
    a function that catches it cannot take another step.
    """

    def __init__(self, replay: Replay, watch: side_effects.Watch, order: set_orders.Order) -> None:
        self.replay, self.watch, self.order = replay, watch, order
        self.calls = Calls(replay, watch, order)
        self.turns = self.calls.turns
        #: How many events this pass has come to under each key, and the lock for counting them.
        self.emitted, self.emitting = Counter[str](), threading.Lock()
        self.event_names: set[str] = set()
        self._branches: dict[asyncio.AbstractEventLoop, Branches] = {}
        self._open_on_threads: set[Called] = set()
        self._connection = db.connection()
        self._open_transactions = len(self._connection.atomic_blocks)

    def take(
        self, request: StepRequest, typed: Callable[[Tree], Any], *, must_be_awaited: bool = True
    ) -> Any:
        """Take a step and return its result, which `typed` converts from its stored form.

        Inside an event loop, the step is queued and this returns a coroutine that gives the result.
        Python warns of a coroutine that nobody awaits, so a call that need not be awaited, such as
        `notify()`, gets a future instead.
        """
        called = Called(request, typed)
        if (branches := self._branches_here()) is None:
            return self._take_on_this_thread(called)
        pending = branches.add(called)
        return branches.result_of(called, pending) if must_be_awaited else pending

    def start(self, plan: Plan, terms: Tree, begin: Callable[[], Run]) -> Any:
        """Start a run as a step. Awaiting it is optional, since `chain.delay()` gives no way to."""
        self.refuse_transactions("start()")
        request = children.request_start(plan, f"start:{plan.title}", begin, terms)
        started = self.take(request, lambda pk: Run.objects.get(pk=pk), must_be_awaited=False)
        if not isinstance(started, Run):
            started.result_id = plan.nodes[-1].id
        return started

    async def finish(self, *, has_failed: bool) -> None:
        """Call it on the event loop when an async function ends, to wait for its open steps."""
        if branches := self._branches.get(asyncio.get_running_loop()):
            await branches.finish(has_failed=has_failed)

    def interrupt(self, error: BaseException) -> None:
        """Pass on a time limit or a revoke that struck the worker's thread as it awaited the loop.

        It is meant for the bodies that are running, so they are ended with it. The run then starts
        a new pass, which finds what they stored. If no body is running, the error stays the
        workflow's own.
        """
        if self.turns.interrupt(error) and isinstance(error, Exception):
            self.calls.halt(StartOver())
        for branches in list(self._branches.values()):
            branches.abandon_the_worker()

    def close(self) -> None:
        """Call it after the function. It returns once every step in flight is stored."""
        for branches in list(self._branches.values()):
            branches.close()
        self.calls.close()

    def failure_behind(self, error: BaseException | None) -> StepFailed | None:
        """The step that raised this error or its `__cause__`. A resume goes on at that step."""
        failures = self.calls.failures
        for _ in range(20):
            if error is None or id(error) in failures:
                break
            if isinstance(error, BaseExceptionGroup) and error.__cause__ is None:
                return next(filter(None, map(self.failure_behind, leaves(error))), None)
            error = error.__cause__
        return failures.get(id(error), (None, None))[1]

    def refuse_transactions(self, step: str) -> None:
        """Raise if the function has a transaction open, which a wait would roll back."""
        is_in_one = len(self._connection.atomic_blocks) > self._open_transactions
        if is_in_one and not self.turns.under_way:
            raise Unsupported(
                f"{step} was called inside transaction.atomic(), where a wait would roll its "
                "checkpoint back. Put the transaction in a StepTask with atomic=True."
            )

    def _branches_here(self) -> Branches | None:
        """The `Branches` of the event loop that is running on this thread, if one is."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return None
        if loop not in self._branches:
            for closed in [one for one in list(self._branches) if one.is_closed()]:
                self._branches.pop(closed, None)
            self._branches[loop] = Branches(self.calls)
        return self._branches[loop]

    def _take_on_this_thread(self, called: Called) -> Any:
        """Take a step for plain code, blocking until it has an outcome or must wait.

        A wait on the worker's thread ends the pass. Any other thread is a branch, whose wait lets
        the other branches go on.
        """
        calls, is_a_branch = self.calls, not self.calls.is_workers_thread()
        if is_a_branch and not calls.is_halted:
            calls.match(called, are_others_open=bool(self._open_on_threads))
        else:
            calls.latest_errors.clear()
        if (stop := calls.stop) and not (is_a_branch and self._may_pass_a_wait(called.request)):
            raise stop  # The pass is ending, but the function went on to another step.
        self._open_on_threads.add(called)
        try:
            if is_a_branch:
                calls.catch_up(called.request)
            calls.work_on(called, Turn(self.turns, runs_at_once=is_a_branch))
        finally:
            self._open_on_threads.remove(called)
        if is_a_branch:
            _last_step.set((calls, bool(called.wait)))
        if called.wait or not called.has_ended:
            calls.is_over |= not is_a_branch
            raise calls.stop or asyncio.CancelledError from None
        if called.error:
            raise called.error
        return called.value

    def _may_pass_a_wait(self, request: StepRequest) -> bool:
        """Whether this thread may take a step although another step is waiting.

        It may if it runs beside the branch that waits, but not if it follows from that branch. A
        function that ignores its threads' errors would otherwise go on as if the wait were over.
        """
        if (last := _last_step.get()) and last[0] is self.calls:
            return not last[1]
        return bool(context.branch.get() or request.name)


def perform(replay: Replay, spec: StepSpec, node: PlanNode) -> Tree:
    """Run the workflow's function once, and return its encoded result. Raises if it must wait."""
    is_new = replay.journal.last_node < replay.position
    run_function = partial(_run_function, replay, spec, node, is_new)
    order = set_orders.Order.stored_in(node, replay)
    search = set_orders.Search(replay, run_function)
    try:
        return run_function(order)
    except set_orders.Strayed:  # The run may be from 0.1.0, and have had its sets in another order.
        pass
    return run_function(search.find_order(order))


def _run_function(
    replay: Replay, spec: StepSpec, node: PlanNode, is_new: bool, order: set_orders.Order
) -> Tree:
    """Set up one execution of the function, with its request, context and `Flow`, and run it."""
    is_real = replay.is_real and not order.is_trial
    try:
        args, kwargs = order.restore(partial(spec.types.arguments, node.args, node.kwargs))
    except InvalidValue as error:
        raise StepFailed(node.task, Failure.of(error)) from None
    replay.version = node.options.get("version")
    call = replay.call(spec, node, Step(name=f"{replay.position}:{node.task}"))
    current = call.current(1)
    replay.parent_id = node.id
    replay.home = routing.route_of(node)
    watch = None
    try:
        execution = Execution(call, current, args, kwargs)
        execution.is_replay, execution.is_silent = not is_new, not is_real
        current.flow = flow = Flow(replay, watch := side_effects.Watch(execution), order)
        sentry.expect(*_CONTROL_FLOW)
        with execution, ExitStack() as surroundings:
            for around in hooks.around_workflows:
                surroundings.enter_context(around())
            return _run(flow, execution, spec)
    except EngineError as carrier:
        raise carrier.args[0] from None
    finally:
        replay.home = None
        if watch and watch.refused and is_real:
            hooks.active.on_side_effect(str(watch.refused))
            side_effects.report(str(watch.refused))


def _run(flow: Flow, execution: Execution, spec: StepSpec) -> Tree:
    """Call the function. Whatever it returns or raises, a recorded reason to stop comes first."""
    try:
        try:
            value = flow.watch.run()
        finally:
            flow.close()
        result = spec.types.conform(value)
        codec.check_size(result, f"The result of {spec.types.task}")
    except BaseException as error:
        if (stop := flow.calls.final_stop()) or not isinstance(error, Exception):
            raise stop or error from None
        flow.order.expect_nothing_left()
        execution.current.flow = None
        failed = _failure_of(flow, error, spec)
        is_news = failed.failure.ends == RunState.FAILED and failed not in flow.calls.reported
        execution.failed(error, is_news=is_news)
        raise failed from None
    if stop := flow.calls.final_stop():
        raise stop
    flow.order.expect_nothing_left()
    execution.current.flow = None
    execution.succeeded(value)
    return result


def _failure_of(flow: Flow, error: Exception, spec: StepSpec) -> StepFailed:
    """Blame the function's error on the step that caused it, or else on the workflow itself.

    Steps that failed uncaught in other branches are listed too, so that a resume tries them again.
    """
    behind = flow.failure_behind(error)
    if behind and type(error).__qualname__ == behind.failure.name:
        failed = behind
    else:
        failed = StepFailed(behind.step if behind else spec.types.task, Failure.of(error))
    failed.others = [
        one.step
        for one in flow.calls.uncaught_failures()
        if one.step != failed.step and one.failure.ends == RunState.FAILED and behind
    ]
    return failed
