"""The SDK's sessions. Each ends as it would have without a workflow."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from agents import (
    OpenAIConversationsSession,
    OpenAIResponsesCompactionSession,
    OpenAIResponsesModel,
    Runner,
    SessionSettings,
    SQLiteSession,
    function_tool,
)
from asgiref.sync import async_to_sync
from openai import AsyncOpenAI

from durable_agent import NotSent, StepTask, sleep, start
from durable_agent.integrations.openai_agents import durable as wrap
from tests.conftest import on_postgresql
from tests.integrations.openai_agents.desk import LOOK_UP, REFUND, calling, clerk, look_up
from tests.site.models import Note
from tests.support.provider import provider

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


class Notes:
    """A session of the user's own, which writes row by row."""

    session_id = "ada"

    async def get_items(self, limit=None):
        items = [json.loads(note.text) async for note in Note.objects.order_by("pk")]
        return items[-limit:] if limit else items

    async def add_items(self, items):
        for item in items:
            provider.call("row")
            await Note.objects.acreate(text=json.dumps(item))

    async def pop_item(self): ...

    async def clear_session(self): ...


@pytest.fixture(params=["sqlite", "orm"])
def session(request, tmp_path):
    return Notes() if request.param == "orm" else SQLiteSession("ada", tmp_path / "chats.db")


def gist(items):
    texts = (item.get("content") or item.get("output") or item["name"] for item in items)
    return [text if isinstance(text, str) else text[0]["text"] for text in texts]


def held(session):
    return gist(async_to_sync(session.get_items)(limit=100))


@function_tool(needs_approval=True)
def refund(order: str) -> str:
    return f"refund-{provider.call('refund', order)}"


@pytest.mark.slow
def test_another_run_uses_the_session_while_one_waits(
    workflow, durable, server, session, admin_user
):
    @workflow
    async def converse(text: str):
        return (await Runner.run(clerk(refund), text, session=session)).final_output

    asks = calling(REFUND)
    server.script = lambda request: (asks if request.number in (1, 3) else lambda _: "Hi.")(request)
    waiting = start(converse.s("Refund A1."))
    durable.drain()
    start(converse.s("Hello?"))
    assert durable.approve(waiting, admin_user).result == "refund-1"
    start(converse.s("Thanks."))
    durable.drain()

    whole = ["Refund A1.", "Hello?", "Hi.", "refund", "refund-1", "refund-1", "Thanks.", "Hi."]
    assert held(session) == whole
    assert [gist(request.body["input"]) for request in server.requests] == [
        ["Refund A1."],
        ["Refund A1.", "Hello?"],
        ["Refund A1.", "refund", "refund-1"],
        whole[:-1],
    ]


@pytest.mark.slow
def test_a_crash_neither_doubles_an_item_nor_loses_one(workflow, durable, server, tmp_path):
    """The session already holds the same words, and shows only its last item by default."""
    session = SQLiteSession("ada", tmp_path / "chats.db", session_settings=SessionSettings(limit=1))

    agent = wrap(clerk(model=OpenAIResponsesModel("gpt-4o", AsyncOpenAI())), repeat_unknown=0)

    @workflow
    async def converse():
        await Runner.run(agent, "Hello", session=session)

    def scenario():
        async_to_sync(session.clear_session)()
        async_to_sync(session.add_items)([{"role": "user", "content": "Hello"}])
        start(converse.s())

    seen = []
    durable.check_crashes(scenario, effects=lambda: seen.append(held(session)))

    assert {tuple(items) for items in seen} == {("Hello", "Hello", "Hello there.")}


def test_a_write_that_broke_off_is_completed(play, server, durable):
    provider.before("row", None, None, NotSent("The database is away."))
    server.script = calling(LOOK_UP)

    play(wrap(clerk(look_up), tools={"look_up": StepTask}), session=Notes())
    assert held(Notes()) == ["Hello", "look_up"]
    durable.advance(60)

    assert held(Notes()) == ["Hello", "look_up", "A1 cost $15", "A1 cost $15"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_session_in_memory_outlasts_a_wait(workflow, durable, server, is_shared):
    shared = SQLiteSession("ada")

    @workflow
    async def converse():
        session = shared if is_shared else SQLiteSession("ada")
        await Runner.run(clerk(), "One", session=session)
        await sleep(60)
        await Runner.run(clerk(), "Two", session=session)

    start(converse.s())
    durable.advance(60)

    assert gist(server.requests[1].body["input"]) == ["One", "Hello there.", "Two"]


def test_a_session_that_wants_the_runs_context_gets_it(play):
    class PerCustomer(SQLiteSession):
        async def get_items(self, limit=None, wrapper=None):
            return [{"role": "user", "content": wrapper.context}]

        async def add_items(self, items, wrapper=None):
            provider.call(wrapper.context, *gist(items))

        pop_item = clear_session = get_items

    play(clerk(), session=PerCustomer("all", ""), context="ada")

    assert provider.received["ada"] == ["Hello", "Hello there."]


def test_a_conversation_at_openai(play, durable):
    """The API gives each item an id, and turns a message's text into parts."""
    stored = []

    async def create(conversation_id, items):
        for item in items:
            text = item["content"]
            parts = [{"type": "input_text", "text": text}] if isinstance(text, str) else text
            stored.append(item | {"id": f"item_{len(stored)}", "type": "message", "content": parts})
        provider.call("create")

    async def newest_first(**_):
        for item in stored[::-1]:
            await asyncio.sleep(0)
            yield SimpleNamespace(model_dump=lambda item=item, **_: item)

    api = SimpleNamespace(items=SimpleNamespace(create=create, list=newest_first))
    client = SimpleNamespace(conversations=api)
    provider.after("create", TimeoutError())

    play(clerk(), session=OpenAIConversationsSession(conversation_id="c", openai_client=client))
    durable.advance(60)

    assert gist(stored) == ["Hello", "Hello there."]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: "ada", "Give a Session"),
        (OpenAIConversationsSession, "conversation_id="),
        (lambda: OpenAIResponsesCompactionSession("ada", SQLiteSession("ada")), "in a PaidTask"),
    ],
)
def test_a_session_that_cannot_be_replayed(play, server, make, words):
    run = play(clerk(), session=make())

    assert (words in run.error.message, server.requests) == (True, [])
