"""Publishing that holds its caller for a second at most, and never raises.

Celery's pooled connection takes many seconds to notice a dead broker, and may never notice a silent
one. Socket timeouts are not enough either: each transport has its own or none, and none covers the
look-up of a host's name or a reply that trickles in. So all that touches the broker happens on a
thread of its own, which the caller can stop waiting for.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from operator import methodcaller
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from celery import Celery
from celery.app import app_or_default
from kombu import Producer

log = logging.getLogger(__name__)

_TIMEOUT = 1.0
_QUICK = 0.5  # After a slower message, callers do not wait until one has been this quick again.
_STUCK = 10.0  # A connection that spends this long on one message is replaced.
_MAX_WAITING = 1000
_WARN_EVERY = 2.0
_FAIL_FAST = {
    "redis": {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT},
    "amqp": {"read_timeout": _TIMEOUT, "write_timeout": _TIMEOUT},
}


def use(action: Callable[[Any], Any]) -> None:
    """Call `action` with a producer that has only `publish`, `maybe_declare` and `hand_over`.

    The action, and with it the receivers of Celery's signals, runs on the caller's thread. What it
    publishes may be sent late, twice or not at all.
    """
    publisher = _publisher_of(app_or_default(), os.getpid())
    try:
        action(publisher)
    except Exception as error:
        publisher.warn(type(error).__name__)


class _Job(NamedTuple):
    send: Callable[[Producer], Any]
    given_at: float
    is_over: threading.Event


class _Publisher:
    """What one process knows of its broker, whichever connection it is using."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        urls = app.conf.broker_write_url
        self.urls = deque(urls.split(";") if isinstance(urls, str) else urls or [])
        self.sender: _Sender | None = None
        self.is_slow = False
        self.patience = _STUCK
        self.quiet_until = 0.0
        self.guard = threading.Lock()

    def publish(self, body: Any, **options: Any) -> None:
        self.hand_over(methodcaller("publish", body, **options))

    def maybe_declare(self, entity: Any) -> None:
        self.hand_over(methodcaller("maybe_declare", entity))

    def hand_over(self, send: Callable[[Producer], Any]) -> None:
        """Have `send` called with kombu's own producer, on the connection's thread.

        The caller waits if the broker is quick, so that a script's last message is not lost.
        """
        job, waits = _Job(send, time.monotonic(), threading.Event()), not self.is_slow
        with self.guard:
            if self.sender and self.sender.is_stuck():
                self.patience *= 2  # Its thread may never end, so there must not be many like it.
                self.urls.rotate(-1)
                self.sender = None
            self.sender = self.sender or _Sender(self)
            if self.sender.jobs.qsize() >= _MAX_WAITING:
                raise TimeoutError
            self.sender.jobs.put(job)
        if waits and not job.is_over.wait(_QUICK):
            self.is_slow = True
            if not job.is_over.wait(_TIMEOUT - _QUICK):
                raise TimeoutError

    def warn(self, finding: str) -> None:
        if time.monotonic() >= self.quiet_until:
            self.quiet_until = time.monotonic() + _WARN_EVERY
            log.warning(
                "The broker did not take a wake-up (%s). The run is stored, and a worker's "
                "sweeper will find it.",
                finding,
            )


class _Sender:
    """One connection, and the only thread that uses it."""

    def __init__(self, publisher: _Publisher) -> None:
        self.publisher = publisher
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self.producer: Producer | None = None
        self.busy_since: float | None = None
        threading.Thread(target=self.serve, name="durable-publisher", daemon=True).start()

    def is_stuck(self) -> bool:
        since = self.busy_since
        return since is not None and time.monotonic() - since > self.publisher.patience

    def serve(self) -> None:
        publisher = self.publisher
        while True:
            job = self.jobs.get()
            self.busy_since = began = time.monotonic()
            is_sent = self.send(job)
            with publisher.guard:
                self.busy_since = None
                is_replaced = publisher.sender is not self
            if is_replaced:
                return self.disconnect()
            publisher.is_slow = time.monotonic() - job.given_at > _QUICK
            job.is_over.set()
            if is_sent:
                publisher.patience = _STUCK
            elif time.monotonic() - began > _QUICK:
                self.drop_waiting()

    def send(self, job: _Job) -> bool:
        # One try for a connection that has gone stale, and one for each address.
        for _ in range(len(self.publisher.urls) + 1):
            try:
                self.producer = self.producer or self.connect()
                job.send(self.producer)
                return True
            except Exception as error:
                finding = type(error).__name__
                self.disconnect()
        self.publisher.warn(finding)
        return False

    def drop_waiting(self) -> None:
        """They would time out too, one after another, and delay the first message that could go."""
        with suppress(Empty):
            while True:
                self.jobs.get_nowait().is_over.set()

    def connect(self) -> Producer:
        app, urls = self.publisher.app, self.publisher.urls
        driver = app.connection_for_write().transport.driver_type
        connection = app.connection_for_write(
            list(urls),
            connect_timeout=_TIMEOUT,
            transport_options={"max_retries": 0, **_FAIL_FAST.get(driver, {})},
        )
        try:
            return app.amqp.Producer(connection.default_channel, auto_declare=False)
        except Exception:
            urls.rotate(-1)
            raise

    def disconnect(self) -> None:
        producer, self.producer = self.producer, None
        if producer:
            with suppress(Exception):
                producer.connection.collect(socket_timeout=0.1)


@cache
def _publisher_of(app: Celery, process_id: int) -> _Publisher:
    """Neither a socket nor a thread can be shared across a fork, so each process has its own."""
    return _Publisher(app)
