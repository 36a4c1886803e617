"""Tasks for workers that are signalled while they run."""

from asgiref.sync import sync_to_async
from celery import shared_task

from durable_agent import SendTask
from tests.workers.tasks import call


@shared_task(base=SendTask, review=None)
async def send_async(text: str) -> int:
    return await sync_to_async(call)("send", text)
