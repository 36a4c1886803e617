"""Workflows for real workers. Some differ between two releases of the site."""

import asyncio
import sys

from celery import shared_task
from django.conf import settings

from durable_agent import Limit, Rejected, SendTask, StepTask, WorkflowTask, wait_for
from tests.workers.tasks import add_one, call, draft, gather, polish, send, send_reviewed

IS_REDEPLOYED = getattr(settings, "RELEASE", 1) > 1


@shared_task(base=WorkflowTask)
def redraft(topic: str) -> str:
    while True:
        try:
            return send_reviewed(draft(topic))
        except Rejected as refusal:
            topic = refusal.note


@shared_task(base=WorkflowTask)
def swapped() -> dict:
    if IS_REDEPLOYED:
        polished, gathered = polish("b"), gather("a")
    else:
        gathered, polished = gather("a"), polish("b")
    wait_for("deployed")
    return {"gathered": gathered, "polished": polished, "is_redeployed": IS_REDEPLOYED}


@shared_task(base=SendTask, review=None)
def send_renamed(text: str) -> int:
    return call("send", text)


@shared_task(base=WorkflowTask)
def renamed() -> None:
    (send_renamed if IS_REDEPLOYED else send)("Hello")
    wait_for("deployed")


@shared_task(base=WorkflowTask)
async def concurrent(text: str) -> list:
    drafted, number = await asyncio.gather(draft(text), add_one(1))
    return [await send(await polish(drafted)), number]


async def post_with_a_late_import():
    import aiohttp

    async with aiohttp.ClientSession() as session:
        await session.post(f"http://127.0.0.1:{settings.PROVIDER_PORT}/gather", json={"value": "a"})


@shared_task(base=WorkflowTask)
def careless() -> None:
    if IS_REDEPLOYED:
        gather("a")
    else:
        assert "aiohttp" not in sys.modules  # The guard itself imports no client.
        asyncio.run(post_with_a_late_import())


@shared_task(base=StepTask, limit=Limit(concurrent=2))
def scarce(number: int) -> int:
    call("entered", number)
    call("left", number)
    return number


@shared_task(base=StepTask)
def add_square(base: int, number: int) -> int:
    return base + number * number


@shared_task(base=StepTask)
def collect(numbers: list[int]) -> int:
    return call("collect", numbers)
