"""What would go around the ledger is refused before any request."""

import asyncio
import runpy

import pytest
from agents import (
    AgentHooks,
    HostedMCPTool,
    LocalShellTool,
    Runner,
    function_tool,
)
from agents.run import AgentRunner

from durable_agent import SendTask, start
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.integrations import openai_agents
from durable_agent.integrations.openai_agents import as_tool
from durable_agent.integrations.openai_agents import durable as wrap
from tests.integrations.openai_agents.desk import calling, clerk, refund
from tests.workflows.conftest import post


class Meddling(AgentHooks):
    async def on_start(self, context, agent):
        agent.handoffs.append(clerk(refund, name="billing"))


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (clerk(HostedMCPTool({"type": "mcp", "server_label": "shop"})), "HostedMCPTool"),
        (clerk(LocalShellTool(executor=print)), "LocalShellTool"),
        (wrap(clerk(refund), tools={"refnud": SendTask}), "refnud"),
        (clerk(handoffs=[wrap(clerk(refund, name="b"), tools={"refnud": SendTask})]), "refnud"),
        (clerk(hooks=Meddling()), "while it ran"),
    ],
)
def test_an_agent_that_cannot_be_made_safe(play, server, agent, words):
    run = play(agent)

    assert (run.state, server.requests) == ("failed", [])
    assert words in run.error.message


def test_streaming(workflow, durable, server):
    @workflow
    async def converse():
        Runner.run_streamed(clerk(), "Hello")

    run = start(converse.s())
    durable.drain()

    run.refresh_from_db()
    assert ("Use Runner.run()" in run.error.message, server.requests) == (True, [])


def test_streaming_in_an_agent_as_a_tool(play, server):
    server.script = calling(("ask", {"input": "Hello"}))

    run = play(clerk(clerk(name="expert").as_tool("ask", "", on_stream=print)))

    assert ("on_stream" in run.error.message, len(server.requests)) == (True, 1)


def test_a_send_in_an_agent_that_a_tool_runs(play, server):
    @function_tool
    async def ask() -> str:
        return (await Runner.run(clerk(refund, name="billing"), "Refund A1.")).final_output

    server.script = calling(("ask", {}))

    run = play(wrap(clerk(ask, refund), tools={"refund": SendTask}))

    assert ("no review" in run.error.message, len(server.requests)) == (True, 1)


def test_a_durable_agent_outside_a_workflow(server):
    with pytest.raises(Unsupported, match="WorkflowTask"):
        asyncio.run(Runner.run(wrap(clerk(refund), tools={"refund": SendTask}), "Hello"))

    assert server.requests == []


def test_a_runner_that_was_there_before_keeps_its_agents(server, monkeypatch):
    class Theirs(AgentRunner):
        async def run(self, *args, **kwargs):
            return "run"

        def run_sync(self, *args, **kwargs):
            return "run_sync"

        def run_streamed(self, *args, **kwargs):
            return "run_streamed"

    monkeypatch.setattr("agents.run.DEFAULT_AGENT_RUNNER", Theirs())
    runpy.run_path(openai_agents.__file__)

    assert asyncio.run(Runner.run(clerk(), "Hello")) == "run"
    assert Runner.run_sync(clerk(), "Hello") == "run_sync"
    assert Runner.run_streamed(clerk(), "Hello") == "run_streamed"


def test_bad_options(task):
    with pytest.raises(InvalidValue, match="Give an Agent"):
        wrap("clerk")
    with pytest.raises(InvalidValue, match="timeout="):
        as_tool(task(SendTask, post), timeout=1)
