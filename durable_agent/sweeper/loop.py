"""What the sweeper does, and when: it sweeps, and reports that its worker is alive."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

from django.db import connections

from durable_agent import conf
from durable_agent.runs import steering
from durable_agent.sweeper import sweeps, workers
from durable_agent.sweeper.notices import Teller

log = logging.getLogger(__name__)


class Sweeper:
    def __init__(self, worker_id: UUID, hostname: str) -> None:
        self.worker_id, self.hostname = worker_id, hostname
        self.queues: list[str] = []
        self.revoked: list[str] = []
        self.teller = Teller()
        self.is_sweeping = False
        self.sweep_at = self.report_at = 0.0

    def hear(self, news: dict[str, list[str]]) -> None:
        """Take a message from the worker. What it bears on is then due at once."""
        if "queues" in news:
            self.queues, self.report_at = news["queues"], 0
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
        with _surviving("A sweep"):
            steering.revoke(self.revoked)
            self.revoked = []
            if sweeps.has_more(sweeps.sweep(self.teller.nudge)):
                pause /= 10
            self.is_sweeping = True
        self.sweep_at = time.monotonic() + pause

    def report(self) -> None:
        with _surviving("A sign of life"):
            workers.report(self.worker_id, self.hostname, self.queues, is_sweeping=self.is_sweeping)
        self.report_at = time.monotonic() + workers.silence() / 6


@contextmanager
def _surviving(what: str) -> Iterator[None]:
    """Log an error and go on, with a new connection in case the old one was at fault."""
    try:
        yield
    except Exception as error:
        log.warning("%s failed, and will be repeated. %s: %s", what, type(error).__name__, error)
        connections[conf.DATABASE()].close()
