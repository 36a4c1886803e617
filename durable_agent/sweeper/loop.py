"""What the sweeper does, and when: it sweeps, and reports that its worker is alive."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

from durable_agent import conf, watchdog
from durable_agent.runs import steering
from durable_agent.store import connections
from durable_agent.sweeper import sweeps, workers
from durable_agent.sweeper.notices import Teller

log = logging.getLogger(__name__)


class Sweeper:
    def __init__(self, worker_id: UUID, hostname: str) -> None:
        self.worker_id, self.hostname = worker_id, hostname
        self.queues: list[str] = []
        self.revoked: list[str] = []
        self.teller = Teller()
        self.is_sweeping = self.has_more = False
        self.worked_at = time.monotonic()
        self.sweep_at = self.report_at = 0.0
        self.connection = connections.unpooled(conf.DATABASE())
        # The first and the last of an unbroken series of moments when the database took a write.
        self.writable_since = self.writable_at = -math.inf

    def hear(self, news: dict[str, list[str]]) -> None:
        """Take a message from the worker. What it bears on is then due at once."""
        if "queues" in news:
            self.queues, self.report_at = news["queues"], 0
        elif "working" in news:
            self.worked_at = time.monotonic()
        else:
            self.revoked, self.sweep_at = self.revoked + news["revoked"], 0

    def work(self) -> float:
        """Do what is due. Returns the seconds until more is."""
        if time.monotonic() >= self.sweep_at:
            self.sweep()
        if time.monotonic() >= self.report_at:
            self.report()
        return max(min(self.sweep_at, self.report_at) - time.monotonic(), 0)

    def sweep(self) -> None:
        pause, self.is_sweeping = conf.SWEEP_SECONDS(), False
        with self._surviving("A sweep"):
            self._try_a_write()
            steering.revoke(self.revoked)
            self.revoked = []
            counts = sweeps.sweep(self.teller.nudge, self.could_workers_write)
            self.has_more = sweeps.has_more(counts)
            if self.has_more:
                pause /= 10
            self.is_sweeping = True
        self.sweep_at = time.monotonic() + pause

    def report(self) -> None:
        with self._surviving("A sign of life"):
            self._try_a_write()
            workers.report(
                self.worker_id,
                self.hostname,
                self.queues,
                is_sweeping=self.is_sweeping,
                is_catching_up=self.has_more or not self.could_workers_write(),
                is_idle=time.monotonic() - self.worked_at > workers.silence(),
            )
        self.report_at = time.monotonic() + workers.silence() / 6

    def could_workers_write(self) -> bool:
        """Whether the database has been taking writes for long enough to blame a silent worker.

        In an outage, leases and calls' deadlines run out while their workers live, and hold results
        that they cannot store. Those get time to reconnect. A new sweeper allows that time too,
        since it may have started just after an outage.
        """
        has_stalled = time.monotonic() - self.writable_at > _longest_gap()
        return not has_stalled and self.writable_at - self.writable_since >= workers.silence()

    def _try_a_write(self) -> None:
        connections.try_a_write()
        if (now := time.monotonic()) - self.writable_at > _longest_gap():
            self.writable_since = now
        self.writable_at = now

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """Log an error and go on, with a new connection in case the old one was at fault."""
        try:
            with connections.standing_in(self.connection), watchdog.Watch(self.connection):
                yield
        except Exception as error:
            log.warning(
                "%s failed, and will be repeated. %s: %s", what, type(error).__name__, error
            )
            connections.disconnect(self.connection, error)
            if isinstance(error, connections.OUTAGES):
                self.writable_at = -math.inf


def _longest_gap() -> float:
    """The longest pause between two writes that does not count as an outage of the database."""
    return workers.silence() / 2
