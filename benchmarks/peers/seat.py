"""What a system's client and workers are told, through the environment."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

WORKERS = 2
# For each worker process: PostgreSQL allows 100 by default, and the client needs some.
MOST_CONNECTIONS = 44
_VARIABLE = "BENCHMARK_SEAT"
_MESSAGE_BYTES = 48


@dataclass(frozen=True)
class Seat:
    system: str
    name: str  # Of its database and its queue.
    url: str  # The way to the database under the condition that is measured.
    direct_url: str
    broker_url: str
    folder: str
    provider_port: int
    settings: Settings

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def path(self, name: str) -> Path:
        return Path(self.folder, name)


@cache
def mine() -> Seat:
    return Seat(**json.loads(os.environ[_VARIABLE]))


def system() -> Any:
    return import_module(f"benchmarks.peers.systems.{mine().system}")


@cache
def pipe(name: str) -> int:
    return os.open(mine().path(name), os.O_RDWR)


def hand_over(*message: object) -> None:
    """To whichever worker thread is free, for the cost of one write to a pipe."""
    os.write(pipe("queue"), json.dumps(message).encode().ljust(_MESSAGE_BYTES))


def take_over() -> Any:
    return json.loads(os.read(pipe("queue"), _MESSAGE_BYTES))


def ring(result: int) -> None:
    """Tell the client that a run is in its last step. It costs every system one write to a pipe."""
    os.write(pipe("bell"), b"%d\n" % result)


def say_ready() -> None:
    mine().path(f"ready-{os.getpid()}").touch()
