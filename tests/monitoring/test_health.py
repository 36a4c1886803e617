"""The health check, as a view and as a command, and what `status` says of workers."""

import pytest
from django.db import OperationalError, connections
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Q
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import start
from durable_agent.models import Worker
from durable_agent.reports.health import CHECKS
from durable_agent.reports.liveness import liveness
from durable_agent.store import claims
from durable_agent.sweeper import sweeps
from durable_agent.testing import clock
from tests.conftest import on_sqlite, only_on_postgresql
from tests.monitoring.conftest import BEARER, a_worker
from tests.site import app
from tests.site.tasks import gather
from tests.support import failover
from tests.workers.tasks import rationed

pytestmark = pytest.mark.usefixtures("database")


def unwell(client, **query):
    response = client.get("/durable/health", query, headers=BEARER)
    found = {name: said for name, said in response.json()["checks"].items() if said != "ok"}
    assert (response.status_code, response.json()["ok"]) == ((503, False) if found else (200, True))
    return found


def test_health_follows_the_workers_and_the_queues(client):
    assert list(unwell(client)) == ["workers", "sweeper"]
    a_worker()
    assert "connected to the broker" in unwell(client)["workers"]
    a_worker("celery")
    start(gather.s("a"))
    assert unwell(client) == {}

    start(gather.s("a").set(queue="gpu"))
    assert "'gpu', which no live worker consumes" in unwell(client)["backlog"]

    clock.shift(301)
    assert list(unwell(client)) == ["workers", "sweeper", "backlog"]
    a_worker("celery", "gpu", is_sweeping=False)
    assert list(unwell(client)) == ["sweeper", "backlog"]
    assert "'celery' has waited 0:05:0" in unwell(client)["backlog"]
    assert unwell(client, check=["database", "workers"]) == {}


@only_on_postgresql
def test_a_read_only_database_is_unwell_until_the_failover_is_over(client, database):
    a_worker("celery")
    with failover.read_only(database):
        assert "is read-only, so no run moves" in unwell(client)["writes"]
        assert unwell(client, check=["database", "migrations"]) == {}  # Pages can still be read.
    assert unwell(client) == {}


@on_sqlite
def test_runs_that_idle_workers_leave_queued_are_unwell(client):
    start(gather.s("a"))
    start(rationed.s(1).set(queue="slow"))
    a_worker("celery", "slow", is_idle=True)
    assert unwell(client) == {}

    clock.shift(61)
    a_worker("celery", "slow", is_idle=True)
    assert unwell(client)["backlog"].count("though its workers are idle") == 1
    assert "durable_stalled 1.0" in client.get("/durable/metrics", headers=BEARER).text

    a_worker("celery")  # It is busy, and may have prefetched the wake-up.
    assert unwell(client) == {}


@pytest.mark.parametrize("overdue", ["timer", "deadline", "lease"])
def test_runs_that_no_sweep_moves_are_unwell(client, overdue):
    countdown = {"timer": 30, "deadline": 3600, "lease": None}[overdue]
    start(gather.s("a").set(countdown=countdown), deadline=30 if overdue == "deadline" else None)
    claims.claim()
    clock.shift(80)
    a_worker("celery")
    assert unwell(client) == {}

    clock.shift(11)
    assert "no sweep has moved its run" in unwell(client)["sweeper"]

    Worker.objects.update(is_catching_up=True)
    assert unwell(client) == {}


@on_sqlite
def test_an_old_run_that_was_just_queued_is_no_backlog(client):
    start(gather.s("a").set(countdown=3600))
    clock.shift(3601)
    assert sweeps.wake_due()
    a_worker("celery")
    assert unwell(client) == {}


@on_sqlite
def test_a_route_with_its_own_key_is_not_called_unread():
    a_worker("feeds")
    start(gather.s("a").set(exchange="topics", routing_key="feed.import"))
    assert liveness().problems == []


@on_sqlite
def test_eager_mode_needs_no_worker(client, monkeypatch):
    monkeypatch.setitem(app.conf.changes, "task_always_eager", True)
    assert unwell(client) == {}


@on_sqlite
@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong é"}])
def test_a_stranger_learns_one_bit(client, settings, headers):
    login = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, login]
    response = client.get("/durable/health", headers=headers)
    assert (response.status_code, response.json()) == (503, {"ok": False})
    assert "no-store" in response["Cache-Control"]
    assert client.get("/durable/health?check=workers", headers=headers).status_code == 401
    a_worker("celery")
    assert client.get("/durable/health", headers=headers).json() == {"ok": True}


@on_sqlite
def test_a_database_that_is_down_is_a_503_under_atomic_requests(client, monkeypatch):
    def refuse():
        raise OperationalError("password authentication failed for user 'ops'")

    with monkeypatch.context() as patch:
        patch.setitem(connections["default"].settings_dict, "ATOMIC_REQUESTS", True)
        patch.setattr(connections["default"], "ensure_connection", refuse)
        found = unwell(client)
    assert found == dict.fromkeys(
        CHECKS, "The database 'default' raised OperationalError: check it."
    )


def test_a_missing_migration_is_named(client, database):
    recorder = MigrationRecorder(connections[database])
    [latest] = MigrationLoader(None).graph.leaf_nodes("durable_agent")
    recorder.record_unapplied(*latest)
    try:
        found = unwell(client, check=["database", "migrations"])
    finally:
        recorder.record_applied(*latest)
    assert list(found) == ["migrations"]
    assert f"manage.py migrate --database {database}" in found["migrations"]


def test_a_probe_is_six_reads_however_long_the_queue(client, database):
    for _ in range(20):
        start(gather.s("a"))
    with CaptureQueriesContext(connections[database]) as queries:
        client.get("/durable/health")
    assert [query["sql"].lstrip("(").split()[0] for query in queries] == ["SELECT"] * 6


@on_sqlite
def test_the_command_exits_1_while_anything_is_unwell(manage):
    ran = manage("health")
    assert (ran.code, ran.err) == (1, "Unwell: workers, sweeper.")
    assert "database ok migrations ok writes ok workers No worker is alive" in ran.words
    assert manage("health", "database", "--json").json == {"ok": True, "checks": {"database": "ok"}}
    ran = manage("health", "broker")
    assert (ran.code, "Choose from database" in ran.err) == (2, True)
    a_worker("celery")
    assert manage("health").code == 0


@on_sqlite
def test_status_shows_workers_and_what_is_wrong(manage):
    assert "Workers: 0 No worker is alive" in manage("status").words
    a_worker("celery")
    start(gather.s("a").set(queue="gpu"))
    assert "Workers: 1 celery@host celery Runs are queued for 'gpu'" in manage("status").words


@on_sqlite
def test_status_for_a_tenant_says_nothing_of_another(manage, configure, staff, in_doubt):
    in_doubt()
    start(gather.s("a").set(queue="rival"))
    start(gather.s("a"), labels={"tenant": "ours"})
    durable_agent.api.pause("rival")
    a_worker("celery")
    staff("ada", "view_run")
    configure(VISIBLE=lambda user: Q(labels__tenant="ours"))

    ran = manage("status", "--user", "ada", "--json")

    assert (ran.code, sum(ran.json["runs"].values()), ran.json["unknown"]["count"]) == (0, 1, 0)
    for text in (ran.out, manage("status", "--user", "ada").out):
        assert "rival" not in text
        assert "celery@host" not in text
