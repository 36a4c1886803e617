"""What a decision wants written, and what must still be true for that."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum, auto
from typing import Any, NamedTuple
from uuid import UUID

from durable_agent.models import BudgetUsage, Channel, Operation, Run
from durable_agent.models.base import Table

LOCK_ORDER = (Channel, Run, Operation, BudgetUsage)


class FenceFailed(BaseException):
    """A decision cannot be committed as it was made. It is made again, under the run's lock."""


class Verb(IntEnum):
    INSERT = auto()
    INSERT_IF_MISSING = auto()
    UPSERT = auto()
    UPDATE = auto()


@dataclass(slots=True)
class Write:
    """Its values are read from `row` when it is applied, so later changes to that row count."""

    verb: Verb
    row: Table
    fields: tuple[str, ...] = ()  # Those that an update sets.


class Fence(NamedTuple):
    """A row that must still have these values. It stays locked until the commit."""

    model: type[Table]
    pk: Any
    expected: dict[str, Any]
    is_shared: bool  # The commit only read it, so other commits may lock it at the same time.


class BudgetUse(NamedTuple):
    """What a decision did with a budget that runs share, in place of a fence. See `budgets`."""

    budget_id: UUID
    use: Callable[[BudgetUsage], object]
    result: object


class Changes:
    """The writes and fences of one commit. However often a row is changed, it is written once."""

    def __init__(self) -> None:
        self.writes: dict[object, Write] = {}
        self._fences: dict[object, Fence] = {}
        #: The database's clock must read between these two when the commit is made.
        self.not_before: datetime | None = None
        self.not_after: datetime | None = None
        self.budget_uses: list[BudgetUse] = []

    def size(self) -> int:
        return len(self.writes) + len(self._fences)

    def add(self, row: Table, verb: Verb = Verb.INSERT) -> None:
        self.writes[row.identity()] = Write(verb, row)

    def update(self, row: Table, fields: Iterable[str]) -> None:
        if (earlier := self.writes.get(key := row.identity())) is None:
            self.writes[key] = Write(Verb.UPDATE, row, tuple(fields))
        elif earlier.verb is Verb.UPDATE:
            earlier.fields = tuple(dict.fromkeys([*earlier.fields, *fields]))

    def fence(self, row: Table, fields: Iterable[str], *, is_shared: bool = False) -> None:
        """Commit only if these fields still have the values that the row had when it was read."""
        if (key := row.identity()) not in self._fences:
            expected = {name: getattr(row, name) for name in fields}
            self._fences[key] = Fence(type(row), row.pk, expected, is_shared)

    def expire_at(self, moment: datetime) -> None:
        self.not_after = min(moment, self.not_after or moment)

    @property
    def fences(self) -> list[Fence]:
        return sorted(self._fences.values(), key=lambda fence: LOCK_ORDER.index(fence.model))
