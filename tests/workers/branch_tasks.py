"""Workflows whose steps run at once."""

import asyncio

from asgiref.sync import sync_to_async
from celery.exceptions import SoftTimeLimitExceeded

from durable_agent import Backoff, PaidTask, StepTask, WorkflowTask
from tests.workers.tasks import call


@PaidTask.task(repeat_unknown=1, timeout=5, settle=0, retries=Backoff(first=0.1))
async def ask(name: str, number: int) -> list[int]:
    return [number, await sync_to_async(call)(name, number)]


@WorkflowTask.task
async def ten_branches() -> list:
    async def branch(number):
        return [await ask("first", number), await ask("second", 0)]

    return await asyncio.gather(*map(branch, range(10)))


@StepTask.task(retries=Backoff(attempts=1))
async def nap(seconds: float) -> float:
    await asyncio.sleep(seconds)
    return seconds


@WorkflowTask.task
async def too_long() -> list:
    naps = await asyncio.gather(nap(600), nap(0), nap(600), return_exceptions=True)
    return [isinstance(one, SoftTimeLimitExceeded) or one for one in naps]
