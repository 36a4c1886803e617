"""Keeps a sweeper running beside `celery worker`.

It is a process, because the worker's own timers stop while the broker is down. The first is forked
before the worker has any socket or task, so it shares the worker's memory and starts at once. One
that replaces it is a fresh interpreter.
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from uuid import uuid4

from celery import Celery
from django.db import connections

from durable_agent import conf
from durable_agent.models import Run
from durable_agent.signals import needs_a_person, person_decided, run_ended
from durable_agent.sweeper import forked, process
from durable_agent.sweeper.forked import Forked

log = logging.getLogger(__name__)

_SIGNALS = (needs_a_person, person_decided, run_ended)
_RESTART_SECONDS = 1.0
_REPEAT_REVOKES_SECONDS = 60.0


class Supervisor:
    """Starts the sweeper, passes the worker's news on to it, and restarts it when it dies."""

    def __init__(self, app: Celery, hostname: str) -> None:
        self.app, self.hostname, self.id = app, hostname, uuid4()
        self.queues: list[str] = []
        self.stopped = threading.Event()
        self.guard = threading.Lock()
        self.revokes: deque[tuple[float, list[str]]] = deque(maxlen=1000)
        self.child: Forked | subprocess.Popen[bytes] = (
            Forked(partial(process.serve, os.getpid(), self.id, hostname))
            if forked.is_safe()
            else self._launch()
        )
        threading.Thread(target=self._watch, name="durable-sweeper", daemon=True).start()

    def revoke(self, task_ids: Iterable[str]) -> None:
        """Have the sweeper cancel these runs.

        The worker's main process cannot: a connection that it opened would leak into the pool.
        """
        with self.guard:
            self.revokes.append((time.monotonic(), revoked := list(task_ids)))
            self._tell(revoked=revoked)

    def consume(self, queues: Iterable[str]) -> None:
        """The worker now reads these queues, which the sweeper reports for it."""
        with self.guard:
            if (names := sorted(queues)) != self.queues:
                self.queues = names
                self._tell(queues=names)

    def note_work(self) -> None:
        """The worker has just had a run or a task, so it is not idle."""
        with self.guard:
            self._tell(working=[])

    def stop(self) -> None:
        self.stopped.set()
        self.child.kill()

    def _tell(self, **news: list[str]) -> None:
        assert self.child.stdin is not None
        with suppress(OSError, ValueError):
            self.child.stdin.write(json.dumps(news).encode() + b"\n")

    def _launch(self) -> "subprocess.Popen[bytes]":
        database = str(connections[conf.DATABASE()].settings_dict["NAME"])
        arguments = [
            _import_path(self.app),
            database,
            str(os.getpid()),
            str(self.id),
            self.hostname,
            "yes" if any(signal.has_listeners(Run) for signal in _SIGNALS) else "",
        ]
        return subprocess.Popen(
            [sys.executable, "-m", "durable_agent.sweeper.process", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def _watch(self) -> None:
        while True:
            with self.child as child:
                assert child.stderr is not None
                for line in child.stderr:
                    log.warning("Sweeper: %s", line.decode(errors="replace").rstrip())
            if self.stopped.wait(_RESTART_SECONDS):
                return
            log.warning("The sweeper ended with status %s; starting another.", child.returncode)
            self._relaunch()

    def _relaunch(self) -> None:
        """Start another, and repeat the latest revokes, which the last one may have missed."""
        with self.guard:
            self.child = self._launch()
            self._tell(queues=self.queues)
            for revoked_at, revoked in self.revokes:
                if time.monotonic() - revoked_at < _REPEAT_REVOKES_SECONDS:
                    self._tell(revoked=revoked)


def _import_path(app: Celery) -> str:
    """Where the sweeper finds the app. Empty if setting Django up must be enough."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("celery", "__main__", "__mp_main__"):
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if value is app:
                    return f"{name}:{attribute}"
    return ""
