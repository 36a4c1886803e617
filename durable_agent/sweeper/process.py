"""The sweeper's own process.

The worker writes lines of JSON to its standard input, which name revoked ids or the queues that it
now reads. The sweeper ends when the worker does.
"""

import json
import logging
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import django
from celery import current_app
from django.db import connections, reset_queries
from kombu.utils.imports import symbol_by_name

from durable_agent import conf

NAME = "durable-sweeper"  # As `top` and `ps -o comm` show it.

News = dict[str, list[str]]


def main(
    app_path: str, database: str, parent: str, worker_id: str, hostname: str, has_receivers: str
) -> None:
    """Set Django up in a fresh interpreter, and serve. A forked sweeper needs only `serve`."""
    _outlast_shutdowns()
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
    """Sweep until the process `parent` is gone."""
    from durable_agent.sweeper.loop import Sweeper  # Not before `main` has set Django up.

    _outlast_shutdowns()
    with suppress(OSError):
        Path("/proc/self/comm").write_text(NAME)
    logging.basicConfig(format="%(message)s")
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    news: queue.SimpleQueue[News] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[news], daemon=True).start()
    sweeper = Sweeper(worker_id, hostname)
    while True:
        pause = sweeper.work()
        reset_queries()
        with suppress(queue.Empty):
            sweeper.hear(news.get(timeout=pause))


def _outlast_shutdowns() -> None:
    """Ctrl-C and systemd signal all of a worker's processes. The worker ends this one last."""
    for name in ("SIGINT", "SIGTERM", "SIGQUIT", "SIGHUP"):
        if number := getattr(signal, name, None):
            signal.signal(number, lambda *_: None)  # A subprocess would inherit SIG_IGN.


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
