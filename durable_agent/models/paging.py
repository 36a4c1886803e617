"""Reading a large queryset a batch at a time, in the order of its primary key.

`QuerySet.iterator()` will not do: on MySQL it holds every row in memory, and on PostgreSQL it needs
a cursor that PgBouncer drops.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

from django.db.models import QuerySet

T = TypeVar("T")


def batches(
    rows: QuerySet[Any, T], size: int, pk_of: Callable[[T], Any] = attrgetter("pk")
) -> Iterator[list[T]]:
    """Yield lists of up to `size` rows. For a `values_list()`, `pk_of` gives a row's primary key.

    Each batch is a new query for the rows after the last one yielded. So the caller may change or
    delete rows as it goes, and none is skipped or repeated, as it could be with an offset.
    """
    rest = ordered = rows.order_by("pk")
    while batch := list(rest[:size]):
        # Before the caller gets the batch, since `Model.delete()` clears an instance's `pk`.
        rest = ordered.filter(pk__gt=pk_of(batch[-1]))
        yield batch


def pk_batches(rows: QuerySet[Any], size: int) -> Iterator[list[Any]]:
    """Like `batches`, but yield only the primary keys."""
    return batches(rows.values_list("pk", flat=True), size, pk_of=lambda pk: pk)


def each(rows: QuerySet[Any, T], size: int) -> Iterator[T]:
    """Like `batches`, but yield the model instances one at a time."""
    for batch in batches(rows, size):
        yield from batch
