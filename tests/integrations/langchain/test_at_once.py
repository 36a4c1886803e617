"""A turn's tool calls, and a graph's branches, at the same time."""

import asyncio
import operator
import threading
import time
from functools import partial
from itertools import count
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from durable_agent import SendTask, StepTask, WorkflowTask, approve, reject, sleep, start
from durable_agent.integrations.langchain import Durable, as_tool
from durable_agent.models import Approval, Run
from tests.conftest import on_postgresql
from tests.integrations.langchain.shop import FIND, REFUND, find_order, refund, sync_and_async
from tests.integrations.pydantic_ai.script import calling, fresh


@on_postgresql
@pytest.mark.parametrize(
    ("way", "form"),
    [("invoke", "def"), ("ainvoke", "def"), ("ainvoke", "async def"), ("ainvoke", "task")],
)
@pytest.mark.slow
def test_twenty_calls_run_at_once(server, converse, model, task, form):
    threads, tasks = threading.Barrier(20, timeout=20), asyncio.Barrier(20)

    def meet(number: int) -> int:
        """Wait for the others."""
        threads.wait()
        return number * Run.objects.count()

    async def ameet(number: int) -> int:
        """Wait for the others."""
        await asyncio.wait_for(tasks.wait(), 20)
        return number

    tool = {"def": meet, "async def": ameet, "task": as_tool(task(StepTask, meet))}[form]
    name = "ameet" if form == "async def" else "meet"
    server.script = calling(*((name, {"number": number}) for number in range(20)))

    run = converse(create_agent(model, [tool], middleware=[Durable()]))
    assert run.result == " | ".join(map(str, range(20))), run.detail


@on_postgresql
@sync_and_async
def test_approvals_are_open_together_and_answered_in_any_order(
    server, converse, durable, reviewer, provider, model, monkeypatch
):
    # As on a busy machine, the first call waits before the pool's other threads have started.
    delays = iter([0, 0.3, 0.3, 0.3])
    slow = partial(ContextThreadPoolExecutor, initializer=lambda: time.sleep(next(delays, 0)))
    monkeypatch.setattr("langchain_core.runnables.config.ContextThreadPoolExecutor", slow)
    server.script = calling(*(("refund", {"order": order}) for order in (701, 702, 703)), FIND)
    ours = Durable(tools={"refund": SendTask})
    run = converse(create_agent(model, [find_order, refund], middleware=[ours]))
    asked = sorted(Approval.objects.all(), key=lambda one: one.operation.payload.arguments_json)
    assert (len(asked), provider.received["find_order"]) == (3, [1])

    approve(asked[2], user=reviewer, digest=asked[2].digest)
    durable.drain()
    assert (fresh(run).reason, provider.received["refund"]) == ("approval", [703])
    reject(asked[1], user=reviewer, note="No.")
    approve(asked[0], user=reviewer, digest=asked[0].digest)
    durable.drain()

    first, rejected, third, found = fresh(run).result.split(" | ")
    assert (first, rejected[-3:], third, found) == (
        "refunded 701",
        "No.",
        "refunded 703",
        "found 1",
    )
    assert (provider.received["refund"], len(server.requests)) == ([703, 701], 2)


@on_postgresql
@pytest.mark.parametrize("form", ["function", "task"])
def test_identical_calls_keep_their_own_results(server, converse, durable, model, task, form):
    numbers, has_ended = count(1), threading.Event()

    def draw() -> int:
        """Take a number."""
        return next(numbers)

    @wrap_tool_call
    def in_another_order_on_the_replay(request, handler):
        if request.tool_call["id"].endswith(f"_{len(converse.states)}"):
            assert has_ended.wait(20)
            has_ended.clear()
            return handler(request)
        try:
            return handler(request)
        finally:
            has_ended.set()

    server.script = calling(("draw", {}), ("draw", {}))
    tool = draw if form == "function" else as_tool(task(StepTask, draw))
    agent = create_agent(model, [tool], middleware=[in_another_order_on_the_replay, Durable()])
    run = converse(agent, then=lambda: sleep(60))
    durable.advance(60)

    assert (fresh(run).result, next(numbers)) == ("2 | 1", 3), run.detail


class Drafts(MessagesState):
    drafts: Annotated[list[str], operator.add]


@on_postgresql
def test_branches_that_ask_the_same_keep_their_own_answers(server, converse, durable, model):
    server.script, has_ended = lambda request: f"Draft {request.number}.", threading.Event()
    agent = create_agent(model, middleware=[Durable()])

    def write(number):
        if is_late := number == len(converse.states):  # Another one on the replay.
            assert has_ended.wait(20)
        text = agent.invoke({"messages": ["Write."]})["messages"][-1].text
        has_ended.clear() if is_late else has_ended.set()
        return {"drafts": [text]}

    graph = StateGraph(Drafts).add_node(write)
    graph.add_conditional_edges(START, lambda state: [Send("write", 0), Send("write", 1)])
    converse(graph.compile(), then=lambda: sleep(60))
    durable.advance(60)

    assert [state["drafts"] for state in converse.states] == [["Draft 2.", "Draft 1."]] * 2


@on_postgresql
def test_customers_who_ask_the_same_keep_their_own_answers(server, database, durable, task, model):
    server.script, passes = lambda request: f"Answer {request.number}.", []
    agent = create_agent(model, middleware=[Durable()])

    async def answer_both():
        customers = ["ada", "bob"][:: -1 if passes else 1]  # The replay has them the other way.
        question = {"messages": ["What do I owe?"]}
        runs = [agent.ainvoke(question, context={"customer": one}) for one in customers]
        answers = [state["messages"][-1].text for state in await asyncio.gather(*runs)]
        passes.append(dict(zip(customers, answers, strict=True)))
        await sleep(60)

    start(task(WorkflowTask, answer_both).s())
    durable.advance(60)
    assert (passes[0], len(server.requests)) == (passes[1], 2)


@pytest.mark.slow
def test_an_agent_that_refunds_survives_any_crash(
    server, durable, admin_user, provider, model, task
):
    server.script = calling(REFUND)
    agent = create_agent(model, [refund], middleware=[Durable(tools={"refund": SendTask})])

    def answer():
        return agent.invoke({"messages": ["Refund it."]})["messages"][-1].text

    workflow = task(WorkflowTask, answer)

    def scenario():
        run = durable.approve(start(workflow.s()), admin_user)
        assert run.result == "refunded 1"
        return run

    report = durable.check_crashes(
        scenario, effects=lambda: list(provider.received["refund"]), reset=provider.reset
    )
    assert any("refund" in point for point in report.needed_a_person)
