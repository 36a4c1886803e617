"""Steps and helpers for the tests of branches."""

import asyncio
import contextvars

import pytest
from django.db import connections

import durable_agent
from durable_agent import Backoff, PaidTask, SendTask, StepTask
from durable_agent.models import Approval
from tests.support.provider import provider
from tests.support.world import drain, fresh


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


class Race:
    """Calls that all begin before any ends, and then end in a given order."""

    def __init__(self):
        self.order, self.begun, self.ended = [], set(), set()

    async def run(self, name):
        self.begun.add(name)
        if name in self.order:
            await until(lambda: self.begun >= set(self.order))
            if earlier := self.order[: self.order.index(name)]:
                await until(lambda: self.ended >= set(earlier))
                await asyncio.sleep(0.03)  # For the one before it to be stored.
        self.ended.add(name)


@pytest.fixture
def race():
    return Race()


@pytest.fixture
def ask(task, race):
    async def ask(text: str) -> str:
        await race.run(text)
        return f"{text}{provider.call('ask', text)}"

    return task(PaidTask, ask)


@pytest.fixture
def mail(task):
    async def mail(text: str) -> str:
        return f"mail-{provider.call('mail', text)}"

    return task(SendTask, mail)


def go_on(run, event="go"):
    durable_agent.notify(run, event)
    drain()
    return fresh(run)


def decide(user, text, how=durable_agent.approve):
    (one,) = [one for one in Approval.objects.pending() if text in one.content.values()]
    how(
        one,
        user=user,
        **({"digest": one.digest} if how is durable_agent.approve else {"note": "No"}),
    )
    drain()


async def in_a_group(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call) for call in calls]
    return [one.result() for one in tasks]


@pytest.fixture
def broken(task):
    async def broken(name: str) -> str:
        provider.call("tried", name)
        if not provider.count("mended"):
            raise KeyError(name)
        return name

    return task(StepTask, broken, retries=Backoff(attempts=1))


@pytest.fixture
def tell(task):
    async def tell(text: str) -> None:
        provider.call("tell", text)

    return task(SendTask, tell, review=None)


async def meanwhile(action):
    """From a body: somebody else acts, with a connection of their own."""

    def act():
        try:
            action()
        finally:
            connections.close_all()

    await asyncio.to_thread(contextvars.Context().run, act)
