"""The model is told exactly what it would be told without this app, also after a replay."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum

import agents
import pydantic_ai
import pytest
from pydantic import BaseModel, Field
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.exceptions import ToolFailed, UsageLimitExceeded

from durable_agent import PaidTask, Refused, SendTask, StepTask, WorkflowTask, sleep, start
from durable_agent.integrations import openai_agents
from durable_agent.integrations import pydantic_ai as for_pydantic_ai
from tests.conftest import on_postgresql
from tests.support.model_server import Reply

pytestmark = on_postgresql
agents.set_tracing_disabled(True)

MODEL = "openai-chat:gpt-4o"


class Colour(Enum):
    RED = "red"


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    total: Decimal = Decimal("1.50")
    note: str | None = None


@dataclass
class Line:
    order: Order
    colour: Colour = Colour.RED


ORDER = Order(orderId=1)
PICTURE = pydantic_ai.BinaryContent(b"\x89PNG", media_type="image/png")
VALUES = [
    *(None, "", "é\n", 1.0, True, 10**20, Colour.RED, Decimal("1.50"), b"text", (1, "a"), []),
    *({"b": 1, "a": {2: None}}, {"$set": 1}, {"pydantic_ai": 1}, {"kind": "tool-return"}),
    *(datetime(2026, 1, 1, tzinfo=UTC), ORDER, [ORDER], {"order": ORDER}, Line(ORDER)),
]
OF_PYDANTIC_AI = [
    *(PICTURE, ["Look.", PICTURE], {"picture": PICTURE}, float("nan"), b"\xff"),
    *(("Look.", PICTURE), pydantic_ai.ToolReturn((1, 2)), {1}),
    pydantic_ai.ToolReturn(ORDER, content=["Look.", PICTURE], metadata={"hidden": 1}),
    pydantic_ai.ModelRetry("No such order."),
    ToolFailed("No such order."),
]


@pytest.fixture
def compare(database, durable, task, server, reviewer):
    """Asserts that two functions make the same requests: one alone, and one in a workflow."""

    def bodies():
        sent = [one.body for one in server.requests]
        server.requests.clear()
        return sent

    def check(alone, durably):
        async def conversation():
            result = await durably()
            await sleep(1)  # So that the last request is replayed too.
            return result

        expected, asked = asyncio.run(alone()), bodies()
        server.fail_next()
        server.fail_next(status=429)  # So that the second request is built by a replay.
        run = start(task(WorkflowTask, conversation).s())
        durable.drain()
        while run.refresh_from_db() or run.reason == "approval":
            durable.approve(run, reviewer)
        durable.advance(60)
        run.refresh_from_db()

        assert run.state == "completed", run.detail
        first, refused, *rest = bodies()
        assert [first, *rest] == asked
        assert (refused, run.result) == (asked[1], expected)

    return check


def giving(values, server):
    def give(index: int):
        """Give one of the values."""
        if isinstance(values[index], Exception):
            raise values[index]
        return values[index]

    calls = [("give", {"index": index}) for index in [*range(len(values)), "no number"]]
    server.script = lambda request: "Done." if request.results else Reply(calls=calls)
    return give


async def said(agent, **options):
    if isinstance(agent, agents.Agent):
        return (await agents.Runner.run(agent, "Hello.", **options)).final_output
    return (await agent.run("Hello.", **options)).output


@pytest.mark.parametrize("model", [MODEL, "anthropic:claude-sonnet-5-5"])
@pytest.mark.slow
def test_what_a_tool_of_pydantic_ai_gives(compare, server, model):
    agent = pydantic_ai.Agent(model, tools=[giving(VALUES + OF_PYDANTIC_AI, server)], retries=9)
    compare(lambda: said(agent), lambda: said(for_pydantic_ai.durable(agent)))


def test_what_a_send_of_pydantic_ai_gives(compare, server):
    agent = pydantic_ai.Agent(MODEL, tools=[giving(OF_PYDANTIC_AI[-3:], server)], retries=9)
    wrapped = for_pydantic_ai.durable(agent, tools={"give": SendTask})
    compare(lambda: said(agent), lambda: said(wrapped))


def test_what_follows_an_approval(compare, server):
    tool = pydantic_ai.Tool(giving(["One.", "Two."], server), requires_approval=True)
    agent = pydantic_ai.Agent(MODEL, tools=[tool])
    yes = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    compare(lambda: said(agent, capabilities=[yes]), lambda: said(for_pydantic_ai.durable(agent)))


def test_what_a_tool_of_the_agents_sdk_gives(compare, server):
    values = [*VALUES, agents.ToolOutputText(text="Hi."), LookupError("No such order.")]
    agent = agents.Agent("clerk", tools=[agents.function_tool(giving(values, server))])
    wrapped = openai_agents.durable(agent, tools={"give": StepTask})
    compare(lambda: said(agent), lambda: said(wrapped))


def researching(request):
    return "Done." if request.results else Reply(calls=[("research", {})])


@pytest.mark.parametrize("fails", [False, True])
def test_what_a_tool_added_to_pydantic_ais_usage(compare, server, fails):
    async def research(ctx: pydantic_ai.RunContext[list]) -> None:
        ctx.usage.incr(pydantic_ai.RunUsage(requests=2, input_tokens=900, web_searches=1))
        ctx.deps.append("researched")
        if fails:
            raise LookupError

    hooks = pydantic_ai.capabilities.Hooks(tool_execute_error=lambda *_, **__: "Failed.")
    agent = pydantic_ai.Agent(MODEL, tools=[research], capabilities=[hooks])

    @agent.instructions
    def progress(ctx: pydantic_ai.RunContext[list]) -> str:
        return f"{ctx.deps} {ctx.usage!r}"

    server.script = researching
    compare(lambda: said(agent, deps=[]), lambda: said(for_pydantic_ai.durable(agent), deps=[]))


@pytest.mark.parametrize("fails", [False, True])
def test_what_a_tool_added_to_the_agents_sdks_usage(compare, server, fails):
    @agents.function_tool
    def research(run: agents.RunContextWrapper) -> None:
        run.usage.add(agents.Usage(requests=1, input_tokens=900, total_tokens=900))
        if fails:
            raise Refused("No.")

    def progress(run, agent):
        return repr(run.usage)

    agent = agents.Agent("clerk", instructions=progress, tools=[research])
    if fails:  # Alone, it would be told of any error in other words.
        words = "This call was refused or given up. Do not repeat it unchanged. The reason: No."
        agents.tool.set_function_tool_failure_error_function(research, lambda *_: words)
    server.script = researching
    compare(lambda: said(agent), lambda: said(agent))


def test_an_agent_that_its_limit_stopped_pays_no_more(database, durable, task, server):
    async def research(ctx: pydantic_ai.RunContext) -> str:
        return (await pydantic_ai.Agent(MODEL).run("Look.", usage=ctx.usage)).output

    agent = pydantic_ai.Agent(MODEL, tools=[research])
    lead = for_pydantic_ai.durable(agent, tools={"research": PaidTask})

    async def conversation():
        with pytest.raises(UsageLimitExceeded):
            await lead.run("Go.", usage_limits=pydantic_ai.UsageLimits(request_limit=2))
        await sleep(60)

    server.fail_next(calls=[("research", {})])
    run = start(task(WorkflowTask, conversation).s())
    durable.advance(60)

    run.refresh_from_db()
    assert (run.state, len(server.requests)) == ("completed", 2)
