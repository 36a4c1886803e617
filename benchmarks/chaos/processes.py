"""The processes that faults are aimed at. Each was started here, and ends with this one."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from durable_agent.sweeper.process import NAME
from project.demo.processes import Service, Trouble

HOST = "127.0.0.1"
PATIENCE = 120
CONCURRENCY = {"prefork": 3, "threads": 4, "gevent": 8, "solo": 1}


class Program(Service):
    def __init__(self, name: str, folder: Path, *command: str) -> None:
        super().__init__(name, folder / f"{name}.log", *command[1:], python=command[0])

    def end(self, number: signal.Signals) -> None:
        """Signal the first process alone, and wait until it has ended."""
        self._process.send_signal(number)
        wait_until(self.has_ended, f"{self.name} to end")
        self.kill()

    def has(self, pid: int) -> bool:
        with suppress(ProcessLookupError, PermissionError):
            return any(os.getpgid(pid) == guard.pid for guard in self._children[:1])
        return False

    def members(self) -> dict[int, str]:
        """The command line of each living process of the group, but for its guard."""
        groups = [child.pid for child in self._children[:1]]
        command = ["ps", "-Aww", "-o", "pgid=,pid=,stat=,comm=,args="]
        listing = subprocess.check_output(command, text=True, errors="replace")
        return {
            int(pid): " ".join(words)
            for group, pid, state, *words in map(str.split, listing.splitlines())
            if int(group) in groups and pid != group and state[0] != "Z"
        }


class Worker(Program):
    def __init__(self, pool: str, folder: Path, app: str = "benchmarks.chaos.tasks") -> None:
        super().__init__(
            pool,
            folder,
            *(sys.executable, "-m", "celery", f"--app={app}", "worker"),
            *(f"--hostname={pool}@chaos", f"--pool={pool}", f"--concurrency={CONCURRENCY[pool]}"),
            *("--without-gossip", "--without-mingle", "--without-heartbeat"),
        )
        self.marks = folder / "busy"

    def busy(self, marks: str = "*") -> list[int]:
        """Its processes that are in the middle of a task, or were when they were frozen."""
        pids = {int(mark.name.partition(".")[0]) for mark in self.marks.glob(marks)}
        return sorted(filter(self.has, pids))

    def forget(self, pid: int) -> None:
        """It was killed, and until it is reaped it would seem to be busy."""
        for mark in self.marks.glob(f"{pid}.*"):
            mark.unlink(missing_ok=True)

    def sweepers(self) -> list[int]:
        return [pid for pid, command in self.members().items() if command.startswith(NAME)]


def send(number: signal.Signals, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def forget_real_servers() -> None:
    """These variables outrank settings, and may name somebody's real servers."""
    for name in [name for name in os.environ if name.startswith(("CELERY_", "RABBITMQ_", "PG"))]:
        del os.environ[name]


def spare_port() -> int:
    with socket.create_server((HOST, 0)) as spare:
        return int(spare.getsockname()[1])


def wait_until(condition: Callable[[], object], what: str) -> None:
    give_up_at = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > give_up_at:
            raise Trouble(f"Waited {PATIENCE} s in vain for {what}.")
        time.sleep(0.1)
