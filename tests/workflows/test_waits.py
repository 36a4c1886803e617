"""Timers, events and approvals."""

from functools import partial

import pytest
from django.core.exceptions import PermissionDenied
from django.db import transaction

import durable_agent
from durable_agent import (
    Conflict,
    InvalidValue,
    Review,
    SendTask,
    Stale,
    approval,
    notify,
    sleep,
    wait_for,
)
from durable_agent.models import Step
from durable_agent.reports import verification
from tests.conftest import on_postgresql
from tests.site.tasks import Reply
from tests.support.provider import provider
from tests.support.races import before_commit_of, race
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


@on_postgresql
def test_a_sleep_keeps_its_deadline_through_events_and_replays(workflow):
    @workflow
    def nap():
        sleep(100)

    run = started(nap.s())
    advance(60)
    notify(run, "noise")
    advance(39)
    assert fresh(run).reason == "timer"
    advance(2)
    assert fresh(run).state == "completed"


@pytest.fixture
def listener(workflow):
    @workflow
    def listen(timeout=None):
        heard = []
        try:
            while len(heard) < 3:
                heard.append(wait_for("Message", timeout))
        except TimeoutError:
            heard.append("silence")
        return heard

    return listen


def test_events_are_kept_in_order_whenever_they_come(listener):
    run = durable_agent.start(listener.s(), key="ticket:1")
    assert all(
        [notify("ticket:1", "Message", 1), notify(run, "message", 0), notify(run.id, "Message")]
    )
    drain()
    assert fresh(run).reason == "event"
    notify(str(run.id), "Message", {"last": True})
    drain()
    assert fresh(run).result == [1, None, {"last": True}]
    assert notify(run, "Message") is False
    with pytest.raises(Conflict, match="No run has the key"):
        notify("ticket:2", "Message")


def test_an_event_with_a_key_is_delivered_once_to_each_run(listener):
    runs = [started(listener.s()), started(listener.s())]
    for run in runs:
        for data, key in [("hi", "a"), ("hi", "a"), ("hi", "b"), ("hi", "a"), ("other", "a")]:
            assert notify(run, "Message", data, key=key)
    drain()
    assert [fresh(run).result for run in runs] == [["hi", "hi", "other"]] * 2
    assert notify(runs[0], "Message", "hi", key="a")  # It was delivered before the run ended.
    with pytest.raises(InvalidValue, match="An event's key is ''"):
        notify(runs[0], "Message", key="")


def test_a_timeout_stands_even_if_an_event_comes_before_a_worker_does(listener):
    run = started(listener.s(timeout=10))
    run.steps.update(wake_at=run.created_at)
    notify(run, "Message", "late")
    drain()
    assert fresh(run).result == ["silence"]


def test_an_event_is_part_of_the_callers_transaction(listener, database):
    run = started(listener.s(timeout=10))
    with transaction.atomic(database):
        notify(run, "Message", 1)
        transaction.set_rollback(True, database)
    advance(11)
    assert fresh(run).result == ["silence"]


@pytest.mark.parametrize("event_wins", [True, False])
def test_no_event_falls_between_the_look_and_the_wait(workflow, event_wins):
    @workflow
    def once():
        return wait_for("go")

    run = durable_agent.start(once.s())
    send = partial(notify, run, "go", 7)
    if event_wins:
        race(send, drain, after="INSERT durable_agent_event", loser_waits=False)
    else:
        with before_commit_of(Step, send):  # The worker has looked, and is about to wait.
            drain()
    drain()
    assert fresh(run).result == 7


@on_postgresql
def test_a_workflow_that_notifies_does_so_once(workflow, listener):
    heard = started(listener.s(timeout=100), key="listener")

    @workflow
    def speak():
        notify("listener", "Message", "hi")
        sleep(1)

    started(speak.s())
    advance(2)
    advance(101)
    assert fresh(heard).result == ["hi", "silence"]


@on_postgresql
def test_an_event_makes_a_waiting_send_check_its_precondition(workflow, task):
    def reply(to_message: int):
        provider.call("reply", to_message)

    send = task(SendTask, reply, precondition=lambda number: number == provider.count("message"))

    @workflow
    def answer():
        number = 0
        while True:
            try:
                return send(number)
            except Stale:
                number = wait_for("message")

    run = started(answer.s())
    first = pending(run)
    notify(run, "message", provider.call("message"))
    drain()
    assert (fresh(first).state, pending(run).content) == ("void", {"to_message": 1})


@on_postgresql
def test_an_approval_returns_the_content_as_edited_and_typed(workflow, staff, reviewer, configure):
    configure(SEND_ENABLED=False)
    review = Review(who=lambda user, run: user.username == "legal", editable=["body"])

    @workflow
    def ask() -> str:
        return approval(
            Reply(to="a@example.com", body="Hi"), title="The wording", review=review
        ).body

    run, legal = started(ask.s()), staff("legal")
    assert pending(run).title == "The wording"
    with pytest.raises(PermissionDenied):
        approved(run, reviewer)
    with pytest.raises(InvalidValue, match="does not fit"):
        approved(run, legal, edits={"body": 7})
    run = approved(run, legal, edits={"body": "Hello"})
    assert (run.result, verification.problems(run)) == ("Hello", [])


@on_postgresql
def test_a_rejected_approval_ends_the_run(workflow, reviewer):
    @workflow
    def ask():
        approval({"plan": "A"}, title="The plan")

    run = started(ask.s())
    durable_agent.reject(pending(run), user=reviewer, note="No.")
    drain()
    assert fresh(run).state == "rejected"


def test_an_event_reaches_the_precondition_of_a_childs_send(workflow, task):
    def reply():
        provider.call("reply")

    send = task(SendTask, reply, precondition=lambda: not provider.count("message"))

    @workflow
    def parent():
        durable_agent.parallel([send.s()])

    run = started(parent.s())
    notify(run, "message", provider.call("message"))
    drain()
    assert run.children.get().error.name == "Stale"


@on_postgresql
@pytest.mark.parametrize("edits", [None, {"0.body": "Hello"}])
def test_an_approval_keeps_the_types_inside_its_content(workflow, reviewer, edits):
    @workflow
    def ask():
        replies = [Reply(to="a@example.com", body="Hi")]
        return approval(replies, title="Replies", review=Review(editable=["content"]))[0].body

    assert approved(started(ask.s()), reviewer, edits=edits).result == ("Hello" if edits else "Hi")
