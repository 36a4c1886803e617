"""Narrowing rows by a condition on their run or their operation, as PostgreSQL plans it best.

Every condition on a row's run goes into one EXISTS, so that the indexes of runs can be combined.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull
from django.db.models.sql import Query

from durable_agent.models import Approval, Operation, Run
from durable_agent.models.visibility import OfRun

Rows = QuerySet[Any]

_RUN_COLUMNS: dict[Any, str] = {Run: "pk", Operation: "run_id"}
_FEW = 200


def by_run(rows: Rows, condition: Q) -> Rows:
    """The rows whose run meets the condition. Runs themselves are filtered directly."""
    if rows.model is Run or not condition:
        return rows.filter(condition)
    rows = rows.all()
    conditions: list[Any] = rows.query.where.children
    for place, earlier in enumerate(conditions):
        if isinstance(getattr(earlier, "lhs", None), OfRun):
            condition &= conditions.pop(place).lhs.condition
            break
    return rows.filter(OfRun(condition))


def by_operation(rows: Rows, condition: Q) -> Rows:
    """The rows whose operation meets the condition, or the runs that have such an operation."""
    if rows.model is Operation:
        return rows.filter(condition)
    calls = Operation.objects.filter(condition)
    if rows.model is Run:
        return rows.filter(Exists(calls.filter(run=OuterRef("pk"))))
    own = calls.filter(pk=OuterRef("operation_id"))
    if rows.model is Approval:
        return rows.filter(Exists(own))
    # Joined by the run, since that is the order of the list and of the operations' indexes.
    of_its_run = Exists(calls.filter(run=OuterRef("run_id")))
    return rows.filter(of_its_run, IsNull(Subquery(own.values("pk")), False))


def any_of(rows: Rows, conditions: Sequence[Q]) -> Rows:
    """The rows that meet any of these conditions, each of which an index serves.

    Joined by OR, they would make the database test every row of the table. So the ids are fetched
    first, if they are few. One condition that many rows meet is left to the database, which then
    stops at a full page. That is why the functions below give no condition that nothing meets.
    """
    if not conditions:
        return rows.none()
    first, *rest = (rows.model.objects.filter(one).order_by().values("pk") for one in conditions)
    ids = first.union(*rest, all=True).order_by() if rest else first
    if len(few := [one["pk"] for one in ids[: _FEW + 1]]) <= _FEW:
        return rows.filter(pk__in=few)
    return rows.filter(pk__in=ids) if rest else rows.filter(*conditions)


def of_runs(model: Any, found: Rows, run: str = "run") -> Iterator[Q]:
    """Yield the condition that a row belongs to a run in `found`, unless `found` is empty."""
    if found.exists():
        yield Q(("pk__in" if model is Run else "run__in", found.order_by().values(run)))


def of_calls(model: Any, found: Rows, call: str = "operation_id", run: str = "run") -> Iterator[Q]:
    """As `of_runs`, for the operations in `found`. Other rows of their runs do not match."""
    if model is Run:
        yield from of_runs(Run, found, run)
    elif found.exists():
        yield Q(
            ("pk__in" if model is Operation else "operation__in", found.order_by().values(call))
        )


def of_identifiers(model: Any, identifiers: Rows) -> list[Q]:
    """A run's own identifiers lead to all its rows, and a call's recipients to that call's."""
    if model is Run:
        return [*of_runs(Run, identifiers)]
    conditions = [*of_runs(model, identifiers.filter(operation_id=None))]
    if identifiers.exclude(operation_id=None).exists():
        # Joined by the run too, since that is the order of the list and of the identifiers' index.
        call = OuterRef("pk" if model is Operation else "operation_id")
        conditions.append(Q(Exists(identifiers.filter(run=OuterRef("run_id"), operation_id=call))))
    return conditions


def bound(query: Query, onwards: str, run_id: UUID) -> None:
    """Repeat a page's bound in each EXISTS, or PostgreSQL walks that from its start."""
    conditions: list[Any] = query.where.children
    for place, condition in enumerate(conditions):
        inner = getattr(condition, "lhs", None)
        if isinstance(inner, Exists) and (column := _RUN_COLUMNS.get(inner.query.model)):
            conditions[place] = bounded = copy(condition)  # The query's clones share it.
            bounded.lhs = inner.copy()
            bounded.lhs.query.add_q(Q((f"{column}__{onwards}", run_id)))
