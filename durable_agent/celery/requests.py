"""`self.request` in an async body. Celery keeps it by thread, but many bodies share a loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from celery import Task
from celery.app.task import Context

_by_task: ContextVar[Mapping[str, Context] | None] = ContextVar(
    "durable_agent.requests", default=None
)


@contextmanager
def awaited(task: Task, request: Context) -> Iterator[None]:
    """On the event loop, around the body."""
    is_plain = not hasattr(task, "step_kind")  # Only a durable task asks `of`.
    if is_plain:
        task.request_stack.push(request)
    outer = _by_task.set({**(_by_task.get() or {}), task.name: request})
    try:
        yield
    finally:
        _by_task.reset(outer)
        if is_plain:
            task.request_stack.pop()


def of(task: Task) -> Context | None:
    """The request of the task's async body, if this code is part of one and has no nearer call."""
    awaited = _by_task.get()
    return awaited.get(task.name) if awaited and task.request_stack.top is None else None
