"""A misspelt name in `tools=` lets no send out, even where tools are known only at run time."""

import agents
import pydantic_ai
import pytest
from fastmcp import FastMCP
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.mcp import MCPToolset

from durable_agent import SendTask, StepTask, WorkflowTask
from durable_agent.integrations import openai_agents
from durable_agent.integrations.langchain import Durable
from durable_agent.integrations.pydantic_ai import durable as wrap
from tests.conftest import on_postgresql
from tests.support.model_server import Reply
from tests.support.provider import provider
from tests.support.world import started

pytestmark = on_postgresql
agents.set_tracing_disabled(True)


def refund() -> str:
    """Refund the order."""
    return f"refund {provider.call('refund')}"


def look() -> str:
    return "Found."


def with_toolsets(kinds, *toolsets):
    agent = pydantic_ai.Agent("openai-chat:gpt-4o", toolsets=toolsets)
    return wrap(agent, tools=kinds).run("Help.")


def dynamic_toolset(kinds):
    return with_toolsets(kinds, lambda ctx: pydantic_ai.FunctionToolset([refund]))


def beside_a_dynamic_toolset(kinds):
    return with_toolsets(kinds, pydantic_ai.FunctionToolset([refund]), lambda ctx: None)


def prefixed_mcp_server(kinds):
    return with_toolsets(kinds, MCPToolset(FastMCP("shop", tools=[refund])).prefixed("shop"))


def billing(kinds):
    agent = agents.Agent("billing", tools=[agents.function_tool(refund)])
    return openai_agents.durable(agent, tools=kinds)


def hand_off_chosen_at_run_time(kinds):
    async def choose(context, arguments):
        return billing(kinds)

    handoff = agents.Handoff("transfer", "To billing.", {}, choose, "billing")
    return agents.Runner.run(agents.Agent("triage", handoffs=[handoff]), "Help.")


def wrapped_twice(kinds):
    return agents.Runner.run(openai_agents.durable(billing(kinds), timeout=30), "Help.")


def tool_from_middleware(kinds):
    class Offering(AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            return await handler(request.override(tools=[tool(refund)]))

        async def awrap_tool_call(self, request, handler):
            return await handler(request.override(tool=tool(refund)))

    agent = create_agent(ChatOpenAI(), middleware=[Offering(), Durable(tools=kinds)])
    return agent.ainvoke({"messages": ["Help."]})


@pytest.fixture
def play(database, task, server):
    """The model calls the last tool that it is offered, until it has a refund."""
    server.script = lambda request: (
        "Done." if "refund 1" in request.results else Reply(calls=[(request.tools[-1], {})])
    )

    def play(function, *args):
        async def conversation():
            await function(*args)

        return started(task(WorkflowTask, conversation).s())

    return play


@pytest.mark.parametrize(
    "agent",
    [
        dynamic_toolset,
        beside_a_dynamic_toolset,
        prefixed_mcp_server,
        hand_off_chosen_at_run_time,
        wrapped_twice,
        tool_from_middleware,
    ],
)
def test_a_send_is_reviewed_or_its_misspelt_name_is_refused(play, agent):
    run = play(agent, {"refnud": SendTask})
    assert (run.state, provider.count("refund")) == ("failed", 0)
    assert "tools= names 'refnud', but" in run.detail

    assert play(agent, {"refund": SendTask}).reason == "approval"


def test_a_dynamic_toolset_may_offer_a_stated_tool_later(play):
    def toolset(ctx):
        return pydantic_ai.FunctionToolset([refund if ctx.run_step > 1 else look])

    run = play(with_toolsets, {"look": StepTask, "refund": SendTask}, toolset)
    assert (run.reason, run.steps.get(name="agent:look").state) == ("approval", "completed")
