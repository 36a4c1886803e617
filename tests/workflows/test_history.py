"""A conversation is stored once, and each call's payload still reads back as it was sent."""

import json

import pytest
from django.test import Client
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import PaidTask, Review, SendTask, WorkflowTask, db
from durable_agent.codec import storage
from durable_agent.errors import Unreadable
from durable_agent.models import Payload
from durable_agent.retention import rekeying
from tests.admin.pages import Visitor, url
from tests.commands.conftest import manage  # noqa: F401
from tests.conftest import on_postgresql
from tests.retention.conftest import NEW_KEY, OLD_KEY, SECRET, dump, files, traces  # noqa: F401
from tests.support.conversations import PROMPT, SHAPES, said
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def think(task):
    def think(*given):
        provider.call("think", list(given))
        return said(len(provider.received["think"]))

    return task(PaidTask, think)


@pytest.fixture
def converse(task, think):
    """With `waits`, each turn is in a pass of its own."""

    def agent(shape, length, waits, first):
        turns = [first]
        for _ in range(length):
            turns.append(think(*SHAPES[shape](turns)))
            if waits:
                durable_agent.wait_for("go")

    agent = task(WorkflowTask, agent)

    def converse(shape, length, waits=False, first=SECRET):
        run = started(agent.s(shape, length, waits, first))
        for _ in range(length * waits):
            durable_agent.notify(run, "go")
            drain()
        assert fresh(run).state == "completed"
        return fresh(run)

    return converse


def payloads():
    return list(Payload.objects.order_by("operation__steps__position"))


def given():
    return [payload.arguments["given"] for payload in payloads()]


@on_postgresql
def test_ten_times_the_turns_take_at_most_twelve_times_the_room(converse):
    converse("one_string", 20)
    short = len("".join(dump(ours_only=True)))
    converse("one_string", 200)
    assert len("".join(dump(ours_only=True))) - short <= 12 * short


def test_a_run_that_waits_between_turns_still_stores_each_once(converse, manage):  # noqa: F811
    converse("three_agents", 12, waits=True)
    assert max(len(one.arguments_json) for one in payloads()[1:]) < 700
    assert given() == provider.received["think"]
    last = payloads()[-1]
    with CaptureQueriesContext(db.connection()) as queries:
        assert last.hash_of(last.arguments) == last.hash_of(last.arguments) == last.original_hash
    assert (len(queries), manage("verify").code) == (1, 0)


@on_postgresql
def test_a_call_that_is_tried_again_in_another_pass_gets_the_same_arguments(task, think):
    def agent():
        think(PROMPT)
        if errors:
            provider.before("think", errors.pop())
        think(PROMPT, "more")

    errors = [durable_agent.NotSent("busy")]
    run = started(task(WorkflowTask, agent).s())
    assert run.reason == "retry"
    advance(10)
    assert (fresh(run).state, provider.received["think"][-1]) == ("completed", [PROMPT, "more"])


@on_postgresql
def test_the_page_and_the_disclosure_hold_the_whole_payload(converse, manage, admin_user):  # noqa: F811
    converse("openai", 3)
    last = payloads()[-1]
    assert SECRET not in last.arguments_json
    visitor = Visitor(Client(), admin_user)
    assert SECRET in visitor.open(url(last.operation)).text
    disclosed = json.loads(manage("export", "disclosure", str(last.pk)).out)
    assert disclosed["arguments"] == {"given": provider.received["think"][-1]}

    payloads()[0].delete()
    assert "missing or was changed" in visitor.open(url(last.operation)).text


@on_postgresql
def test_files_keys_and_erasure(converse, files, configure, manage, monkeypatch):  # noqa: F811
    monkeypatch.setattr(storage, "ABOVE_BYTES", 200)
    run = converse("openai", 4, waits=True)
    assert all(one.arguments_json.startswith(storage.PREFIX) for one in payloads())
    for keys in ([OLD_KEY], [NEW_KEY, OLD_KEY]):
        configure(ENCRYPTION_KEYS=keys)
        assert (manage("reencrypt").code, rekeying.left()) == (0, {})
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    assert (given(), traces()) == (provider.received["think"], set())

    last = payloads()[-1]
    assert last.arguments
    durable_agent.erase(run)
    last.refresh_from_db()
    with pytest.raises(Unreadable, match="erased"):
        assert last.arguments
    assert files() == []


@on_postgresql
def test_nothing_is_copied_from_a_send_which_may_be_edited(task, think, reviewer):
    def post(text: str):
        return None

    post = task(SendTask, post, review=Review(editable=["text"]))

    def agent():
        post(PROMPT)
        think(PROMPT)

    approved(started(task(WorkflowTask, agent).s()), reviewer, edits={"text": "Shorter."})
    assert [one.arguments for one in payloads()] == [{"text": "Shorter."}, {"given": [PROMPT]}]


@on_postgresql
def test_a_business_key_shares_a_call_whose_payload_is_copies(task, think):
    def decide(text):
        return provider.call("decide")

    def agent(opening):
        think(opening, PROMPT)
        think(opening, PROMPT, "more")
        return decide(PROMPT)

    decide, agent = task(PaidTask, decide, key=lambda text: "one"), task(WorkflowTask, agent)
    first, second = started(agent.s("Hello")), started(agent.s("Good morning"))
    assert (second.result, len(provider.received["decide"])) == (first.result, 1)

    alone = [one.arguments for one in Payload.objects.order_by("pk")]
    Payload.read_together(together := list(Payload.objects.order_by("pk")))
    with CaptureQueriesContext(db.connection()) as queries:
        assert [one.arguments for one in together] == alone
    assert not queries
