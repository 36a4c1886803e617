"""A connection to the broker that gives up within two seconds, and never raises.

Celery's pooled one takes many seconds to notice a dead broker, and may never notice a silent one.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from celery import Celery
from celery.app import app_or_default
from kombu import Connection, Producer

log = logging.getLogger(__name__)

_TIMEOUT = 1.0
_QUICK = 0.4  # A failure within this time leaves room for another try.
_REST = 2.0
_FAIL_FAST = {
    "redis": {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT},
    "amqp": {"read_timeout": _TIMEOUT, "write_timeout": _TIMEOUT},
}


def use(action: Callable[[Producer], Any]) -> None:
    """Call `action` with a producer. It may be called twice, or not at all."""
    _publisher_of(app_or_default(), os.getpid()).use(action)


class _Publisher:
    """One process's connection. After a slow failure it skips publishing for `_REST` seconds."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        urls = app.conf.broker_write_url
        self.urls = deque(urls.split(";") if isinstance(urls, str) else urls or [])
        self.producer: Future[Producer] | None = None
        self.resting_until = self.quiet_until = 0.0
        self.guard = threading.Lock()

    def use(self, action: Callable[[Producer], Any]) -> None:
        with self.guard:
            began = time.monotonic()
            if began < self.resting_until:
                return
            # One try for a connection that has gone stale, and one for each address.
            for _ in range(len(self.urls) + 1):
                try:
                    self.producer = self.producer or self.connect()
                    action(self.producer.result(_TIMEOUT))
                    return
                except Exception as error:
                    finding = type(error).__name__
                    self.disconnect()
                if time.monotonic() - began > _QUICK:
                    self.resting_until = time.monotonic() + _REST  # Or every caller would wait.
                    break
            self.warn(finding)

    def connect(self) -> Future[Producer]:
        """In a thread, because no timeout covers the look-up of a host's name."""
        driver = self.app.connection_for_write().transport.driver_type
        connection = self.app.connection_for_write(
            list(self.urls),
            connect_timeout=_TIMEOUT,
            transport_options={"max_retries": 0, **_FAIL_FAST.get(driver, {})},
        )
        producer: Future[Producer] = Future()
        threading.Thread(target=self.open, args=[connection, producer], daemon=True).start()
        return producer

    def open(self, connection: Connection, producer: Future[Producer]) -> None:
        try:
            channel = connection.default_channel
            producer.set_result(self.app.amqp.Producer(channel, auto_declare=False))
        except Exception as error:
            self.urls.rotate(-1)
            producer.set_exception(error)

    def disconnect(self) -> None:
        """A connection that is still being opened is kept, for it may only be slow."""
        if self.producer and self.producer.done():
            producer, self.producer = self.producer, None
            with suppress(Exception):
                producer.result().connection.collect(socket_timeout=0.1)

    def warn(self, finding: str) -> None:
        if time.monotonic() >= self.quiet_until:
            self.quiet_until = time.monotonic() + _REST
            log.warning(
                "The broker did not take a wake-up (%s). The run is stored, and a worker's "
                "sweeper will find it.",
                finding,
            )


@cache
def _publisher_of(app: Celery, process_id: int) -> _Publisher:
    """A socket must not be shared across a fork, so each process has its own."""
    return _Publisher(app)
