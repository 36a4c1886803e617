"""The sweeper's own process. It hears of revokes and queues from its parent, and ends with it."""

import json
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

import django
from celery import current_app
from django.db import connections, reset_queries
from kombu.utils.imports import symbol_by_name

from durable_agent import conf

log = logging.getLogger(__name__)

NAME = "durable-sweeper"  # As `top` and `ps -o comm` show it.

News = dict[str, list[str]]


def main(
    app_path: str, database: str, parent: str, worker_id: str, hostname: str, has_receivers: str
) -> None:
    """For a fresh interpreter."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["CELERY_SKIP_CHECKS"] = "1"  # Its worker has run them.
    if app_path:
        symbol_by_name(app_path).set_current()
    django.setup()
    connection = connections[conf.DATABASE()]
    connection.settings_dict["NAME"] = database  # A test run's worker is not on the usual one.
    if has_receivers:  # Some may be in modules of tasks, which a sweeper otherwise never loads.
        current_app.loader.import_default_modules()
    serve(int(parent), UUID(worker_id), hostname)


def serve(parent: int, worker_id: UUID, hostname: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C starts a warm shutdown, which we outlast.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with suppress(OSError):
        Path("/proc/self/comm").write_text(NAME)
    logging.basicConfig(format="%(message)s")
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    news: queue.SimpleQueue[News] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[news], daemon=True).start()
    sweeper = _Sweeper(worker_id, hostname)
    while True:
        pause = sweeper.work()
        reset_queries()
        with suppress(queue.Empty):
            sweeper.hear(news.get(timeout=pause))


class _Sweeper:
    def __init__(self, worker_id: UUID, hostname: str) -> None:
        from durable_agent.sweeper.notices import Teller

        self.worker_id, self.hostname = worker_id, hostname
        self.queues: list[str] = []
        self.revoked: list[str] = []
        self.teller = Teller()
        self.is_sweeping = False
        self.may_lack_causes = True
        self.sweep_at = self.report_at = 0.0

    def hear(self, news: News) -> None:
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
        from durable_agent.runs import steering
        from durable_agent.sweeper import sweeps

        pause, self.is_sweeping = conf.SWEEP_SECONDS(), False
        with _surviving("A sweep"):
            steering.revoke(self.revoked)
            self.revoked = []
            self.may_lack_causes = self.may_lack_causes and sweeps.wake_without_cause() > 0
            if sweeps.has_more(sweeps.sweep(self.teller.nudge)):
                pause /= 10
            self.is_sweeping = True
        self.sweep_at = time.monotonic() + pause

    def report(self) -> None:
        from durable_agent.sweeper import workers

        with _surviving("A sign of life"):
            workers.report(self.worker_id, self.hostname, self.queues, is_sweeping=self.is_sweeping)
        self.report_at = time.monotonic() + workers.silence() / 6


@contextmanager
def _surviving(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s failed, and will be repeated. %s: %s", what, type(error).__name__, error)
        connections[conf.DATABASE()].close()


def _listen(news: "queue.SimpleQueue[News]") -> None:
    for line in sys.stdin:
        news.put(json.loads(line))
    os._exit(0)


def _end_with(parent: int) -> None:
    """Pool processes hold the parent's end of our pipe open too, so it may never close."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
