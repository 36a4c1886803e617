"""Letting a step finish when a signal is sent to all of a worker's processes, as systemd does.

The worker's main process takes SIGTERM as the start of a warm shutdown, but a prefork child dies of
it at once, and a call that it was making then has an unknown outcome. So a child that is working on
a run puts the signal off. The main process also ends its children with SIGTERM, for a cold shutdown
and for `revoke(terminate=True)`. It says so first, and that signal is obeyed. A hard time limit
needs no such word, since Celery follows it with SIGKILL a tenth of a second later.
"""

import mmap
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

from celery import bootsteps
from celery.concurrency import prefork

from durable_agent.celery import private
from durable_agent.celery.worker import this_worker

# On SIGHUP the main process shuts down warmly too, and then restarts.
_WARM = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_EVERY_CHILD = -1
_SLOTS = 4096


class _KillList:
    """The children that the main process is ending, in memory that it shares with them."""

    def __init__(self) -> None:
        self.main_process = os.getpid()
        self._ids = memoryview(mmap.mmap(-1, _SLOTS * 4)).cast("i")
        self._slots = cycle(range(_SLOTS))

    def add(self, process_id: int) -> None:
        self._ids[next(self._slots)] = process_id

    def has_this_process(self) -> bool:
        return os.getpid() in self._ids or _EVERY_CHILD in self._ids


_kill_list: _KillList | None = None


class AnnounceKills(bootsteps.StartStopStep):
    """Tells the pool's children which of them the main process means to end."""

    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        global _kill_list
        _kill_list = self.kill_list = _KillList()  # Before the pool forks.
        # A soft shutdown ends by killing, so no further step should begin during it.
        private.before_soft_shutdown(worker, this_worker.stop)

    def start(self, worker: Any) -> None:
        if isinstance(worker.pool, prefork.TaskPool):
            private.before_terminating_a_child(worker.pool, self.kill_list.add)

    def terminate(self, worker: Any) -> None:
        self.kill_list.add(_EVERY_CHILD)  # Steps end in reverse order, so the pool is next.


@contextmanager
def put_off() -> Iterator[None]:
    """Delay SIGTERM and SIGHUP in a prefork child until the block ends.

    It wraps only this app's own messages, so plain tasks keep Celery's handlers.
    """
    kill_list = _kill_list
    is_child = kill_list is not None and os.getpid() != kill_list.main_process
    if not (kill_list and is_child and threading.current_thread() is threading.main_thread()):
        yield
        return
    originals: dict[int, Any] = {one: signal.getsignal(one) for one in _WARM}
    originals = {number: handler for number, handler in originals.items() if callable(handler)}
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if kill_list.has_this_process():
            originals[number](number, frame)
        received.append(number)

    for number in originals:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in originals.items():
            signal.signal(number, handler)
    # If the worker is shutting down, its main process ends this child, so the signal is dropped.
    if received and not this_worker.is_stopping:
        signal.raise_signal(received[0])
