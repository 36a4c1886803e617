"""One page of a QuerySet, as a list that may be sorted again, with the size of the whole."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.core.paginator import Paginator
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
    paginator: Paginator[Any] = Paginator(rows, size)
    found = paginator.get_page(max(page, 1))
    return Window(list(found), paginator.count, found.number, paginator.num_pages)


def first(*conditions: Q) -> Case:
    """For `order_by`: the rows that meet each condition in turn, then the rest."""
    ranks = (When(condition, then=rank) for rank, condition in enumerate(conditions))
    return Case(*ranks, default=len(conditions))
