"""Async code under the gevent and eventlet pools.

There every thread is a greenlet, and they all share one real thread. Python keeps the running event
loop by real thread, so while one greenlet ran a loop, all the others would seem to be inside it.
Django would refuse their queries, and no second loop could start. So each greenlet gets asyncio's
state to itself, as a real thread has. A loop waits on patched sockets, so it blocks no other.
"""

import asyncio
import sys
from functools import cache
from importlib import import_module
from typing import Any

from kombu.utils.compat import detect_environment

# From this version on, the current task is also kept by real thread, and no longer by loop.
_TASK_IS_BY_THREAD = sys.version_info >= (3, 14)


@cache
def keep_event_loops_apart() -> None:
    """Call it before any loop runs. It does nothing under other pools."""
    if detect_environment() == "default":
        return
    greenlet = import_module("greenlet")

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if loop := asyncio._get_running_loop():
            _set_aside(origin, loop)
        if state := vars(target).pop("durable_asyncio", None):
            _take_up(*state)
        if earlier:  # Such as gevent's monitor, or a profiler.
            earlier(event, greenlets)

    earlier = greenlet.settrace(on_switch)


def _set_aside(owner: Any, loop: asyncio.AbstractEventLoop) -> None:
    if task := (asyncio.current_task(loop) if _TASK_IS_BY_THREAD else None):
        asyncio._leave_task(loop, task)
    owner.durable_asyncio = loop, task, sys.get_asyncgen_hooks()
    asyncio._set_running_loop(None)
    sys.set_asyncgen_hooks(None, None)


def _take_up(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[Any] | None", hooks: Any) -> None:
    asyncio._set_running_loop(loop)
    sys.set_asyncgen_hooks(*hooks)
    if task:
        asyncio._enter_task(loop, task)
