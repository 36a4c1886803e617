"""A turn's tool calls, and agents, overlap in each framework. Barriers prove it."""

import asyncio
import threading
from dataclasses import dataclass, field
from itertools import count

import agents
import pydantic_ai
import pytest
from pydantic_ai.capabilities import Hooks

from durable_agent import Refused, SendTask, StepTask, WorkflowTask, approve, reject, sleep, start
from durable_agent.integrations import openai_agents as for_openai
from durable_agent.integrations import pydantic_ai as for_pydantic
from tests.conftest import on_postgresql
from tests.integrations.pydantic_ai.script import calling, fresh
from tests.support.model_server import Reply
from tests.support.provider import provider

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

agents.set_tracing_disabled(True)


class OpenAIAgents:
    Context, as_tool = agents.RunContextWrapper, staticmethod(for_openai.as_tool)

    def state_in(self, context):
        return context.context

    def tool(self, function, needs_approval=False):
        return agents.function_tool(function, needs_approval=needs_approval)

    def agent(self, *tools, name="clerk", before=None, after=None, **options):
        """`before` and `after` are hooks around each tool's call."""

        class Around(agents.AgentHooks):
            async def on_tool_start(self, context, agent, tool):
                if before:
                    await before(context.context, context.tool_call_id)

            async def on_tool_end(self, context, agent, tool, result):
                if after:
                    after(context.context)

        agent = agents.Agent(name=name, model="gpt-4o", tools=list(tools), hooks=Around())
        return for_openai.durable(agent, tools=options.pop("kinds", None), **options)

    def agent_as_tool(self, agent):
        return agent.as_tool("ask", "Ask.")

    async def run(self, agent, prompt="Help.", state=None, in_turn=False):
        config = {"tool_execution": {"max_function_tool_concurrency": 1 if in_turn else None}}
        result = await agents.Runner.run(agent, prompt, context=state, run_config=config)
        self.tokens = result.context_wrapper.usage.input_tokens
        return result.final_output


class PydanticAI:
    Context, as_tool = pydantic_ai.RunContext, staticmethod(for_pydantic.as_tool)

    def state_in(self, context):
        return context.deps

    def tool(self, function, needs_approval=False):
        return pydantic_ai.Tool(function, requires_approval=needs_approval)

    def agent(self, *tools, name="clerk", before=None, after=None, **options):
        async def starting(context, *, call, args, **_):
            if before:
                await before(context.deps, call.tool_call_id)
            return args

        async def ending(context, *, result, **_):
            if after:
                after(context.deps)
            return result

        hooks = Hooks(before_tool_execute=starting, after_tool_execute=ending)
        agent = pydantic_ai.Agent("openai:gpt-4o", name=name, tools=tools, capabilities=[hooks])
        return for_pydantic.durable(agent, tools=options.pop("kinds", None), **options)

    def agent_as_tool(self, agent):
        async def ask(input: str) -> str:
            return (await agent.run(input)).output

        return pydantic_ai.Tool(ask, durable=False)

    async def run(self, agent, prompt="Help.", state=None, in_turn=False):
        with agent.parallel_tool_call_execution_mode("sequential" if in_turn else "parallel"):
            result = await agent.run(prompt, deps=state)
        self.tokens = result.usage.input_tokens
        return result.output


@pytest.fixture(params=[OpenAIAgents, PydanticAI])
def kit(request, server):
    return request.param()


@pytest.fixture
def replayed(durable, task):
    """Runs the function in a workflow, and then replays it. Gives what it returned each time."""

    def play(function):
        results = []

        async def converse():
            results.append(await function())
            await sleep(60)

        run = start(task(WorkflowTask, converse).s())
        durable.advance(60)
        assert fresh(run).state == "completed", run.detail
        return results

    return play


def test_a_turns_calls_overlap(kit, server, task, replayed):
    everyone = threading.Barrier(6, timeout=10)

    def plain(number: int) -> int:
        everyone.wait()
        return provider.call("meet") and number

    async def awaited(number: int) -> int:
        return await asyncio.to_thread(plain, number)

    def stored(number: int) -> int:
        return plain(number)

    agent = kit.agent(kit.tool(plain), kit.tool(awaited), kit.as_tool(task(StepTask, stored)))
    names = ["plain", "awaited", "stored"] * 2
    server.script = calling(*[(name, {"number": n}) for n, name in enumerate(names, 1)])

    assert replayed(lambda: kit.run(agent)) == ["1 | 2 | 3 | 4 | 5 | 6"] * 2
    assert (provider.count("meet"), len(server.requests)) == (6, 2)


def test_unless_the_framework_is_told_otherwise(kit, server, replayed):
    async def visit(number: int) -> None:
        provider.call("door", number)
        await asyncio.sleep(0.05)
        provider.call("door", -number)

    server.script = calling(("visit", {"number": 1}), ("visit", {"number": 2}))

    replayed(lambda: kit.run(kit.agent(kit.tool(visit)), in_turn=True))

    assert provider.received["door"] == [1, -1, 2, -2]


def test_identical_calls_keep_their_results_in_whichever_order_they_come(kit, server, replayed):
    def draw() -> int:
        return provider.call("draw")

    async def converse():
        late = next(passes)

        async def before(state, call_id):
            await asyncio.sleep(0.05 * call_id.endswith(late))

        return await kit.run(kit.agent(kit.tool(draw), before=before))

    passes = iter("01")
    server.script = calling(("draw", {}), ("draw", {}))

    assert replayed(converse) == ["2 | 1"] * 2


@pytest.mark.parametrize("way", ["stated", "needs approval", "task that needs approval"])
@pytest.mark.slow
def test_reviews_are_open_together_and_answered_in_any_order(
    kit, server, task, durable, admin_user, way
):
    def refund(order: str) -> str:
        provider.call("refund", order)
        return f"refunded {order}"

    tool = kit.tool(refund, needs_approval=way == "needs approval")
    if "task" in way:
        tool = kit.as_tool(task(SendTask, refund))
        tool.needs_approval = tool.requires_approval = True
    agent = kit.agent(tool, kinds={"refund": SendTask} if way == "stated" else {})
    server.script = calling(*[("refund", {"order": order}) for order in ("A1", "B2", "C3")])

    async def converse():
        return await kit.run(agent)

    durable.enable_sending()
    run = start(task(WorkflowTask, converse).s())
    durable.drain()
    first, second, third = sorted(
        run.approvals.all(), key=lambda one: str(one.operation.payload.arguments)
    )
    approve(third, user=admin_user, digest=third.digest)
    durable.drain()
    assert provider.received["refund"] == ["C3"]
    reject(second, user=admin_user, note="Too old.")
    durable.drain()
    approve(first, user=admin_user, digest=first.digest)
    durable.drain()

    answers = sorted(fresh(run).result.split(" | "))
    assert (answers[0].endswith("Too old."), answers[1:]) == (True, ["refunded A1", "refunded C3"])
    assert (provider.received["refund"], len(server.requests)) == (["C3", "A1"], 2)
    assert run.approvals.count() == 3


@dataclass
class Desk:
    customer: str = ""
    notes: list[int] = field(default_factory=list)
    calls: int = 0
    hooked: list[str] = field(default_factory=list)


def test_a_replay_leaves_shared_state_and_usage_as_overlapping_calls_did(kit, server, replayed):
    everyone = asyncio.Barrier(3)

    async def note(context: kit.Context[Desk], number: int) -> None:
        desk = kit.state_in(context)
        desk.notes.append(number)
        context.usage.input_tokens += 1000
        await everyone.wait()
        await asyncio.sleep(0.02 * (3 - number))
        desk.notes.append(-number)
        desk.calls += 1

    agent = kit.agent(kit.tool(note), after=lambda desk: desk.hooked.append("ended"))
    server.script = calling(*[("note", {"number": number}) for number in (1, 2, 3)])

    async def converse():
        await kit.run(agent, state=(desk := Desk()))
        return desk, kit.tokens

    first, again = replayed(converse)

    assert first == again
    assert (sorted(first[0].notes), first[0].calls, first[1]) == ([-3, -2, -1, 1, 2, 3], 3, 3200)


def test_gathered_agents_overlap_and_keep_their_own_results(kit, server, replayed):
    """Their requests and calls are identical, and a replay makes the calls in the other order."""
    both, passes = threading.Barrier(2, timeout=10), iter(["ada", "bob"])

    def balance(context: kit.Context[Desk]) -> str:
        desk = kit.state_in(context)
        desk.notes.append(provider.call("balance"))
        both.wait()
        return f"{desk.customer} owes nothing"

    def script(request):
        both.wait()
        return "".join(request.results) or Reply(calls=[("balance", {})])

    async def converse():
        late, notes = next(passes), []

        async def before(desk, call_id):
            await asyncio.sleep(0.05 * (desk.customer == late))

        agent = kit.agent(kit.tool(balance), before=before)
        runs = (kit.run(agent, state=Desk(name, notes)) for name in ("ada", "bob"))
        return await asyncio.gather(*runs), notes

    server.script = script

    assert replayed(converse) == [(["ada owes nothing", "bob owes nothing"], [1, 2])] * 2
    assert len(server.requests) == 4


def test_agents_as_tools_overlap(kit, server, replayed):
    both, answers = threading.Barrier(2, timeout=10), count(1)
    asks = calling(("ask", {"input": "Why?"}), ("ask", {"input": "Why?"}))

    def script(request):
        if request.tools:
            return asks(request)
        both.wait()
        return f"answer {next(answers)}"

    server.script = script
    agent = kit.agent(kit.agent_as_tool(kit.agent(name="expert")))

    first, again = replayed(lambda: kit.run(agent))

    assert (first, sorted(first.split(" | "))) == (again, ["answer 1", "answer 2"])


def test_a_call_in_flight_is_stored_when_another_fails(kit, server, task, durable):
    has_failed = asyncio.Event()

    async def fail() -> None:
        has_failed.set()
        raise ConnectionResetError

    async def slow() -> int:
        await has_failed.wait()
        await asyncio.sleep(0.5)  # Longer than the Agents SDK waits for it.
        return provider.call("slow")

    async def converse():
        try:
            return await kit.run(kit.agent(kit.tool(slow), kit.tool(fail)))
        finally:
            provider.call("close a client", provider.count("slow"))

    server.script = calling(("slow", {}), ("fail", {}))
    run = start(task(WorkflowTask, converse).s())
    durable.drain()

    assert (fresh(run).state, run.steps.get(name="clerk:slow").result) == ("failed", 1)
    assert provider.received["close a client"] == [1]


def test_agents_that_took_turns_under_the_release_go_on_at_once(
    kit, server, task, durable, admin_user
):
    """Version 0.1.0 had not begun the second agent, and stored neither branches nor their order."""

    def look(order: str) -> None:
        provider.call("look", order)
        raise Refused("Not found.")

    def refund(order: str) -> str:
        return f"refunded {order}"

    def script(request):
        order = "B2" if "B2" in str(request.body["input"][0]) else "A1"
        turns = [Reply(calls=[(name, {"order": order})]) for name in ("look", "refund")]
        return [*turns, "Done."][len(request.results)]

    async def converse():
        return await asyncio.gather(*(kit.run(agent, order) for order in orders))

    agent = kit.agent(kit.tool(look), kit.tool(refund), kinds={"refund": SendTask})
    server.script, orders = script, ["A1"]
    durable.enable_sending()
    run = start(task(WorkflowTask, converse).s())
    durable.drain()
    run.steps.update(branch="", end_order=None)

    orders.append("B2")
    durable.approve(run, admin_user)

    assert durable.approve(run, admin_user).result == ["Done."] * 2, run.detail
    assert (provider.received["look"], len(server.requests)) == (["A1", "B2"], 6)


def test_a_call_that_was_made_stands_once_its_tool_is_stated_as_a_send(kit, server, durable, task):
    def refund(order: int, reason: str = "late") -> int:
        return provider.call("refund", order)

    kinds = {}
    server.script = calling(("refund", {"order": 1}))

    async def converse():
        answer = await kit.run(kit.agent(kit.tool(refund), kinds=dict(kinds)))
        await sleep(60)
        return answer

    run = start(task(WorkflowTask, converse).s())
    durable.drain()
    kinds["refund"] = SendTask
    durable.advance(60)
    assert (fresh(run).state, provider.received["refund"]) == ("completed", [1])
