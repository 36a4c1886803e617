"""Inserting a run on the site's own PostgreSQL connection, and when that needs a wake-up."""

import pytest

from durable_agent import StepTask, db, start
from durable_agent.celery import surplus, wakeups
from durable_agent.models import Run
from durable_agent.store import connections, starts
from tests.conftest import only_on_postgresql
from tests.support.world import drain, fresh

pytestmark = [only_on_postgresql, pytest.mark.usefixtures("database")]


@pytest.fixture(autouse=True)
def new_session(database):
    db.connection().close()


@pytest.fixture
def woken(monkeypatch):
    ids = []
    monkeypatch.setattr(wakeups, "publish_wake_up", lambda run_id, route: ids.append(run_id))
    return ids


def query(sql):
    with db.connection().cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


def prepared():
    return query("SELECT name FROM pg_prepared_statements")


def test_only_the_head_of_a_backlog_gets_wake_ups(add, woken):
    runs = [start(add.s(1)) for _ in range(surplus.MAX_FOR_A_LANE + 3)]
    assert woken == [run.pk for run in runs[: surplus.MAX_FOR_A_LANE]]


def test_in_a_transaction_each_run_gets_a_wake_up_and_nothing_is_prepared(add, woken):
    with db.transaction():
        runs = [start(add.s(1)) for _ in range(surplus.MAX_FOR_A_LANE + 3)]
    assert (woken, prepared()) == ([run.pk for run in runs], [])


def test_a_prepared_insert_keeps_text_as_text(task):
    def echo(text: str) -> str:
        return text

    step, text = task(StepTask, echo), "'); DROP TABLE x; -- %s $1 \\' \u00e9"
    runs = [start(step.s(text), labels={"note": text}) for _ in range(starts.PREPARE_AT + 1)]
    assert len(prepared()) == 1
    drain()
    assert [(fresh(run).result, fresh(run).labels) for run in runs] == [
        (text, {"note": text})
    ] * len(runs)


def test_the_insert_is_planned_afresh_now_and_then(add, monkeypatch):
    monkeypatch.setattr(starts, "PREPARE_EVERY", 5)
    seen = set()
    for _ in range(starts.PREPARE_AT + 10):
        start(add.s(1))
        seen |= set(prepared())
    assert (len(seen), len(prepared())) == (3, 1)


def test_a_site_may_discard_its_session(add):
    for _ in range(starts.PREPARE_AT):
        start(add.s(1))
    query("DISCARD ALL")
    start(add.s(1))
    assert Run.objects.count() == starts.PREPARE_AT + 1


def test_nothing_is_prepared_behind_a_pooler(add, monkeypatch):
    monkeypatch.setattr(connections, "is_direct", lambda connection: False)
    for _ in range(starts.PREPARE_AT + 1):
        start(add.s(1))
    assert prepared() == []
