"""Threads that want the same statement at the same moment share one round trip.

The first to come sends it, on its own thread. Those that come while it waits for a connection join
it. So a lone run never waits, and a busy process sends fewer and larger statements.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from django.db import OperationalError

from durable_agent.store.connections import Pool

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_ITEMS = 200
MAX_BYTES = 4_000_000


class _Batch(Generic[Item, Result]):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.size = 0
        self.results: Sequence[Result] | None = None
        self.unanswered = threading.Lock()  # Several times cheaper than an `Event`.
        self.unanswered.acquire()


_open: dict[Hashable, _Batch[Any, Any]] = {}
_guard = threading.Lock()


def share(
    pool: Pool,
    kind: Hashable,
    item: Item,
    send: Callable[[Any, list[Item]], Sequence[Result]],
    size: int = 0,
) -> Result:
    """The result for `item`. `send` takes a connection and items of one kind, and answers each."""
    key = pool, kind
    with _guard:
        batch = _open.get(key)
        if batch is None or len(batch.items) == MAX_ITEMS or batch.size + size > MAX_BYTES:
            batch = _open[key] = _Batch()
        place = len(batch.items)
        batch.items.append(item)
        batch.size += size
    if place == 0:
        try:
            with pool.for_statements, pool.borrowed() as connection:
                _close(key, batch)
                batch.results = send(connection, batch.items)
        finally:
            _close(key, batch)
            batch.unanswered.release()
    else:
        with batch.unanswered:
            pass
    if batch.results is None:
        raise OperationalError("A statement that was shared with other runs failed.")
    result: Result = batch.results[place]
    return result


def _close(key: Hashable, batch: _Batch[Any, Any]) -> None:
    with _guard:
        if _open.get(key) is batch:
            del _open[key]
