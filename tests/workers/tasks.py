"""The tasks that real workers run. Each tells the provider, which is where effects are counted."""

import json
import os
import signal
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection

from celery import current_task, shared_task
from django.conf import settings
from pydantic import BaseModel

from durable_agent import PaidTask, SendTask, StepTask
from tests.site.models import Note


def call(name, value=None):
    """Returns how many calls of this name the provider has applied."""
    worker = (current_task.request.hostname or "").partition("@")[0]
    body = json.dumps({"value": value, "worker": worker, "pid": os.getpid()})
    with closing(HTTPConnection("127.0.0.1", settings.PROVIDER_PORT)) as connection:
        connection.request("POST", f"/{name}", body)
        return int(connection.getresponse().read())


@shared_task(base=StepTask)
def gather(text: str) -> str:
    call("gather", text)
    return text.strip()


@shared_task(base=PaidTask)
def draft(text: str) -> str:
    return f"Draft {call('draft', text)} for {text}"


@shared_task(base=StepTask)
def polish(text: str) -> str:
    call("polish", text)
    return f"{text}!"


def _send(text: str) -> str:
    return f"message-{call('send', text)}"


def _sender(name, **options):
    return shared_task(_send, name=f"{__name__}.{name}", base=SendTask, ref=str, **options)


send = _sender("send", review=None)
send_reviewed = _sender("send_reviewed")
send_briefly = _sender("send_briefly", review=None, timeout=3)


@shared_task(base=StepTask)
def add_one(number: int) -> int:
    call("add_one", number)
    return number + 1


@shared_task(base=StepTask)
def take_ticket() -> int:
    """Gives another result each time that it runs."""
    return call("ticket")


@shared_task(base=StepTask, rate_limit="1/s")
def rationed(number: int) -> int:
    call("rationed", number)
    return number + 1


@shared_task(base=StepTask)
def elsewhere(number: int) -> int:
    """`task_routes` sends this one to the other queue."""
    call("elsewhere", number)
    return number + 1


@shared_task
def plain(number):
    call("plain", number)
    return number * 10


@shared_task(base=StepTask)
def die() -> None:
    call("die")
    os.kill(os.getpid(), signal.SIGKILL)


@shared_task(base=StepTask)
def broken(key: str) -> None:
    raise KeyError(key)


class Invoice(BaseModel):
    total: Decimal


@shared_task(base=StepTask)
def bill(cents: int) -> Invoice:
    return Invoice(total=Decimal(cents) / 100)


@shared_task(base=StepTask)
def read_note(pk: int) -> str:
    call("read_note", pk)
    return Note.objects.values_list("text", flat=True).filter(pk=pk).first() or "missing"


@shared_task(base=StepTask, atomic=True)
def write_note(text: str) -> str:
    Note.objects.create(text=text)
    call("write_note", text)
    return text
