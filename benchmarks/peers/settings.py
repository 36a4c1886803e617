"""Each system's settings: a starting point, then what `--tune` found best, then `--set`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.peers.seat import MOST_CONNECTIONS, Settings

SYSTEMS = {
    "durable": "durable_agent",
    "absurd": "Absurd",
    "dbos": "DBOS",
    "plain": "Celery, storing nothing",
    "bare": "Bare psycopg (the limit)",
}
DURABLE_PEERS = ("absurd", "dbos")

TUNED = Path(__file__).with_name("tuned.json")

# `threads` is for each of the two worker processes. `prefork` is one worker with two children.
_CELERY = {"pool": "prefork", "threads": 1, "prefetch": 4}
DEFAULTS: dict[str, Settings] = {
    "durable": {**_CELERY, "form": "chain", "start": "start"},
    # `batch` is how many runs it claims for each thread, and `poll` its seconds between looks.
    "absurd": {"threads": 1, "batch": 10, "poll": 0.01},
    "dbos": {
        **{"threads": 2, "batch": 10, "poll": 0.02, "notify": False},
        **{"start": "queue", "children": "queue", "prepare": True},
    },
    "plain": _CELERY,
    "bare": {"threads": 1},
}
# Threads overlap the waits for a slow database, and only fight for the CPU beside a quick one.
_WHILE_WAITING: dict[str, Settings] = {
    "durable": {"pool": "threads", "threads": 8},
    "absurd": {"threads": 8, "batch": 1, "poll": 0.02},
    # Not through its queue: two workers contend there, and each then polls ever less often, down
    # to once in two minutes.
    "dbos": {"threads": 20, "start": "local"},
    "bare": {"threads": 8},
}
_ALONE: dict[str, dict[str, Settings]] = {
    "latency": {"absurd": {"poll": 0.001}, "dbos": {"start": "local"}},
    "long": {"durable": {"form": "workflow"}, "dbos": {"start": "local"}},
}

# A peer needs a connection for each thread. Celery's pools are not bound by that.
_THREADS = [{"threads": threads} for threads in (1, 2, 4, 8, 12, 20, 32, MOST_CONNECTIONS)]
_POOLS: list[Settings] = [
    {"pool": "prefork", "threads": 1},
    {"pool": "solo", "threads": 1},
    *({"pool": "threads", "threads": threads} for threads in (2, 4, 8, 16, 32, 64)),
    *({"pool": "gevent", "threads": greenlets} for greenlets in (16, 32)),
]
_PREFETCH = [{"prefetch": 4}, {"prefetch": 64}]
_BATCHES = [{"batch": batch} for batch in (1, 3, 10, 30)]
_POLLS = [{"poll": seconds} for seconds in (0.001, 0.005, 0.02, 0.05)]
# What `--tune` tries: the best of each list is kept while it goes through the next.
CHOICES: dict[str, list[list[Any]]] = {
    "durable": [_POOLS, _PREFETCH, [{"start": "start"}, {"start": "delay"}]],
    "absurd": [_THREADS, _BATCHES, _POLLS],
    "dbos": [
        _THREADS,
        _BATCHES,
        [
            {"start": "queue", "notify": True, "poll": 0.1},
            *({"start": "queue", "notify": False, **poll} for poll in _POLLS),
        ],
        [{"children": "queue"}, {"children": "local"}],
        [{"start": "local", **threads} for threads in _THREADS],
        [{"prepare": True}, {"prepare": False}],
    ],
    "plain": [_POOLS, _PREFETCH],
    "bare": [_THREADS],
}


@dataclass(frozen=True)
class Chooser:
    overrides: dict[str, Settings]

    def __call__(self, system: str, work: str, condition: str) -> Settings:
        if (system, work) == ("dbos", "large"):
            work = "short"  # Untuned, its queue can fall to one such run a second.
        if work in _ALONE:
            suited = _ALONE[work].get(system, {})
        elif condition != "loopback":
            suited = _WHILE_WAITING.get(system, {})
        else:  # Absurd's parent holds a thread while it waits for its children.
            suited = {"threads": 2} if (system, work) == ("absurd", "fan-out") else {}
        tuned = _tuned().get(f"{condition} {work} {system}", {})
        return DEFAULTS[system] | suited | tuned | self.overrides.get(system, {})


def keep(system: str, work: str, condition: str, settings: Settings) -> None:
    tuned = _tuned() | {f"{condition} {work} {system}": settings}
    lines = (f"  {json.dumps(key)}: {json.dumps(tuned[key])}" for key in sorted(tuned))
    TUNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _tuned() -> dict[str, Settings]:
    return json.loads(TUNED.read_text()) if TUNED.exists() else {}
