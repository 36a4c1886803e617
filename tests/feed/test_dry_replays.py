"""`emit()` stores nothing in a replay that only looks: a check, or a trial of a set's order."""

from unittest.mock import patch

from django.db import connections
from django.test.utils import CaptureQueriesContext

from durable_agent import StepTask, emit, notify, wait_for
from durable_agent.runs import dry_replay, set_orders
from tests.conftest import on_postgresql
from tests.support.feeds import stored
from tests.support.world import drain, started

pytestmark = on_postgresql


def told(run):
    notify(run, "reply")
    drain()
    return run


def test_checking_a_run_adds_no_event_and_does_not_lock_it(database, workflow):
    names, reached = [], []

    @workflow
    def agent():
        for name in names:
            emit(name)
            reached.append(name)
        wait_for("reply")

    run = started(agent.s())
    names.append("new")  # As a deploy would.
    with CaptureQueriesContext(connections[run._state.db]) as queries:
        assert (dry_replay.obstacle(run), reached, stored(run)) == (None, ["new"], [])

    assert [one["sql"] for one in queries if " UPDATE" in one["sql"]] == []
    assert stored(told(run)) == [("new", None)]


def test_a_trial_of_a_sets_order_adds_no_event(database, task, workflow):
    def topics() -> set[str]:
        return {"a", "b", "c"}

    def write(topic: str) -> None: ...

    topics, write, seen = task(StepTask, topics), task(StepTask, write), []

    @workflow
    def agent():
        for topic in topics():
            seen.append(topic)
            write(topic)
        if is_deployed:
            emit("topics seen", len(seen))
        wait_for("reply")

    # Version 0.1.0 kept no order, so the next pass must find it by trials.
    is_deployed = False
    with patch.object(set_orders.Order, "arrange", lambda _, members: sorted(members)[::-1]):
        run = started(agent.s())
    is_deployed = True
    told(run)

    assert len(seen) > 6  # So there was a trial, beside the two real passes.
    assert stored(run) == [("topics seen", len(seen))]
