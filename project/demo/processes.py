"""Child processes that cannot outlive this one, however it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import OperationalError

from durable_agent import Conflict, InvalidValue
from project.environment import ROOT

SWEEPER = "durable-sweeper"


class Trouble(Exception):
    """The demo cannot go on. The message says why."""


class Service:
    """`python ARGUMENTS` and its descendants, in a process group of their own."""

    def __init__(self, name: str, log: Path, *arguments: str, python: str = sys.executable) -> None:
        self.name, self.log, self.arguments, self.python = name, log, arguments, python
        self._children: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        # The group's leader waits on a pipe that closes when we end, and then kills the group.
        guard = subprocess.Popen(
            ["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        self._children = [guard]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [self.python, *self.arguments],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=guard.pid,
            )
        self._children.append(self._process)

    def kill(self) -> None:
        """SIGKILL, so nothing gets to tidy up."""
        children, self._children = self._children, []
        if children:
            with suppress(ProcessLookupError):
                os.killpg(children[0].pid, signal.SIGKILL)
        for child in children:
            child.communicate()

    def restart(self) -> None:
        self.kill()
        self.start()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def check(self) -> None:
        if self.has_ended():
            status = self._process.returncode
            raise Trouble(f"The {self.name} ended with status {status}. Its log is {self.log}.")

    def forks(self) -> list[int]:
        """The ids of its children that run its own command line: a worker's pool."""
        listing = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,comm=,args="], text=True)
        rows = [line.split(maxsplit=2) for line in listing.splitlines()]
        others = (row for row in rows if not row[2].startswith(SWEEPER))  # It is a fork too.
        children = [row for row in others if int(row[1]) == self._process.pid]
        return [int(pid) for pid, _, command in children if self.arguments[1] in command.split()]


def exit_with(main: Callable[[], bool]) -> NoReturn:
    """Run `main`, and turn its answer, or what stopped it, into a message and an exit status."""
    _interrupt_once()
    try:
        sys.exit(0 if main() else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except OperationalError as error:
        sys.exit(f"The database cannot be used. Check that it runs, and its URL.\n{error}")
    except (Trouble, CommandError, Conflict, InvalidValue, ImproperlyConfigured) as error:
        sys.exit(str(error))


def _interrupt_once() -> None:
    """Make the first request to stop a `KeyboardInterrupt`, and ignore the rest while we tidy."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
