"""This engine beside DBOS, Absurd, plain Celery and bare psycopg, on the same work.

DATABASE_URL names PostgreSQL, with a superuser, and CELERY_BROKER_URL names Redis.
"""

import argparse
import json
import math
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psycopg
import redis

from benchmarks.peers import (
    conditions,
    flight,
    kills,
    memory,
    provider,
    report,
    scale,
    speed,
    trips,
)
from benchmarks.peers.client import Failed
from benchmarks.peers.conditions import CONDITIONS
from benchmarks.peers.contender import Venue
from benchmarks.peers.figures import Figure
from benchmarks.peers.seat import Settings
from benchmarks.peers.settings import DEFAULTS, SYSTEMS, Chooser

Part = Callable[[Venue, argparse.Namespace], Iterator[Figure]]

# Beside the works of `speed`: each part, and the one condition that it runs under.
PARTS: dict[str, tuple[Part, str]] = {
    "trips": (trips.of_steps, "distant"),
    "reviewed": (trips.of_a_reviewed_send, "distant"),
    "in-flight": (flight.measure, "loopback"),
    "resume": (kills.resume, "loopback"),
    "sends": (kills.lost_replies, "loopback"),
    "memory": (memory.measure, "loopback"),
    "queued": (scale.queued, "loopback"),
    "stored": (scale.stored, "loopback"),
}
OURS_ALONE = ("trips", "reviewed", "memory", "queued", "stored")


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Frozen workers must not stay.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Workers inherit it.
    if "in-flight" in options.only and most_files < (files := flight.open_files(options.calls)):
        sys.exit(f"{options.calls:,} calls need {files:,} open files. Raise `ulimit -Hn`.")
    if (load := os.getloadavg()[0]) > 1:
        print(f"The machine's load is {load:.1f}. Figures are only fair on a quiet one.")
    figures: list[Figure] = []
    delays: dict[str, dict[str, float]] = {}
    try:
        for figure in measure(options, delays):
            print(f"{figure.condition:10} {figure.measure:18} {figure.system:10} {figure}")
            figures.append(figure)
    except (Failed, psycopg.OperationalError, redis.ConnectionError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    finally:
        if figures:
            report.write(figures, delays, options)


def measure(options: argparse.Namespace, delays: dict[str, dict[str, float]]) -> Iterator[Figure]:
    # The last part leaves the server much to write, so the parts that compare systems go first.
    plan: list[tuple[Part, str]] = []
    if set(options.only) & set(speed.WORKS):
        plan += [(speed.measure, name) for name in options.conditions]
    for name, (part, where) in PARTS.items():
        has_system = "durable" in options.systems or name not in OURS_ALONE
        if name in options.only and where in options.conditions and has_system:
            plan.append((part, where))
    if not plan:
        sys.exit("No such part runs on those systems under those conditions.")
    with (
        tempfile.TemporaryDirectory() as folder,
        provider.running(Path(folder, "provider")) as the_provider,
    ):
        for part, where in plan:
            with conditions.imposed(where, Path(folder)) as condition:
                if where not in delays:
                    delays[where] = condition.verify()
                yield from part(Venue(condition, the_provider, Path(folder)), options)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)

    def some_of(flag: str, names: Iterable[str]) -> None:
        parser.add_argument(flag, nargs="+", choices=[*names], default=[*names])

    def size(flag: str, default: int | None, meaning: str) -> None:
        shown = f"{meaning} ({default:,})" if default else meaning
        parser.add_argument(flag, type=_count, default=default, metavar="N", help=shown)

    def duration(flag: str, default: float, meaning: str) -> None:
        shown = f"{meaning} ({default})"
        parser.add_argument(flag, type=_seconds, default=default, metavar="SECONDS", help=shown)

    some_of("--only", [*speed.WORKS, *PARTS])
    some_of("--systems", SYSTEMS)
    some_of("--conditions", CONDITIONS)
    some_of("--bodies", flight.BODIES)
    size("--rounds", None, "rounds of each measure (3 to 15; more where a target depends on it)")
    duration("--round-seconds", 1, "a round repeats its batch of runs until this has passed")
    size("--runs", 300, "runs in a batch of short or pipeline; other works take a share of it")
    size("--steps", 1000, "steps in the long run")
    size("--children", 100, "children in each fan-out")
    size("--calls", 1000, "calls at once, for in-flight")
    duration("--call-seconds", 5, "how long each of them takes")
    size("--stored", 1_000_000, "finished runs, for stored")
    size("--queued", 100_000, "queued runs, for queued")
    size("--memory-steps", 100_000, "steps, for memory")
    size("--patience", 8, "seconds to watch after a kill")
    parser.add_argument(
        "--set",
        nargs="+",
        type=_setting,
        default=[],
        metavar="SYSTEM.NAME=VALUE",
        help="such as durable.pool=threads durable.threads=4; see settings.py",
    )
    parser.add_argument(
        "--tune",
        action="store_true",
        help="first try other settings for each chosen work, and keep the best in tuned.json",
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="FOLDER")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more.")
    options.systems = [system for system in SYSTEMS if system in options.systems]
    overrides: dict[str, Settings] = {}
    for system, name, value in options.set:
        overrides.setdefault(system, {})[name] = value
    for system, chosen in overrides.items():
        if "pool" in DEFAULTS[system] and chosen.get("threads", 1) != 1:
            pool = chosen.setdefault("pool", "threads")
            if pool in ("prefork", "solo"):
                parser.error(f"The {pool} pool has no threads. Set {system}.pool=threads.")
    options.choose = Chooser(overrides)
    return options


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0.")


def _setting(text: str) -> tuple[str, str, object]:
    key, _, value = text.partition("=")
    system, _, name = key.partition(".")
    if name not in DEFAULTS.get(system, {}) or not value:
        known = ", ".join(f"{one}.{name}" for one in DEFAULTS for name in DEFAULTS[one])
        raise argparse.ArgumentTypeError(f"{text!r} does not give a value to one of {known}.")
    with suppress(ValueError):
        return system, name, json.loads(value)
    return system, name, value


if __name__ == "__main__":
    main()
