"""Following a run until it ends: when a follower reads, on which thread, and how it waits.

A follower reads for itself at first, when the run's approvals change, and now and then to check
that its user still has access. All else comes from the process's poller.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from typing import Any
from uuid import UUID

from django.utils.asyncio import async_unsafe

from durable_agent import db, hooks
from durable_agent.celery import event_loops
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.feed import poller, reading, threads
from durable_agent.feed.events import Event
from durable_agent.feed.poller import Update
from durable_agent.feed.reading import Batch, Reader
from durable_agent.models import Run
from durable_agent.store import connections

#: Events are passed on only this long after access was last checked. A batch, perhaps empty, comes
#: at least this often.
RECHECK_SECONDS = 10.0
#: A follower that has nothing to give checks only this often, so that idle viewers cost little.
IDLE_RECHECK_SECONDS = 60.0
_OUTAGE_SECONDS = 1.0
_NOTHING = Batch([], is_caught_up=False)


@async_unsafe("follow() would block the event loop. Use `async for event in afollow(run)`.")
def follow(run: Run, after: str | None, user: Any) -> Iterator[Event]:
    follower = Follower(_id_of(run), after, reading.as_now(user))
    return (event for batch in follower.batches() for event in batch.events)


def afollow(run: Run, after: str | None, user: Any) -> AsyncIterator[Event]:
    follower = Follower(_id_of(run), after, reading.as_now(user))
    return (event async for batch in follower.abatches() for event in batch.events)


class Follower:
    """One viewer of one run's feed. It holds nothing between batches, so it needs no closing."""

    def __init__(self, run_id: UUID, after: str | None, get_user: Callable[[], Any]) -> None:
        self.reader = Reader(run_id, after, get_user)
        # A generator may be consumed after its caller has left a tenant's schema.
        self._read = event_loops.as_the_caller(self.reader.read)
        self._context = copy_context()
        self._is_placed = self._uses_callers_connection = self._is_over = False
        self._read_at = 0.0  # When it next reads for itself.
        self._checked_until = 0.0  # Until then, what the poller finds may be passed on.

    def read_now(self) -> Batch:
        """The next batch, without waiting for anything new."""
        self._place()
        if not self._uses_callers_connection:
            return self._after_reading(self._submit().result())
        has_begun, batch = self.reader.head is not None, self._read()
        if has_begun and not batch.events:
            self._end_unless_others_can_write()
        return self._after_reading(batch)

    def batches(self) -> Iterator[Batch]:
        """Yield batches until the run ends. Empty ones let a stream show that it is alive."""
        while not self._is_over:
            batch = _NOTHING
            if (pause := self._pause()) > 0:
                with self._next_update() as update, suppress(TimeoutError):
                    batch = self._take(update.result(pause))
            else:
                try:
                    batch = self.read_now()
                except connections.OUTAGES as error:
                    self._outlast(error)
            yield batch

    async def abatches(self) -> AsyncIterator[Batch]:
        """`batches`, for async code."""
        while not self._is_over:
            batch = _NOTHING
            if (pause := self._pause()) > 0:
                with self._next_update() as update, suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        batch = self._take(await asyncio.wrap_future(update))
            else:
                try:
                    batch = await self._aread_now()
                except connections.OUTAGES as error:
                    self._outlast(error)
            yield batch

    async def _aread_now(self) -> Batch:
        if not self._is_placed:
            await event_loops.on_a_thread(self._place)
        if self._uses_callers_connection:
            return await event_loops.on_a_thread(self.read_now)
        return self._after_reading(await asyncio.wrap_future(self._submit()))

    def _place(self) -> None:
        """Choose once between the reader threads and the caller's connection.

        Call it on the thread of the caller's queries. In a test, the run may exist only on that
        connection.
        """
        if not self._is_placed:
            self._uses_callers_connection = connections.for_worker() is connections.CALLERS
            self._read, self._is_placed = event_loops.as_the_caller(self._read), True

    def _submit(self) -> Future[Batch]:
        return threads.submit(partial(self._context.run, self._read))

    def _pause(self) -> float:
        return min(self._read_at - time.monotonic(), RECHECK_SECONDS)

    def _next_update(self) -> AbstractContextManager[Future[Update]]:
        """The poller's next update. It never comes if this follower must read for itself."""
        if self._checked_until and self.reader.head:
            return poller.next_update(self.reader.run_id, self.reader.head)
        return nullcontext(Future())

    def _take(self, update: Update) -> Batch:
        """The events in the poller's update. If it cannot be used, a read becomes due instead."""
        is_checked = time.monotonic() < self._checked_until
        if not is_checked or (events := self.reader.take(update)) is None:
            self._read_at = 0.0
            return _NOTHING
        self._is_over = self.reader.has_ended
        return Batch(events)

    def _after_reading(self, batch: Batch) -> Batch:
        """Set when to read next and how long the check of access lasts, and return the batch."""
        now, self._read_at, self._checked_until = time.monotonic(), 0.0, 0.0
        if not batch.is_caught_up:
            return batch
        if self.reader.has_ended:
            self._is_over = True
        elif not self._uses_callers_connection:
            is_idle = not self.reader.needs_to_look_for_itself
            self._read_at = now + (IDLE_RECHECK_SECONDS if is_idle else RECHECK_SECONDS)
            self._checked_until = now + RECHECK_SECONDS
        elif not batch.events:
            self._read_at = now + poller.TICK_SECONDS
        return batch

    def _outlast(self, error: Exception) -> None:
        """After a database error, read again soon.

        The error is raised instead if this was the first read, or was on the caller's connection.
        """
        if self.reader.head is None or self._uses_callers_connection:
            raise error
        self._read_at, self._checked_until = time.monotonic() + _OUTAGE_SECONDS, 0.0

    def _end_unless_others_can_write(self) -> None:
        """With nothing new on the caller's connection, stop or raise rather than wait for ever."""
        if hooks.active.is_test:  # Only the test itself moves a run, and it is busy reading.
            self._is_over = True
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
