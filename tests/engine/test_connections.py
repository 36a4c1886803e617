"""Whatever earlier code or the server's defaults do to a connection, an intent is committed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from celery import signals
from celery.exceptions import Ignore
from django.core.checks import run_checks
from django.db import connections, transaction

import durable_agent
from durable_agent import Backoff, PaidTask, Review, SendTask, StepTask, WorkflowTask, checks, start
from durable_agent.models import Attempt, Receipt, Run
from durable_agent.runs import runner
from durable_agent.store import claims
from tests.conftest import on, on_sqlite
from tests.site import app
from tests.site.models import Note
from tests.support import races
from tests.support.world import approved, drain, fresh, started
from tests.workers.harness.waiting import eventually

on_postgresql = pytest.mark.parametrize("database", [on("postgresql")], indirect=True)


def nothing() -> None: ...


def execute(alias, sql):
    with connections[alias].cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


def committed(read):
    """What another connection sees."""

    def look():
        try:
            return read()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(look).result()


def drivers_autocommit_off(alias):
    connections[alias].ensure_connection()
    connections[alias]._set_autocommit(False)


LEAKS = {
    "set_autocommit": lambda alias: transaction.set_autocommit(False, alias),
    "atomic": lambda alias: transaction.atomic(alias).__enter__(),
    "begin": lambda alias: execute(alias, "BEGIN"),
    "driver": drivers_autocommit_off,
}


@pytest.fixture(params=LEAKS)
def leak(request, database):
    yield partial(LEAKS[request.param], database)
    connections[database].close()


@pytest.fixture
def send(task, provider):
    """The provider notes how many intents are committed when the call reaches it."""

    def send() -> None:
        provider.call("send", committed(Attempt.objects.count))

    return partial(task, SendTask, send, review=None)


def assert_sent_once_and_committed(provider, run):
    assert provider.received["send"] == [1]
    kinds = Receipt.objects.filter(run=run).exclude(kind="decision").values_list("kind", flat=True)
    assert committed(lambda: list(kinds)) == ["intent", "outcome", "closing"]


def test_after_a_step_that_raised(task, leak, send, provider):
    def careless() -> None:
        leak()
        Note.objects.create(text="half done")
        raise OSError

    first = start(task(StepTask, careless, retries=Backoff(attempts=1)).s())
    run = started(send().s())

    assert_sent_once_and_committed(provider, run)
    assert committed(lambda: fresh(first).error.name) == "OSError"
    assert not Note.objects.exists()


def test_a_step_whose_writes_were_rolled_back_does_not_complete(task, leak):
    def careless() -> None:
        leak()
        Note.objects.create(text="never committed")

    run = started(task(StepTask, careless).s())

    assert committed(lambda: fresh(run).state) == "failed"
    assert "test.careless returned with a transaction open" in run.detail


def test_a_step_that_commits_by_hand_completes(task, database, send, provider):
    def by_hand() -> None:
        transaction.set_autocommit(False, database)
        Note.objects.create(text="kept")
        transaction.commit(database)

    run = started(task(StepTask, by_hand).s() | send().si())

    assert_sent_once_and_committed(provider, run)
    assert Note.objects.get().text == "kept"


def test_a_call_that_leaves_a_transaction_open_is_recorded(task, leak, provider):
    def send() -> None:
        provider.call("send", committed(Attempt.objects.count))
        leak()

    assert_sent_once_and_committed(provider, started(task(SendTask, send, review=None).s()))


@on_postgresql  # The next test has an option that leaks on each database.
@pytest.mark.parametrize("option", ["channel", "verify", "ref"])
def test_after_an_option(leak, send, provider, option):
    run = started(send(**{option: lambda *_: leak() and None}).s())

    assert_sent_once_and_committed(provider, run)


def test_an_approval_is_committed_after_an_option(leak, send, provider, reviewer):
    run = started(send(review=Review(), preview=lambda: leak() and None).s())

    assert committed(run.approvals.count) == 1
    assert_sent_once_and_committed(provider, approved(run, reviewer))


def test_after_a_receiver(task, leak, send, provider):
    def careless(**_):
        leak()

    signals.task_prerun.connect(careless)
    try:
        run = started(task(StepTask, nothing).s() | send().si())
    finally:
        signals.task_prerun.disconnect(careless)

    assert_sent_once_and_committed(provider, run)


def test_after_a_workflows_own_function(task, database, send, provider):
    sender = send()

    def flow() -> None:
        transaction.set_autocommit(False, database)
        sender()

    assert_sent_once_and_committed(provider, started(task(WorkflowTask, flow).s()))


def test_after_a_plain_task_of_an_earlier_message(leak, send, provider):
    run = start(send().s())
    leak()

    app.tasks["durable_agent.wake"](str(run.id), run.lane)

    assert_sent_once_and_committed(provider, run)


def test_a_plain_message_is_committed_before_it_is_acknowledged(leak, send):
    sender = send()
    leak()

    sender.push_request(id="a-message", called_directly=False)
    with pytest.raises(Ignore):
        sender()
    sender.pop_request()

    assert committed(Run.objects.count) == 1


@on_postgresql
def test_another_database_is_put_back_too(task, database, django_user_model):
    def careless() -> None:
        transaction.set_autocommit(False)

    def sign_up() -> None:
        django_user_model.objects.create_user("kim")

    started(task(StepTask, careless).s() | task(StepTask, sign_up).si())

    assert committed(django_user_model.objects.count) == 1


@on_postgresql
@pytest.mark.parametrize("setting", ["search_path = nowhere", "default_transaction_read_only = on"])
def test_a_session_that_a_step_has_spoilt_is_replaced(task, database, send, provider, setting):
    def spoil() -> None:
        execute(database, f"SET {setting}")

    assert_sent_once_and_committed(provider, started(task(StepTask, spoil).s() | send().si()))


@on_postgresql
@pytest.mark.parametrize("setting", ["search_path = nowhere", "default_transaction_read_only = on"])
def test_a_workflow_starts_a_run_after_a_step_has_spoilt_the_session(
    task, database, send, provider, setting
):
    """A start is made on Django's connection."""

    def spoil() -> None:
        execute(database, f"SET {setting}")

    def flow() -> None:
        spoiler()
        start(sender.s())

    spoiler, sender = task(StepTask, spoil), send()

    run = started(task(WorkflowTask, flow).s())

    assert run.state == "completed"
    assert_sent_once_and_committed(provider, Run.objects.exclude(pk=run.pk).get())


@contextmanager
def server_default(alias, setting):
    name = connections[alias].settings_dict["NAME"]
    execute(alias, f"ALTER DATABASE {name} SET {setting}")
    connections[alias].close()
    try:
        yield
    finally:
        execute(alias, f"ALTER DATABASE {name} RESET ALL")
        connections[alias].close()


@pytest.fixture(params=["repeatable read", "serializable"])
def strict_server(request, database):
    with server_default(database, f"default_transaction_isolation = '{request.param}'"):
        yield request.param


@on_postgresql
@pytest.mark.parametrize("options", [{}, {"verify": lambda: True}], ids=["plain", "verified"])
def test_a_pause_that_commits_first_holds_a_send_at_any_isolation_level(
    database, strict_server, send, provider, options
):
    run = start(send(**options).s())

    for side in races.race(durable_agent.pause, drain, after="UPDATE durable_agent_channel"):
        side.result()

    assert (fresh(run).reason, provider.count("send")) == ("paused", 0)


@on_postgresql
def test_a_send_that_commits_first_leaves_and_is_recorded(database, strict_server, send, provider):
    run = start(send(verify=lambda: True).s())

    for side in races.race(drain, durable_agent.pause, after="INSERT durable_agent_attempt"):
        side.result()

    assert_sent_once_and_committed(provider, run)


@on_postgresql
@pytest.mark.parametrize("atomic", [False, True])
def test_bodies_keep_the_sites_isolation_level(task, database, strict_server, atomic):
    def level() -> str:
        return execute(database, "SHOW transaction_isolation")[0][0]

    assert started(task(StepTask, level, atomic=atomic).s()).result == strict_server


@on_postgresql
def test_a_checkpoint_outlasts_a_renewal_at_any_isolation_level(task, database, strict_server):
    def renew():
        with transaction.atomic(database):
            Run.objects.update(reminders=0)

    run = start(task(StepTask, nothing).s())
    lease = claims.claim()

    for side in races.race(renew, partial(runner.drive, lease, None), after="UPDATE"):
        side.result()

    assert (fresh(run).state, run.steps.count()) == ("completed", 1)


@pytest.fixture
def commit_levels(database):
    """The `synchronous_commit` with which each table's rows were committed."""
    execute(database, "CREATE TABLE levels (written text, level text)")
    execute(
        database,
        """CREATE FUNCTION note_level() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO levels VALUES (TG_TABLE_NAME, current_setting('synchronous_commit'));
            RETURN NULL;
        END $$""",
    )
    for table in ("run", "step", "attempt", "receipt", "channel"):
        execute(
            database,
            f"""CREATE CONSTRAINT TRIGGER note_level AFTER INSERT ON durable_agent_{table}
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note_level()""",
        )
    yield lambda: set(
        execute(database, "SELECT replace(written, 'durable_agent_', ''), level FROM levels")
    )
    execute(database, "DROP FUNCTION note_level CASCADE; DROP TABLE levels")


@on_postgresql
@pytest.mark.parametrize(("default", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_durable(task, database, send, reviewer, commit_levels, default, used):
    step, pay = task(StepTask, nothing), task(PaidTask, nothing, "test.pay")

    with server_default(database, f"synchronous_commit = {default}"):
        started(step.s() | step.si())
        approved(started(step.s() | pay.si() | send(review=Review()).si()), reviewer)
        with transaction.atomic(database):
            durable_agent.pause("mail")
        assert execute(database, "SHOW synchronous_commit") == [(default,)]

    tables = ("run", "step", "attempt", "receipt", "channel")
    assert commit_levels() == {(table, used) for table in tables}


@on_sqlite
def test_commits_are_durable_on_sqlite(database, send, monkeypatch):
    levels = set()

    def note(run_query, sql, *rest):
        if sql.startswith('INSERT INTO "durable_agent_attempt"'):
            levels.add(connections[database].connection.execute("PRAGMA synchronous").fetchone())
        return run_query(sql, *rest)

    options = {"init_command": "PRAGMA synchronous = NORMAL"}
    monkeypatch.setitem(connections[database].settings_dict, "OPTIONS", options)
    connections[database].close()
    with connections[database].execute_wrapper(note):
        started(send().s())

    assert (levels, execute(database, "PRAGMA synchronous")) == ({(2,)}, [(1,)])
    connections[database].close()


@pytest.mark.parametrize("database", [on("mariadb")], indirect=True)
def test_a_pause_holds_a_send_after_a_step_has_set_the_isolation_level(database, send, provider):
    run = start(send().s())

    def work():
        execute(database, "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        drain()

    durable_agent.unpause()
    for side in races.race(durable_agent.pause, work, after="UPDATE durable_agent_channel"):
        side.result()

    assert (fresh(run).reason, provider.count("send")) == ("paused", 0)


@pytest.mark.parametrize("database", [on("postgresql"), on("mariadb")], indirect=True)
def test_a_server_that_does_not_flush_its_commits_is_reported(database, monkeypatch):
    def warnings():
        found = run_checks(tags=["durable_agent"], databases=[database])
        return [one.msg for one in found if one.id == "durable_agent.W009"]

    vendor = connections[database].vendor
    name, query, _ = checks._DURABILITY[vendor]
    value = str(execute(database, query)[0][0])

    monkeypatch.setitem(checks._DURABILITY, vendor, (name, query, [value]))
    assert warnings() == []
    monkeypatch.setitem(checks._DURABILITY, vendor, (name, query, ["another"]))
    assert f"{name} = {value}" in warnings()[0]


@on_postgresql
@pytest.mark.parametrize("is_eager", [False, True], ids=["apply", "eager"])
def test_a_run_in_the_callers_process_leaves_no_connection_behind(
    task, database, send, provider, monkeypatch, is_eager
):
    def others():
        sql = """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
        return set(execute(database, sql))

    def look() -> None:
        during.update(others())

    before, during = others(), set()
    job = task(StepTask, look).s() | send().si()
    monkeypatch.setitem(app.conf.changes, "task_always_eager", is_eager)

    job.delay() if is_eager else job.apply()

    assert_sent_once_and_committed(provider, Run.objects.get())
    assert during - before
    eventually(lambda: others() <= before, "the engine's connections to end")
