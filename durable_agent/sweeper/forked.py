"""A forked child that stands in for a `subprocess.Popen` with pipes for its input and errors."""

import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from django.db import connections
from kombu.utils.compat import detect_environment


def is_safe() -> bool:
    """Not where it would inherit the locks of other threads, or carry greenlets."""
    is_alone = threading.active_count() == 1 and detect_environment() == "default"
    return sys.platform == "linux" and is_alone


class Forked:
    def __init__(self, target: Callable[[], None]) -> None:
        for connection in connections.all(initialized_only=True):
            connection.close()
            if connection.settings_dict["OPTIONS"].get("pool"):
                connection.close_pool()  # type: ignore[attr-defined]
        (their_input, ours), (errors, their_errors) = os.pipe(), os.pipe()
        self.returncode: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.dup2(their_input, 0)
                os.dup2(their_errors, 2)
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                for descriptor in (their_input, ours, errors, their_errors):
                    os.close(descriptor)
                sys.stdin, sys.stderr = os.fdopen(0), os.fdopen(2, "w", buffering=1)
                # As in a pool process: Celery drops the sockets that it holds.
                multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
                target()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(their_input)
        os.close(their_errors)
        self.stdin, self.stderr = os.fdopen(ours, "wb", buffering=0), os.fdopen(errors, "rb", 0)

    def terminate(self) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stdin.close()
        self.stderr.close()
        self.returncode = 0
        with suppress(ChildProcessError):
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
