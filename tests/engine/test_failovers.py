"""A database that takes no writes for a while, and the connections that it leaves behind."""

import threading
import time
from contextlib import contextmanager
from uuid import uuid4

import pytest
from django.core import cache
from django.db import InternalError, OperationalError, connections, transaction
from django.db.backends.signals import connection_created

import durable_agent
from durable_agent import PaidTask, SendTask, StepTask, WorkflowTask, db, start, watchdog
from durable_agent.models import Run, Step
from durable_agent.runs import runner, starting
from durable_agent.store import claims
from durable_agent.store import connections as engines
from durable_agent.sweeper.loop import Sweeper
from tests.conftest import on, on_sqlite, only_on_postgresql
from tests.site.models import Note
from tests.site.tasks import gather
from tests.support import failover
from tests.support.provider import provider
from tests.support.world import fresh

on_servers = pytest.mark.parametrize("database", [on("postgresql"), on("mariadb")], indirect=True)

READ_ONLY = {
    "postgresql": "SET default_transaction_read_only = on",
    "mysql": "SET SESSION TRANSACTION READ ONLY",
    "sqlite": "PRAGMA query_only = 1",
}


@pytest.fixture(autouse=True)
def _fresh_connection(database):
    yield
    connection_created.disconnect(dispatch_uid="spoil")
    for connection in connections.all(initialized_only=True):
        connection.close()


def execute(sql, connection=None):
    with (connection or db.connection()).cursor() as cursor:
        cursor.execute(sql)


def spoil_new_connections(seconds, sql=None):
    """Those that are opened in the next `seconds` take no writes, for as long as they are open."""
    over_at, alias = time.monotonic() + seconds, db.connection().alias

    def spoil(connection, **_):
        if time.monotonic() < over_at and connection.alias == alias:
            execute(sql or READ_ONLY[connection.vendor], connection)

    connection_created.connect(spoil, weak=False, dispatch_uid="spoil")
    engines.close_idle()
    db.connection().close()


@contextmanager
def sweeper():
    one = Sweeper(uuid4(), "host")
    try:
        yield one
    finally:
        one.connection.close()


def woken(signature):
    """As a worker does it."""
    run = start(signature)
    runner.on_wake_up(run.lane)
    return fresh(run)


def test_a_steps_result_waits_for_longer_than_a_lease(task, configure):
    def think() -> int:
        spoil_new_connections(0.6)
        return provider.call("think")

    configure(LEASE_SECONDS=0.1)

    assert woken(task(StepTask, think).s()).result == 1


@on_sqlite
@pytest.mark.parametrize("kind", [StepTask, PaidTask])
@pytest.mark.parametrize("trouble", ["full", "locked"])
@pytest.mark.slow
def test_a_result_waits_for_sqlite(task, configure, kind, trouble):
    def lock():
        locker = connections.create_connection("default")
        locker.inc_thread_sharing()
        execute("BEGIN IMMEDIATE", locker)
        threading.Timer(0.6, locker.close).start()
        spoil_new_connections(0.6, "PRAGMA busy_timeout = 10")

    def think() -> str:
        lock() if trouble == "locked" else spoil_new_connections(0.6, "PRAGMA max_page_count = 1")
        return str(provider.call("think")) * 200_000

    execute("VACUUM")
    configure(LEASE_SECONDS=0.1)

    assert woken(task(kind, think).s()).result == "1" * 200_000


@only_on_postgresql
def test_a_worker_gives_up_a_statement_that_a_healthy_database_refuses(configure):
    def refuse():
        raise OperationalError

    configure(LEASE_SECONDS=0.01)

    with engines.in_a_worker(), pytest.raises(OperationalError):
        engines.for_worker().run(refuse)


@only_on_postgresql
def test_a_worker_with_no_run_drops_its_wake_up(database, monkeypatch, caplog):
    monkeypatch.setattr(claims, "_OUTAGE_SECONDS", 0.01)
    run = start(gather.s("a"))

    with failover.read_only(database):
        runner.on_wake_up(run.lane)

    assert fresh(run).state == "queued"
    assert "The database is read-only, so no run was taken." in caplog.text


@only_on_postgresql
def test_a_worker_reads_nothing_from_a_node_that_may_lag(database):
    with failover.read_only(database), pytest.raises(InternalError):
        engines.for_worker().run(Step.objects.count, within=0.01)


@only_on_postgresql
def test_a_query_that_is_only_slow_gets_through(monkeypatch):
    monkeypatch.setattr(watchdog, "patience", lambda: 0.5)
    tries = []

    engines.for_worker().run(lambda: tries.append(1) or execute("SELECT pg_sleep(0.9)"))

    assert len(tries) == 2


@pytest.mark.parametrize("key", [None, "key"])
def test_a_start_outlasts_a_short_failover(key):
    spoil_new_connections(0.1)

    assert start(gather.s("a"), key=key) == Run.objects.get()


@only_on_postgresql
def test_a_start_is_refused_in_a_long_failover_and_the_next_one_is_not(database, monkeypatch):
    monkeypatch.setattr(engines, "_READ_ONLY_SECONDS", 0.01)
    with failover.read_only(database), pytest.raises(InternalError, match="read-only"):
        start(gather.s("a"))

    assert start(gather.s("b")) == Run.objects.get()


@only_on_postgresql
def test_a_tick_of_beat_survives_a_dead_connection(database):
    db.connection().ensure_connection()
    failover.end_sessions(database)

    with starting.at_tick(starting.Tick("tick", "")):
        assert start(gather.s("a")) == Run.objects.get()


@on_servers
def test_a_request_that_met_a_read_only_node_does_not_keep_its_connection(database, monkeypatch):
    monkeypatch.setitem(db.connection().settings_dict, "CONN_MAX_AGE", None)
    run, vendor = start(gather.s("a")), db.connection().vendor
    db.connection().close()

    execute(READ_ONLY[vendor])
    with pytest.raises((InternalError, OperationalError)), transaction.atomic(database):
        durable_agent.cancel(run)
    db.connection().close_if_unusable_or_obsolete()  # As at the end of a request.
    durable_agent.pause()

    execute(READ_ONLY[vendor])
    with pytest.raises((InternalError, OperationalError)):
        durable_agent.cancel(run)
    durable_agent.cancel(run)
    assert fresh(run).state == "cancelled"


@only_on_postgresql
@pytest.mark.parametrize("outage", ["read-only", "stall", "new sweeper"])
def test_a_sweeper_gives_workers_a_lease_of_time_after_an_outage(database, configure, outage):
    def sweep_for(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            one.sweep()
            time.sleep(0.02)

    configure(LEASE_SECONDS=0.6)
    with sweeper() as one:
        if outage != "new sweeper":
            sweep_for(0.7)
        run = start(gather.s("a"))
        claims.claim()
        if outage == "read-only":
            with failover.read_only(database, but_for_us=True):
                sweep_for(0.05)
                assert not one.is_sweeping
        elif outage == "stall":
            time.sleep(0.4)
        Run.objects.update(lease_until=db.after(-1))

        one.sweep()
        assert (one.is_sweeping, fresh(run).state) == (True, "running")
        while fresh(run).state == "running":
            sweep_for(0.05)

    assert fresh(run).crashes == 1


@on_servers
@pytest.mark.parametrize("fate", ["ended", "read-only"])
def test_a_send_does_not_meet_the_stale_connection_of_the_step_before(
    task, database, monkeypatch, fate
):
    def go_stale() -> None:
        with (connection := db.connection()).cursor() as cursor:
            is_mariadb = connection.vendor == "mysql"
            cursor.execute("SELECT connection_id()" if is_mariadb else "SELECT pg_backend_pid()")
            [session] = cursor.fetchone()
        if fate == "ended":
            end = "KILL {}" if is_mariadb else "SELECT pg_terminate_backend({}, 60000)"
            failover.execute(database, end.format(session))
        elif is_mariadb:  # Only the whole server has the flag, and other tests use that.
            monkeypatch.setitem(
                durable_agent.failover._READ_ONLY_FLAGS, "mysql", "SELECT @@tx_read_only"
            )
            execute(READ_ONLY["mysql"])
        else:
            execute(READ_ONLY["postgresql"])

    def send() -> None:
        with transaction.atomic(database):
            Note.objects.create(text="sent")

    monkeypatch.setitem(db.connection().settings_dict, "CONN_MAX_AGE", None)

    run = woken(task(StepTask, go_stale).s() | task(SendTask, send, review=None).si())

    assert (run.state, Note.objects.count()) == ("completed", 1)


@pytest.mark.parametrize("database", [on("mariadb")], indirect=True)
def test_a_connection_to_mariadb_that_was_long_idle_is_not_even_asked(task, monkeypatch):
    def session(seen: list[int]) -> list[int]:
        with db.connection().cursor() as cursor:
            cursor.execute("SELECT connection_id()")
            return [*seen, *cursor.fetchone()]

    monkeypatch.setitem(db.connection().settings_dict, "CONN_MAX_AGE", None)
    step = task(StepTask, session)
    job = step.s([]) | step.s() | step.s()

    assert len(set(woken(job).result)) == 1
    monkeypatch.setattr(durable_agent.store.stale, "_IDLE_SECONDS", 0)
    assert len(set(woken(job).result)) == 3


@only_on_postgresql
def test_a_send_gets_none_of_a_pools_read_only_sessions(task, database, monkeypatch):
    def send() -> None:
        Note.objects.create(text="sent")

    run, connection = start(task(SendTask, send, review=None).s()), db.connection()
    connection.close()
    try:
        with failover.read_only(database):
            monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"pool": {"min_size": 3}})
            connection.pool.open(wait=True)
            connection.settings_dict["OPTIONS"] = {}  # For the connection that ends the failover.
        monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"pool": True})
        runner.on_wake_up(run.lane)
        assert (fresh(run).state, Note.objects.count()) == ("completed", 1)
    finally:
        connection.close()
        connection.close_pool()


@only_on_postgresql
def test_a_workflow_keeps_its_cursor_on_a_replica(task, database, configure):
    def look(number: int) -> int:
        return number + Note.objects.using(database).count()

    def flow() -> list[int]:
        execute(READ_ONLY["postgresql"], connections[database])
        notes = Note.objects.using(database).iterator(chunk_size=1)
        return [step(int(note.text)) for note in notes]

    Note.objects.bulk_create(Note(text=number) for number in range(3))
    step = task(StepTask, look)
    configure(DATABASE="default")
    durable_agent.store.stale._has_been_writable.discard(database)

    assert sorted(woken(task(WorkflowTask, flow).s()).result) == [3, 4, 5]


@on_sqlite
def test_caches_are_closed_between_calls(task, monkeypatch):
    events = []

    def use_cache() -> None:
        cache.cache.get("key")
        events.append("step")

    monkeypatch.setattr(cache.caches["default"], "close", lambda **_: events.append("close"))
    step = task(PaidTask, use_cache)

    woken(step.s() | step.si())

    assert events == ["close", "step", "close", "step", "close"]
