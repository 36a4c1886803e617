"""One stack's trial. Django is set up once in a process, so each has its own."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import django

from benchmarks.chaos.processes import Worker, forget_real_servers
from benchmarks.chaos.provider import Provider
from benchmarks.chaos.servers import PgBouncer, Server
from benchmarks.chaos.stacks import STACKS, Stack
from project.demo.processes import exit_with


def main() -> bool:
    folder, sends = Path(sys.argv[1]), int(sys.argv[3])
    stack, seed = STACKS[folder.name], f"{sys.argv[2]} {folder.name}"
    (folder / "busy").mkdir()
    (folder / "version").write_text("1")
    forget_real_servers()
    with ExitStack() as exits:
        provider = exits.enter_context(Provider(seed))
        broker = exits.enter_context(stack.broker(folder))
        databases = _databases(stack, folder, exits)
        os.environ.update(
            DJANGO_SETTINGS_MODULE="benchmarks.chaos.settings",
            CHAOS_FOLDER=str(folder),
            CHAOS_PROVIDER_PORT=str(provider.server_address[1]),
            CHAOS_DATABASE_URL=databases[-1].url if databases else f"sqlite:///{folder}/db",
            CELERY_BROKER_URL=broker.url,
            CELERY_SKIP_CHECKS="1",
            C_FORCE_ROOT="1",
        )
        django.setup()
        from benchmarks.chaos import promises, site, work
        from benchmarks.chaos.faults import Storm
        from benchmarks.chaos.people import People

        site.create_tables()
        people = People(work.orders(seed), provider)
        with ExitStack() as running:
            workers = [running.enter_context(Worker(pool, folder)) for pool in stack.pools]
            with Storm(workers, broker, databases, provider) as storm:
                storm.begin(seed, sends, lambda: provider.sends)
                site.weather(people, storm, sends)
            site.calm(people, storm)
        records = site.records(people)
        breaches = promises.breaches(records)
        if not any(breaches.values()):
            breaches["Planted breaches overlooked"] = promises.overlooked(records)
        report = {
            "work": site.work_done(records),
            "faults": {**provider.dropped, **storm.hits},
            "recoveries": site.recoveries(people, storm),
            "people": site.needed_a_person(people),
            "breaches": breaches,
        }
    (folder / "report.json").write_text(json.dumps(report))
    return True


def _databases(stack: Stack, folder: Path, exits: ExitStack) -> list[Server]:
    """The site connects to the last."""
    if not stack.database:
        return []
    database = exits.enter_context(stack.database(folder))
    if not stack.is_pooled:
        return [database]
    return [database, exits.enter_context(PgBouncer(folder, database))]


if __name__ == "__main__":
    exit_with(main)
