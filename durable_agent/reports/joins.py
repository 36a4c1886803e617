"""Narrowing rows by a condition on their run or their operation, as PostgreSQL plans it best.

Every condition on a row's run goes into one EXISTS, so that the indexes of runs can be combined.
"""

from collections.abc import Sequence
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


def among(rows: Rows, sources: Sequence[Rows]) -> Rows:
    """The rows whose id any of these queries gives. If those are few, they are fetched first.

    Conditions joined by OR would make the database test every row of the table.
    """
    first, *rest = (one.order_by() for one in sources)
    ids = first.union(*rest, all=True) if rest else first
    few = [pk for one in ids[: _FEW + 1] for pk in one.values()]
    return rows.filter(pk__in=few if len(few) <= _FEW else ids)


def ids_of_runs(model: Any, found: Rows, run: str = "run") -> Rows:
    """For `among`: the rows of the runs that `found` leads to."""
    runs = found.order_by().values(run)
    return runs if model is Run else model.objects.filter(run__in=runs).values("pk")


def ids_of_calls(model: Any, found: Rows, call: str = "operation_id", run: str = "run") -> Rows:
    """The same for operations. Of their runs' other rows, none is taken."""
    if model is Run:
        return ids_of_runs(Run, found, run)
    calls = found.order_by().values(call)
    if model is Operation:
        return calls
    rows: Rows = model.objects.filter(operation__in=calls).values("pk")
    return rows


def ids_by_identifier(model: Any, identifiers: Rows) -> list[Rows]:
    """A run's own identifiers lead to all its rows, and a call's recipients to that call's."""
    if model is Run:
        return [ids_of_runs(Run, identifiers)]
    of_runs, of_calls = (identifiers.filter(operation_id__isnull=one) for one in (True, False))
    return [ids_of_runs(model, of_runs), ids_of_calls(model, of_calls)]


def bound(query: Query, onwards: str, run_id: UUID) -> None:
    """Repeat a page's bound in each EXISTS, or PostgreSQL walks that from its start."""
    conditions: list[Any] = query.where.children
    for place, condition in enumerate(conditions):
        inner = getattr(condition, "lhs", None)
        if isinstance(inner, Exists) and (column := _RUN_COLUMNS.get(inner.query.model)):
            conditions[place] = bounded = copy(condition)  # The query's clones share it.
            bounded.lhs = inner.copy()
            bounded.lhs.query.add_q(Q((f"{column}__{onwards}", run_id)))
