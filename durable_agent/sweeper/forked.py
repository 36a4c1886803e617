"""A forked child that stands in for a `subprocess.Popen` with pipes for its input and errors."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import billiard
from django.db import connections
from kombu.utils.compat import detect_environment


def is_safe() -> bool:
    """Whether to fork here. A child would inherit the locks of other threads, and any greenlets."""
    is_alone = threading.active_count() == 1 and detect_environment() == "default"
    return sys.platform == "linux" and is_alone


class Forked:
    def __init__(self, target: Callable[[], None]) -> None:
        for connection in connections.all(initialized_only=True):
            connection.close()
            if connection.settings_dict["OPTIONS"].get("pool"):
                connection.close_pool()  # type: ignore[attr-defined]
        (their_input, ours), (errors, their_errors) = os.pipe(), os.pipe()

        def run() -> None:
            os.dup2(their_input, 0)
            os.dup2(their_errors, 2)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            for descriptor in (their_input, ours, errors, their_errors):
                os.close(descriptor)
            sys.stdin, sys.stderr = os.fdopen(0), os.fdopen(2, "w", buffering=1)
            target()

        # Started as Celery starts its pool, so that the child drops the sockets that Celery holds.
        self._process = billiard.get_context("fork").Process(target=run)
        self._process.start()
        os.close(their_input)
        os.close(their_errors)
        self.stdin, self.stderr = os.fdopen(ours, "wb", buffering=0), os.fdopen(errors, "rb", 0)

    @property
    def returncode(self) -> int | None:
        code: int | None = self._process.exitcode
        return code

    def kill(self) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stdin.close()
        self.stderr.close()
        self._process.join()
