"""Celery with no network: messages wait in a list, and results in a dict."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from unittest.mock import patch

import pytest
from celery import Celery, states
from celery.app.trace import build_tracer
from celery.backends.cache import CacheBackend, DummyClient
from kombu import serialization

from durable_agent import registry
from durable_agent.celery import private
from durable_agent.celery.headers import Recorder
from durable_agent.testing.calls import Calls


class _Backend(CacheBackend):
    def __init__(self, app: Celery) -> None:
        super().__init__(app, backend="memory", max_cached_results=-1)
        self.client = DummyClient()
        self.client.cache = _Results()

    def wait_for(self, task_id: str, *args: Any, **kwargs: Any) -> Any:
        if (meta := self.get_task_meta(task_id))["status"] not in states.READY_STATES:
            pytest.fail(
                f"The result {task_id} is not ready, so get() would wait for ever. Call "
                "durable.drain() first, and give its run whatever it waits for."
            )
        return meta

    def get_many(self, task_ids: Any, *args: Any, **kwargs: Any) -> Any:
        return [(task_id, self.wait_for(task_id)) for task_id in task_ids]


class _Results(dict[Any, Any]):
    def incr(self, key: Any, delta: int = 1) -> int:
        count = self[key] = int(self[key]) + delta
        return count


@dataclass(frozen=True)
class Message:
    request: dict[str, Any]
    args: list[Any]
    kwargs: dict[str, Any]
    due: float


class Broker:
    """Holds plain tasks' messages. Wake-ups are dropped, since a drain looks in the database."""

    def __init__(self, app: Celery, calls: Calls) -> None:
        self.app, self.calls = app, calls
        self.backend = _Backend(app)
        self.messages: list[Message] = []
        self.now = 0.0

    @contextmanager
    def installed(self) -> Iterator[None]:
        app = self.app
        not_eager = dict.fromkeys(private.spellings_of(app, "task_always_eager"), False)
        accept = partial(self._accept, app.amqp.send_task_message)
        with (
            patch.dict(app.conf.changes, not_eager),
            patch.object(type(app), "backend", self.backend),
            patch.object(app.amqp, "send_task_message", accept),
            patch.object(app.control, "broadcast", self._broadcast),
        ):
            yield

    @contextmanager
    def restored(self) -> Iterator[None]:
        """On leaving, the messages, the results and the time are as they were."""
        before = list(self.messages), self.now, _Results(self.backend.client.cache)
        try:
            yield
        finally:
            self.messages, self.now, self.backend.client.cache = before

    def until_next(self) -> float:
        return min((max(one.due - self.now, 0) for one in self.messages), default=float("inf"))

    def take(self) -> Message | None:
        message = next((one for one in self.messages if one.due <= self.now), None)
        if message:
            self.messages.remove(message)
        return message

    def deliver(self, message: Message) -> None:
        """With Celery's own tracer, which goes on with chains, chords and callbacks."""
        name = message.request["task"]
        if (task := registry.find_task(name)) is None:
            pytest.fail(f"A message was sent for {name}, which is not a task here. Import it.")
        if not hasattr(task, "step_kind"):
            self.calls.record(task, message.args, message.kwargs)
        trace = build_tracer(name, task, app=self.app)
        trace(message.request["id"], message.args, message.kwargs, message.request)

    def _accept(self, publish: Any, producer: Any, name: str, message: Any, **options: Any) -> None:
        """Celery's own `publish` sends its signals, and adds to the message's headers."""
        is_a_start = isinstance(producer, Recorder)
        publish(producer if is_a_start else Recorder(), name, message, **options)
        if is_a_start:
            return
        serializer = options.get("serializer") or self.app.conf.task_serializer
        kind, encoding, data = serialization.dumps(message.body, serializer)
        args, kwargs, canvas = serialization.loads(data, kind, encoding, accept=[kind])
        request = {**message.headers, **message.properties, **canvas, "delivery_info": {}}
        eta = message.headers.get("eta")
        delay = datetime.fromisoformat(eta).timestamp() - time.time() if eta else 0
        self.messages.append(Message(request, args, kwargs, self.now + delay))

    def _broadcast(self, command: str, arguments: Any = None, **options: Any) -> None:
        if command == "revoke":
            ids = arguments["task_id"]
            revoked = [ids] if isinstance(ids, str) else ids
            self.messages[:] = [one for one in self.messages if one.request["id"] not in revoked]
