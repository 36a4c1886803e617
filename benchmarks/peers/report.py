"""The figures as Markdown tables and as JSON."""

import json
import os
import platform
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import distributions
from typing import Any

import psycopg

from benchmarks.peers import chart, flight, targets
from benchmarks.peers.conditions import CONDITIONS
from benchmarks.peers.figures import Figure, number
from benchmarks.peers.settings import SYSTEMS
from benchmarks.stage.settings import SERVER_URL

_PACKAGES = {"absurd-sdk", "celery", "dbos", "django", "django-durable-agent", "gevent", "psycopg"}
_SIZES = (
    *("runs", "round_seconds", "steps", "children", "calls", "call_seconds"),
    *("stored", "queued", "memory_steps", "patience"),
)


def titles(options: Namespace) -> dict[str, str]:
    calls = f"{options.calls:,} calls of {options.call_seconds:g} s"
    return {
        "short": "10-step runs",
        "latency": "One 10-step run at a time, p50",
        "long": f"One {options.steps:,}-step run",
        "large": "100 KB results",
        "fan-out": f"A fan-out to {options.children:,} children",
        "paid-fan-out": f"A fan-out to {options.children:,} paid children on one budget",
        "pipeline": "A paid call and a send",
        **{f"flight-{name}": f"{calls}, {body.title}" for name, body in flight.BODIES.items()},
        **{
            f"connections-{name}": f"Connections for those, {body.title}"
            for name, body in flight.BODIES.items()
        },
        "trips-step": "Each checkpoint",
        "trips-paid": "Each paid call",
        "trips-reviewed": "A paid draft and a reviewed send, the worker's part",
        "resume-pool": "Resuming, from the kill of a pool process",
        "resume-worker": "Resuming, from the restart of a killed worker",
        "sends-received": "Killed after sending: requests at the provider",
        "sends-repeated": "Killed after sending: sent again",
        "sends-finished": "Killed after sending: runs that finished",
        "sends-unknown": "Killed after sending: shown as unknown",
        "stored-none": "10-step runs, empty database",
        "stored": f"10-step runs, {options.stored:,} stored",
        "stored-ratio": "Stored ÷ empty, round by round",
        "queued-few": "Draining a short queue",
        "queued": f"Draining a queue of {options.queued:,}",
        "queued-ratio": "Long ÷ short queue, round by round",
        "pss": "A whole worker's PSS",
        "pss-sweeper": "Of that PSS, the sweeper's",
        "pss-growth": f"PSS gained in the last nine tenths of {options.memory_steps:,} steps",
        "rss": "A whole worker's RSS, summed",
        "rss-sweeper": "Of that RSS, the sweeper's",
    }


def write(figures: list[Figure], delays: dict[str, dict[str, float]], options: Namespace) -> None:
    names, verdicts = titles(options), list(targets.judge(figures))
    text = "".join(
        f"\n## {CONDITIONS[condition]}\n\nA round trip took {measured['round_trip_ms']:.2f} ms, "
        f"and a commit {measured['commit_ms']:.2f} ms more. Medians, with the range.\n\n"
        + _figures_table([one for one in figures if one.condition == condition], names)
        for condition, measured in delays.items()
    )
    rows = ([one.measure, one.target, _measured(one), _word(one.is_met)] for one in verdicts)
    if verdicts:
        text += "\n## Targets\n\n" + _table([["Measure", "Target", "Measured", ""], *rows])
    document = {
        "machine": _machine(),
        "sizes": {name: getattr(options, name) for name in _SIZES},
        "conditions": delays,
        "figures": [
            {**asdict(one), "median": None if one.failure else one.median} for one in figures
        ],
        "targets": [asdict(one) for one in verdicts],
    }
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "figures.md").write_text(text.lstrip())
    (options.output / "figures.json").write_text(json.dumps(document, indent=2) + "\n")
    (options.output / "figures.svg").write_text(chart.draw(figures, names))
    print(f"{text}\nWrote figures.md, figures.json and figures.svg to {options.output}.")


def _measured(verdict: targets.Verdict) -> str:
    return "failed" if verdict.value is None else "over " * verdict.is_floor + number(verdict.value)


def _word(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def _figures_table(figures: list[Figure], names: dict[str, str]) -> str:
    cells = {(one.measure, one.system): str(one) for one in figures}
    known = SYSTEMS | {"plain-late": "Celery, late ack"}
    systems = [system for system in known if any(one.system == system for one in figures)]
    rows = (
        [title, *(cells.get((measure, system), "") for system in systems)]
        for measure, title in names.items()
        if any(one.measure == measure for one in figures)
    )
    return _table([["", *(known[system] for system in systems)], *rows])


def _table(rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(str.ljust, cells, widths))} |\n"

    return line(rows[0]) + line("-" * width for width in widths) + "".join(map(line, rows[1:]))


def _machine() -> dict[str, Any]:
    names = ["server_version", "fsync", "wal_sync_method", "shared_buffers", "autovacuum"]
    with psycopg.connect(SERVER_URL) as server:
        query = "SELECT name, current_setting(name) FROM unnest(%s::text[]) AS name"
        postgresql: dict[str, str] = dict(server.execute(query, [names]).fetchall())
    return {
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "postgresql": postgresql,
        "packages": {d.name: d.version for d in distributions() if d.name.lower() in _PACKAGES},
    }
