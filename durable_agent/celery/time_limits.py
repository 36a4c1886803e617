"""Celery's time limits, counted for each step.

Celery counts them from the start of a message, and one wake-up runs many steps. Handing the run
back whenever some of that time is used would replay its workflow from the top, again and again.

So the pool is given a wake-up's limits plus `HEADROOM`, and the real ones are enforced here, from
the start of the current step, in the way that the pool would enforce them:

- prefork: each pool process keeps its deadlines in shared memory, and a thread of the main process
  signals one that is late. That works even if the step holds the GIL.
- gevent: a second greenlet raises `Timeout` in the first. This pool has no soft limit.
- threads, solo and eventlet enforce no limit, so there is nothing to do.

With any other pool, or one whose processes are not forked, Celery's own count stands.
"""

import logging
import mmap
import os
import signal
import threading
import time
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from math import inf
from typing import Any, NamedTuple

import billiard
from billiard.pool import SIG_SOFT_TIMEOUT
from celery import Task
from celery.utils.log import current_process_index
from celery.worker import state
from celery.worker.request import Request

from durable_agent.celery.worker import this_worker

log = logging.getLogger(__name__)

# For how many seconds steps may start under one wake-up. Celery keeps a timer for each message
# until its limit has passed, even after the message has ended, so this cannot be endless.
HEADROOM = 300.0
# Where Celery's own count stands, steps may start in this first part of the limit.
_SHARE_OF_THE_LIMIT = 0.05
_CHECK_SECONDS = 0.1
_POOLS_WITHOUT_LIMITS = ("thread", "solo", "eventlet")

# For each pool process: its id, and when its hard and its soft limit pass, or 0 for never. They are
# written one number at a time, so that the main process never reads half of one.
_ROW = 3
_shared = memoryview(mmap.mmap(-1, 2048 * _ROW * 8)).cast("d")


class Limits(NamedTuple):
    hard: float | None
    soft: float | None


def _limits_of(task: Task, in_message: Sequence[float | None] | None) -> Limits:
    """As Celery chooses: the message's, or else the settings', or else the worker's options."""
    hard, soft = in_message or (None, None)
    return Limits(
        hard or task.time_limit or this_worker.option("time_limit"),
        soft or task.soft_time_limit or this_worker.option("soft_time_limit"),
    )


def _is_forked() -> bool:
    return this_worker.pool == "prefork" and billiard.get_start_method() == "fork"


# Where the steps run


@dataclass
class _Clock:
    limits: Limits
    last_start: float  # No step may start later than this under the current message.
    deadlines: MutableSequence[float] = field(default_factory=lambda: [0.0, 0.0])


_clock: ContextVar[_Clock | None] = ContextVar("durable_agent.step_clock", default=None)


def restart() -> None:
    """Give whatever comes next the whole of each limit."""
    if clock := _clock.get():
        now = time.monotonic()
        for place, limit in enumerate(clock.limits):
            clock.deadlines[place] = now + limit if limit else 0.0


def is_message_used_up() -> bool:
    """Whether Celery's limit on the message could cut the next step short."""
    clock = _clock.get()
    return clock is not None and time.monotonic() > clock.last_start


@contextmanager
def counted_by_step(task: Task) -> Iterator[None]:
    """Around the work of a wake-up, whose task has `WakeRequest` as its `Request`."""
    limits = _limits_of(task, task.request.timelimit)
    if not any(limits) or this_worker.pool in _POOLS_WITHOUT_LIMITS:
        yield
        return
    clock = _Clock(limits, last_start=time.monotonic() + HEADROOM)
    with ExitStack() as exits:
        if _is_forked():
            clock.deadlines = exits.enter_context(_shared_deadlines())
        elif this_worker.pool == "gevent":
            exits.enter_context(_watched_by_a_greenlet(clock))
        else:
            clock.last_start = time.monotonic() + min(filter(None, limits)) * _SHARE_OF_THE_LIMIT
        exits.callback(_clock.reset, _clock.set(clock))
        restart()
        yield


@contextmanager
def _shared_deadlines() -> Iterator[Any]:
    row = _shared[current_process_index(base=0) * _ROW :][:_ROW]
    row[1] = row[2] = 0.0  # A process that died in this place may have left its own.
    row[0] = os.getpid()
    try:
        yield row[1:]
    finally:
        row[1] = row[2] = 0.0


@contextmanager
def _watched_by_a_greenlet(clock: _Clock) -> Iterator[None]:
    gevent = import_module("gevent")  # Only a worker with that pool has it.

    def watch(working: Any) -> None:
        while (left := (clock.deadlines[0] or inf) - time.monotonic()) > 0:
            gevent.sleep(min(left, HEADROOM))
        working.throw(gevent.Timeout(clock.limits.hard))

    watcher = gevent.spawn(watch, gevent.getcurrent())  # It first runs when this greenlet waits.
    try:
        yield
    finally:
        watcher.kill()


# In the worker's main process


class WakeRequest(Request):
    """A wake-up that the worker has received. Its limits get their headroom here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.step_limits = limits = _limits_of(self.task, self.request_dict.get("timelimit"))
        if any(limits) and (_is_forked() or this_worker.pool == "gevent"):
            self.time_limits = [limit and limit + HEADROOM for limit in limits]
            if _is_forked():
                _start_watching_the_pool()

    def on_timeout(self, soft: bool, timeout: float) -> None:
        super().on_timeout(soft, self.step_limits.soft if soft else self.step_limits.hard)


@cache
def _start_watching_the_pool() -> None:
    """In a thread, because the worker's own timers stop while the broker is down."""
    threading.Thread(target=_watch_the_pool, name="durable-time-limits", daemon=True).start()


def _watch_the_pool() -> None:
    enforced: dict[int, float] = {}  # By its place in the shared memory, the last deadline.
    while True:
        time.sleep(_CHECK_SECONDS)
        used = [row * _ROW for row, pid in enumerate(_shared[::_ROW].tolist()) if pid]
        for row in used:
            for place, is_soft in [(row + 2, True), (row + 1, False)]:
                deadline = _shared[place]
                if 0 < deadline <= time.monotonic() and enforced.get(place) != deadline:
                    with suppress(RuntimeError):  # The active requests changed, so look again.
                        _interrupt(int(_shared[row]), is_soft=is_soft)
                        enforced[place] = deadline


def _interrupt(pid: int, *, is_soft: bool) -> None:
    """Only if Celery knows it to be at work: a process that died may have left a deadline."""
    for request in tuple(state.active_requests):
        if request.worker_pid == pid and isinstance(request, WakeRequest):
            with suppress(ProcessLookupError):
                os.kill(pid, SIG_SOFT_TIMEOUT if is_soft else signal.SIGKILL)
            hard, soft = request.step_limits
            log.log(
                logging.WARNING if is_soft else logging.ERROR,
                "%s time limit (%ss) exceeded for a step of %s[%s]",
                *(("Soft", soft) if is_soft else ("Hard", hard)),
                request.name,
                request.id,
            )
