"""A worker keeps its connection, outlasts the loss of it, and distrusts a copy of the database."""

from contextlib import contextmanager

from durable_agent import approve, db, start
from durable_agent.reports import verification
from tests.workers.harness.stacks import SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import reaches
from tests.workers.tasks import draft, gather, note_backend, send, send_reviewed


def terminate(backend):
    """Returns once it has ended. Only a connection to the test's own database can match."""
    with db.connection().cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
            "WHERE pid = %s AND datname = current_database()",
            [backend],
        )
        assert cursor.fetchall() == [(True,)]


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
    site.worker()
    job = note_backend.s([]) | note_backend.s() | note_backend.s().set(priority=3)

    backends = [backend for _ in range(3) for backend in backends_of(job)]

    assert backends == [backends[0]] * 9


@runs_on(USUAL)
def test_a_connection_that_ended_while_idle_is_replaced(site):
    site.worker()
    (old,) = backends_of(note_backend.s([]))

    terminate(old)

    run = reaches(start(note_backend.s([])), "completed")
    assert run.result != [old]
    assert run.steps.get().attempts == 1


@runs_on(USUAL)
def test_a_send_whose_connection_ends_after_the_call_is_recorded_once(site, provider):
    sending = provider.hold("send")
    site.worker(LEASE_SECONDS=60)
    run = start(note_backend.s([]) | send.si("Hello"))
    sending.reached()

    terminate(*run.steps.get(position=0).result)
    sending.release()

    assert reaches(run, "completed").result == "message-1"
    operation = run.operations.get()
    assert [attempt.result for attempt in operation.attempts.all()] == ["success"]
    assert [receipt.kind for receipt in run.receipts.all()] == ["intent", "outcome", "closing"]
    assert (provider.counts(), verification.problems(run)) == ({"send": 1}, [])


@runs_on(USUAL, SERVERLESS)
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
