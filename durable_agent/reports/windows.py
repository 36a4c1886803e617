"""A bounded part of many rows, which knows how much it leaves out."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.db.models import Case, Q, QuerySet, When

T = TypeVar("T")


@dataclass(frozen=True)
class Window(Generic[T]):
    rows: list[T]
    total: int
    page: int
    pages: int

    @property
    def is_cut(self) -> bool:
        return self.pages > 1


def window(rows: QuerySet[Any, T], size: int, page: int = 1) -> Window[T]:
    """A page that does not exist gives the nearest one."""
    total = rows.count()
    pages = max(1, -(-total // size))
    page = min(max(page, 1), pages)
    return Window(list(rows[(page - 1) * size : page * size]), total, page, pages)


def first(*conditions: Q) -> Case:
    """For `order_by`: the rows that meet each condition in turn, then the rest."""
    ranks = (When(condition, then=rank) for rank, condition in enumerate(conditions))
    return Case(*ranks, default=len(conditions))
