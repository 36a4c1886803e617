"""Plays the first half of each case, and saves what was stored.

`record.py` runs this inside a copy of the released commit. So the private names here are that
commit's, and they need not exist today.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from django.conf import settings
from django.db import connections
from django.test import override_settings
from django.utils import timezone
from django_celery_results.models import TaskResult

import durable_agent
from durable_agent.models import Approval, Run
from durable_agent.store import db, runs, sweep
from durable_agent.testing.broker import Broker
from durable_agent.testing.calls import Calls
from tests.conftest import on
from tests.site import app
from tests.support import world
from tests.support.provider import Crash
from tests.upgrade import tables
from tests.upgrade import v0_1_0 as release
from tests.upgrade.outside import provider
from tests.upgrade.site import Site, cases_of, command, installed
from tests.upgrade.v0_1_0 import tasks


class Released(Site):
    """A site with a worker but no sweeper. No stored time is moved, so rows agree with receipts."""

    death = Crash  # Raised in a body, it kills the worker.

    def __init__(self, ref, started, disclosed):
        super().__init__(ref, started, world.drain)
        self._disclosed = disclosed

    def deliver(self, name, **options):
        """Send a plain Celery message, and let a worker receive it."""
        with (broker := Broker(app, Calls())).installed():
            app.send_task(name, **options)
            broker.deliver(broker.take())

    def take_back(self, name="run"):
        """As the sweeper does once a dead worker's lease has run out."""
        Run.objects.filter(pk=self.runs[name]).update(lease_until=db.after(-1))
        sweep.expire_leases()

    def wake(self, name="run"):
        """As the sweeper does once a parked run is due."""
        with db.transaction():
            runs.queue(runs.lock(self.run(name).pk))

    @contextmanager
    def configured(self, **values):
        with override_settings(DURABLE_AGENT={**settings.DURABLE_AGENT, **values}):
            yield

    def encrypting(self):
        return self.configured(ENCRYPTION_KEYS=release.DURABLE_AGENT["ENCRYPTION_KEYS"])

    @contextmanager
    def faulty(self):
        tasks.FAULTY.add(self.ref)
        yield
        tasks.FAULTY.remove(self.ref)

    def disclose(self, name="run"):
        attempted = self.run(name).operations.filter(attempt_count__gt=0)
        self._disclosed.append(attempted.latest("created_at").pk)


@pytest.mark.parametrize("database", [on("postgresql")], indirect=True)
def test_record(database, settings, configure):
    assert Path(durable_agent.__file__).is_relative_to(Path.cwd())
    folder, cases, disclosed = Path(os.environ["RECORD_INTO"]), cases_of(release), []
    started = {ref: {} for ref in cases}
    with installed(release, settings, folder), connections[database].execute_wrapper(if_alive):
        configure(ENCRYPTION_KEYS=[], LEASE_SECONDS=600, ALERT_EMAILS=["ops@example.com"])
        for ref, case in cases.items():
            case.before(Released(ref, started[ref], disclosed))
        for ref, case in cases.items():
            case.last(Released(ref, started[ref], disclosed))

        configure(**release.DURABLE_AGENT)
        (folder / "keys.pem").write_text(command("export", "keys"))
        for what in ("receipts", "ledger"):
            (folder / f"{what}.ndjson").write_text(command("export", what))
        for pk in disclosed:
            (folder / f"disclosure-{pk}.json").write_text(command("export", "disclosure", pk))
        audit = json.loads(command("audit", "--json"))
        check = json.loads(command("check", "--limit", 1000, "--json"))
        readable = Run.objects.filter(erased_at=None)
        stored = {
            "stopped_at": timezone.now().isoformat(),
            "tables": tables.dump(database, release.MIGRATION),
            "messages": list(messages()),
            "celery_results": dict(TaskResult.objects.values_list("task_id", "result")),
            "provider": provider.memory(),
            "cases": started,
            # What the release itself read in those rows.
            "results": {str(r.pk): repr(r.result) for r in readable.filter(state="completed")},
            "errors": {str(r.pk): str(r.error) for r in readable.filter(state="failed")},
            "digests": {one.pk: one.digest for one in Approval.objects.all()},
            "verdicts": {one["operationId"]: one["verdict"] for one in audit["operations"]},
            "stopped_by_check": [run["id"] for run in check["runs"]],
        }
    (folder / "stored.json").write_text(json.dumps(stored, indent=1))


def messages():
    """All that was ever published, since a wake-up may be delivered late or twice."""
    with app.connection_for_read() as connection:
        for queue in connection.default_channel.queues.values():
            for message in queue.queue:
                yield {**message, "headers": {**message["headers"], "origin": "worker@example"}}


def if_alive(execute, *query):
    """A killed worker's `finally` blocks still run here, and must not reach the database."""
    if isinstance(sys.exception(), Crash):
        raise Crash
    return execute(*query)
