"""One system on the stage: its database, its client process and its workers."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from redis import Redis

from benchmarks.peers import client, conditions
from benchmarks.peers.conditions import Condition
from benchmarks.peers.provider import Provider
from benchmarks.peers.seat import WORKERS, Seat, Settings
from benchmarks.peers.work import Job
from benchmarks.stage.settings import CELERY_BROKER_URL, SCRATCH

T = TypeVar("T")

redis = Redis.from_url(CELERY_BROKER_URL)
_serials = itertools.count(1)
# For a system's client and sweepers, and for connections that its workers open late.
_SPARE_CONNECTIONS = 10


@dataclass(frozen=True)
class Venue:
    condition: Condition
    provider: Provider
    folder: Path
    relays_clients: bool = True  # If not, the relay counts only what the workers ask.

    @contextmanager
    def seating(self, systems: Iterable[str]) -> Iterator[list["Contender"]]:
        with ExitStack() as stack:
            seated = [stack.enter_context(self._seat(system)) for system in systems]
            together(lambda one: one.ask(client.install), seated)
            yield seated

    @contextmanager
    def _seat(self, system: str) -> Iterator["Contender"]:
        name = f"{SCRATCH}_{next(_serials):03}"
        (folder := self.folder / name).mkdir()
        for pipe in ("bell", "queue"):
            os.mkfifo(folder / pipe)
        with self.condition.database(name) as urls:
            seat = Seat(system, name, *urls, CELERY_BROKER_URL, str(folder), self.provider.port, {})
            contender = Contender(seat, self)
            try:
                yield contender
            finally:
                contender.close()


class Contender:
    def __init__(self, seat: Seat, venue: Venue) -> None:
        self.seat, self.venue, self.system = seat, venue, seat.system
        self.workers: list[subprocess.Popen[bytes]] = []
        self.next_number = next(_serials) * 1_000_000  # The provider tells runs apart by number.
        self.client_seat = seat if venue.relays_clients else replace(seat, url=seat.direct_url)
        self.most_held: dict[str, int] = {}  # The connections seen, for each of its settings.
        self._open_client()

    def _open_client(self) -> None:
        spawn, environment = multiprocessing.get_context("spawn"), self.client_seat.environment()
        self.client = ProcessPoolExecutor(1, spawn, client.enter, (environment,))
        self.client_pid = self.client.submit(os.getpid)

    def _close_client(self) -> None:
        with suppress(BrokenProcessPool, ProcessLookupError):  # It may be waiting for a run.
            os.kill(self.client_pid.result(), signal.SIGKILL)
        self.client.shutdown(cancel_futures=True)

    def ask(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.client.submit(function, *arguments).result()

    def numbers(self, runs: int) -> range:
        self.next_number += runs
        return range(self.next_number - runs, self.next_number)

    def start(self, job: Job, runs: int) -> range:
        self.ask(client.start, job, numbers := self.numbers(runs), self.seat.settings)
        return numbers

    def measure(self, job: Job, runs: int) -> float:
        numbers, callers = self.numbers(runs), self.venue.condition.callers
        self.numbers(job.steps)  # Its later steps and its children take the numbers that follow.
        seconds = self.ask(client.measure, job, numbers, self.seat.settings, callers)
        for verb, keys in job.requests(numbers).items():
            if sorted(one.number for one in self.venue.provider.received(verb, keys)) != [*keys]:
                raise client.Failed(f"{self.system} did not {verb} exactly once for each run.")
        return seconds

    def sql(self, statement: str, *values: Any) -> list[Any]:
        with psycopg.connect(self.seat.direct_url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else []

    def configure(self, settings: Settings) -> None:
        """Leaves it with frozen workers that have these settings."""
        if settings != self.seat.settings or not self.workers:
            self.kill()
            self.seat = replace(self.seat, settings=settings)
            self.launch()
        self.signal(signal.SIGSTOP)

    def launch(self) -> None:
        """Returns when every worker says that it is taking work."""
        command = [sys.executable, "-m", "benchmarks.peers.worker"]
        environment = os.environ | self.seat.environment()
        del environment["DJANGO_SETTINGS_MODULE"]
        is_one_family = self.seat.settings.get("pool") == "prefork"
        workers = 1 if is_one_family else self.seat.settings.get("workers", WORKERS)
        self.workers = [
            subprocess.Popen([*command, str(place)], env=environment, process_group=0)
            for place in range(workers)
        ]
        for worker in self.workers:
            while not self.seat.path(f"ready-{worker.pid}").exists():
                if worker.poll() is not None:
                    raise client.Failed(f"A worker of {self.system} ended as it started.")
                time.sleep(0.01)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Outside this, its workers are frozen, so that they do not poll while others run."""
        self.signal(signal.SIGCONT)
        time.sleep(0.1)  # For the timers that fell due meanwhile.
        try:
            yield
        finally:
            self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        for worker in self.workers:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        while self.workers:
            self.workers.pop().wait()

    def make_room(self, settings: Settings, seated: list["Contender"]) -> None:
        """Vacate others, the greediest first, until the server has connections enough for it.

        Frozen workers keep theirs, so otherwise the systems would have to share the server's limit.
        Until it has run with these settings, each thread is taken to need a connection.
        """
        held, free = conditions.connections()
        threads = 0 if self.system == "plain" else WORKERS * settings["threads"]
        wanted = self.most_held.get(str(settings), threads) + _SPARE_CONNECTIONS
        for other in sorted(seated, key=lambda one: -held[one.seat.name]):
            if other is not self and held[other.seat.name] and free + held[self.seat.name] < wanted:
                other.vacate()
                free += held[other.seat.name]

    def note_connections(self) -> None:
        key, held = str(self.seat.settings), conditions.connections()[0][self.seat.name]
        self.most_held[key] = max(self.most_held.get(key, 0), held)

    def vacate(self) -> None:
        """Give up every connection. It has a new client, and no workers until it is configured."""
        self.kill()
        self._close_client()
        self._open_client()
        self.client_pid.result()  # So that it does not load during another system's round.

    def start_afresh(self) -> None:
        """After a failure: a run that it left unfinished would ring the bell in a later round."""
        self.vacate()
        self._delete_messages()
        self.venue.condition.recreate(self.seat.name)
        self.ask(client.install)

    def close(self) -> None:
        self.kill()
        self._close_client()
        self._delete_messages()

    def _delete_messages(self) -> None:
        for key in redis.scan_iter(f"*{self.seat.name}*"):
            redis.delete(key)


def together(act: Callable[[Contender], object], contenders: list[Contender]) -> None:
    with ThreadPoolExecutor(len(contenders) or 1) as threads:
        list(threads.map(act, contenders))
