"""Doing database work for code that runs in an event loop, where Django refuses any query.

The work goes to the thread on which that code's `await Model.objects.acreate()` would run. That
thread has the caller's connection, and with it the transaction of a test or of an atomic step, and
the schema that a tenant's middleware chose.

Celery's API has nothing to await, so `.delay()` blocks the loop until its run is stored, as it does
until a plain task's message is published. Nothing that the work waits for may then need the loop.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from contextvars import copy_context
from typing import Any, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync, sync_to_async
from celery.app import app_or_default
from django.db import connections

from durable_agent import tenants
from durable_agent.celery import private
from durable_agent.steps import context

T = TypeVar("T")

# How long a blocked loop waits for that thread to be free, if another would do and if none would.
_BRIEFLY, _AT_MOST = 0.05, 10.0


def is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def on_a_thread(work: Callable[[], T]) -> T:
    return await sync_to_async(as_the_caller(work))()


def blocking(work: Callable[[], T]) -> T:
    """Call `work`, on another thread if this one runs an event loop.

    A workflow's own function is left alone, since it reaches the database only through steps.
    """
    if not is_running() or context.flow():
        return work()
    job = _Job(as_the_caller(work))
    # The thread may be busy with other work of the caller's, and that may be waiting for the loop.
    # Another can stand in, unless this one may hold a transaction or a schema.
    is_wrapped_in_sync_code = getattr(AsyncToSync.executors, "current", None) is not None
    has_a_schema = tenants.schema() is not None
    is_needed = is_wrapped_in_sync_code or has_a_schema
    try:
        copy_context().run(_hand_to_djangos_thread, job)
    except RuntimeError:  # The thread has ended, as it has for a task that outlives its request.
        if has_a_schema:
            raise
        is_needed = False
    else:
        job.is_taken.wait(_AT_MOST if is_needed else _BRIEFLY)
    if job.outcome.cancel():
        if is_needed:
            raise TimeoutError(
                "A durable task was used in async code, but the thread for that code's queries "
                f"was busy for {_AT_MOST:g} seconds, so nothing was done. Await astart() instead, "
                "or wrap the call in sync_to_async()."
            )
        job = _Job(job.work)
        threading.Thread(target=copy_context().run, args=[_run_and_disconnect, job]).start()
    result: T = job.outcome.result()
    return result


class _Job:
    """Work that is done once, or never if its outcome is cancelled before a thread takes it."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.outcome: Future[Any] = Future()
        self.is_taken = threading.Event()

    def run(self) -> None:
        from durable_agent.store import spare

        # In a test, steps share one connection, and this waits until it is free.
        is_connected = spare.is_connected()
        if not self.outcome.set_running_or_notify_cancel():
            return
        self.is_taken.set()
        # Hide the blocked loop from asgiref, or `async_to_sync` would run an eager run's async
        # steps on it.
        asgirefs = vars(SyncToAsync.threadlocal)
        process_id = asgirefs.pop("main_event_loop_pid", None)
        try:
            with nullcontext() if is_connected else spare.standing_in():
                result = self.work()
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(result)
        finally:
            asgirefs["main_event_loop_pid"] = process_id


def _hand_to_djangos_thread(job: _Job) -> None:
    """`sync_to_async` chooses the thread and gives it the job before it first awaits anything."""
    handing = sync_to_async(job.run)()
    handing.send(None)
    handing.close()


def _run_and_disconnect(job: _Job) -> None:
    try:
        job.run()
    finally:
        connections.close_all()


def as_the_caller(work: Callable[[], T]) -> Callable[[], T]:
    """Wrap `work` to run with this thread's Celery app and tenant, whichever thread calls it."""
    app, chosen = app_or_default(), tenants.chosen_here()

    def carried() -> T:
        with private.as_current_app(app), tenants.entered(chosen):
            return work()

    return carried
