"""pydantic-ai's approvals, and the other signals with which a tool may end."""

import pytest
from pydantic import TypeAdapter
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.exceptions import ToolFailed

from durable_agent import PaidTask, Review, SendTask, StepTask
from durable_agent.integrations.pydantic_ai import as_tool
from durable_agent.integrations.pydantic_ai import durable as wrap
from durable_agent.models import Approval, Operation, Run
from tests.conftest import on_postgresql
from tests.integrations.pydantic_ai.script import calling
from tests.support.provider import provider

MODEL = "openai-chat:gpt-4o"
REFUND = ("refund", {"order": 1})


def refund(order: int, cents: int = 500) -> str:
    provider.call("refund", order)
    return f"refunded {order}"


def asking_first(ctx: RunContext, order: int, cents: int = 500) -> str:
    if not ctx.tool_call_approved:
        raise ApprovalRequired({"why": "It is much."})
    return refund(order)


WAYS = {
    "declared": lambda: {"tools": [Tool(refund, requires_approval=True)]},
    "raised": lambda: {"tools": [Tool(asking_first, name="refund")], "capabilities": [Hooks()]},
    "toolset": lambda: {"toolsets": [FunctionToolset([refund]).approval_required()]},
}


def sends():
    return list(Operation.objects.filter(kind="send").values_list("state", flat=True))


@on_postgresql
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [None, PaidTask, SendTask])
def test_each_call_waits_for_one_review(server, converse, durable, reviewer, way, kind):
    server.script = calling(REFUND, ("refund", {"order": 2}))
    agent = wrap(Agent(MODEL, **WAYS[way]()), tools={"refund": kind} if kind else {})

    run = converse(agent)
    assert (run.reason, provider.received["refund"]) == ("approval", [])
    durable.approve(run, reviewer)
    assert (run.reason, provider.received["refund"]) == ("approval", [1])
    durable.reject(run, reviewer, note="Too old.")

    done, rejected = run.result.split(" | ")
    assert (done, rejected.endswith("Too old.")) == ("refunded 1", True)
    assert (provider.received["refund"], len(server.requests)) == ([1], 2)
    assert Operation.objects.filter(state="done", task__endswith="_tool").count() == bool(kind)


NAMINGS = {
    "refund": lambda toolset: toolset,
    "shop_refund": lambda toolset: toolset.prefixed("shop"),
    "our_repay": lambda toolset: toolset.renamed({"repay": "refund"}).prefixed("our"),
}


@on_postgresql
@pytest.mark.parametrize("name", NAMINGS)
@pytest.mark.parametrize("review", ["stated", Review(), None, lambda order: None])
def test_a_send_is_reviewed_once(server, converse, durable, reviewer, task, name, review):
    is_stated = review == "stated"
    tool = refund if is_stated else as_tool(task(SendTask, refund, review=staticmethod(review)))
    agent = Agent(MODEL, toolsets=[NAMINGS[name](FunctionToolset([tool]).approval_required())])
    server.script = calling((name, {"order": 1}))

    run = converse(wrap(agent, tools={"refund": SendTask} if is_stated else {}))
    assert (run.reason, provider.received["refund"]) == ("approval", [])

    assert durable.approve(run, reviewer).result == "refunded 1"
    assert (Approval.objects.count(), provider.received["refund"]) == (1, [1])


@on_postgresql
def test_a_tool_that_only_shares_a_sends_own_name_still_waits(server, converse):
    toolset = FunctionToolset([refund]).approval_required()
    agent = Agent(MODEL, toolsets=[toolset.prefixed("shop"), toolset.prefixed("test")])
    server.script = calling(("test_refund", {"order": 1}))

    run = converse(wrap(agent, tools={"refund": SendTask, "test_refund": StepTask}))

    assert (run.reason, provider.received["refund"]) == ("approval", [])


@on_postgresql
def test_a_prefix_does_not_hide_a_send_that_would_be_no_step(server, converse):
    async def refund(order: int) -> None:
        provider.call("refund", order)

    agent = Agent(MODEL, toolsets=[FunctionToolset([refund], durable=False).prefixed("shop")])
    server.script = calling(("shop_refund", {"order": 1}))

    assert "has durable=False" in converse(wrap(agent, tools={"refund": SendTask})).detail
    assert provider.received["refund"] == []


@on_postgresql
def test_the_reviewer_sees_the_defaults_and_the_tools_reason(server, converse):
    server.script = calling(REFUND)
    converse(wrap(Agent(MODEL, **WAYS["raised"]())))

    assert Approval.objects.get().operation.payload.arguments["content"] == {
        "tool": "refund",
        "arguments": {"order": 1, "cents": 500},
        "metadata": {"why": "It is much."},
    }


@pytest.mark.parametrize("as_hook", [False, True])
def test_the_agents_own_handler_may_still_say_no(server, converse, durable, reviewer, as_hook):
    def deny(ctx, requests):
        return requests.build_results(approvals={requests.approvals[0].tool_call_id: False})

    own = Hooks(deferred_tool_calls=deny) if as_hook else HandleDeferredToolCalls(deny)
    agent = Agent(MODEL, tools=[Tool(asking_first, name="refund")], capabilities=[own])
    server.script = calling(REFUND)

    run = durable.approve(converse(wrap(agent, tools={"refund": SendTask})), reviewer)

    assert "denied" in run.result
    assert (provider.received["refund"], sends()) == ([], ["refused"])


@on_postgresql
@pytest.mark.parametrize("output", [[str, DeferredToolRequests], str | DeferredToolRequests])
def test_a_program_that_asks_for_deferred_requests_gets_them(server, converse, output):
    server.script = calling(REFUND)
    agent = Agent(MODEL, output_type=output, **WAYS["declared"]())

    run = converse(wrap(agent))

    assert [call["tool_name"] for call in run.result["approvals"]] == ["refund"]
    assert (Approval.objects.count(), provider.received["refund"]) == (0, [])


def raising(signal, after=lambda: None):
    def refund(order: int) -> None:
        try:
            after()
        except Exception:
            raise signal from None
        raise signal

    return refund


def time_out():
    raise TimeoutError


def misread(order: int) -> int:
    return TypeAdapter(int).validate_python("What the provider replied.")


@on_postgresql
@pytest.mark.parametrize(
    "tool",
    [
        raising(ModelRetry("No such order.")),
        raising(ToolFailed("No such order.")),
        raising(ModelRetry("No such order."), after=lambda: Run.objects.get(key="none")),
    ],
)
def test_a_send_that_declines_is_not_recorded_as_done(server, converse, durable, reviewer, tool):
    server.script = calling(REFUND)
    run = converse(wrap(Agent(MODEL, tools=[tool]), tools={"refund": SendTask}))

    assert "No such order." in durable.approve(run, reviewer).result
    assert sends() == ["refused"]


@on_postgresql
@pytest.mark.parametrize(
    "tool", [raising(CallDeferred()), raising(ModelRetry("Again."), after=time_out), misread]
)
def test_nor_is_one_that_may_have_acted(server, converse, durable, reviewer, tool):
    server.script = calling(REFUND)
    agent = Agent(MODEL, tools=[Tool(tool, name="refund")])
    run = durable.approve(converse(wrap(agent, tools={"refund": SendTask})), reviewer)

    assert (run.reason, sends(), len(server.requests)) == ("unknown_outcome", ["unknown"], 1)


@on_postgresql
def test_a_free_tool_may_defer_its_call(server, converse):
    def answer(ctx, requests):
        return requests.build_results(calls={requests.calls[0].tool_call_id: "Later."})

    own = HandleDeferredToolCalls(answer)
    agent = Agent(MODEL, tools=[raising(CallDeferred())], capabilities=[own])
    server.script = calling(REFUND)

    assert converse(wrap(agent, tools={"refund": StepTask})).result == "Later."
