"""One real execution of a task's body, with the request, signals and handlers Celery gives it."""

import asyncio
import inspect
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, Self

from asgiref.sync import async_to_sync
from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery.app import pop_current_task, push_current_task
from celery.app.task import Context
from celery.exceptions import Retry

from durable_agent import codec, hooks, tenants
from durable_agent.celery import headers, private, requests
from durable_agent.celery.worker import this_worker
from durable_agent.errors import NotSent, Unsupported
from durable_agent.rules.states import IN_LEDGER, Kind
from durable_agent.steps import context, option_errors, sentry, tracing
from durable_agent.steps.call import Call
from durable_agent.steps.context import Current

_NO_HEADERS: AbstractContextManager[None] = nullcontext()


class Execution:
    """Enter it, `run` it, store the outcome, and only then report that outcome to handlers."""

    def __init__(
        self, call: Call, current: Current, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.task, self.current, self.lease = call.spec.task, current, call.lease
        self.kind, current.is_body = call.spec.kind, True
        self.is_plain = call.spec.kind == Kind.PLAIN
        self.step, self.turn = call.step, call.turn
        # An atomic body and its checkpoint are one transaction, in which the lease takes part.
        self.stands_aside = bool(call.turn and call.turn.may_stand_aside and not call.spec.atomic)
        self.id, self.args, self.kwargs = call.node.id, args, kwargs
        # The function was entered, so any further call of the task is a direct one.
        self.has_begun = False
        self.is_out_of_retries = False  # The body called `retry()` beyond its `max_retries`.
        self.is_replay = False  # A workflow announces its first pass and its end, and no other.
        self.is_silent = False  # A dry replay or a trial sends no signals and calls no handlers.
        self.seconds = 0.0
        self.state: str | None = None
        self.value: Any = None
        self._awaiting: asyncio.Task[Any] | None = None  # The task that awaits an async body.
        options, route = call.node.options, call.route
        self.headers = given = headers.for_step(call.node)
        self.request = Context(
            given | codec.decode(options["request"]) if "request" in options else given,
            id=self.id,
            task=self.task.name,
            args=args,
            kwargs=kwargs,
            headers=dict(given),
            retries=call.retries,
            called_directly=False,
            # Keeps Celery's Django fixup from closing the connection at each step's signals,
            # and `retry()` from publishing a message.
            is_eager=True,
            hostname=this_worker.hostname,
            root_id=call.root_id,
            parent_id=call.parent_id,
            group=options.get("group_id"),
            timelimit=(route.time_limit, route.soft_time_limit),
            delivery_info={
                "exchange": route.exchange or "",
                "routing_key": route.routing_key or route.queue,
                "priority": route.priority,
            },
            durable=self,
        )
        self._eager_in_body = self.is_plain or call.is_local

    def __enter__(self) -> Self:
        self.lease.flush()
        self._passed_on = headers.passed_on(self.headers) if self.headers else _NO_HEADERS
        self._passed_on.__enter__()
        self._outer = context.enter(self.current)
        self._observers = ExitStack()
        if tracing.is_on() and not self.is_silent:
            self._observers.enter_context(self._span())
        if sentry.is_on():
            self._observers.enter_context(sentry.scope_of(self.task, self.id, self.current))
        push_current_task(self.task)
        self.task.request_stack.push(self.request)
        if not self.is_replay:
            self._send(signals.task_prerun, task_id=self.id, task=self.task, **self._call)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.state or not self.is_replay:
                facts = {"task": self.task, "retval": self.value, "state": self.state}
                self._send(signals.task_postrun, task_id=self.id, **facts, **self._call)
        finally:
            self.task.request_stack.pop()
            self.request.durable = None  # A cycle would keep the step's values in memory.
            pop_current_task()
            self._observers.close()
            context.leave(self._outer)
            self._passed_on.__exit__(None, None, None)

    def run(self) -> Any:
        return hooks.active.around_body(self, self._run)

    def _run(self) -> Any:
        started, connections = time.monotonic(), self.lease.callers.again()
        self.request.is_eager = self._eager_in_body
        try:
            value = self._call_body()
        finally:
            left_open = connections.roll_back_leaks()
            connections.close_broken()
            self.request.is_eager = True
            self.seconds = time.monotonic() - started
        if isinstance(value, Retry):  # From `retry(throw=False)`.
            raise value
        if left_open and self.kind not in IN_LEDGER:  # A call that was made must be recorded.
            raise Unsupported(
                f"{self.task.name} returned with a transaction open on the database "
                f"{left_open[0]!r}, which was rolled back. Use transaction.atomic(), or "
                "commit before it returns."
            )
        return value

    def _call_body(self) -> Any:
        if not (self.is_replay or self.is_silent):
            if problem := tenants.why_not_entered(self.headers):
                raise NotSent(problem)
            self.task.before_start(self.id, self.args, self.kwargs)
        self.has_begun = not _has_own_call(self.task)
        body = partial(self.task.run if self.has_begun else self.task, *self.args, **self.kwargs)
        if self.turn:
            self.turn.has_run_a_body = True
        is_async = self.stands_aside and inspect.iscoroutinefunction(self.task.run)
        value = body() if is_async else self._aside(body, begins_the_body=True)
        return self._aside(partial(self._wait_for, value)) if inspect.iscoroutine(value) else value

    def _aside(self, work: Callable[[], Any], *, begins_the_body: bool = False) -> Any:
        """Call `work`, and let the run's other steps use the engine meanwhile if this one may."""
        if not (self.turn and self.stands_aside):
            return work()
        if begins_the_body:  # An async one says so itself, once it is on the event loop.
            self.turn.on_body()
        return self.turn.stand_aside(self.step, work)

    def _wait_for(self, body: Coroutine[Any, Any, Any]) -> Any:
        """A time limit or a revoke interrupts this thread, and must end the body on its loop too.

        The body would otherwise go on unseen, and wait for ever at its next query, which only this
        thread can make. The worker could then not exit.
        """
        try:
            return async_to_sync(self._await)(body)
        except BaseException as error:
            if self._cancel_body() and self.current.flow:
                self.current.flow.interrupt(error)
            if self.turn and isinstance(error, asyncio.CancelledError):
                closed = f"{self.task.name} was cancelled in flight, as when its event loop closes."
                raise self.turn.turns.interruption or RuntimeError(closed) from None
            raise
        finally:
            self._awaiting = None

    def _cancel_body(self) -> bool:
        """From any thread. False if the async body has ended."""
        if (awaiting := self._awaiting) is None or awaiting.done():
            return False
        with suppress(RuntimeError):  # The loop has just closed.
            awaiting.get_loop().call_soon_threadsafe(_cancel, awaiting)
        return True

    async def _await(self, body: Coroutine[Any, Any, Any]) -> Any:
        self._awaiting, flow, has_failed = asyncio.current_task(), self.current.flow, True
        if turn := self.turn:
            turn.cancel_body = self._cancel_body
            turn.on_body()
            if turn.turns.interruption:
                body.close()
                raise asyncio.CancelledError
        if flow and flow.turns.must_share_connections:
            flow.turns.share_with_sync_code()
        elif turn and turn.shares_connections and self.stands_aside:
            turn.turns.share_with_sync_code()
        try:
            with requests.awaited(self.task, self.request):
                value, has_failed = await body, False
                return value
        finally:
            if flow:
                await flow.finish(has_failed=has_failed)

    def succeeded(self, value: Any) -> None:
        if not self._has_listeners():
            return  # So the checkpoint may wait for the next commit.
        self.lease.flush()
        self.state, self.value = states.SUCCESS, value
        self._handle(self.task.on_success, value)
        self._send(signals.task_success, result=value, runtime=self.seconds)
        self._handle(self.task.after_return, self.state, value, info=[None])

    def will_retry(self, error: Exception) -> None:
        self.lease.flush()
        self.state, self.value = states.RETRY, error
        self._trace(error)
        info = _info(error)
        self._handle(self.task.on_retry, cause_of(error), info=[info])
        reason = error if isinstance(error, Retry) else Retry(exc=error)
        self._send(signals.task_retry, request=self.request, reason=reason, einfo=info)

    def failed(self, error: Exception, *, is_news: bool = True) -> None:
        """Report the final error. Without `is_news`, Sentry has already had it from a step."""
        self.lease.flush()
        self.state, self.value = states.FAILURE, error
        self._trace(error)
        if is_news and not (self.is_silent or hooks.active.is_dead) and sentry.is_on():
            sentry.report(self.task, cause_of(error))
        info = _info(error)
        self._handle(self.task.on_failure, error, info=[info])
        facts = {"exception": error, "traceback": error.__traceback__, "einfo": info}
        self._send(signals.task_failure, task_id=self.id, **facts, **self._call)
        self._handle(self.task.after_return, self.state, error, info=[None])

    def _span(self) -> AbstractContextManager[None]:
        step = self.current
        ids = {"run_id": step.run_id, "operation_id": step.operation_id}
        name = f"{self.kind} {self.task.name}"
        return tracing.span(name, under=None, step=step.step, attempt=step.attempt, **ids)

    def _trace(self, error: Exception) -> None:
        if not self.is_silent:
            tracing.note(error=type(cause_of(error)).__name__)

    @property
    def _call(self) -> dict[str, Any]:
        return {"args": self.args, "kwargs": self.kwargs}

    def _has_listeners(self) -> bool:
        task = self.task
        return (
            any(_is_overridden(task, name) for name in ("on_success", "after_return"))
            or has_receivers(signals.task_success, task)
            or has_receivers(signals.task_postrun, task)
        )

    def _send(self, signal: Any, **facts: Any) -> None:
        if not self.is_silent and has_receivers(signal, self.task) and not hooks.active.is_dead:
            signal.send(sender=self.task, **facts)
            self.lease.callers.roll_back_leaks()

    def _handle(self, handler: Callable[..., Any], *first: Any, info: Any = ()) -> None:
        if self.is_silent or hooks.active.is_dead:
            return
        try:
            handler(*first, self.id, self.args, self.kwargs, *info)
        except Exception as error:
            source = f"{handler.__name__} of {self.task.name}"
            option_errors.report(self.current.run_id, source, error)
        self.lease.callers.roll_back_leaks()


def cause_of(error: Exception) -> Exception:
    """The error behind a `retry(exc=...)`.

    If that error cannot be pickled, Celery puts a stand-in in `exc`, which lacks the HTTP response
    that shows whether the call had an effect. The original stays in `args`.
    """
    if isinstance(error, Retry):
        for cause in (*error.args[1:2], error.exc):
            if isinstance(cause, Exception):
                return cause
    return error


def countdown_of(retry: Retry) -> float:
    when = retry.when
    return max(when.timestamp() - time.time() if isinstance(when, datetime) else when or 0, 0)


def _cancel(task: "asyncio.Task[Any]") -> None:
    """Cancel the task every second until it ends, since a `finally` block may make a query too."""
    if task.cancel():
        task.get_loop().call_later(1, _cancel, task)


def _info(error: Exception) -> ExceptionInfo:
    try:
        raise error
    except Exception:
        return ExceptionInfo(sys.exc_info())


@cache
def _has_own_call(task: Task) -> bool:
    """Whether the project wraps the body, as opposed to Celery or our guard."""
    calls = filter(None, (vars(one).get("__call__") for one in type(task).__mro__))
    return any(
        not (getattr(call, "only_guards", None) is call or call.__module__.startswith("celery."))
        for call in calls
    )


def _is_overridden(task: Task, handler: str) -> bool:
    return getattr(getattr(task, handler), "__func__", None) is not getattr(Task, handler)


def has_receivers(signal: Any, task: Task) -> bool:
    """Other than those of Celery's Django fixup, which do nothing for a step."""
    return bool(signal.receivers) and any(
        getattr(receiver, "__module__", None) != "celery.fixups.django"
        for receiver in private.receivers_of(signal, task)
    )
