"""A workflow's calls of steps, from whichever thread: their outcomes, and what ends the pass."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.utils.functional import cached_property

from durable_agent import conf
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue
from durable_agent.rules.causes import Stop
from durable_agent.rules.states import IN_LEDGER, Kind
from durable_agent.rules.waiting import DOUBTS_THE_REPLAY
from durable_agent.runs import parking, set_orders, side_effects
from durable_agent.runs.replay import Replay, StepRequest
from durable_agent.steps.call import StepFailed, Suspend
from durable_agent.steps.turns import Turn, Turns

# How long a branch that is busy outside any step, as on a thread, has to call its next one.
QUIET_SECONDS = 0.1
# The same, if an earlier pass has shown that it will.
_CATCH_UP_SECONDS = 2.0
# How long an event loop stands still for a write of the function's own.
_WRITE_SECONDS = 0.5

# Their own execution, or that of a child run, has reported an error to Sentry.
_REPORT_THEMSELVES = (*IN_LEDGER, Kind.STEP, Kind.PLAIN, Kind.CHILDREN)


class EngineError(BaseException):
    """Carries an error of the engine's own past the workflow's `except Exception`."""


@dataclass(eq=False)
class Called:
    """One call of a step. It ends with a `value` or an `error`, or else it must `wait`."""

    request: StepRequest
    typed: Callable[[Tree], Any]
    value: Any = None
    error: BaseException | None = None
    wait: parking.Wait | None = None
    has_ended: bool = False
    has_run_a_body: bool = False
    has_seen_news: bool = False  # Its commits found that the run had changed, as by an approval.
    is_given_up: bool = False
    awaited_by: asyncio.Task[Any] | None = None
    context: contextvars.Context = field(default_factory=contextvars.copy_context)

    @property
    def stop(self) -> Stop | None:
        return self.wait.stop if self.wait else None

    @property
    def was_caught(self) -> bool:
        """Whether the task that awaited it went on, and did not end with an error or a cancel."""
        task = self.awaited_by
        return task is not None and not (task.done() and (task.cancelled() or task.exception()))

    @property
    def runs_at_once(self) -> bool:
        return bool(self.request.spec and self.request.spec.runs_at_once)

    @property
    def is_a_plain_wait(self) -> bool:
        return bool(self.request.spec and self.request.spec.kind in (Kind.TIMER, Kind.EVENT))


class Calls:
    """One for each pass of a workflow's function. Make it on the worker's thread."""

    def __init__(self, replay: Replay, watch: side_effects.Watch, order: set_orders.Order) -> None:
        self.replay, self.watch, self.order = replay, watch, order
        self.turns = Turns(replay.lease, replay.journal.next_end_order)
        self.failures: dict[int, tuple[Exception, StepFailed]] = {}
        self.reported: set[StepFailed] = set()
        #: A wait has been raised through the function, which may take no further step.
        self.is_over = False
        #: It has waited in vain for other branches to come to their stored steps.
        self.is_done_catching_up = order.is_trial
        self._halted_by: BaseException | None = None
        self._waiting: dict[Called, None] = {}
        self._thread = threading.get_ident()
        self._change_count = replay.lease.change_count
        #: Calls whose errors async code has been given since it last called a step.
        self.latest_errors: list[Called] = []
        self._last_write: Future[None] | None = None

    @cached_property
    def threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(conf.MAX_STEPS_AT_ONCE() + 1, "durable-step")

    @cached_property
    def _writer(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "durable-write")

    def write_beside_the_loop(self, write: Callable[[], None]) -> None:
        """Make a write for async code, in order and before any further step begins.

        If it is held up, the loop goes on without it. The step that holds the run's lock may need
        the loop to end, and calls in flight must not stall for as long as the database is away.
        """

        def unless_halted() -> None:
            try:
                if not self._halted_by:  # Otherwise the next pass comes to it again.
                    write()
            except BaseException as error:
                self.halt(error)

        is_behind = self._last_write and not self._last_write.done()
        self._last_write = self._writer.submit(contextvars.copy_context().run, unless_halted)
        futures.wait([self._last_write], 0 if is_behind else _WRITE_SECONDS)

    def close(self) -> None:
        """After the function. It returns once every call in flight has ended, and is stored."""
        self.is_over = True
        if "threads" in vars(self):
            self.threads.shutdown()
        self.turns.wait_for_the_last()
        if self._last_write:
            self._writer.shutdown()

    def is_workers_thread(self) -> bool:
        return threading.get_ident() == self._thread

    # What ends the pass

    @property
    def is_halted(self) -> bool:
        """No step may begin, in any branch."""
        return bool(
            self.is_over or self._halted_by or self.watch.refused or self.turns.interruption
        )

    def halt(self, by: BaseException) -> None:
        """The first reason stands, unless it is only a wait and the second is worse."""
        is_worse = isinstance(self._halted_by, Suspend) and not isinstance(by, Suspend)
        if self._halted_by is None or is_worse:
            self._halted_by = EngineError(by) if isinstance(by, Exception) else by

    @property
    def stop(self) -> BaseException | None:
        """What ends this pass, even if the function catches it.

        A wait comes before a refusal in a `finally` block, which a later pass meets again.
        """
        if self._halted_by:
            return self._halted_by
        refusal = self.watch.refused and self.watch.refused.suspend()
        wait = next((wait.suspend for wait in self._waits()), None)
        return (wait or refusal) if self.is_over else (refusal or wait)

    def final_stop(self) -> BaseException | None:
        """Once no step is under way. Of several waits, it makes one that covers them all."""
        waits, stop = self._waits(), self.stop
        if any(wait.suspend is stop for wait in waits):
            return parking.for_all(waits, self.replay)
        return stop

    def _waits(self) -> list[parking.Wait]:
        return [one.wait for one in list(self._waiting) if one.wait and not one.is_given_up]

    # Before a step

    def match(self, called: Called, *, are_others_open: bool) -> None:
        """Give a branch's call the stored step that has its input, wherever that stands."""
        self.turns.has_branched |= are_others_open
        self.latest_errors.clear()
        if not self.order.is_trial:  # Which is about that very order.
            self.replay.match(called.request)

    def may_replace_a_step(self, request: StepRequest) -> bool:
        return request.name is None and self.replay.journal.has_older_steps(self.replay.position)

    def seconds_to_catch_up(self, request: StepRequest | None) -> float:
        """How long to let other branches come to the stored steps before this one, or to all."""
        if self.is_done_catching_up:
            return 0
        before = request.stored.position if request and request.stored else None
        if (step := self.replay.journal.first_unpassed(self.replay.position, before)) is None:
            return 0
        return QUIET_SECONDS if step.end_order is None else _CATCH_UP_SECONDS

    def catch_up(self, request: StepRequest) -> None:
        """For a branch that is a thread."""
        began = time.monotonic()
        while (seconds := self.seconds_to_catch_up(request)) and not self.is_halted:
            self.is_done_catching_up |= time.monotonic() > began + seconds
            time.sleep(0.002)

    # A step

    def work_on(self, called: Called, turn: Turn, *, borrows_connections: bool = False) -> None:
        """Take the step on this thread, and leave what came of it in `called`."""
        if self._last_write:
            self._last_write.result()
        self._waiting.pop(called, None)
        called.wait, called.request.turn, called.has_run_a_body = None, turn, False
        is_for_the_worker = borrows_connections or self.is_workers_thread()
        with side_effects.watched_by(None), turn.taken(is_for_the_worker=is_for_the_worker):
            try:
                if not self.is_halted:
                    self._step(called)
            except BaseException as stop:
                self.halt(stop)
            if turn.has_run_a_body:
                changes = self.replay.lease.run.row.change_count
                called.has_run_a_body = True
                called.has_seen_news, self._change_count = changes != self._change_count, changes

    def uncaught_failures(self) -> list[StepFailed]:
        """Of the latest errors, those that no branch has handled."""
        return [self.failures[id(one.error)][1] for one in self.latest_errors if not one.was_caught]

    def _step(self, called: Called) -> None:
        request, replay = called.request, self.replay
        replay.may_close_connections &= not self.watch.has_queried
        try:
            result = self.order.step(request)
        except StepFailed as failed:
            replay.lease.flush()
            called.error, called.has_ended = self._revive(failed, request), True
        except Suspend as suspend:
            if _concerns_every_branch(suspend, called):
                raise
            called.wait = parking.Wait(suspend, request, replay.reached)
            self._waiting[called] = None
            if len(self.turns.under_way) > 1:  # Another step's outcome must not depend on it.
                replay.lease.flush()
        else:
            replay.lease.flush()  # The function goes on from here, and it is the user's code.
            called.value = self.order.restore(partial(called.typed, result))
            called.has_ended = True

    def _revive(self, failed: StepFailed, request: StepRequest) -> Exception:
        """It is revived the first time too, so that a replay is alike."""
        error: Exception = self.order.restore(failed.failure.revive)
        self.failures[id(error)] = error, failed
        has_a_body = request.spec and request.spec.kind in _REPORT_THEMSELVES
        if has_a_body and not isinstance(error, InvalidValue):  # Or it never began.
            self.reported.add(failed)
        return error


def _concerns_every_branch(suspend: Suspend, called: Called) -> bool:
    if suspend.stop:
        return suspend.stop.reason in DOUBTS_THE_REPLAY
    return not (suspend.destination or called.is_given_up)
