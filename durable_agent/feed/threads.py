"""The few threads that make every follower's queries, so that a follower holds no connection.

Each has its own connections, from outside Django's pool, which the site's requests need. A thread
starts when there is work, and closes its connections and ends when there has been none for a while.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from django import db as django_db

from durable_agent import watchdog
from durable_agent.store import connections

T = TypeVar("T")

READERS = 2  # The poller has a third thread, so that a burst of new viewers delays nobody's text.
IDLE_SECONDS = 1.0


def submit(work: Callable[[], T]) -> Future[T]:
    """Call `work` on a reader thread. It must be safe to repeat."""
    return _readers(os.getpid()).submit(work)


@contextmanager
def own_connections() -> Iterator[None]:
    """Give this thread its own connection to every alias, since users may be in any database."""
    for alias in django_db.connections:
        django_db.connections[alias] = connections.unpooled(alias)
    try:
        yield
    finally:
        django_db.connections.close_all()


def query(work: Callable[[], T]) -> T:
    """Call `work`, and once more if it fails, since a restart leaves connections that are dead."""
    try:
        return _attempt(work)
    except connections.OUTAGES:
        return _attempt(work)


def _attempt(work: Callable[[], T]) -> T:
    every = django_db.connections.all()
    try:
        with ExitStack() as watches:
            for one in every:
                watches.enter_context(watchdog.Watch(one))
            return work()
    except connections.OUTAGES as error:
        for one in every:
            connections.disconnect(one, error)
        raise


class _Readers:
    """As a `ThreadPoolExecutor`, whose threads would keep their connections for ever."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._count = 0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        with self._lock:
            self._jobs.put((work, outcome))
            if self._count < READERS:
                threading.Thread(target=self._serve, name="durable-reader", daemon=True).start()
                self._count += 1
        return outcome

    def _serve(self) -> None:
        with own_connections():
            while job := self._next():
                work, outcome = job
                if outcome.set_running_or_notify_cancel():
                    try:
                        outcome.set_result(query(work))
                    except BaseException as error:
                        outcome.set_exception(error)

    def _next(self) -> tuple[Callable[[], Any], Future[Any]] | None:
        while True:
            try:
                return self._jobs.get(timeout=IDLE_SECONDS)
            except Empty:
                django_db.connections.close_all()  # Before another thread can take this place.
            with self._lock:
                if self._jobs.empty():
                    self._count -= 1
                    return None


@cache
def _readers(process_id: int) -> _Readers:
    """Threads do not survive a fork, so each process starts its own."""
    return _Readers()
