"""Following a run until it ends: when a follower reads, on which thread, and how it waits.

A follower reads for itself at first, whenever the run's status changes, and every few seconds to
check that its user still has access. All other entries come from the process's poller.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from contextlib import aclosing, closing, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from django.utils.asyncio import async_unsafe

from durable_agent import db, hooks
from durable_agent.celery import event_loops
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.feed import poller, reading, threads
from durable_agent.feed.events import Event
from durable_agent.feed.reading import Batch, Reader
from durable_agent.models import Run
from durable_agent.store import connections

T = TypeVar("T")

#: No event is given on the strength of an older check of access. A batch comes at least this often.
RECHECK_SECONDS = 10.0
_OUTAGE_SECONDS = 1.0


@async_unsafe("follow() would block the event loop. Use `async for event in afollow(run)`.")
def follow(run: Run, after: str | None, user: Any) -> Generator[Event, None, None]:
    follower = Follower(_id_of(run), after, reading.as_now(user))

    def each() -> Generator[Event, None, None]:
        with closing(follower.batches()) as batches:
            for batch in batches:
                yield from batch.events

    return each()


def afollow(run: Run, after: str | None, user: Any) -> AsyncGenerator[Event, None]:
    follower = Follower(_id_of(run), after, reading.as_now(user))

    async def each() -> AsyncGenerator[Event, None]:
        async with aclosing(follower.abatches()) as batches:
            async for batch in batches:
                for event in batch.events:
                    yield event

    return each()


class Follower:
    def __init__(self, run_id: UUID, after: str | None, get_user: Callable[[], Any]) -> None:
        self.reader = Reader(run_id, after, get_user)
        # A generator may be consumed after its caller has left a tenant's schema.
        self._read = event_loops.as_the_caller(self.reader.read)
        self._context = copy_context()
        self._is_placed = self._uses_callers_connection = False
        self._subscription = poller.Subscription(run_id, lambda: None)
        self._read_at = 0.0  # When it next reads for itself.
        self._checked_until = 0.0  # Until then, what the poller hands it may be passed on.
        self._is_over = False

    def read_now(self) -> Batch:
        """The next batch, without waiting for anything new."""
        self._place()
        batch = self._read() if self._uses_callers_connection else self._submit().result()
        return self._after_reading(batch)

    def batches(self) -> Generator[Batch, None, None]:
        """Some are empty, which gives a stream the chance to show that it is alive."""
        is_woken = threading.Event()
        self._subscription.wake = is_woken.set
        with closing(self):
            while not self._is_over:
                is_woken.clear()
                if batch := self._take_updates():
                    yield batch
                elif pause := self._listen():
                    is_woken.wait(pause)
                else:
                    try:
                        batch = self.read_now()
                    except connections.OUTAGES as error:
                        batch = self._after_failing(error)
                    yield batch
                    if self._uses_callers_connection and not batch.events:
                        self._end_unless_others_can_write()

    async def abatches(self) -> AsyncGenerator[Batch, None]:
        """`batches`, for async code."""
        is_woken = asyncio.Event()
        self._subscription.wake = partial(_wake, asyncio.get_running_loop(), is_woken)
        with closing(self):
            while not self._is_over:
                is_woken.clear()
                if batch := self._take_updates():
                    yield batch
                elif pause := self._listen():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(pause):
                            await is_woken.wait()
                else:
                    try:
                        batch = await self._aread_now()
                    except connections.OUTAGES as error:
                        batch = self._after_failing(error)
                    yield batch
                    if self._uses_callers_connection and not batch.events:
                        await event_loops.on_a_thread(self._end_unless_others_can_write)

    def close(self) -> None:
        self._is_over = True
        self._subscription.close()

    async def _aread_now(self) -> Batch:
        if not self._is_placed:
            await event_loops.on_a_thread(self._place)
        if self._uses_callers_connection:
            return await event_loops.on_a_thread(self.read_now)
        return self._after_reading(await asyncio.wrap_future(self._submit()))

    def _place(self) -> None:
        """On the thread of the caller's queries. In a test, the run may exist nowhere else."""
        if not self._is_placed:
            self._uses_callers_connection = connections.for_worker() is connections.CALLERS
            self._read, self._is_placed = event_loops.as_the_caller(self._read), True

    def _submit(self) -> Future[Batch]:
        return threads.submit(partial(self._context.run, self._read))

    def _after_reading(self, batch: Batch) -> Batch:
        head, self._read_at = self.reader.head, 0.0
        if head is None or not batch.is_last:
            return batch
        if head.status.ended:
            self.close()
        elif self._uses_callers_connection:
            self._read_at = 0.0 if batch.events else time.monotonic() + poller.TICK_SECONDS
        else:
            self._read_at = self._checked_until = time.monotonic() + RECHECK_SECONDS
            self._subscription.known = head
        return batch

    def _after_failing(self, error: Exception) -> Batch:
        """An outage is outlasted, unless the feed never began or the connection is not ours."""
        if self.reader.head is None or self._uses_callers_connection:
            raise error
        self._read_at = time.monotonic() + _OUTAGE_SECONDS
        return Batch([], is_last=False)

    def _listen(self) -> float:
        """Have the poller watch the run. Returns for how many seconds the follower may wait."""
        pause = max(self._read_at - time.monotonic(), 0.0)
        if pause and not self._uses_callers_connection:
            self._subscription.open()
        return pause

    def _take_updates(self) -> Batch | None:
        updates, events = self._subscription.updates, []
        while updates and time.monotonic() < self._checked_until:
            if (taken := self.reader.take(updates.popleft())) is None:
                self._read_at = self._checked_until = 0.0
                updates.clear()
            else:
                events += taken
        return Batch(events) if events else None

    def _end_unless_others_can_write(self) -> None:
        """There is nothing new on the caller's connection, and waiting there could be for ever."""
        if hooks.active.is_test:  # Only the test itself moves a run, and it is busy reading.
            self.close()
        elif db.connection().in_atomic_block:
            raise Unsupported(
                f"Following the run {self.reader.run_id} would wait inside a transaction, which "
                "may keep the run from going on. Follow it after the commit. In a test, use the "
                "`durable` fixture."
            )


def _id_of(run: Run) -> UUID:
    if not isinstance(run, Run):
        raise InvalidValue(
            f"Only a Run can be followed, not a {type(run).__name__}. Give what start() returns."
        )
    return run.pk


def _wake(loop: asyncio.AbstractEventLoop, is_woken: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The loop was closed with its follower still open.
        loop.call_soon_threadsafe(is_woken.set)
