"""The engine's few connections, with each pool, pooler and driver that a site may use."""

import sys
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import psycopg
import pytest
from django.db import connections

from durable_agent import approve, db, start
from durable_agent.models import Run
from durable_agent.reports import verification
from tests.site.models import Note
from tests.workers.database_tasks import a_bit_of_everything, count_notes, driver, query_and_call
from tests.workers.harness import pgbouncer
from tests.workers.harness.sessions import Sessions
from tests.workers.harness.stacks import MARIADB, USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import draft, gather

PSYCOPG2 = Path(sys.prefix, "psycopg2-binary")
MOST_CONNECTIONS = 7 + 1  # The engine's in one process, and the sweeper's.


def outlast_leases(runs):
    """Wait until these runs' present leases are over, and a sweeper has had time to act."""
    over = max(Run.objects.get(pk=run.pk).lease_until for run in runs) + timedelta(seconds=1)
    now = Run.objects.values_list(db.Now(), flat=True)
    eventually(lambda: now.first() > over, "the leases to be over")


@contextmanager
def rows_locked(runs):
    """By a transaction on another connection."""
    other = connections.create_connection(db.connection().alias)
    try:
        other.set_autocommit(False)
        with other.cursor() as cursor:
            for run in runs:
                sql = "SELECT id FROM durable_agent_run WHERE id = %s FOR UPDATE"
                cursor.execute(sql, [Run._meta.pk.get_db_prep_value(run.pk, other)])
                assert cursor.fetchone()
        yield
    finally:
        other.close()


def assert_a_bit_of_everything_works(provider, reviewer, count=4):
    runs = [start(a_bit_of_everything.s(f"Note {number}")) for number in range(count)]
    for run in runs:
        approval = reaches(run, "waiting", "approval").approvals.get()
        approve(approval, user=reviewer, digest=approval.digest)

    ended = [reaches(run, "completed") for run in runs]
    assert [(run.crashes, verification.problems(run)) for run in ended] == [(0, [])] * count
    effects = {"write_note": count, "add_one": 2 * count, "draft": count, "send": count}
    assert (provider.counts(), Note.objects.count()) == (effects, count)


@runs_on(USUAL)
@pytest.mark.slow
def test_steps_that_use_up_djangos_pool_keep_their_leases(site, provider):
    Sessions(site, pool=True)  # Four connections.
    holds = [provider.hold("query_and_call") for _ in range(4)]
    site.worker("--pool=threads", "--concurrency=5")
    runs = [start(query_and_call.s()) for _ in range(5)]  # The last waits for the pool.
    for hold in holds:
        hold.reached()

    outlast_leases([reaches(run, "running") for run in runs])
    for hold in holds:
        hold.release()

    assert [reaches(run, "completed").steps.get().attempts for run in runs] == [1] * 5
    assert provider.counts() == {"query_and_call": 5}


@runs_on(USUAL)
def test_a_step_does_not_keep_the_pooled_connection_of_the_step_before(site, provider):
    Sessions(site, pool={"min_size": 1, "max_size": 1})
    holds = [provider.hold("gather") for _ in range(3)]
    site.worker("--pool=threads", "--concurrency=3")

    runs = [start(count_notes.s() | gather.s()) for _ in holds]

    assert [hold.reached().value for hold in holds] == ["0 notes"] * 3
    assert [run.steps.get(position=0).attempts for run in runs] == [1] * 3


@runs_on(USUAL)
@pytest.mark.parametrize("pool", ["threads", "gevent"])
@pytest.mark.slow
def test_calls_in_flight_hold_no_connection(site, provider, pool):
    sessions, holds = Sessions(site), [provider.hold("draft") for _ in range(40)]
    site.worker(f"--pool={pool}", "--concurrency=40", LEASE_SECONDS=60)
    runs = [start(count_notes.s() | draft.s()) for _ in holds]
    for hold in holds:
        hold.reached()

    # The server takes a moment to see that a connection was closed.
    eventually(lambda: len(sessions.ids()) <= MOST_CONNECTIONS, "only a few connections")

    for hold in holds:
        hold.release()
    for run in runs:
        reaches(run, "completed")
    assert provider.counts() == {"draft": 40}


@runs_on(USUAL, MARIADB)
@pytest.mark.slow
def test_locked_runs_hold_up_neither_other_runs_nor_their_leases(site, provider):
    """More runs are locked than the engine has connections."""
    holds = [provider.hold("draft") for _ in range(8)]
    slow_hold = provider.hold("gather")
    site.worker("--pool=threads", "--concurrency=12")
    locked, slow = [start(draft.s("Locked")) for _ in holds], start(gather.s("Slow"))
    for hold in [*holds, slow_hold]:
        hold.reached()

    with rows_locked(locked):
        for hold in holds:
            hold.release()
        reaches(start(a_bit_of_everything.s("Free")), "waiting", "approval")
        outlast_leases([slow])
        slow_hold.release()
        assert reaches(slow, "completed").steps.get().attempts == 1

    for run in locked:
        reaches(run, "completed")
    assert provider.counts() == {"draft": 9, "gather": 1, "write_note": 1, "add_one": 2}


@runs_on(USUAL)
@pytest.mark.skipif(not pgbouncer.PROGRAM, reason="PgBouncer is not installed")
def test_nothing_of_the_engines_stays_in_pgbouncers_sessions(site, provider, reviewer):
    url = pgbouncer.put_in_front(site)
    worker = site.worker("--pool=threads", "--concurrency=4")
    assert_a_bit_of_everything_works(provider, reviewer)
    worker.kill()

    # PgBouncer sets the first two for each client, and PostgreSQL the last for each transaction.
    tracked = ["client_encoding", "TimeZone", "transaction_isolation"]
    left = """SELECT name FROM pg_settings WHERE source = 'session' AND name <> ALL(%s)
        UNION ALL SELECT statement FROM pg_prepared_statements"""
    with ExitStack() as clients:
        for _ in range(pgbouncer.SERVER_SESSIONS):  # Each open transaction has another of them.
            client = clients.enter_context(psycopg.connect(url))
            assert client.execute(left, [tracked]).fetchall() == []
    assert "did not answer" not in worker.log


@runs_on(USUAL)
@pytest.mark.skipif(not PSYCOPG2.exists(), reason="`make test` installs psycopg2")
def test_with_psycopg2(site, provider, reviewer):
    site.settings["PSYCOPG2_FOLDER"] = str(PSYCOPG2)
    site.worker("--pool=solo")

    assert reaches(start(driver.s()), "completed").result == "psycopg2"
    assert_a_bit_of_everything_works(provider, reviewer)


@runs_on(USUAL)
def test_celerys_embedded_worker_leaves_no_connection_behind(site):
    sessions = Sessions(site)

    tests = site.script("tests.workers.harness.embedded_worker")
    tests.logs("The worker has stopped.")

    eventually(lambda: not sessions.ids(), "its connections to end")
    assert tests.leader.poll() is None
