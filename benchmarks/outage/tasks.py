"""One task for each kind of call. None says anything about retries."""

import os
from collections.abc import Callable
from datetime import timedelta
from urllib.request import Request, urlopen

from celery import Celery
from celery.canvas import Signature

from durable_agent import ProviderKey, SendTask, StepTask, current, http_errors
from durable_agent.integrations.openai import chat

app = Celery("outage")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()

_SEND = {"base": SendTask, "review": None, "errors": http_errors}


def _post(url: str, number: int, key: str | None = None) -> None:
    headers = {"Idempotency-Key": key} if key else {}
    urlopen(Request(url, str(number).encode(), headers), timeout=30).close()


@app.task(name="keyed", provider_key=ProviderKey("outage", timedelta(hours=24)), **_SEND)
def keyed(number: int) -> None:
    _post(f"{os.environ['OUTAGE_URL']}/keyed", number, current().idempotency_key)


@app.task(name="unreachable", **_SEND)
def unreachable(number: int) -> None:
    _post(f"{os.environ['OUTAGE_CLOSED_URL']}/unreachable", number)


@app.task(name="bare", **_SEND)
def bare(number: int) -> None:
    _post(f"{os.environ['OUTAGE_URL']}/bare", number)


@app.task(name="step", base=StepTask)
def step(number: int) -> None:
    _post(f"{os.environ['OUTAGE_URL']}/step", number)


def _ask_model(number: int) -> Signature:
    return chat.s([{"role": "user", "content": str(number)}], model="gpt-4o")


#: By the provider's name for it: what the table calls the kind, and its signature for a number.
KINDS: dict[str, tuple[str, Callable[[int], Signature]]] = {
    "keyed": ("A send with a key, answered 500", keyed.s),
    "model": ("A model call, answered 500", _ask_model),
    "unreachable": ("A send that cannot connect", unreachable.s),
    "step": ("A step, answered 500", step.s),
    "bare": ("A send with no contract, answered 500", bare.s),
}
