"""A workflow's calls of steps, from whichever thread: their outcomes, and what ends the pass.

A pass ends early when an exception is raised through the workflow's function. The function might
catch that exception, and its other branches do not see it. So each reason to stop is also recorded:

- `Calls._waiting` has the steps that must wait, as for an approval. A wait stops only its own
  branch. The pass ends when no other branch can move.
- `Calls._halted_by` is an exception that concerns every branch, such as an error in the engine, a
  lost lease, or a replay that does not match the stored steps.
- `Watch.refused` is a side effect that the function attempted outside a step.
- `Turns.interruption` is a time limit or a revoke that struck the worker's thread while it was
  waiting for an async function.
- `Calls.is_over` says that the function has been told to stop, or has returned.

Other code asks `Calls` two questions. `is_halted` says that no step may begin, which follows from
any of these but a wait. `stop` is the exception to raise, and comes from the first three. An
interruption needs none, since it is already being raised on the worker's thread.
"""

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
# How long it has if the stored steps show that an earlier pass got further.
_CATCH_UP_SECONDS = 2.0
# How long an event loop is blocked for a write that the function makes, such as an `emit()`.
_WRITE_SECONDS = 0.5

# Steps of these kinds report their errors to Sentry themselves, or their child runs do.
_REPORT_THEMSELVES = (*IN_LEDGER, Kind.STEP, Kind.PLAIN, Kind.CHILDREN)


class EngineError(BaseException):
    """Carries an error of the engine's own past the workflow's `except Exception`."""


@dataclass(eq=False)
class Called:
    """One call of a step by the workflow's function, and what came of it.

    Once it `has_ended`, it has a `value` or an `error`. If it cannot end in this pass, it has a
    `wait`.
    """

    request: StepRequest
    typed: Callable[[Tree], Any]  # Turns the stored result into what the function is given.
    value: Any = None
    error: BaseException | None = None
    wait: parking.Wait | None = None
    has_ended: bool = False
    has_run_a_body: bool = False
    has_seen_news: bool = False  # Its commits found that the run had changed, as by an approval.
    is_given_up: bool = False  # It is a sleep or a `wait_for` that nobody awaits any more.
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
    """The calls of one pass of a workflow's function. Create it on the worker's thread."""

    def __init__(self, replay: Replay, watch: side_effects.Watch, order: set_orders.Order) -> None:
        self.replay, self.watch, self.order = replay, watch, order
        self.turns = Turns(replay.lease, replay.journal.next_end_order)
        #: By `id()`, each error that the function was given, and the failed step behind it.
        self.failures: dict[int, tuple[Exception, StepFailed]] = {}
        #: The failures that Sentry has heard of, so that the workflow does not report them again.
        self.reported: set[StepFailed] = set()
        #: The function has been told to stop, or has returned. It may take no further step.
        self.is_over = False
        #: Other branches did not reach their stored steps in time, so this pass waits no more.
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
                if not self._halted_by:  # If the pass is halted, the next one makes this write.
                    write()
            except BaseException as error:
                self.halt(error)

        is_behind = self._last_write and not self._last_write.done()
        self._last_write = self._writer.submit(contextvars.copy_context().run, unless_halted)
        futures.wait([self._last_write], 0 if is_behind else _WRITE_SECONDS)

    def close(self) -> None:
        """Call it after the function. It returns once every step in flight is stored."""
        self.is_over = True
        if "threads" in vars(self):
            self.threads.shutdown()
        self.turns.wait_for_the_last()
        if self._last_write:
            self._writer.shutdown()

    def is_workers_thread(self) -> bool:
        return threading.get_ident() == self._thread

    # What ends the pass. The top of this file explains it.

    @property
    def is_halted(self) -> bool:
        """Whether no further step may begin, in any branch."""
        return bool(
            self.is_over or self._halted_by or self.watch.refused or self.turns.interruption
        )

    def halt(self, by: BaseException) -> None:
        """Stop every branch. The first reason is kept, but any other replaces a `Suspend`."""
        is_worse = isinstance(self._halted_by, Suspend) and not isinstance(by, Suspend)
        if self._halted_by is None or is_worse:
            self._halted_by = EngineError(by) if isinstance(by, Exception) else by

    @property
    def stop(self) -> BaseException | None:
        """The exception that ends this pass even if the function catches it, or None.

        A refused side effect normally comes before a wait. But once the function is unwinding from
        the wait, the refusal is from a `finally` block. The run should then just wait, and a later
        pass meets the refusal again.
        """
        if self._halted_by:
            return self._halted_by
        refusal = self.watch.refused and self.watch.refused.suspend()
        wait = next((wait.suspend for wait in self._waits()), None)
        return (wait or refusal) if self.is_over else (refusal or wait)

    def final_stop(self) -> BaseException | None:
        """`stop`, for when no step is under way. Several waits are merged into one `Suspend`."""
        waits, stop = self._waits(), self.stop
        if any(wait.suspend is stop for wait in waits):
            return parking.for_all(waits, self.replay)
        return stop

    def _waits(self) -> list[parking.Wait]:
        return [one.wait for one in list(self._waiting) if one.wait and not one.is_given_up]

    # Before a step

    def match(self, called: Called, *, are_others_open: bool) -> None:
        """Pair a branch's call with the stored step that has its input, in whatever order."""
        self.turns.has_branched |= are_others_open
        self.latest_errors.clear()
        # A trial (see `set_orders`) tests whether the function calls its steps in the stored order.
        # Matching them by input would make any order look right.
        if not self.order.is_trial:
            self.replay.match(called.request)

    def may_replace_a_step(self, request: StepRequest) -> bool:
        """Whether this call matched no step, and may take the name of an earlier revision's."""
        return request.name is None and self.replay.journal.has_older_steps(self.replay.position)

    def seconds_to_catch_up(self, request: StepRequest | None) -> float:
        """How long to wait for other branches to reach their stored steps.

        If this step began first, the journal's guard would take those for skipped. Only the steps
        stored before `request` count or, without a request, all of them.
        """
        if self.is_done_catching_up:
            return 0
        before = request.stored.position if request and request.stored else None
        if (step := self.replay.journal.first_unpassed(self.replay.position, before)) is None:
            return 0
        return QUIET_SECONDS if step.end_order is None else _CATCH_UP_SECONDS

    def catch_up(self, request: StepRequest) -> None:
        """Block a branch that is a thread until the others have reached their stored steps."""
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
        """The failed steps behind those of `latest_errors` that no branch has caught."""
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
            # Commit now, so that storing the outcome of a step in flight does not depend on this
            # commit.
            if len(self.turns.under_way) > 1:
                replay.lease.flush()
        else:
            replay.lease.flush()  # Commit the checkpoint before the user's code goes on.
            called.value = self.order.restore(partial(called.typed, result))
            called.has_ended = True

    def _revive(self, failed: StepFailed, request: StepRequest) -> Exception:
        """Rebuild the error from its stored form, even at first, so every pass sees the same."""
        error: Exception = self.order.restore(failed.failure.revive)
        self.failures[id(error)] = error, failed
        has_a_body = request.spec and request.spec.kind in _REPORT_THEMSELVES
        # Invalid arguments fail a step before its body begins, and then nothing has reported it.
        if has_a_body and not isinstance(error, InvalidValue):
            self.reported.add(failed)
        return error


def _concerns_every_branch(suspend: Suspend, called: Called) -> bool:
    """Whether this must halt the whole pass, and not only the branch of this call.

    That is so if the replay may be wrong, or the run is simply to be queued again. A hand-over to
    another queue can wait for the other branches, like any other wait.
    """
    if suspend.stop:
        return suspend.stop.reason in DOUBTS_THE_REPLAY
    return not (suspend.destination or called.is_given_up)
