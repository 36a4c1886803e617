"""pydantic-ai's own suite for durable engines."""

import pytest
from asgiref.sync import sync_to_async
from django.db import connections
from pydantic_ai.durable_exec import conformance

from durable_agent import WorkflowTask, notify, revise, start, wait_for
from durable_agent.integrations.pydantic_ai.capability import Durability
from tests.conftest import on_postgresql


class Engine:
    """The workflow waits after the agent, so an event replays it and a revision redoes its end."""

    name = "durable_agent"

    def __init__(self, kit, task):
        self.kit, self.task = kit, task

    def durability(self):
        return Durability(None, {}, {})

    async def run(self, agent, prompt):
        async def converse():
            try:
                self.output = (await agent.run(prompt)).output
            except Exception as error:
                self.output = error
            while True:
                await wait_for("again")

        workflow = self.task(WorkflowTask, converse)
        return await self._after(lambda: setattr(self, "stored", start(workflow.s())))

    async def recover(self, run, *, after=None):
        if after is None:
            return await self._after(lambda: notify(self.stored, "again"))
        return await self._after(lambda: revise(self.stored, redo=run.units[after:]))

    @sync_to_async
    def _after(self, act):
        self.output = AssertionError("The agent did not finish.")
        try:
            act()
            self.kit.drain()
            steps = self.stored.steps.exclude(kind="event").order_by("position")
            units, failed = (
                [step.name for step in steps.filter(state=state)]
                for state in ("completed", "failed")
            )
            return conformance.EngineRun(str(self.stored.pk), self.output, units, failed=failed)
        finally:
            connections.close_all()  # This thread's.


@on_postgresql
class TestDurableAgent(conformance.DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, database, durable, task, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(durable, task)
