"""A worker keeps its connection, outlasts the loss of it, and distrusts a copy of the database."""

from contextlib import contextmanager

import pytest

from durable_agent import approve, db, start
from durable_agent.reports import verification
from tests.workers.database_tasks import note_backend
from tests.workers.harness.sessions import Sessions
from tests.workers.harness.stacks import SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import reaches
from tests.workers.tasks import draft, gather, send, send_reviewed


def backends_of(signature):
    return reaches(start(signature), "completed").result


@contextmanager
def on_a_copy_of_the_database():
    """This process, and the workers that it starts meanwhile."""
    connection = db.connection()
    original, creation = connection.settings_dict["NAME"], connection.creation
    if connection.vendor == "sqlite":
        connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
    connection.close()
    creation.clone_test_db("copy", verbosity=0, autoclobber=True)
    connection.settings_dict["NAME"] = copy = creation.get_test_db_clone_settings("copy")["NAME"]
    try:
        yield
    finally:
        connection.close()
        connection.settings_dict["NAME"] = original
        creation._destroy_test_db(copy, verbosity=0)


@runs_on(USUAL)
def test_one_connection_serves_every_step_of_every_run(site):
    sessions = Sessions(site)
    site.worker()
    job = gather.s("Hello") | draft.s() | send.s().set(priority=3)
    reaches(start(job), "completed")
    first = sessions.ids()

    for _ in range(2):
        reaches(start(job), "completed")

    assert (sessions.ids(), len(first)) == (first, 2)  # The other is the sweeper's.


@runs_on(USUAL)
def test_steps_share_djangos_connection_for_as_long_as_conn_max_age_says(site):
    site.connection["CONN_MAX_AGE"] = 600
    site.worker()
    job = note_backend.s([]) | note_backend.s() | note_backend.s().set(priority=3)

    backends = [backend for _ in range(3) for backend in backends_of(job)]

    assert backends == [backends[0]] * 9


@runs_on(USUAL)
@pytest.mark.parametrize("max_age", [0, 600])
def test_connections_that_ended_while_idle_are_replaced(site, max_age):
    sessions = Sessions(site)
    site.connection["CONN_MAX_AGE"] = max_age
    site.worker()
    (old,) = backends_of(note_backend.s([]))

    sessions.terminate()

    run = reaches(start(note_backend.s([])), "completed")
    assert run.result != [old]
    assert run.steps.get().attempts == 1


@runs_on(USUAL)
def test_a_send_whose_connection_ends_after_the_call_is_recorded_once(site, provider):
    sessions, sending = Sessions(site), provider.hold("send")
    site.worker(LEASE_SECONDS=60)
    run = start(note_backend.s([]) | send.si("Hello"))
    sending.reached()

    sessions.terminate()
    sending.release()

    assert reaches(run, "completed").result == "message-1"
    operation = run.operations.get()
    assert [attempt.result for attempt in operation.attempts.all()] == ["success"]
    assert [receipt.kind for receipt in run.receipts.all()] == ["intent", "outcome", "closing"]
    assert (provider.counts(), verification.problems(run)) == ({"send": 1}, [])


@runs_on(USUAL, SERVERLESS)
@pytest.mark.slow
def test_a_copy_of_the_database_under_another_secret_key_neither_pays_nor_sends(
    site, provider, reviewer
):
    production = site.worker()
    approved = reaches(start(send_reviewed.s("Hello")), "waiting", "approval")
    production.kill()
    approval = approved.approvals.get()
    approve(approval, user=reviewer, digest=approval.digest)
    runs = [approved, start(gather.s("Hello") | draft.s()), start(send.s("Hello"))]

    with on_a_copy_of_the_database():
        staging = site.worker(secret_key="staging")
        try:
            for run in runs:
                reaches(run, "blocked", "untrusted_key")
        finally:
            staging.kill()
    assert provider.counts() == {"gather": 1}

    site.worker()
    for run in runs:
        reaches(run, "completed")
    assert provider.counts() == {"gather": 2, "draft": 1, "send": 2}
