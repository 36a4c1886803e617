"""A closure as a step, with no framework."""

import asyncio

import pytest
from asgiref.sync import sync_to_async
from django.db import connections

from durable_agent import InvalidValue, PaidTask, SendTask, StepTask, WorkflowTask, reject, start
from durable_agent.integrations.agents import steps, tools
from durable_agent.models import Approval, Run
from tests.conftest import on_postgresql


@on_postgresql
@pytest.mark.parametrize("kind", [None, StepTask, PaidTask])
@pytest.mark.parametrize("is_async", [True, False])
def test_a_closure_runs_on_its_own_loop_with_the_workers_connection(
    database, durable, task, kind, is_async
):
    ours = connections[database]

    async def agent():
        loop = asyncio.get_running_loop()

        async def body():
            theirs = await sync_to_async(lambda: connections[database].cursor().db)()
            return [asyncio.get_running_loop() is loop, theirs is ours]

        return await steps.call_tool("look", body, tool="look", arguments={}, kind=kind)

    def plain():
        return asyncio.run(agent())

    run = start(task(WorkflowTask, agent if is_async else plain).s())
    durable.drain()
    assert Run.objects.get(pk=run.pk).result == [True, True]


@on_postgresql
def test_a_task_as_a_function_answers_a_rejection_in_words(database, durable, task, reviewer):
    def refund(order: int) -> str: ...

    call = tools.function_of(task(SendTask, refund))

    async def agent():
        return await call(order=7)

    run = start(task(WorkflowTask, agent).s())
    durable.drain()
    reject(Approval.objects.get(), user=reviewer, note="Too old.")
    durable.drain()
    assert Run.objects.get(pk=run.pk).result.endswith("The reviewer's note: Too old.")


@pytest.mark.parametrize("given", [["look"], {"look": "free"}, {"look": None}, {len: StepTask}])
def test_a_kind_is_a_task_class(given):
    with pytest.raises(InvalidValue, match="tools="):
        tools.check_kinds(given)
