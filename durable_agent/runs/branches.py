"""The steps that async code has called: when each begins, and when its caller gets the outcome.

A workflow's branches must take the same course on every replay, though their steps end in any
order. So outcomes are handed back one at a time, each once the event loop has come to rest, and a
replay hands the stored ones back in the order in which they first ended. Only when it has none left
does any step begin, since until then the journal's guards would take steps for skipped.

    called ─┬─► stored ─┬─► running ─┬─► outcome ─► handed back to its branch
            └─► queued ─┘            └─► waiting ─► the pass ends, once nothing else can move
                  ▲─────────────────────────┘ tried again, when another call ends

One task, the dispatcher, makes each of these moves. Running is the only part on another thread.
"""

import asyncio
import contextvars
import heapq
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async

from durable_agent import conf
from durable_agent.rules.causes import Stop
from durable_agent.rules.states import Reason
from durable_agent.runs import waits
from durable_agent.runs.calls import QUIET_SECONDS, Called, Calls
from durable_agent.runs.journal import ended_as, has_ended
from durable_agent.runs.loops import EnginesTask, Shelter, come_to_rest, log_no_waits
from durable_agent.steps.turns import Turn

# How long the function has to unwind from a wait, before what it still awaits is cancelled.
_UNWIND_SECONDS = 1.0
# The reasons to wait, grouped by what may end the wait within this pass: the end of another
# branch's call, a change that somebody makes to the run, or time.
_FOR_A_SIBLING = (Reason.LIMIT, Reason.SAME_KEY, Reason.BUDGET)
_FOR_NEWS = (Reason.APPROVAL, Reason.EVENT, Reason.CHILDREN, Reason.UNKNOWN_OUTCOME)
_BY_THE_CLOCK = (Reason.RETRY, Reason.TIMER, Reason.EVENT)


class PendingStep(asyncio.Future[Any]):
    """A step that async code has called. It remembers whether anyone has read how it ended."""

    was_read = False

    def result(self) -> Any:
        self.was_read = True
        return super().result()

    def exception(self) -> BaseException | None:
        self.was_read = True
        return super().exception()

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            yield from super().__await__()
        return self.result()


class Branches:
    """The steps that one pass calls on one event loop."""

    def __init__(self, calls: Calls) -> None:
        self.calls, self.loop = calls, asyncio.get_running_loop()
        # A plain function may run the loop on the worker's thread, which is then blocked.
        self._is_on_workers_thread = calls.is_workers_thread()
        self._open: dict[Called, PendingStep] = {}
        # Each open call is in one of these five, which are the states of the diagram above.
        self._stored: list[tuple[Any, Called]] = []  # A heap, by the order in which they ended.
        self._queued: deque[Called] = deque()
        self._running: dict[Called, EnginesTask] = {}
        self._waiting: dict[Called, None] = {}
        self._outcomes: deque[Called] = deque()

        # Steps that have just ended or begun to wait. Their threads add them, and the dispatcher
        # sorts them out.
        self._left_the_engine: deque[Called] = deque()
        # The step that began last. No other begins until it ends or, if it may overlap, starts its
        # body.
        self._holding_up: Called | None = None
        self._for_the_worker: Called | None = None  # The step that has the worker's connections.
        self._failed: list[PendingStep] = []
        self._awaiting: set[asyncio.Task[Any] | None] = set()
        self._is_finishing = False
        self._news = asyncio.Event()  # Wakes the dispatcher.
        self._dispatcher: EnginesTask | None = None
        self._most = conf.MAX_STEPS_AT_ONCE()
        self._shelter = Shelter(self.loop, lambda: bool(self._open))
        self._unwinding: asyncio.TimerHandle | None = None

    # For the workflow's function

    def add(self, called: Called) -> PendingStep:
        """Queue a call. Its step runs whether or not anybody awaits the future."""
        pending = PendingStep()
        if self._is_finishing:  # The call comes from a branch that has outlived the function.
            pending.cancel()
            return pending
        if not self.calls.is_halted:
            self.calls.match(called, are_others_open=bool(self._open))
        self._open[called] = pending
        if (step := called.request.stored) and has_ended(step):
            heapq.heappush(self._stored, (ended_as(step), called))
        else:
            self._queued.append(called)
        self._news.set()
        if self._dispatcher is None or self._dispatcher.done():
            self._dispatcher = EnginesTask(self._dispatch(), context=contextvars.Context())
        return pending

    async def result_of(self, called: Called, pending: PendingStep) -> Any:
        called.awaited_by = task = asyncio.current_task()
        self._awaiting.add(task)
        try:
            return await asyncio.shield(pending)
        except asyncio.CancelledError:
            pending.was_read = True  # As with any task, nobody wants its error now.
            self._give_up(called)
            raise
        finally:
            self._awaiting.discard(task)

    async def finish(self, *, has_failed: bool) -> None:
        """Wait for the steps that the function called and did not await before it ended."""
        self._is_finishing = True
        if has_failed:
            for called in list(self._open):
                self._give_up(called)
        if self._dispatcher and not self._dispatcher.done():
            await asyncio.wait([self._dispatcher])
        # asyncio would only log an error that nobody has awaited.
        if unseen := next((one for one in self._failed if not one.was_read), None):
            unseen.result()

    def close(self) -> None:
        """Call it on the worker's thread after the function. It waits for the open steps."""
        if self._open and not (self.loop.is_running() or self.loop.is_closed()):
            with suppress(BaseException):  # `calls` has kept whatever ends the pass.
                self.loop.run_until_complete(self.finish(has_failed=False))
        self._shelter.remove()
        if self._unwinding:
            self._unwinding.cancel()

    def abandon_the_worker(self) -> None:
        """The worker's thread was interrupted, so it will not take a step that waits for it."""

        def cancel() -> None:
            if self._for_the_worker and not self._is_on_workers_thread:
                asyncio.Task.cancel(self._running[self._for_the_worker])
            self._news.set()

        self._soon(cancel)

    # The dispatcher

    async def _dispatch(self) -> None:
        try:
            while self._open:
                await come_to_rest()
                self._news.clear()
                while self._left_the_engine:
                    self._sort_out(self._left_the_engine.popleft())
                if not await self._move():
                    await self._wait_or_end()
        except BaseException as error:  # Such as a time limit, if this is the worker's thread.
            self.calls.halt(error)
            self._end()
        self._shelter.release()

    async def _move(self) -> bool:
        """Hand an outcome back, or else read a stored one, or else begin a step. False if none."""
        if self.calls.is_halted:
            return False
        can_begin = self._holding_up is None and len(self._running) < self._most
        if self._outcomes:
            self._hand_back(self._outcomes.popleft())
        elif self._stored and can_begin:
            self._begin(heapq.heappop(self._stored)[1], runs_at_once=False)
        elif can_begin and (called := self._next_to_begin()):
            if (
                seconds := self.calls.seconds_to_catch_up(called.request)
            ) and self._may_others_call():
                if await self._has_news_within(seconds):
                    return True
                self.calls.is_done_catching_up = True
            self._queued.remove(called)
            self._begin(called, runs_at_once=called.runs_at_once)
        else:
            return False
        return True

    def _next_to_begin(self) -> Called | None:
        """The queued call to begin next, or None if they should all wait.

        After a revision, a call with new input takes the name of an old step. It lets the other
        calls go first, since one of them may still match that step.
        """
        free = (one for one in self._queued if not self.calls.may_replace_a_step(one.request))
        if not self._running:
            return next(free, None) or next(iter(self._queued), None)
        # An atomic step keeps the engine for all its body, so no outcome could be stored meanwhile.
        called = next(free, None)
        return None if called and called.request.spec and called.request.spec.atomic else called

    async def _wait_or_end(self) -> None:
        """No call can move now. Wait for one that can, or end the pass if none ever will."""
        if self._running:
            stops = (one.stop for one in self._waiting)
            times = (one.seconds for one in stops if one and one.reason in _BY_THE_CLOCK)
            if not await self._has_news_within(min(filter(None, times), default=3600)):
                self._try_again(lambda stop: stop.reason in _BY_THE_CLOCK and stop.is_due)
        elif self._open:
            seconds = max(QUIET_SECONDS, self.calls.seconds_to_catch_up(None))
            if not (self._may_others_call() and await self._has_news_within(seconds)):
                self._end()

    def _end(self) -> None:
        """Nothing can move, so the pass is over. Each branch unwinds from the step it is at."""
        self.calls.is_over = True
        log_no_waits(self.loop)
        stop = self.calls.stop or asyncio.CancelledError()
        for calls in (self._stored, self._queued, self._waiting, self._outcomes):
            calls.clear()
        for called in list(self._open):
            called.error = stop
            self._hand_back(called)
        self._unwinding = self._unwinding or self.loop.call_later(_UNWIND_SECONDS, self._unwind)

    def _unwind(self) -> None:
        """Cancel what the function still awaits, such as a queue that a stopped branch fed."""
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self._unwinding = self.loop.call_later(_UNWIND_SECONDS, self._unwind)

    def _begin(self, called: Called, *, runs_at_once: bool) -> None:
        """Start the step on a thread.

        A plain step, or one that is alone, gets the worker's thread and so its connections. If the
        loop itself blocks that thread, the step borrows those connections on another. Steps that
        overlap get threads of their own, and leave the worker's to the function's own queries.
        """
        if called.is_given_up:
            called.request.perform = waits.give_up
        turn = Turn(self.calls.turns, runs_at_once=runs_at_once)
        turn.on_end = partial(self._left_the_engine.append, called)
        if runs_at_once:
            turn.on_body = partial(self._soon, partial(self._let_others_begin, called))
        if not self._for_the_worker and (len(self._open) == 1 or not runs_at_once):
            self._for_the_worker = called
        is_for_the_worker = self._for_the_worker is called
        borrows = is_for_the_worker and self._is_on_workers_thread
        work = partial(self.calls.work_on, called, turn, borrows_connections=borrows)
        if is_for_the_worker and not borrows:
            job = sync_to_async(work)
        else:
            job = sync_to_async(work, thread_sensitive=False, executor=self.calls.threads)
        self._holding_up = called
        self._running[called] = EnginesTask(self._run(called, job()), context=called.context.copy())

    async def _run(self, called: Called, job: Coroutine[Any, Any, None]) -> None:
        try:
            await job
        # `work_on` catches what a step raises, so this one never began.
        except BaseException as error:
            if not self.calls.is_halted:
                self.calls.halt(error)
            self._left_the_engine.append(called)
        self._news.set()

    def _let_others_begin(self, called: Called) -> None:
        if self._holding_up is called:
            self._holding_up = None
            self._news.set()

    def _sort_out(self, called: Called) -> None:
        """Move a step whose thread has finished to the outcomes, or to those that wait."""
        if self._running.pop(called, None) is None:
            return
        if self._for_the_worker is called:
            self._for_the_worker = None
        if self._holding_up is called:
            self._holding_up = None
        if called.has_run_a_body:
            self._try_again(partial(_may_be_over, has_news=called.has_seen_news))
        if called.has_ended:
            self._outcomes.append(called)
        elif called.is_given_up:
            del self._open[called]
        else:
            self._waiting[called] = None

    def _try_again(self, may_be_over: Callable[[Stop], bool]) -> None:
        """Queue the waiting steps whose wait may be over, so they need not wait for a new pass."""
        again, buckets = [], set()
        for called in self._waiting:
            if (stop := called.stop) is None or not may_be_over(stop):
                continue
            if stop.reason == Reason.LIMIT:  # One slot is free, for the first in its line.
                if stop.params["bucket"] in buckets:
                    continue
                buckets.add(stop.params["bucket"])
            again.append(called)
        for called in reversed(again):
            del self._waiting[called]
            self._queued.appendleft(called)

    def _give_up(self, called: Called) -> None:
        """Nobody awaits this call any more, so drop it if it is a sleep or a `wait_for`.

        The run need not wait for a sleep that lost a race. Any other step that was called still
        runs.
        """
        if called.is_a_plain_wait and called in self._open:
            called.is_given_up = True
            if called in self._waiting:
                del self._waiting[called], self._open[called]
                self._news.set()

    def _hand_back(self, called: Called) -> None:
        """Give the call's result or error to the branch that awaits it."""
        pending = self._open.pop(called)
        if id(called.error) in self.calls.failures:
            self.calls.latest_errors.append(called)
        if pending.done():
            return
        if called.error is None:
            pending.set_result(called.value)
        elif isinstance(called.error, asyncio.CancelledError):
            pending.cancel()
        else:
            pending.set_exception(called.error)
            # Mark it as retrieved, or asyncio would log it. If nobody reads it, `finish` raises it.
            asyncio.Future.exception(pending)
            self._failed.append(pending)

    def _may_others_call(self) -> bool:
        """Whether some task is not awaiting a step, and so may be on its way to call one."""
        if self._is_finishing or self.calls.is_halted:
            return False
        return bool(asyncio.all_tasks() - self._awaiting - {self._dispatcher})

    async def _has_news_within(self, seconds: float) -> bool:
        timer = self.loop.call_later(seconds, self._news.set)
        until = time.monotonic() + seconds * 0.9  # A timer may come a little early.
        await self._news.wait()
        timer.cancel()
        return time.monotonic() < until

    def _soon(self, callback: Callable[[], None]) -> None:
        """Schedule a callback on the event loop. Any thread may call this."""
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(callback)


def _may_be_over(stop: Stop, *, has_news: bool) -> bool:
    """Whether this wait is worth another look, now that another branch's body has run."""
    if stop.reason in _BY_THE_CLOCK and stop.is_due:
        return True
    return stop.reason in _FOR_A_SIBLING or (has_news and stop.reason in _FOR_NEWS)
