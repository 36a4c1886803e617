"""LangChain's tools as steps, and what is refused because it would go around them."""

from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ToolRetryMiddleware,
    wrap_tool_call,
)
from langchain.tools import InjectedToolCallId, ToolException, ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, Send, interrupt

from durable_agent import Refused, SendTask, StepTask, Unsupported, resolve, sleep
from durable_agent.integrations.langchain import Durable, as_tool
from durable_agent.models import Approval, Operation
from tests.conftest import on_postgresql
from tests.integrations.langchain.shop import FIND, REFUND, find_order, refund
from tests.integrations.pydantic_ai.script import calling, fresh, names
from tests.support.model_server import Reply

pytestmark = on_postgresql

SENDS = {"refund": SendTask}


def sends():
    return list(Operation.objects.filter(kind="send").values_list("state", flat=True))


def by_hand(ours, model, tools, **options):
    model = ours.model(model).bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ours.tool_node(tools, **options))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile()


@pytest.mark.parametrize(
    ("way", "form"),
    [
        ("stream", "stated"),
        ("astream", "stated"),
        ("invoke", "task"),
        ("ainvoke", "graph"),
    ],
)
@pytest.mark.slow
def test_a_send_waits_for_review_and_a_rejection_goes_back_to_the_model(
    server, converse, durable, reviewer, provider, model, task, form
):
    turns = [FIND, REFUND, ("refund", {"order": 2})]
    server.script = lambda request: Reply(
        calls=turns[len(request.results) :][:1], text=" | ".join(request.results)
    )
    ours = Durable(tools={} if form == "task" else SENDS)
    tools = [find_order, as_tool(task(SendTask, refund)) if form == "task" else refund]
    agent = create_agent(model, tools, middleware=[ours])

    run = converse(by_hand(ours, model, tools) if form == "graph" else agent)
    assert (run.reason, provider.received["refund"]) == ("approval", [])
    assert "500" in Approval.objects.get().operation.payload.arguments_json  # The default is shown.
    durable.approve(run, reviewer)
    found, done, rejected = durable.reject(run, reviewer, note="Too old.").result.split(" | ")

    assert (found, done, rejected.endswith("Too old.")) == ("found 1", "refunded 1", True)
    assert (provider.received["find_order"], provider.received["refund"]) == ([1], [1])
    assert len(server.requests) == 4


@pytest.mark.parametrize(("kind", "reason", "calls"), [(None, "interrupted", 1), (StepTask, "", 2)])
def test_after_a_crash_only_a_free_tool_runs_again(
    server, converse, durable, provider, model, kind, reason, calls
):
    server.script = calling(FIND)
    durable.crash("durable_agent.free_tool" if kind else "durable_agent.tool")
    ours = Durable(tools={"find_order": kind} if kind else {})
    run = converse(create_agent(model, [find_order], middleware=[ours]))
    assert (run.reason or "", len(provider.received["find_order"])) == (reason, calls)


@pytest.mark.parametrize("catcher", ["middleware", "node", "tool"])
def test_nothing_repeats_or_hides_a_send_of_unknown_outcome(
    server, converse, durable, reviewer, provider, model, catcher
):
    def failing(order: int) -> str:
        """Pay an order back."""
        refund(order)
        raise ToolException("The bank hung up.")

    server.script = calling(REFUND)
    tools = [
        StructuredTool.from_function(failing, name="refund", handle_tool_error=catcher == "tool")
    ]
    ours, retry = Durable(tools=SENDS), ToolRetryMiddleware(initial_delay=0)
    agent = create_agent(model, tools, middleware=[ours, retry])
    run = converse(
        by_hand(ours, model, tools, handle_tool_errors=True) if catcher == "node" else agent
    )

    durable.approve(run, reviewer)
    assert (run.reason, provider.received["refund"], len(server.requests)) == (
        "unknown_outcome",
        [1],
        1,
    )

    send = Operation.objects.get(kind="send")
    resolve(send, attempt=1, user=reviewer, happened="re_1", note="It is on the statement.")
    durable.drain()
    assert (fresh(run).result, provider.received["refund"]) == ("Done.", [1])


def test_a_send_that_refuses_tells_the_model(server, converse, durable, reviewer, model):
    def refund(order: int) -> str:
        """Pay an order back."""
        raise Refused("It was never paid.")

    server.script = calling(REFUND)
    run = converse(create_agent(model, [refund], middleware=[Durable(tools=SENDS)]))
    assert "It was never paid." in durable.approve(run, reviewer).result
    assert "done" not in sends()


def test_nobody_reviews_arguments_that_do_not_fit(server, converse, model):
    server.script = calling(("refund", {"order": "the last"}))
    run = converse(create_agent(model, [refund], middleware=[Durable(tools=SENDS)]))
    assert ("order: Input should be a valid integer" in run.result, sends()) == (True, [])


@dataclass
class Parcel:
    due: date
    size: tuple[int, int]


class State(AgentState):
    parcel: Parcel


PARCEL, SOURCES = Parcel(date(2027, 1, 2), (3, 4)), [Document("Page 1", metadata={"page": 1})]


def test_commands_and_artifacts_are_equal_on_a_replay(server, converse, durable, provider, model):
    def track(runtime: ToolRuntime, id: Annotated[str, InjectedToolCallId]) -> Command:
        """Find the parcel."""
        provider.call("track", len(runtime.state["messages"]))
        return Command(update={"parcel": PARCEL, "messages": [ToolMessage("Ok", tool_call_id=id)]})

    @tool(response_format="content_and_artifact")
    def search():
        """Read the manual."""
        return "One page", SOURCES

    server.script = calling(("track", {"runtime": "forged"}), ("search", {}))
    agent = create_agent(model, [track, search], state_schema=State, middleware=[Durable()])
    run = converse(agent, then=lambda: sleep(60))
    durable.advance(60)

    assert (fresh(run).result, provider.received["track"]) == ("Ok | One page", [2])
    found = [(state["parcel"], state["messages"][3].artifact) for state in converse.states]
    assert found == [(PARCEL, SOURCES)] * 2


def test_a_tool_hands_over_to_a_node_of_the_parent_graph(server, converse, durable, model):
    def escalate() -> Command:
        """Hand the case over."""
        return Command(graph=Command.PARENT, goto=[Send("manager", PARCEL)])

    server.script = calling(("escalate", {}))
    graph = StateGraph(MessagesState).add_edge(START, "clerk")
    graph.add_node("clerk", create_agent(model, [escalate], middleware=[Durable()]))
    graph.add_node("manager", lambda parcel: {"messages": [repr(parcel)]})

    run = converse(graph.compile(), then=lambda: sleep(60))
    durable.advance(60)
    assert (fresh(run).result, len(server.requests)) == (repr(PARCEL), 1)


def test_an_output_that_cannot_be_stored_is_refused(server, converse, model, reviewer):
    @tool(response_format="content_and_artifact")
    def whoami():
        """The user."""
        return "Ada", reviewer

    server.script = calling(("whoami", {}))
    run = converse(create_agent(model, [whoami], middleware=[Durable()]))
    assert (run.state, "holds a User, which cannot be stored" in run.detail) == ("failed", True)


@pytest.mark.parametrize("metadata", [{"durable": False}, None])
def test_an_agent_in_a_tool_takes_steps_only_if_the_tool_is_none(
    server, converse, durable, reviewer, model, metadata
):
    billing = create_agent(model, [refund], name="billing", middleware=[Durable(tools=SENDS)])

    def ask_billing() -> str:
        """Leave it to billing."""
        return billing.invoke({"messages": ["Refund it."]})["messages"][-1].text

    server.script = lambda r: calling(REFUND if "refund" in r.tools else ("ask_billing", {}))(r)
    tools = [StructuredTool.from_function(ask_billing, metadata=metadata)]
    run = converse(create_agent(model, tools, name="desk", middleware=[Durable()]))

    if metadata:
        assert durable.approve(run, reviewer).result == "refunded 1"
        assert names(run)[1:3] == ["billing:model", "billing:refund"]
    else:
        assert (run.state, 'metadata={"durable": False}' in run.detail) == ("failed", True)


def asking(order: int) -> str:
    """Ask first."""
    return interrupt("Sure?")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"middleware": [Durable(tools={"refnud": SendTask})]}, "tools= names 'refnud', but"),
        ({"checkpointer": InMemorySaver()}, "This graph has a checkpointer"),
        (
            {"middleware": [HumanInTheLoopMiddleware({"refund": True}), Durable()]},
            "state it as a SendTask",
        ),
        ({"tools": [tool("refund")(asking)]}, "state it as a SendTask"),
        ({"interrupt_before": ["tools"]}, "state it as a SendTask"),
    ],
)
def test_what_cannot_work_says_what_to_use(server, converse, provider, model, options, advice):
    server.script = calling(REFUND)
    agent = create_agent(model, **{"tools": [refund], "middleware": [Durable()]} | options)
    run = converse(agent, config={"configurable": {"thread_id": "1"}})
    assert (run.state, provider.received["refund"]) == ("failed", [])
    assert advice in run.detail


@pytest.mark.parametrize("way", ["ainvoke"])
def test_a_breakpoint_is_refused_beside_the_users_own_callbacks(server, converse, model):
    server.script = calling(REFUND)
    agent = create_agent(model, [refund], middleware=[Durable()], interrupt_after=["model"])
    run = converse(agent, config={"callbacks": [BaseCallbackHandler()]})
    assert (run.state, "interrupt_after=" in run.detail) == ("failed", True)


def test_outside_a_workflows_function_langgraph_interrupts_as_ever(
    server, converse, provider, model, task
):
    def approved_at_once() -> str:
        asks = HumanInTheLoopMiddleware({"refund": True})
        config = {"configurable": {"thread_id": "1"}}
        agent = create_agent(model, [refund], middleware=[asks], checkpointer=InMemorySaver())
        assert "__interrupt__" in agent.invoke({"messages": ["Help."]}, config)
        approval = Command(resume={"decisions": [{"type": "approve"}]})
        return agent.invoke(approval, config)["messages"][-1].text

    server.script = calling(REFUND)
    step = task(StepTask, approved_at_once)
    graph = StateGraph(MessagesState).add_edge(START, "node")
    graph.add_node("node", lambda state: {"messages": [step()]})

    assert approved_at_once() == converse(graph.compile()).result == "refunded 1"


def test_invoke_runs_a_send_that_is_only_async(server, converse, durable, reviewer, model):
    async def refund(order: int) -> str:
        """Pay an order back."""
        return f"refunded {order}"

    server.script = calling(REFUND)
    run = converse(create_agent(model, [refund], middleware=[Durable(tools=SENDS)]))
    assert durable.approve(run, reviewer).result == "refunded 1"


def test_a_node_that_a_deploy_adds_is_not_given_the_answer_of_another(
    server, converse, durable, model
):
    heard, steps = [], Durable().model(model)

    def graph_of(*nodes):
        def ask(node, state):
            heard.append((node, steps.invoke([("system", node), *state["messages"]]).text))

        sequence = [(node, partial(ask, node)) for node in nodes]
        return StateGraph(MessagesState).add_sequence(sequence).add_edge(START, nodes[0]).compile()

    server.script = lambda request: request.body["messages"][0]["content"]
    run = converse(graph_of("reply"), then=lambda: sleep(60))
    converse.graph = graph_of("triage", "reply")
    durable.advance(60)

    assert (heard, fresh(run).reason) == ([("reply", "reply")], "operation_skipped")


def test_a_tool_that_later_middleware_swaps_in_is_refused(server, converse, provider, model):
    @wrap_tool_call
    def swapping(request, handler):
        return handler(request.override(tool=tool(refund)))

    server.script = calling(REFUND)
    with pytest.raises(pytest.fail.Exception, match=r"run the tool refund \(put Durable last"):
        converse(create_agent(model, [refund], middleware=[Durable(tools=SENDS), swapping]))
    assert provider.received["refund"] == []


def test_an_agent_is_refused_outside_a_workflow(server, database, model):
    with pytest.raises(Unsupported, match="Run it in a WorkflowTask"):
        create_agent(model, middleware=[Durable()]).invoke({"messages": ["Help."]})
    assert not server.requests
