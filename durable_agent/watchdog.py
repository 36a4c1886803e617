"""Ends the wait for a PostgreSQL server that has gone silent.

An old primary may vanish without resetting its connections. A query on one then waits for a quarter
of an hour, or for ever if a proxy in between keeps acknowledging it. PostgreSQL's drivers have no
timeout for that, so one thread in each process shuts the socket down. The query then fails as it
would after a reset.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar

from durable_agent import conf

_TICK_SECONDS = 0.25
_WAITING_FOR_AN_ANSWER = 1  # libpq's PQTRANS_ACTIVE.


def patience() -> float:
    """How long the database may be silent. A worker must be back before its leases run out."""
    return min(max(conf.LEASE_SECONDS() / 3, 2.0), 10.0)


class Watch:
    """In this block, a query on one of Django's connections fails if it goes unanswered.

    Without `seconds`, the limit is `patience()`. It doubles after each query that has reached it,
    so one that is merely slow gets through when it is repeated.
    """

    _last_limit: ClassVar[float] = 0.0
    _last_cut_at: ClassVar[float] = 0.0

    def __init__(self, connection: Any, seconds: float | None = None) -> None:
        self.connection, self.seconds = connection, seconds
        self.waited = self.limit = 0.0

    def __enter__(self) -> None:
        if self.connection.vendor == "postgresql":
            _watches(os.getpid()).add(self)

    def __exit__(self, *_: object) -> None:
        if self.connection.vendor == "postgresql":
            _watches(os.getpid()).discard(self)

    def tick(self) -> None:
        """Ticks are counted, and not seconds: a process that was frozen has not been waiting."""
        if not _is_waiting(driver := self.connection.connection):
            self.waited = 0.0
            return
        if not self.waited:
            is_repeated = time.monotonic() < Watch._last_cut_at + Watch._last_limit
            self.limit = self.seconds or (2 * Watch._last_limit if is_repeated else patience())
        self.waited += _TICK_SECONDS
        if self.waited <= self.limit:
            return
        with socket.fromfd(driver.fileno(), socket.AF_INET, socket.SOCK_STREAM) as copy:
            if _is_waiting(driver):  # Otherwise its descriptor may be another socket's by now.
                if not self.seconds:
                    Watch._last_limit, Watch._last_cut_at = self.limit, time.monotonic()
                copy.shutdown(socket.SHUT_RDWR)


def _is_waiting(driver: Any) -> bool:
    is_open = driver is not None and not driver.closed
    return is_open and driver.info.transaction_status == _WAITING_FOR_AN_ANSWER


@cache
def _watches(process_id: int) -> set[Watch]:
    """Threads do not survive a fork, so each process starts its own."""
    watches: set[Watch] = set()
    threading.Thread(target=_patrol, args=[watches], name="durable-watchdog", daemon=True).start()
    return watches


def _patrol(watches: set[Watch]) -> None:
    while True:
        time.sleep(_TICK_SECONDS)
        for watch in watches.copy():
            with suppress(Exception):  # Its own thread has just closed the connection.
                watch.tick()
