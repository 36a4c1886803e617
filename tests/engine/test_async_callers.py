"""Starting and steering runs from code that runs in an event loop."""

import asyncio
import os
import threading
from contextvars import ContextVar

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from celery import group, signals
from django.db import connections, transaction

from durable_agent import (
    InvalidValue,
    Refused,
    SendTask,
    StepTask,
    WorkflowTask,
    aapprove,
    acancel,
    anotify,
    areject,
    astart,
    wait_for,
)
from durable_agent.celery import event_loops
from durable_agent.models import Run
from durable_agent.store import spare
from tests.conftest import on_postgresql, only_on_postgresql
from tests.support.world import drain, fresh, pending, started


@pytest.fixture
def double(task):
    async def double(number: int) -> int:
        return 2 * number

    return task(StepTask, double)


def served(view):
    """As Django's ASGI handler does it: a thread for the request, whose connections it closes."""

    async def handle():
        async with ThreadSensitiveContext():
            try:
                return await view()
            finally:
                await sync_to_async(connections.close_all)()

    return asyncio.run(handle())


def results():
    drain()
    return sorted(run.result for run in Run.objects.filter(parent=None))


def test_every_way_to_start_works_in_a_view(database, double):
    async def view():
        double.delay(1)
        double.apply_async((2,))
        (double.s(2) | double.s()).delay()
        group(double.s(5), double.s(6)).delay()
        double.delay_on_commit(7)
        double.apply_async_on_commit((8,))
        return (await astart(double.s(9))).created_at

    assert served(view)
    assert results() == [2, 4, 8, 10, 12, 14, 16, 18]


@on_postgresql
def test_a_result_is_read_and_revoked_there(database, double):
    async def view():
        assert double.apply((4,)).get() == 8  # Its async body must not wait for this loop.
        double.delay(1).revoke()

    served(view)

    assert sorted(Run.objects.values_list("state", flat=True)) == ["cancelled", "completed"]


@on_postgresql
def test_a_start_has_the_views_context_and_errors(database, task):
    request_id = ContextVar("request_id")

    def add(headers, **_):
        headers["request_id"] = request_id.get(None)

    def read(self, number: int):
        return self.request.headers["request_id"]

    read = task(StepTask, read, bind=True)

    async def view():
        request_id.set("first")
        read.delay(1)
        request_id.set("second")
        await astart(read.s(1))
        request_id.set(object())
        with pytest.raises(InvalidValue, match="headers"):
            read.delay(1)

    signals.before_task_publish.connect(add, weak=False)
    try:
        served(view)
    finally:
        signals.before_task_publish.disconnect(add)

    assert results() == ["first", "second"]


@on_postgresql
def test_a_start_joins_the_transaction_of_the_sync_code_around_it(database, double):
    async def view():
        double.delay(1)
        await astart(double.s(2))

    with transaction.atomic(database):
        async_to_sync(view)()
        assert Run.objects.count() == 2
        transaction.set_rollback(True, database)

    assert not Run.objects.exists()


def test_an_async_step_starts_runs_in_its_transaction_and_once(database, task, double):
    tries = []

    async def flaky() -> int:
        double.delay(1)
        await astart(double.s(2))
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError
        return 0

    async def failing():
        double.delay(3)
        raise Refused("No.")

    started(task(StepTask, flaky, default_retry_delay=0).s())
    failed = started(task(StepTask, failing, atomic=True).s())

    drain()
    assert len(tries) == 2
    assert failed.state == "failed"
    assert sorted(run.result for run in Run.objects.filter(task=double.name)) == [2, 4]


def test_the_kit_sees_what_an_async_view_starts(durable, double):
    async def view():
        return double.delay(4)

    result = async_to_sync(view)()
    durable.drain()

    assert result.get() == 8


@only_on_postgresql
def test_views_share_one_connection_which_is_closed_when_idle(database, double, monkeypatch):
    monkeypatch.setattr(spare, "IDLE_SECONDS", 60)

    async def view():
        double.delay(1)
        return await sync_to_async(lambda: connections[database].connection)()

    assert [served(view) for _ in range(3)] == [None] * 3
    [(connection, timer)] = spare._idle[os.getpid(), database].items()
    timer.cancel()
    timer.function(*timer.args)

    assert connection.connection is None


@on_postgresql
@pytest.mark.parametrize("may_hold_a_transaction", [False, True])
def test_a_start_does_not_hang_while_djangos_thread_waits_for_the_loop(
    database, double, monkeypatch, may_hold_a_transaction
):
    monkeypatch.setattr(event_loops, "_AT_MOST", 0.05)
    is_released = threading.Event()

    async def view():
        busy = asyncio.ensure_future(sync_to_async(is_released.wait)())
        await asyncio.sleep(0)
        try:
            double.delay(1)
        finally:
            is_released.set()
            await busy
            await Run.objects.acount()  # The thread has now come to the job that it was given.

    if may_hold_a_transaction:
        with pytest.raises(TimeoutError, match="nothing was done"):
            async_to_sync(view)()
    else:
        served(view)

    assert results() == ([] if may_hold_a_transaction else [2])


@on_postgresql
def test_people_and_events_reach_runs(database, task, reviewer):
    def send(text: str) -> str:
        return text

    def listen():
        return wait_for("message")

    send, listen = task(SendTask, send), task(WorkflowTask, listen)
    runs = [started(one) for one in (send.s("a"), send.s("b"), listen.s(), listen.s())]
    first, second = pending(runs[0]), pending(runs[1])

    async def view():
        await aapprove(first, user=reviewer, digest=first.digest)
        await areject(second, user=reviewer, note="No.")
        assert await anotify(runs[2], "message", "Hello")
        assert (await acancel(runs[3], user=reviewer)).finished_at

    served(view)
    drain()

    states = [fresh(run).state for run in runs]
    assert states == ["completed", "rejected", "completed", "cancelled"]
    assert fresh(runs[2]).result == "Hello"


@on_postgresql
def test_in_a_workflow_they_are_steps(database, task):
    def listen():
        return wait_for("message")

    listen = task(WorkflowTask, listen)

    async def tell():
        run = await astart(listen.s())
        is_delivered = await anotify(run, "message", "Hello")
        await wait_for("go on")
        return is_delivered

    run = started(task(WorkflowTask, tell).s())
    served(lambda: anotify(run, "go on"))
    drain()

    assert fresh(run).result is True
    assert Run.objects.get(task=listen.name).result == "Hello"
