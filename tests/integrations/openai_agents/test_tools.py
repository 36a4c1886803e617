import asyncio
from dataclasses import dataclass, field

import pytest
from agents import (
    FunctionTool,
    Model,
    ModelRetrySettings,
    ModelSettings,
    OpenAIResponsesModel,
    RunContextWrapper,
    Runner,
    ToolGuardrailFunctionOutput,
    ToolOutputImage,
    function_tool,
    tool_input_guardrail,
)
from agents.mcp import MCPServer
from django.contrib.auth.models import Group
from mcp.types import CallToolResult, TextContent, Tool
from openai import AsyncOpenAI
from pydantic import BaseModel

from durable_agent import PaidTask, Refused, Review, SendTask, StepTask, resume, sleep, start
from durable_agent.integrations.openai_agents import as_tool
from durable_agent.integrations.openai_agents import durable as wrap
from durable_agent.models import Charge, Operation
from tests.conftest import on_postgresql
from tests.integrations.openai_agents.desk import (
    LOOK_UP,
    REFUND,
    calling,
    clerk,
    look_up,
    refund,
    steps_of,
)
from tests.support.model_server import Reply
from tests.support.provider import provider

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

AT_THE_INTERRUPTION = {"tool_execution": {"pre_approval_tool_input_guardrails": True}}


def pay_back(order: str) -> str:
    """Refund an order."""
    return f"refund-{provider.call('refund', order)}"


@pytest.fixture(params=["task", "stated", "needs_approval"])
def reviewed(request, task):
    """An agent whose refund waits for a person, in each of the three ways."""
    if request.param == "task":
        return clerk(look_up, as_tool(task(SendTask, pay_back, name="test.refund")))
    if request.param == "stated":
        return wrap(clerk(look_up, refund), tools={"refund": SendTask}).clone()
    return clerk(look_up, function_tool(pay_back, name_override="refund", needs_approval=True))


def test_a_send_waits_for_a_person(play, server, reviewed, durable, admin_user):
    server.script = calling([REFUND, LOOK_UP], REFUND)

    run = play(reviewed)
    assert (run.reason, len(server.requests), provider.received["refund"]) == ("approval", 1, [])

    durable.approve(run, admin_user)
    durable.approve(run, admin_user)
    assert sorted(run.result.split(" | ")) == ["A1 cost $15", "refund-1", "refund-2"]
    assert (len(server.requests), provider.received["look_up"]) == (3, ["A1"])


def test_a_rejection_is_the_tools_answer(play, server, reviewed, durable, admin_user):
    server.script = calling(REFUND)

    run = durable.reject(play(reviewed), admin_user, note="Too old.")

    assert "rejected" in run.result
    assert "Too old." in run.result
    assert provider.received["refund"] == []


@pytest.mark.parametrize("review", [Review(), None, lambda order: None])
def test_a_send_task_that_needs_approval_is_reviewed_once(
    play, server, task, durable, admin_user, review
):
    send = task(SendTask, pay_back, name="test.refund", review=staticmethod(review))
    server.script = calling(REFUND)

    run = play(clerk(as_tool(send, needs_approval=True)))
    assert (run.reason, provider.received["refund"]) == ("approval", [])

    assert durable.approve(run, admin_user).result == "refund-1"
    assert run.approvals.count() == 1


def test_a_call_that_needs_no_approval_keeps_its_waiver(play, server, task):
    async def is_large(context, arguments, call_id):
        return arguments["order"] == "large"

    send = task(SendTask, pay_back, name="test.refund", review=None)
    server.script = calling(REFUND, ("refund", {"order": "large"}))

    run = play(clerk(as_tool(send, needs_approval=is_large)))

    assert (run.reason, provider.received["refund"]) == ("approval", ["A1"])


@pytest.mark.parametrize("form", ["tool", "task"])
@pytest.mark.parametrize(
    ("given", "reason"), [({"cents": "5000"}, "approval"), ({}, "approval"), ({"cents": 5}, "")]
)
def test_a_policy_decides_only_on_what_the_tool_will_get(play, server, task, form, given, reason):
    def pay(cents: int = 5000) -> None:
        provider.call("pay", cents)

    def is_large(context, arguments, call_id):
        return arguments.get("cents") == 5000

    wrapped = task(SendTask, pay, review=None) if form == "task" else pay
    tool = (as_tool if form == "task" else function_tool)(wrapped, needs_approval=is_large)
    server.script = calling(("pay", given))

    run = play(clerk(tool))

    assert (run.reason or "", provider.received["pay"]) == (reason, [] if reason else [5])


@pytest.mark.parametrize(("decision", "sent"), [("approve", ["A1"]), ("reject", [])])
def test_an_approval_that_was_opened_before_the_send_still_counts(
    play, server, task, durable, admin_user, decision, sent
):
    """Version 0.1.0 stored the same steps for a send task as this first agent does."""
    server.script = calling([REFUND, LOOK_UP])
    tool = function_tool(pay_back, name_override="refund", needs_approval=True)
    run = play(clerk(tool, look_up), run_config=AT_THE_INTERRUPTION)
    send = task(SendTask, pay_back, name="test.refund", review=None)
    play(clerk(as_tool(send, needs_approval=True), look_up), run)

    getattr(durable, decision)(run, admin_user)

    assert (run.state, run.approvals.count(), provider.received["refund"]) == ("completed", 1, sent)
    assert run.result.startswith("A1 cost $15")  # The order in which that version told the model.


@pytest.mark.parametrize("arguments", [{"order": [1]}, "{not json"])
def test_bad_arguments_go_back_to_the_model(play, server, task, arguments):
    server.script = calling([("refund", arguments), ("pay_back", arguments)])
    agent = clerk(refund, as_tool(task(SendTask, pay_back)))

    run = play(wrap(agent, tools={"refund": SendTask}))

    assert run.result.count("An error occurred") == 2
    assert (run.approvals.count(), provider.received["refund"]) == (0, [])


def test_a_tool_of_unstated_kind_needs_a_person_after_a_crash(play, server, durable):
    server.script = calling(REFUND)
    durable.crash("durable_agent.tool")

    run = play(clerk(refund))

    assert run.state == "blocked"
    assert (len(server.requests), provider.received["refund"]) == (1, ["A1"])


def test_stating_a_kind_leaves_completed_calls_standing(play, server, durable, admin_user):
    server.script = calling(LOOK_UP, REFUND)
    run = play(wrap(clerk(look_up, refund), tools={"refund": SendTask}))

    play(wrap(clerk(look_up, refund), tools={"look_up": StepTask, "refund": SendTask}), run)

    assert durable.approve(run, admin_user).result == "A1 cost $15 | refund-1"
    assert provider.received["look_up"] == ["A1"]


def doubtful(how):
    async def refund(order: str) -> str:
        provider.call("refund", order)
        if how == "timeout":
            await asyncio.sleep(60)
        raise (asyncio.CancelledError if how == "cancelled" else ConnectionResetError)()

    return function_tool(refund, timeout=0.05, failure_error_function=lambda *_: "Try again.")


@pytest.mark.parametrize("how", ["error", "timeout", "cancelled"])
@pytest.mark.parametrize(("kinds", "state"), [({}, "failed"), ({"refund": PaidTask}, "blocked")])
def test_the_model_never_hears_of_an_unknown_outcome(play, server, how, kinds, state):
    server.script = calling([REFUND, LOOK_UP])

    run = play(wrap(clerk(doubtful(how), look_up), tools=kinds))

    assert run.state == state
    assert (len(server.requests), provider.received) == (1, {"refund": ["A1"], "look_up": ["A1"]})


def test_nor_of_a_tasks(play, server, task):
    def refund(order: str) -> str:
        raise ConnectionResetError

    server.script = calling(REFUND)

    run = play(clerk(as_tool(task(SendTask, refund, review=None))))

    assert (run.state, len(server.requests)) == ("blocked", 1)


@pytest.mark.parametrize(("how", "words"), [("error", "Try again."), ("timeout", "timed out")])
def test_a_free_tools_error_is_told_as_the_sdk_tells_it(play, server, how, words):
    server.script = calling(REFUND)

    assert words in play(wrap(clerk(doubtful(how)), tools={"refund": StepTask})).result


def test_a_tool_may_refuse_or_be_resumed(play, server):
    errors = [Refused("No such order."), ConnectionResetError()]

    @function_tool
    def refund(order: str) -> str:
        raise errors.pop()

    server.script = calling(REFUND)
    run = play(clerk(refund))
    resume(run)

    assert "No such order." in play(clerk(refund), run).result
    assert len(server.requests) == 2


def test_a_send_and_a_call_that_needs_approval_wait_together(play, server, durable, admin_user):
    server.script = calling([REFUND, ("pay_back", {"order": "B2"})])
    agent = clerk(refund, function_tool(pay_back, needs_approval=True))

    run = play(wrap(agent, tools={"refund": SendTask}))

    assert sorted(run.approvals.values_list("title", flat=True)) == ["pay_back", "refund"]


def test_a_tools_guardrail_may_come_before_its_review(play, server, durable, admin_user):
    @tool_input_guardrail
    def only_a1(data):
        answer = ToolGuardrailFunctionOutput
        return (
            answer.allow() if "A1" in data.context.tool_arguments else answer.reject_content("No.")
        )

    tool = function_tool(pay_back, needs_approval=True, tool_input_guardrails=[only_a1])
    server.script = calling([("pay_back", {"order": order}) for order in ("B2", "A1", "A1")])

    run = play(clerk(tool), run_config=AT_THE_INTERRUPTION)

    assert (run.reason, run.approvals.count()) == ("approval", 2)


class Order(BaseModel):
    name: str


@dataclass
class Basket:
    client: object = field(default_factory=object)
    order: Order | None = None
    notes: list[str] = field(default_factory=list)


def test_a_replay_restores_a_tools_result_and_its_changes_to_the_context(workflow, durable, server):
    @function_tool
    def look_up(run: RunContextWrapper[Basket], order: str) -> Order:
        run.context.order = Order(name=order)
        run.context.notes.append(f"call {provider.call('look_up', order)}")
        return run.context.order

    @workflow
    async def converse():
        basket = Basket()
        agent = clerk(look_up, tool_use_behavior="stop_on_first_tool", output_type=Order)
        result = await Runner.run(agent, "Hello", context=basket)
        await sleep(60)
        return [result.final_output.name, basket.order.name, basket.notes]

    server.script = calling(LOOK_UP)
    run = start(converse.s())
    durable.advance(60)

    run.refresh_from_db()
    assert run.result == ["A1", "A1", ["call 1"]]


@pytest.mark.parametrize(
    "output",
    [None, {"b": 1, "a": (2,)}, {"x"}, Order(name="A1"), Order, ToolOutputImage(file_id="f")],
    ids=repr,
)
def test_the_model_is_told_what_it_would_be_told_anyway(play, server, output):
    async def invoke(context, arguments):
        return output

    agent = clerk(FunctionTool("look_up", "", {}, invoke))
    server.script = calling(LOOK_UP)
    asyncio.run(Runner.run(agent, "Hello"))

    assert play(agent).state == "completed"
    alone, durably = (server.requests[i].body["input"][-1]["output"] for i in (1, 3))
    assert durably == alone


def test_a_plain_function_uses_the_workers_connection(play, server):
    @function_tool
    def look_up(order: str) -> int:
        return Group.objects.count()

    Group.objects.create(name="not committed")
    server.script = calling(LOOK_UP)

    assert play(clerk(look_up)).result == "1"


def test_an_agent_that_a_tool_runs_is_charged_to_that_tool(play, server):
    @function_tool
    async def look_up(order: str) -> str:
        return (await Runner.run(clerk(name="expert"), order)).final_output

    asks = calling(LOOK_UP)
    server.script = lambda request: asks(request) if request.tools else "Fine."

    run = play(clerk(look_up))

    assert (run.result, steps_of(run)) == (
        "Fine.",
        ["clerk:model", "clerk:look_up", "clerk:model#2"],
    )
    assert [charge.tokens for charge in Charge.objects.all()] == [120] * 3


class Relay(Model):
    """A model of the user's own, whose client is out of sight."""

    stream_response = None

    async def get_response(self, **request):
        return await OpenAIResponsesModel("gpt-4o", AsyncOpenAI()).get_response(**request)


@pytest.mark.parametrize("model", ["gpt-4o", Relay()], ids=["named", "own"])
def test_and_its_client_does_not_repeat_a_request(play, server, model):
    retry = ModelRetrySettings(max_retries=2, policy=lambda failure: True)
    expert = clerk(name="expert", model=model, model_settings=ModelSettings(retry=retry))

    @function_tool
    async def look_up(order: str) -> str:
        return (await Runner.run(expert, order)).final_output

    server.script = lambda request: Reply(calls=[LOOK_UP], status=200 if request.tools else 500)

    run = play(wrap(clerk(look_up), tools={"look_up": PaidTask}))

    assert (run.state, len(server.requests)) == ("blocked", 2)


def test_a_reviewer_sees_what_the_tool_will_get(play, server):
    @function_tool(strict_mode=False)
    def pay(order: int, cents: int = 500) -> None: ...

    server.script = calling(("pay", {"order": "7", "dry_run": True}))

    play(wrap(clerk(pay), tools={"pay": SendTask}))

    shown = Operation.objects.get(kind="send").payload.arguments["arguments"]
    assert shown == {"order": 7, "cents": 500}


class Shop(MCPServer):
    name = "shop"
    connect = cleanup = list_prompts = get_prompt = None

    async def list_tools(self, *args):
        return [Tool(name="refund", inputSchema={"type": "object"})]

    async def call_tool(self, tool_name, arguments, meta=None):
        return CallToolResult(content=[TextContent(type="text", text=pay_back(**arguments))])


def test_an_mcp_servers_tools_are_steps(play, server, durable, admin_user):
    server.script = calling(REFUND, REFUND)

    run = play(wrap(clerk(mcp_servers=[Shop()]), tools={"refund": SendTask}))
    assert (run.reason, provider.received["refund"]) == ("approval", [])

    durable.approve(run, admin_user)
    assert durable.approve(run, admin_user).result == "refund-1 | refund-2"
