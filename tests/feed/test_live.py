"""A live call's text arrives as it is written, and ends up in the feed once or not at all."""

from threading import Event

import pytest
from django.db import OperationalError

from durable_agent import (
    PaidTask,
    SendTask,
    StepTask,
    Unsupported,
    cancel,
    live,
    notify,
    revise,
    start,
    wait_for,
)
from durable_agent.integrations.openai import Answer, ModelTask, chat, default_client, request_chat
from durable_agent.models import FeedEntry
from durable_agent.store import feed
from durable_agent.sweeper import sweeps
from durable_agent.testing import clock
from tests.conftest import on_postgresql
from tests.integrations.sdks.apis import APIS, HELLO, each_api
from tests.support.feeds import half_way, stored, written
from tests.support.world import advance, drain, fresh, started
from tests.workers.harness.waiting import eventually

pytestmark = pytest.mark.usefixtures("database")

TEXT = " ".join(f"word{number}" for number in range(40))


@pytest.fixture(autouse=True)
def model(server):
    server.script = lambda _: TEXT


@pytest.fixture
def answering(workflow):
    @workflow
    def answering(api="chat"):
        ask, required = APIS[api]
        with live():
            ask(HELLO, **required)
        wait_for("reply")

    return answering


def test_pieces_arrive_and_the_answer_replaces_them(server, answering):
    with half_way(server, answering.s()) as run:
        assert TEXT.startswith(written(run))
        assert written(run) != TEXT
    assert stored(run) == [("answer", TEXT)]

    notify(run, "reply")
    drain()
    assert (fresh(run).state, stored(run)) == ("completed", [("answer", TEXT)])
    assert len(server.requests) == 1


@on_postgresql
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_the_other_apis_stream_too(server, answering, api):
    server.script = lambda _: TEXT * 5  # These streams open with a lot else.
    with half_way(server, answering.s(api)) as run:
        assert (TEXT * 5).startswith(written(run))
    assert stored(run) == [("answer", TEXT * 5)]


@on_postgresql
@each_api
def test_the_text_of_a_stream_that_broke_is_gone_before_the_next_attempt(server, answering, api):
    server.fail_next(fault="cut")
    run = started(answering.s(api))
    assert (run.reason, written(run)) == ("retry", "")
    advance(60)
    assert [one for one in stored(run) if one[0] != "retract"] == [("answer", TEXT)]


@on_postgresql
@each_api
def test_a_server_that_cannot_stream_is_asked_once_and_shown_whole(server, answering, api):
    server.script = lambda request: request.body.update(stream=False) or TEXT
    run = started(answering.s(api))
    assert (run.reason, stored(run), len(server.requests)) == ("event", [("answer", TEXT)], 1)


@on_postgresql
def test_an_error_takes_back_what_had_arrived(server, workflow, task):
    def hesitant() -> Answer:
        with default_client() as client:
            request_chat(client, HELLO, model="gpt-4o")
        raise ValueError

    hesitant = task(ModelTask, hesitant, repeat_unknown=0)

    @workflow
    def agent():
        with live():
            hesitant()

    with half_way(server, agent.s()) as run:
        pass
    assert stored(run) == [("retract", "")]


@on_postgresql
def test_a_silent_workers_text_is_taken_back_and_its_late_answer_shown_once(server, answering):
    with half_way(server, answering.s()) as run:
        clock.shift(3_600)
        sweeps.sweep()
        assert stored(run) == [("retract", "")]
    advance(1)
    assert stored(run) == [("retract", ""), ("answer", TEXT)]
    assert len(server.requests) == 1


@on_postgresql
def test_a_cancel_takes_the_text_back_for_good(server, answering):
    with half_way(server, answering.s()) as run:
        cancel(run)
    assert stored(run) == [("retract", "")]


@on_postgresql
def test_the_text_begins_again_if_a_commits_answer_is_lost(server, answering, monkeypatch):
    def lose_the_answer_once(*args):
        monkeypatch.setattr(feed, "if_held", if_held)
        if_held(*args)
        raise OperationalError

    if_held = feed.if_held
    monkeypatch.setattr(feed, "if_held", lose_the_answer_once)
    with half_way(server, answering.s()) as run:
        eventually(lambda: ("retract", "") in stored(run), "the text to begin again")
        assert written(run)
        assert TEXT.startswith(written(run))


@on_postgresql
def test_a_piece_that_was_held_up_does_not_follow_its_answer(server, workflow, task, monkeypatch):
    if_held, may_write, has_written = feed.if_held, Event(), Event()

    def held_up(*args):
        server.release()
        may_write.wait(30)
        if_held(*args)
        has_written.set()

    def next_step() -> bool:
        may_write.set()
        return has_written.wait(30)

    next_step = task(StepTask, next_step)

    @workflow
    def agent():
        with live():
            chat(HELLO, model="gpt-4o")
        return next_step()

    monkeypatch.setattr(feed, "if_held", lambda *args: server.hanging.wait(30) and held_up(*args))
    server.fail_next(fault="pause")
    run = started(agent.s())
    assert (run.result, stored(run)) == (True, [("answer", TEXT)])


@on_postgresql
def test_no_other_text_reaches_the_feed(server, workflow, task):
    def draft() -> str:
        with default_client() as client:
            return request_chat(client, HELLO, model="gpt-4o", stream=True).text

    tool, send = task(PaidTask, draft), task(SendTask, draft, name="test.send", review=None)

    @workflow
    def inner():
        chat(HELLO, model="gpt-4o")

    def run_inner_here() -> None:
        inner.apply().get(disable_sync_subtasks=False)

    run_inner_here = task(StepTask, run_inner_here)

    @workflow
    def agent():
        chat(HELLO, model="gpt-4o", stream=True)
        with live():
            run_inner_here()
            tool()
            send()
        chat(HELLO, model="gpt-4o")

    run = started(agent.s())
    assert (run.state, FeedEntry.objects.count(), len(server.requests)) == ("completed", 0, 5)


@on_postgresql
def test_a_paid_call_in_a_chain_may_ask_for_it_itself(server, task):
    def reply() -> str:
        with live(), default_client() as client:
            return request_chat(client, HELLO, model="gpt-4o").text

    with half_way(server, task(PaidTask, reply).s()) as run:
        pass
    assert stored(run) == [("answer", TEXT)]


@on_postgresql
@pytest.mark.parametrize("base", [StepTask, SendTask])
def test_it_is_refused_where_it_could_not_work(task, base):
    def body() -> str:
        with pytest.raises(Unsupported, match="base=ModelTask"), live():
            pass
        return "refused"

    options = {"review": None} if base is SendTask else {}
    assert started(task(base, body, **options).s()).result == "refused"


@on_postgresql
def test_a_revision_takes_back_only_the_answer_that_it_replaces(server, answering):
    revise(run := started(answering.s()))
    drain()
    assert stored(run) == [("answer", TEXT)]
    server.script = lambda _: "Better."
    revise(run, redo=["chat"])
    drain()
    assert (stored(run), len(server.requests)) == ([("retract", ""), ("answer", "Better.")], 2)


@on_postgresql
def test_a_stubs_answer_is_shown_and_one_with_no_text_is_not(durable, workflow, caplog):
    @workflow
    def agent():
        with live():
            chat(HELLO, model="gpt-4o")
            chat(HELLO, model="gpt-4o")

    durable.stub(chat, [Answer(), Answer(text="Hello\0")])
    run = start(agent.s())
    durable.drain()
    assert (stored(run), caplog.messages) == ([("answer", "Hello\\x00")], [])
