"""A provider is away while runs arrive, and then comes back. Nobody lifts a finger.

It uses real workers under default settings, and a PostgreSQL and a Redis of its own.
"""

import os
import shutil
import tempfile
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

import django
from django.core.management import call_command
from rich.console import Console
from rich.table import Table

from benchmarks.chaos.processes import Worker, forget_real_servers
from benchmarks.chaos.servers import PostgreSQL, Redis
from benchmarks.outage.provider import Provider, Record
from project.demo.processes import exit_with

MOST_UNKNOWN = 15  # Of the sends with no contract.


def main() -> bool:
    options, record = _options(), Record()
    with ExitStack() as exits:
        folder = Path(tempfile.mkdtemp(prefix="outage-"))
        exits.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.chmod(0o711)  # Under root, the servers run as another user.
        failing, closed = (exits.enter_context(Provider(record)) for _ in range(2))
        forget_real_servers()
        os.environ.update(
            DJANGO_SETTINGS_MODULE="benchmarks.chaos.settings",
            CHAOS_DATABASE_URL=exits.enter_context(PostgreSQL(folder)).url,
            CELERY_BROKER_URL=exits.enter_context(Redis(folder)).url,
            C_FORCE_ROOT="1",
            OUTAGE_URL=failing.url,
            OUTAGE_CLOSED_URL=closed.url,
            OPENAI_BASE_URL=f"{failing.url}/model",
            OPENAI_API_KEY="none",
            no_proxy="*",
        )
        django.setup()
        call_command("migrate", verbosity=0)
        failing.listen()
        for pool in ("prefork", "solo"):
            exits.enter_context(Worker(pool, folder, "benchmarks.outage.tasks"))
        return _endure(options, record, closed)


def _endure(options: Namespace, record: Record, closed: Provider) -> bool:
    from benchmarks.outage.tasks import KINDS
    from durable_agent import start
    from durable_agent.models import Run

    began = time.monotonic()
    for number in range(options.runs):
        for kind, (_, signature) in KINDS.items():
            start(signature(number), labels={"kind": kind})
    time.sleep(max(began + options.seconds - time.monotonic(), 0))
    closed.listen()
    record.is_away, ended = False, time.monotonic()
    moving = Run.objects.filter(state__in=["queued", "running", "waiting"])
    while moving.exists() and time.monotonic() < ended + 2 * options.seconds + 120:
        time.sleep(1)

    table = Table("", "Completed", "Need a person", "Twice", "Failed requests", box=None)
    table.add_column("First goes on after")
    table.add_column("Last after")
    is_sound = True
    for kind, (label, _) in KINDS.items():
        runs = Run.objects.filter(labels__kind=kind)
        done = runs.filter(state="completed").count()
        stuck = runs.filter(state__in=["blocked", "failed"]).count()
        twice = sum(times > 1 for times in record.effects[kind].values())
        waits = [f"{at - ended:,.0f} s" for at in record.applied_at[kind]] or ["never"]
        failed = "" if kind == "unreachable" else f"{record.failed[kind]:,}"
        table.add_row(label, f"{done:,}", str(stuck), str(twice), failed, waits[0], waits[-1])
        is_sound &= len(record.effects[kind]) == done == options.runs - stuck and not twice
        is_sound &= stuck <= (MOST_UNKNOWN if kind == "bare" else 0)
    Console(highlight=False, width=130).print(table, "Passed." if is_sound else "FAILED.")
    return is_sound


def _options() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.outage", description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="Of each kind. Default: 1,000.")
    parser.add_argument("--seconds", type=int, default=600, help="Of the outage. Default: 600.")
    return parser.parse_args()


if __name__ == "__main__":
    exit_with(main)
