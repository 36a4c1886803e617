"""A server that answers whole, although it was asked for a stream, is paid once."""

from contextlib import nullcontext
from dataclasses import replace

import agents
import pydantic_ai
import pytest
from langchain_openai import ChatOpenAI

from durable_agent import WorkflowTask, live
from durable_agent.integrations import openai_agents  # noqa: F401
from durable_agent.integrations.langchain import Durable
from durable_agent.integrations.model_calls import text_streamed
from durable_agent.integrations.pydantic_ai import durable as wrap
from tests.conftest import on_postgresql
from tests.support import model_server
from tests.support.feeds import stored
from tests.support.world import advance, fresh, started

pytestmark = on_postgresql
agents.set_tracing_disabled(True)

CLAUDE = "claude-sonnet-5-5"


def run_sync(model):
    return wrap(pydantic_ai.Agent(model)).run_sync("Help.").output


def run_stream(model):
    return wrap(pydantic_ai.Agent(model)).run_stream_sync("Help.").get_output()


WAYS = {
    "pydantic-chat": lambda: run_sync("openai-chat:gpt-4o"),
    "pydantic-responses": lambda: run_sync("openai-responses:gpt-4o"),
    "pydantic-messages": lambda: run_sync(f"anthropic:{CLAUDE}"),
    "pydantic-run_stream": lambda: run_stream("openai-chat:gpt-4o"),
    "pydantic-run_stream-messages": lambda: run_stream(f"anthropic:{CLAUDE}"),
    "sdk": lambda: agents.Runner.run_sync(agents.Agent("desk", model="gpt-4o"), "Hi").final_output,
    "langchain": lambda: Durable().model(ChatOpenAI(model="gpt-4o")).invoke("Help.").text,
}


@pytest.fixture
def play(database, task, server):
    def play(way, *, is_live):
        def conversation():
            with live() if is_live else nullcontext():
                return WAYS[way]()

        run = started(task(WorkflowTask, conversation).s())
        advance(60)
        return fresh(run)

    return play


ALWAYS_STREAMED = ["pydantic-messages", "pydantic-run_stream"]


@pytest.mark.parametrize(
    ("way", "is_live"), [*((way, True) for way in WAYS), *((way, False) for way in ALWAYS_STREAMED)]
)
def test_a_whole_answer_is_taken(play, server, monkeypatch, way, is_live):
    def never_streaming(request, reply, content=model_server._content):
        return content(replace(request, body=request.body | {"stream": False}), reply)

    monkeypatch.setattr(model_server, "_content", never_streaming)
    run = play(way, is_live=is_live)

    assert [one.body["stream"] for one in server.requests] == [True]
    assert (run.result, stored(run)) == ("Hello there.", [("answer", "Hello there.")] * is_live)
    assert [one.tokens for one in run.charges.all()] == [120]


def test_an_agents_stream_is_heard_by_nobody_unless_it_is_live(play):
    heard = []

    def listen(text, **_):
        heard.append(text)

    text_streamed.connect(listen)
    assert (play("pydantic-messages", is_live=False).result, heard) == ("Hello there.", [])
    assert (play("pydantic-messages", is_live=True).result, heard[0]) == ("Hello there.", "Hello ")
