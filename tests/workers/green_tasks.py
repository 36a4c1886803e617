"""Async tasks that use the ORM, for the gevent and eventlet pools."""

import asyncio

from asgiref.sync import sync_to_async
from celery import shared_task

from durable_agent import SendTask, StepTask, WorkflowTask
from tests.site.models import Note
from tests.workers.tasks import add_one, call


@shared_task(base=SendTask, review=None)
async def send_note(text: str) -> str:
    note = await Note.objects.acreate(text=text)
    await sync_to_async(call)("send_note", text)
    await asyncio.sleep(0.01)
    return (await Note.objects.aget(pk=note.pk)).text


@shared_task(base=WorkflowTask)
async def gathering(text: str) -> list:
    return await asyncio.gather(send_note(text), add_one(len(text)))


@shared_task(base=WorkflowTask)
def with_its_own_loop(text: str) -> str:
    async def main():
        return await send_note(text)

    return asyncio.run(main())


@shared_task(base=StepTask, time_limit=0.3)
async def overdue() -> None:
    await sync_to_async(call)("overdue")
    try:
        await asyncio.sleep(0.6)
        await Note.objects.acount()
    finally:
        await Note.objects.acount()
