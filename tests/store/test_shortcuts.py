"""PostgreSQL's tuned path: its round trips, its rows, and all that makes it decline."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial

import pytest
from django.apps import apps
from django.db import DataError, OperationalError, connections

import durable_agent
from durable_agent import (
    Budget,
    PaidTask,
    ProviderKey,
    SendTask,
    StepTask,
    WorkflowTask,
    current,
    db,
    parallel,
    start,
)
from durable_agent.evidence import keys
from durable_agent.evidence.receipts import unseal
from durable_agent.models import Attempt, Operation, Receipt, Run
from durable_agent.reports import verification
from durable_agent.runs import runner
from durable_agent.sends import channels
from durable_agent.store import claims, shortcuts
from durable_agent.store.postgres import runs as postgres
from durable_agent.store.postgres import statements
from tests.conftest import on
from tests.support import races
from tests.support.world import drain, fresh, started

pytestmark = [
    pytest.mark.parametrize("database", [on("postgresql")], indirect=True),
    pytest.mark.usefixtures("database"),
]


def echo(value):
    return value


@pytest.fixture
def add(task):
    def add(number):
        return number + 1

    return task(StepTask, add, ignore_result=True)


@pytest.fixture
def pay(task, provider):
    def pay(number: int) -> int:
        provider.call("pay")
        current().spend(usd=0.25, tokens=7)
        return number + 1

    return task(PaidTask, pay, ignore_result=True)


def work(lease):
    runner.drive(lease, lambda: False)


@contextmanager
def counting_round_trips(tmp_path):
    """As libpq sees them: the server ends each with ReadyForQuery."""
    pgconn, counted = db.connection().connection.pgconn, []
    with (tmp_path / "trace").open("w+") as file:
        pgconn.trace(file.fileno())
        try:
            yield counted
        finally:
            pgconn.untrace()
        file.seek(0)
        counted.append(file.read().count("\tReadyForQuery"))


@pytest.mark.parametrize(("steps", "calls", "expected"), [(1, 0, 3), (10, 0, 12), (1, 5, 14)])
def test_a_checkpoint_is_one_round_trip_and_a_paid_call_two(
    add, pay, tmp_path, steps, calls, expected
):
    """One more each starts and claims the run. Its end takes one only if it has receipts."""

    def job():
        chain = add.s(0)
        for one in [add] * (steps - 1) + [pay] * calls:
            chain |= one.s()
        run = start(chain)
        work(claims.claim(run_id=run.pk))
        return run

    job(), job()
    with counting_round_trips(tmp_path) as counted:
        run = job()

    assert (counted, fresh(run).result) == ([expected], steps + calls)


def test_statements_are_still_prepared_after_a_workflow(task, add):
    started(task(WorkflowTask, echo).s(1))
    db.connection().close()

    started(add.s(0) | add.s() | add.s())

    with db.connection().cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_prepared_statements WHERE name LIKE 'durable_%'")
        assert cursor.fetchone()[0] > 0


def rows_and_receipts():
    """Everything stored, less what differs from run to run."""
    varies = ("id", "hash", "salt", "seconds", "envelope", "token", "ref", "plan_json")
    stored = {
        model.__name__: sorted(
            repr(
                {
                    name: bool(value)
                    if isinstance(value, datetime) or name.endswith(varies)
                    else value
                    for name, value in row.items()
                }
            )
            for row in model.objects.values()
        )
        for model in apps.get_app_config("durable_agent").get_models()
    }
    told = [unseal(one.envelope, keys.trusted())[0]["predicate"] for one in Receipt.objects.all()]
    return stored, [(sorted(one), one["kind"], one.get("gate"), one.get("result")) for one in told]


def test_the_short_way_stores_what_the_long_way_does(task, add, pay, monkeypatch):
    key = ProviderKey("bank", 3600)
    silent = task(PaidTask, echo, name="test.silent", provider_key=key, ignore_result=True)
    send = task(SendTask, echo, name="test.send", review=None, ref=str, key=lambda value: "k")
    chain = add.s(0) | pay.s() | silent.s() | send.s().set(ignore_result=True)
    outcomes, begin = [], shortcuts.begin
    monkeypatch.setattr(shortcuts, "begin", lambda *args: outcomes.append(1) or begin(*args))

    assert verification.problems(started(chain, budget=Budget(usd=5))) == []
    short = rows_and_receipts()
    assert len(outcomes) == 3

    with db.connection().cursor() as cursor:
        tables = [one._meta.db_table for one in apps.get_app_config("durable_agent").get_models()]
        cursor.execute(f"TRUNCATE {', '.join(tables)} CASCADE")
    monkeypatch.setattr(shortcuts, "are_open", lambda: False)
    started(chain, budget=Budget(usd=5))

    assert short == rows_and_receipts()


def change(run, **fields):
    Run.objects.filter(pk=run.pk).update(**fields)


OBSTACLES = {
    "paused": lambda run: durable_agent.pause("test.pay"),
    "all paused": lambda run: durable_agent.pause(),
    "cancelled": durable_agent.cancel,
    "restored": lambda run: durable_agent.adopt(run, restored=True),
    "overdue": lambda run: change(run, deadline_at=db.Now()),
    "adopted by another site": lambda run: change(run, signing_key_id="0" * 64),
    "out of budget": lambda run: durable_agent.set_budget(run, Budget(usd=0.25)),
    "out of tokens": lambda run: durable_agent.set_budget(run, Budget(tokens=7)),
    "out of calls": lambda run: durable_agent.set_budget(run, Budget(calls=1)),
    "disputed with no receipt": lambda run: run.operations.update(dispute="wrong_outcome"),
    "disputed": lambda run: durable_agent.observe(
        run.operations.get().pk, durable_agent.Found("a second effect")
    ),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_happens_between_two_calls_stops_the_second(task, pay, provider, obstacle):
    def interfere(number):
        OBSTACLES[obstacle](Run.objects.get())

    first = task(PaidTask, pay.run, name="test.first", ref=str)
    run = start(first.s(0) | task(StepTask, interfere).s() | pay.si(0))
    work(claims.claim(run_id=run.pk))

    assert (provider.count("pay"), fresh(run).state != "completed") == (1, True)


@pytest.mark.parametrize("field", ["revision", "deadline_at"])
def test_a_grandparent_that_was_revised_or_is_overdue_stops_the_call(task, pay, provider, field):
    def inner():
        return parallel([pay.s(0)])

    def outer():
        return child()

    child = task(WorkflowTask, inner)
    top = start(task(WorkflowTask, outer).s())
    work(claims.claim()), work(claims.claim())
    change(top, **{field: 1 if field == "revision" else db.Now()})

    work(claims.claim())

    assert provider.count("pay") == 0


def test_a_pause_that_commits_while_the_call_waits_for_it_stops_the_call(pay, provider):
    started(pay.s(0))
    run, has_paused = start(pay.s(0)), threading.Event()

    def pause_slowly():
        with db.transaction():
            channels.pause("test.pay", None)
            has_paused.set()
            races._until(partial(races._someone_waits, None))
        connections.close_all()

    lease = claims.claim(run_id=run.pk)
    with ThreadPoolExecutor(1) as thread:
        pausing = thread.submit(pause_slowly)
        has_paused.wait(60)
        work(lease)
        pausing.result()

    assert (provider.count("pay"), fresh(run).reason) == (1, "paused")


@pytest.mark.parametrize("error", [-5, 5])
def test_no_time_is_signed_that_the_database_does_not_confirm(pay, error):
    run = start(pay.s(0))
    lease = claims.claim(run_id=run.pk)
    lease.clock_offset += error
    work(lease)

    attempt, run = Attempt.objects.get(), fresh(run)
    assert run.created_at <= attempt.started_at <= attempt.reported_at <= run.finished_at


@pytest.mark.parametrize("has_committed", [True, False])
@pytest.mark.parametrize("write", [1, 2, 3], ids=["attempt", "outcome", "end"])
def test_an_answer_that_is_lost_costs_nothing(pay, provider, monkeypatch, write, has_committed):
    run, real, count = start(pay.s(0)), statements.run, iter(range(1, 99))
    lease = claims.claim(run_id=run.pk)

    def lose_one(values, *sql):
        if len(sql) == 1 or next(count) != write:
            return real(values, *sql)
        if has_committed:
            real(values, *sql)
        raise OperationalError("The connection is lost.")

    monkeypatch.setattr(statements, "run", lose_one)
    work(lease)

    assert (fresh(run).result, provider.count("pay"), verification.problems(fresh(run))) == (
        1,
        1,
        [],
    )
    assert (Operation.objects.get().state, run.charges.count()) == ("done", 1)


@pytest.mark.parametrize("session", ["forgets", "knows already"])
def test_it_does_not_depend_on_the_session(add, pay, session):
    """As behind a pooler, where each transaction may meet another connection of the server."""
    db.connection().close()
    job = add.s(0) | pay.s()
    started(job), started(job)
    if session == "forgets":
        db.connection().cursor().execute("DEALLOCATE ALL")
    else:
        statements._sessions[db.connection().connection].prepared.clear()

    assert [started(job).result, started(job).result] == [2, 2]
    db.connection().close()


def test_text_stays_text(task):
    step = task(StepTask, echo, name="test.e'cho\\")
    value = "'); DROP TABLE x; -- \\' %s %(run)s $1 \0 \ud800 é"
    runs = [start(step.s(value), labels={"it's": "\\'é%s"}) for _ in range(3)]
    drain()

    for run in map(fresh, runs):
        assert (run.result, run.labels, run.task) == (value, {"it's": "\\'é%s"}, step.name)


def test_no_receipt_is_dated_before_the_one_that_it_follows(task):
    """The claim's answer was slow, the attempt took the long way and its outcome the short."""
    run = start(task(SendTask, echo, review=None, verify=lambda value: True).s(0))
    lease = claims.claim(run_id=run.pk)
    lease.clock_offset -= 0.7
    work(lease)

    times = list(run.receipts.order_by("sequence").values_list("created_at", flat=True))
    assert times == sorted(times)


def test_a_deadline_that_passes_while_the_call_waits_for_a_pause_stops_it(pay, provider):
    started(pay.s(0))
    run, has_paused = start(pay.s(0)), threading.Event()

    def pause_another_slowly():
        with db.transaction():
            channels.pause("another", None)
            has_paused.set()
            races._until(partial(races._someone_waits, None))
            change(run, deadline_at=db.Now())
        connections.close_all()

    lease = claims.claim(run_id=run.pk)
    with ThreadPoolExecutor(1) as thread:
        pausing = thread.submit(pause_another_slowly)
        has_paused.wait(60)
        work(lease)
        pausing.result()

    assert provider.count("pay") == 1


def test_an_effect_seen_while_the_answer_was_lost_still_counts(task, monkeypatch):
    run, real = start(task(PaidTask, echo, ref=str).s(0)), statements.run
    lease = claims.claim(run_id=run.pk)

    def lose_it(values, *sql):
        monkeypatch.setattr(statements, "run", real)
        real(values, *sql)
        durable_agent.observe(Operation.objects.get().pk, durable_agent.Found("one", 1))
        raise OperationalError("The connection is lost.")

    monkeypatch.setattr(statements, "run", lose_it)
    work(lease)
    drain()

    assert (Operation.objects.get().dispute, fresh(run).state) == ("duplicate", "blocked")


def test_a_health_check_does_not_hide_a_lost_answer(pay, provider, monkeypatch):
    started(pay.s(0))
    run, real, connection = start(pay.s(0)), statements.Session._send, db.connection()
    lease = claims.claim(run_id=run.pk)

    def lose_it(raw, commands):
        result = real(raw, commands)
        if commands.count(b"EXECUTE") < 3:
            return result
        monkeypatch.setattr(statements.Session, "_send", real)
        raw.pgconn.finish()
        return None

    monkeypatch.setattr(statements.Session, "_send", lose_it)
    monkeypatch.setattr(connection, "health_check_enabled", True)
    monkeypatch.setattr(connection, "health_check_done", False)
    work(lease)

    assert (fresh(run).state, fresh(run).reason, provider.count("pay")) == ("completed", "", 2)


@pytest.mark.parametrize("has_committed", [True, False])
def test_the_last_checkpoints_lost_answer_skips_no_handler(task, monkeypatch, has_committed):
    handled, real = [], postgres.run
    run = start(task(StepTask, echo, on_success=lambda *_: handled.append(1)).s(0))
    lease = claims.claim(run_id=run.pk)

    def lose_it(values, *sql):
        monkeypatch.setattr(postgres, "run", real)
        if has_committed:
            real(values, *sql)
        raise OperationalError("The connection is lost.")

    monkeypatch.setattr(postgres, "run", lose_it)
    work(lease)

    assert (fresh(run).state, fresh(run).due_at, handled) == ("completed", None, [1])


def test_text_is_never_cut_at_a_nul():
    statement = statements.Statement("SELECT %(text)s::text")
    for _ in range(3):
        statements.run({"text": "a"}, statement)

    with pytest.raises((DataError, ValueError)):
        statements.run({"text": "a\0b"}, statement)


def test_plans_made_for_small_tables_do_not_last(add, monkeypatch):
    db.connection().close()
    cursor = db.connection().cursor()
    started(add.s(0))
    cursor.execute("VACUUM FULL ANALYZE durable_agent_run, durable_agent_step")
    for _ in range(8):
        work(claims.claim(run_id=start(add.s(0) | add.s()).pk))
    columns = [one.column for one in Run._meta.concrete_fields if one.column != "id"]
    names = ", ".join(f'"{one}"' for one in columns)
    cursor.execute(
        f"INSERT INTO durable_agent_run (id, {names}) SELECT gen_random_uuid(), {names} "
        "FROM durable_agent_run, generate_series(1, 300)"
    )
    monkeypatch.setattr(statements, "REPLAN_SECONDS", 0)
    work(claims.claim(run_id=start(add.s(0)).pk))

    append = postgres._append()
    nulls = ", ".join("NULL" for _ in append.parameters)
    cursor.execute(f"EXPLAIN EXECUTE {append.name.decode()}({nulls})")
    assert "Seq Scan" not in str(cursor.fetchall())
