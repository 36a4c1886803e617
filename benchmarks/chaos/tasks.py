"""What the workers run. Each step makes one call, and returns the provider's number for it."""

import asyncio
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from asgiref.sync import sync_to_async
from celery import Celery, signals
from django.db import connection

from benchmarks.chaos.pace import SETTLE, TIMEOUT
from benchmarks.chaos.provider import TURNED_AWAY
from durable_agent import (
    Absent,
    Found,
    NotSent,
    PaidTask,
    ProviderKey,
    Rejected,
    Review,
    SendTask,
    StepTask,
    WorkflowTask,
    current,
    parallel,
)
from durable_agent.integrations.model_calls import ModelTask

FOLDER = Path(os.environ["CHAOS_FOLDER"])
PROVIDER_PORT = int(os.environ["CHAOS_PROVIDER_PORT"])
# Each deploy raises it, and a process keeps the one that it started with.
VERSION = int((FOLDER / "version").read_text())

Item = tuple[str, dict[str, Any]]  # A task's name, and its arguments but for `after`.

app = Celery("chaos")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()

_thread = threading.local()


@signals.task_prerun.connect
def _begin(task_id: str, **_: Any) -> None:
    _thread.since = time.time()
    _mark(task_id).touch()


@signals.task_postrun.connect
def _end(task_id: str, **_: Any) -> None:
    _mark(task_id).unlink(missing_ok=True)


def _mark(what: str) -> Path:
    """While this file exists, a fault that strikes this process hits something."""
    return FOLDER / "busy" / f"{os.getpid()}.{what}"


def _ask(question: object) -> Any:
    with socket.create_connection(("127.0.0.1", PROVIDER_PORT)) as provider:
        provider.sendall(json.dumps(question).encode() + b"\n")
        answer = provider.makefile().read()
    if not answer:
        raise ConnectionError("The provider hung up.")
    if answer == TURNED_AWAY:
        raise NotSent("The provider is away.")
    return json.loads(answer)


def _call(**fields: Any) -> int:
    since, _thread.since = _thread.since, time.time()
    (mark := _mark(f"{threading.get_ident()}.call")).touch()
    try:
        return int(_ask({**fields, "since": since}))
    finally:
        mark.unlink(missing_ok=True)


def call(after: int, name: str, text: str = "", reviewed: bool = False) -> int:
    return _call(after=after, name=name, text=text)


def call_under_key(after: int, name: str, text: str = "", reviewed: bool = False) -> int:
    return _call(after=after, name=name, text=text, key=current().idempotency_key)


def _awaited(body: Callable[..., int]) -> Callable[..., Any]:
    async def call(after: int, name: str, text: str = "", reviewed: bool = False) -> int:
        return await sync_to_async(body)(after, name, text)

    return call


def look_up(after: int, name: str, text: str = "", reviewed: bool = False) -> list[Found] | Absent:
    return [Found(str(number), result=number) for number in _ask(name)] or Absent()


def review(after: int, name: str, text: str = "", reviewed: bool = False) -> Review | None:
    return Review(editable=["text"]) if reviewed else None


def business_key(after: int, name: str, text: str = "", reviewed: bool = False) -> str:
    return name


app.task(call, name="step", base=StepTask)
app.task(call, name="model", base=ModelTask, timeout=TIMEOUT, settle=SETTLE, ref=str)

CONTRACTS: dict[str, dict[str, Any]] = {
    "bare": {},
    "keyed": {"provider_key": ProviderKey("chaos", retention=86_400)},
    "listed": {"lookup": look_up},
}

for _contract, _declared in CONTRACTS.items():
    _body = call_under_key if "provider_key" in _declared else call
    _options = {"timeout": TIMEOUT, "settle": SETTLE, "ref": str, **_declared}
    app.task(_body, name=f"paid.{_contract}", base=PaidTask, **_options)
    app.task(_awaited(_body), name=f"paid.async.{_contract}", base=PaidTask, **_options)
    _options |= {"base": SendTask, "review": review}
    app.task(_awaited(_body), name=f"send.async.{_contract}", **_options)
    app.task(_body, name=f"send.{_contract}", **_options)
    app.task(_body, name=f"shared.{_contract}", key=business_key, **_options)


@app.task(name="atomic", base=StepTask, atomic=True)
def atomic(after: int, name: str) -> int:
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO chaos_entry (name) VALUES (%s)", [name])
    return call(after, name)


@app.task(name="in_turn", base=WorkflowTask, version=VERSION)
def in_turn(after: int, items: list[Item]) -> int:
    assert current().version <= VERSION, "An old worker has taken a run of a newer version."
    for task, arguments in items:
        with suppress(Rejected):
            after = app.tasks[task](after, **arguments)
    return after


@app.task(name="over_a_set", base=WorkflowTask)
def over_a_set(after: int, items: list[Item], names: set[str]) -> int:
    """Each process has its own hash seed, and so its own order for a set of text."""
    by_name = {arguments["name"]: (task, arguments) for task, arguments in items}
    for name in names:
        task, arguments = by_name[name]
        with suppress(Rejected):
            app.tasks[task](after, **arguments)
    return after


@app.task(name="at_once", base=WorkflowTask)
async def at_once(after: int, items: list[Item]) -> int:
    async def branch(after: int, items: list[Item]) -> None:
        for task, arguments in items:
            with suppress(Rejected):
                after = await app.tasks[task](after, **arguments)

    await asyncio.gather(*(branch(after, items[number::4]) for number in range(4)))
    return after


@app.task(name="fan_out", base=WorkflowTask)
def fan_out(after: int, items: list[Item]) -> int:
    with suppress(Rejected):
        parallel(app.tasks[task].s(after, **arguments) for task, arguments in items)
    return after
