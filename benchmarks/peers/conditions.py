"""How far the database is, and how slow its disk. No setting of the server is changed."""

import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg

from benchmarks.stage.settings import SCRATCH, SERVER_URL

CONDITIONS = {
    "loopback": "On loopback",
    "distant": "1.5 ms to the database",
    "slow-disk": "1 ms for each commit",
}
ROUND_TRIP_MICROSECONDS = 1500
COMMIT_MICROSECONDS = 1000
CONNECTIONS = "FROM pg_stat_activity WHERE backend_type = 'client backend'"


@dataclass(frozen=True)
class Condition:
    name: str
    server_url: str = SERVER_URL
    round_trips: Callable[[], int] = lambda: 0  # So far. Only the relay counts them.

    @property
    def callers(self) -> int:
        """Threads that start runs: enough that waiting for the database does not hold them up."""
        return 1 if self.name == "loopback" else 4

    @contextmanager
    def database(self, name: str) -> Iterator[tuple[str, str]]:
        """A new database's address under this condition, and its direct address."""
        try:
            self.recreate(name)
            yield _naming(self.server_url, name), _naming(SERVER_URL, name)
        finally:
            _administer(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")

    def recreate(self, name: str) -> None:
        settings = {"synchronous_commit": "on"}
        if self.name == "slow-disk":
            # Each flush of the log waits. As on a real disk, one flush may serve several commits.
            settings |= {"commit_delay": str(COMMIT_MICROSECONDS), "commit_siblings": "0"}
        _administer(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)", f"CREATE DATABASE {name}")
        _administer(*(f"ALTER DATABASE {name} SET {k} = {v}" for k, v in settings.items()))

    def verify(self) -> dict[str, float]:
        """Measure a round trip, and what a commit adds to one."""
        with (
            self.database(f"{SCRATCH}_probe") as (url, _),
            psycopg.connect(url, autocommit=True) as connection,
        ):
            connection.execute("CREATE TABLE probe (number int)")
            trip = _median_ms(lambda: connection.execute("SELECT 1"))
            commit = _median_ms(lambda: connection.execute("INSERT INTO probe VALUES (1)")) - trip
        if self.name == "slow-disk" and commit < COMMIT_MICROSECONDS / 2000:
            sys.exit(f"A commit took {commit:.2f} ms. For a slow disk, PostgreSQL needs fsync on.")
        return {"round_trip_ms": trip, "commit_ms": commit}


@contextmanager
def imposed(name: str, folder: Path) -> Iterator[Condition]:
    with ExitStack() as stack:
        yield stack.enter_context(_relayed(folder)) if name == "distant" else Condition(name)


@contextmanager
def _relayed(folder: Path) -> Iterator[Condition]:
    server, program = urlsplit(SERVER_URL), folder / "relay"
    if not (shutil.which("cc") and server.hostname):
        sys.exit("The condition 'distant' needs a C compiler, cc, and a host in DATABASE_URL.")
    subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("relay.c")], check=True)
    command = [program, server.hostname, server.port or 5432, ROUND_TRIP_MICROSECONDS]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(
            list(map(str, command)), stdin=listener.fileno(), stdout=subprocess.PIPE
        ) as relay,
    ):

        def round_trips() -> int:
            assert relay.stdout
            relay.send_signal(signal.SIGUSR1)
            return int(relay.stdout.readline())

        user, at, _ = server.netloc.rpartition("@")
        address = f"{user}{at}127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield Condition("distant", server._replace(netloc=address).geturl(), round_trips)
        finally:
            relay.kill()


def connections() -> tuple[Counter[str], int]:
    """The server's connections to each database, and how many more it would accept."""
    with _connect() as server:
        names = server.execute(f"SELECT datname {CONNECTIONS} AND pid <> pg_backend_pid()")
        held = Counter(name for (name,) in names)
        [(limit,)] = server.execute("SHOW max_connections")
    return held, int(limit) - held.total()


def _connect() -> psycopg.Connection[Any]:
    """A full server takes a moment to notice that the workers who filled it were killed."""
    for _ in range(20):
        with suppress(psycopg.OperationalError):
            return psycopg.connect(SERVER_URL, autocommit=True)
        time.sleep(0.1)
    return psycopg.connect(SERVER_URL, autocommit=True)


def _administer(*statements: str) -> None:
    with _connect() as server:
        for statement in statements:
            server.execute(statement)


def _naming(url: str, database: str) -> str:
    return urlsplit(url)._replace(path=f"/{database}").geturl()


def _median_ms(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(100):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * 1000
