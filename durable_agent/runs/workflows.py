"""Running a workflow's function. It starts from the top each time, and its steps are replayed."""

import asyncio
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections

from durable_agent import codec, db, hooks
from durable_agent.celery import routing
from durable_agent.celery.execution import Execution
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.models import Run, Step
from durable_agent.rules.failures import Failure, leaves
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.states import IN_LEDGER, Kind, RunState
from durable_agent.runs import children, set_orders, side_effects
from durable_agent.runs.replay import Replay, StepRequest
from durable_agent.steps import sentry
from durable_agent.steps.call import StepFailed, Suspend
from durable_agent.steps.spec import StepSpec
from durable_agent.store.leases import StartOver

# Their own execution, or that of a child run, has reported an error to Sentry.
_REPORT_THEMSELVES = (*IN_LEDGER, Kind.STEP, Kind.PLAIN, Kind.CHILDREN)


class _EngineError(BaseException):
    """Carries an error of the engine's own past the workflow's `except Exception`."""


_CONTROL_FLOW = (Suspend, StartOver, set_orders.Strayed)


class _PendingStep(asyncio.Task[Any]):
    """A step that async code has called. It remembers whether anyone has read how it ended."""

    _was_read = False

    def is_unseen(self) -> bool:
        return not (self._was_read or self.cancelled())

    def result(self) -> Any:
        self._was_read = True
        return super().result()

    def exception(self) -> BaseException | None:
        self._was_read = True
        return super().exception()

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            yield from super().__await__()
        return self.result()


class Flow:
    """One pass of a workflow's function. Its steps go through here, one at a time.

    A step that must wait raises through the function and ends the pass. The flow remembers that, so
    a function that catches it cannot take another step.
    """

    def __init__(self, replay: Replay, watch: side_effects.Watch, order: set_orders.Order) -> None:
        self.replay, self.watch, self.order = replay, watch, order
        self.reported: set[StepFailed] = set()
        self._stop: BaseException | None = None
        self._failures: dict[int, tuple[Exception, StepFailed]] = {}
        self._one_thread = threading.Lock()
        self._pending: list[_PendingStep] = []
        self._thread, self._connections = threading.get_ident(), connections.all()
        self._connection = db.connection()
        self._open_transactions = len(self._connection.atomic_blocks)

    @property
    def stop(self) -> BaseException | None:
        """What ends this pass, even if the function catches it.

        A wait comes before a refusal in a `finally` block, which a later pass meets again.
        """
        return self._stop or (self.watch.refused and self.watch.refused.suspend())

    @property
    def is_in_the_engine(self) -> bool:
        return self._one_thread.locked()

    def take(self, request: StepRequest, typed: Callable[[Tree], Any]) -> Any:
        """The step's result or, inside an event loop, a coroutine that gives it."""
        taken = self.take_in_turn(request, typed)
        return _result_of(taken) if isinstance(taken, asyncio.Task) else taken

    def take_in_turn(self, request: StepRequest, typed: Callable[[Tree], Any]) -> Any:
        """In an event loop, steps run in the order of their calls, whoever awaits them and when."""
        if not _is_in_event_loop():
            return self._take(request, typed)
        self._pending.append(_PendingStep(self._take_after(self._pending[-1:], request, typed)))
        return self._pending[-1]

    def start(self, plan: Plan, terms: Tree, begin: Callable[[], Run]) -> Any:
        """Start a run as a step. Awaiting it is optional, since `chain.delay()` gives no way to."""
        self.refuse_transactions("start()")
        request = children.request_start(plan, f"start:{plan.title}", begin, terms)
        started = self.take_in_turn(request, lambda run_id: Run.objects.get(pk=run_id))
        if not isinstance(started, Run):
            started.result_id = plan.nodes[-1].id
        return started

    async def finish(self) -> None:
        """Wait for the steps that an async function called and did not await before it ended."""
        if self._pending:
            await asyncio.wait(self._pending)
        # asyncio would only log an error that nobody has awaited.
        unseen = [task.exception() for task in self._pending if task.is_unseen()]
        if error := next(filter(None, unseen), None):
            raise error

    def failure_behind(self, error: BaseException | None) -> StepFailed | None:
        """The step whose error this is, or was raised `from`. `resume` goes on there."""
        for _ in range(20):
            if error is None or id(error) in self._failures:
                break
            if isinstance(error, BaseExceptionGroup) and error.__cause__ is None:
                return next(filter(None, map(self.failure_behind, leaves(error))), None)
            error = error.__cause__
        return self._failures.get(id(error), (None, None))[1]

    async def _take_after(
        self, before: list[_PendingStep], request: StepRequest, typed: Callable[[Tree], Any]
    ) -> Any:
        if before:
            await asyncio.wait(before)
        if threading.get_ident() == self._thread:
            return await sync_to_async(
                self._take_with_borrowed_connections, thread_sensitive=False
            )(request, typed)
        return await sync_to_async(self._take)(request, typed)

    def _take_with_borrowed_connections(
        self, request: StepRequest, typed: Callable[[Tree], Any]
    ) -> Any:
        """Take a step on another thread, with the connections of the worker's own.

        That one is blocked, because a plain function runs an event loop on it.
        """
        for connection in self._connections:
            connection.inc_thread_sharing()
            connections[connection.alias] = connection
        try:
            return self._take(request, typed)
        finally:
            for connection in self._connections:
                del connections[connection.alias]
                connection.dec_thread_sharing()

    def _take(self, request: StepRequest, typed: Callable[[Tree], Any]) -> Any:
        with self._one_thread, side_effects.watched_by(None):
            if self.stop:  # Someone caught even that, and went on.
                raise self.stop
            try:
                return self.order.restore(partial(typed, self._step(request)))
            except StepFailed as failed:
                # It is revived the first time too, so that a replay is alike.
                error = self.order.restore(failed.failure.revive)
                self._failures[id(error)] = error, failed
                has_a_body = request.spec and request.spec.kind in _REPORT_THEMSELVES
                if has_a_body and not isinstance(error, InvalidValue):  # Or it never began.
                    self.reported.add(failed)
            except BaseException as stop:
                self._stop = _EngineError(stop) if isinstance(stop, Exception) else stop
                raise self._stop from None
        raise error

    def _step(self, request: StepRequest) -> Tree:
        self.replay.may_close_connections &= not self.watch.has_queried
        # The function may have a transaction open on another database, in which the step writes.
        lease, callers = self.replay.lease, self.replay.lease.callers
        lease.callers = callers.with_open_blocks()
        try:
            result = self.order.step(request)
            lease.flush()  # The function goes on from here, and it is the user's code.
        except StepFailed:
            lease.flush()
            raise
        finally:
            lease.callers = callers
        return result

    def refuse_transactions(self, step: str) -> None:
        """Raise if the function has a transaction open, which a wait would roll back."""
        is_in_one = len(self._connection.atomic_blocks) > self._open_transactions
        if is_in_one and not self.is_in_the_engine:
            raise Unsupported(
                f"{step} was called inside transaction.atomic(), where a wait would roll its "
                "checkpoint back. Put the transaction in a StepTask with atomic=True."
            )


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _result_of(taken: asyncio.Task[Any]) -> Any:
    return await asyncio.shield(taken)


def perform(replay: Replay, spec: StepSpec, node: PlanNode) -> Tree:
    """Run the workflow's function once, and return its encoded result. Raises if it must wait."""
    is_new = replay.journal.last_node < replay.position
    run_function = partial(_run_function, replay, spec, node, is_new)
    order = set_orders.Order.stored_in(node, replay)
    search = set_orders.Search(replay, run_function)
    try:
        return run_function(order)
    except set_orders.Strayed:
        pass
    return run_function(search.find_order(order))


def _run_function(
    replay: Replay, spec: StepSpec, node: PlanNode, is_new: bool, order: set_orders.Order
) -> Tree:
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
        with execution:
            return _run(flow, execution, spec)
    except _EngineError as carrier:
        raise carrier.args[0] from None
    finally:
        replay.home = None
        if watch and watch.refused and is_real:
            hooks.active.on_side_effect(str(watch.refused))
            side_effects.report(str(watch.refused))


def _run(flow: Flow, execution: Execution, spec: StepSpec) -> Tree:
    try:
        value = flow.watch.run()
        result = spec.types.conform(value)
        codec.check_size(result, f"The result of {spec.types.task}")
    except BaseException as error:
        if flow.stop or not isinstance(error, Exception):
            raise flow.stop or error from None
        flow.order.expect_nothing_left()
        execution.current.flow = None
        behind = flow.failure_behind(error)
        if behind and type(error).__qualname__ == behind.failure.name:
            failed = behind
        else:
            failed = StepFailed(behind.step if behind else spec.types.task, Failure.of(error))
        is_news = failed.failure.ends == RunState.FAILED and failed not in flow.reported
        execution.failed(error, is_news=is_news)
        raise failed from None
    if flow.stop:
        raise flow.stop
    flow.order.expect_nothing_left()
    execution.current.flow = None
    execution.succeeded(value)
    return result
