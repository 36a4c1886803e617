"""Tools as steps. Effects are counted at the provider."""

import asyncio
from dataclasses import dataclass, field
from uuid import uuid4

import pytest
from django.contrib.auth.models import Group
from fastmcp import FastMCP
from openai import AsyncOpenAI
from pydantic import BaseModel, Field
from pydantic_ai import Agent, FunctionToolset, ModelRetry, RunContext, Tool
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import AbstractToolset

from durable_agent import (
    PaidTask,
    Refused,
    Review,
    SendTask,
    StepTask,
    WorkflowTask,
    resolve,
    resume,
    start,
)
from durable_agent.integrations.pydantic_ai import as_tool
from durable_agent.integrations.pydantic_ai import durable as wrap
from durable_agent.models import Approval, Operation, Run
from tests.conftest import on_postgresql
from tests.integrations.pydantic_ai.script import calling, fresh, names
from tests.support.model_server import Reply
from tests.support.provider import provider

pytestmark = on_postgresql

MODEL = "openai-chat:gpt-4o"


def look(order: int) -> str:
    provider.call("look", order)
    return f"order {order} in {Run.objects.count()} run"


def refund(order: int) -> str:
    """Refund an order."""
    provider.call("refund", order)
    return f"refunded {order}"


def agent_with(*tools, **options):
    return Agent(MODEL, name="support", tools=tools, **options)


@pytest.fixture(params=["named", "task"])
def sender(request, task, server):
    """Both ways of making a tool a send."""
    if request.param == "named":
        return wrap(agent_with(look, refund), tools={"refund": SendTask})
    return wrap(agent_with(look, as_tool(task(SendTask, refund)), tool_timeout=30))


def test_each_send_is_reviewed(server, sender, converse, durable, reviewer):
    server.script = calling(*[(name, {"order": n}) for n in (1, 2) for name in ("refund", "look")])
    run = converse(sender)
    assert (run.reason, provider.received["refund"]) == ("approval", [])

    durable.reject(run, reviewer, note="Too old.")
    run = durable.approve(run, reviewer)

    rejection, *others = run.result.split(" | ")
    assert rejection.endswith("The reviewer's note: Too old.")
    assert others == ["order 1 in 1 run", "refunded 2", "order 2 in 1 run"]
    assert (provider.received["refund"], sorted(provider.received["look"])) == ([2], [1, 2])
    assert len(server.requests) == 2


def test_a_send_in_doubt_never_reaches_the_model(server, sender, converse, durable, reviewer):
    server.script = calling(("refund", {"order": 1}))
    run = converse(sender)
    durable.crash((operation := Operation.objects.get(kind="send")).task)
    assert durable.approve(run, reviewer).reason == "unknown_outcome"
    assert len(server.requests) == 1

    resolve(operation, attempt=1, user=reviewer, note="Seen.", happened="re_1", result="found")
    durable.drain()
    assert (fresh(run).result, provider.received["refund"]) == ("found", [1])


class Refund(BaseModel):
    order: int
    cents: int


def test_a_task_keeps_its_schema_and_options(server, task, converse, durable, reviewer):
    def pay(refund: Refund, why: str = "") -> int:
        """Pay money back.

        Args:
            why: For the books.
        """
        if refund.cents > 500:
            raise Refused("Too much.")
        return refund.cents

    options = {"precondition": lambda refund: refund.order != 2}
    send = task(SendTask, pay, review=Review(editable=["refund.cents"]), **options)
    asked = [(1, 100), (2, 100), (3, 900)]
    server.script = calling(*[("pay", {"refund": {"order": o, "cents": c}}) for o, c in asked])

    run = converse(wrap(agent_with(as_tool(send))))
    durable.approve(run, reviewer, edits={"refund.cents": 50})
    paid, stale, refused = durable.approve(run, reviewer).result.split(" | ")

    assert paid == "50"
    assert "the facts changed" in stale
    assert refused.endswith("Too much.")
    offered = server.requests[0].body["tools"][0]["function"]
    assert offered["description"] == "Pay money back."
    assert offered["parameters"]["properties"]["why"]["description"] == "For the books."


@dataclass
class Desk:
    refund: Refund | None = None
    team: Group | None = None
    notes: list[str] = field(default_factory=list)


def test_a_send_finds_what_earlier_tools_left_in_deps(database, server, task, durable, reviewer):
    def choose(ctx: RunContext[Desk], order: int) -> str:
        ctx.deps.refund = Refund(order=order, cents=5)
        ctx.deps.notes.append(f"chose {order}")
        ctx.deps.team = Group.objects.create(name=f"team {order}")
        return "Chosen."

    def pay(ctx: RunContext[Desk]) -> str:
        return f"{ctx.deps.refund.order} {ctx.deps.notes} {ctx.deps.team}"

    async def conversation():
        support = wrap(agent_with(Tool(choose, sequential=True), pay), tools={"pay": SendTask})
        return (await support.run("Help.", deps=Desk(Refund(order=0, cents=0)))).output

    server.script = calling(("choose", {"order": 1}), ("choose", {"order": 2}), ("pay", {}))
    run = durable.approve(start(task(WorkflowTask, conversation).s()), reviewer)

    assert run.result.endswith("2 ['chose 1', 'chose 2'] team 2")
    assert "chose 1" not in run.steps.get(name="support:choose#2").result_json


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_reviewer_sees_defaults_and_sets_in_one_order(server, converse, is_dynamic):
    def mail(to: set[int], cents: int = 500) -> None: ...

    toolset = FunctionToolset([mail])
    agent = agent_with(toolsets=[(lambda ctx: toolset) if is_dynamic else toolset])
    server.script = calling(("mail", {"to": [8, 1]}))
    converse(wrap(agent, tools={"mail": SendTask}))

    shown = Operation.objects.get(kind="send").payload.arguments["arguments"]
    assert shown == {"to": [8, 1] if is_dynamic else {"$set": [1, 8]}, "cents": 500}


def test_after_a_crash_only_a_free_tool_is_repeated_unasked(server, converse, durable):
    server.script = calling(("look", {"order": 1}), ("refund", {"order": 1}))
    durable.crash("durable_agent.free_tool")
    durable.crash("durable_agent.tool")

    run = converse(wrap(agent_with(look, refund), tools={"look": StepTask}))
    durable.advance(3600)
    assert fresh(run).reason == "interrupted"
    assert (provider.received["look"], provider.received["refund"]) == ([1, 1], [1])

    resume(run)
    durable.drain()
    assert (fresh(run).state, provider.received["refund"]) == ("completed", [1, 1])


def test_parallel_calls_keep_their_results(server, converse, durable):
    async def slow(seconds: float, nonce: str = Field(default_factory=lambda: uuid4().hex)) -> str:
        await asyncio.sleep(seconds)
        provider.call("slow", seconds)
        return f"slept {seconds}"

    server.script = calling(("slow", {"seconds": 0.05}), ("slow", {"seconds": 0.0}))
    server.fail_next()
    server.fail_next(status=429)  # So that the tools are replayed.
    run = converse(wrap(agent_with(slow)))
    durable.advance(10)

    assert fresh(run).result == "slept 0.05 | slept 0.0"
    assert sorted(provider.received["slow"]) == [0.0, 0.05]
    assert names(run) == ["support:model", "support:slow", "support:slow#2", "support:model#2"]


def test_model_retry_is_stored(server, converse, durable):
    def picky(order: int) -> str:
        raise ModelRetry(f"No order {provider.call('picky', order)}.")

    server.script = calling(("picky", {"order": 1}))
    server.fail_next()
    server.fail_next(status=429)
    run = converse(wrap(agent_with(picky)))
    durable.advance(10)
    assert "No order 1." in fresh(run).result
    assert provider.received["picky"] == [1]


@pytest.mark.parametrize(
    ("kinds", "state"),
    [({}, "failed"), ({"hang": PaidTask}, "blocked"), ({"hang": StepTask}, "completed")],
)
def test_only_a_free_tools_timeout_is_told_to_the_model(server, converse, kinds, state):
    async def hang() -> None:
        await asyncio.sleep(60)

    server.script = calling(("hang", {}))
    run = converse(wrap(agent_with(hang, tool_timeout=0.01), tools=kinds))
    assert (run.state, len(server.requests)) == (state, 1 + (state == "completed"))


class Own(AbstractToolset):
    id = None
    inner = FunctionToolset([refund])

    async def get_tools(self, ctx):
        return await self.inner.get_tools(ctx)

    async def call_tool(self, name, tool_args, ctx, tool):
        return refund(**tool_args)


@pytest.mark.parametrize(
    ("toolset", "name"),
    [
        (lambda: FunctionToolset([refund]).prefixed("shop"), "shop_refund"),
        (lambda: lambda ctx: FunctionToolset([refund]), "refund"),
        (lambda: MCPToolset(FastMCP("shop", tools=[refund])), "refund"),
        (Own, "refund"),
    ],
    ids=["functions", "dynamic", "mcp", "own"],
)
def test_any_toolsets_tool_can_be_a_send(server, converse, durable, reviewer, toolset, name):
    server.script = calling((name, {"order": 1}), (name, {"order": 2}))
    run = converse(wrap(agent_with(toolsets=[toolset()]), tools={name: SendTask}))
    assert ([one.title for one in Approval.objects.all()], provider.count("refund")) == (
        [name] * 2,
        0,
    )

    durable.approve(run, reviewer)
    assert durable.approve(run, reviewer).result == "refunded 1 | refunded 2"
    assert provider.received["refund"] == [1, 2]


def test_an_mcp_servers_error_is_in_doubt(server, converse):
    def pay() -> None:
        raise OSError("Lost.")

    server.script = calling(("pay", {}))
    shop = MCPToolset(FastMCP("shop", tools=[pay]))
    run = converse(wrap(agent_with(toolsets=[shop]), tools={"pay": PaidTask}))
    assert (run.state, len(server.requests)) == ("blocked", 1)


def test_a_kind_that_applies_to_nothing_stops_the_run_at_once(server, converse, task):
    run = converse(wrap(agent_with(refund), tools={"refnud": SendTask}))
    assert "'refnud', but support has no such tool. Its tools are: refund." in run.detail
    run = converse(wrap(agent_with(as_tool(task(StepTask, look))), tools={"look": SendTask}))
    assert "is a task already" in run.detail
    assert not server.requests


def delegating(server, inner, **options):
    outer = Agent(MODEL, name="boss")

    @outer.tool_plain(**options)
    async def ask() -> str:
        return (await inner.run("Refund it.")).output

    server.script = lambda request: (
        " ".join(request.results)
        or Reply(calls=[(request.tools[0], {"order": 1} if request.tools == ["refund"] else {})])
    )
    return wrap(outer)


def test_an_agent_in_a_tool(server, converse, durable, reviewer):
    inner = agent_with(refund)
    run = converse(delegating(server, inner))
    assert (run.result, names(run)) == ("refunded 1", ["boss:model", "boss:ask", "boss:model#2"])

    gated = wrap(inner, tools={"refund": SendTask})
    assert "needs durable=False" in converse(delegating(server, gated)).detail

    run = durable.approve(converse(delegating(server, gated, durable=False)), reviewer)
    assert names(run)[1:-1] == ["support:model", "support:refund", "support:model#2"]
    assert (run.result, provider.received["refund"]) == ("refunded 1", [1, 1])


def test_a_workflow_as_a_tool_is_a_child_run(server, task, converse, durable, reviewer):
    send = task(SendTask, refund)

    def settle(order: int) -> str:
        return send(order)

    server.script = calling(("settle", {"order": 1}))
    run = durable.approve(converse(wrap(agent_with(as_tool(task(WorkflowTask, settle))))), reviewer)
    assert (run.result, run.children.count()) == ("refunded 1", 1)


@pytest.mark.parametrize("way", ["run_sync", "run_stream_sync"])
def test_a_plain_workflow(database, server, sender, task, durable, reviewer, way):
    def conversation():
        if way == "run_sync":
            return sender.run_sync("Help.").output
        return sender.run_stream_sync("Help.").get_output()

    server.script = calling(("look", {"order": 1}), ("refund", {"order": 1}))
    run = durable.approve(start(task(WorkflowTask, conversation).s()), reviewer)
    assert (run.result, len(server.requests)) == ("order 1 in 1 run | refunded 1", 2)


@pytest.mark.slow
def test_a_crash_at_any_point_repeats_nothing_stored(database, server, task, durable):
    send = task(SendTask, refund, review=None)
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=AsyncOpenAI()))
    agent = Agent(model, tools=[look, as_tool(send)])
    support = wrap(agent, tools={"look": StepTask}, repeat_unknown=0)
    server.script = calling(("look", {"order": 1}), ("refund", {"order": 1}))

    async def conversation():
        return (await support.run("Help.")).output

    def reset():
        provider.reset()
        server.requests.clear()

    report = durable.check_crashes(
        task(WorkflowTask, conversation).s(),
        effects=lambda: (provider.received["refund"], len(server.requests)),
        reset=reset,
    )
    assert len(report.points) > len(report.needed_a_person) > 0
