"""Narrowing rows by a condition on their run or their operation, as PostgreSQL plans it best.

Every condition on a row's run goes into one EXISTS, so that the indexes of runs can be combined.
"""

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


def bound(query: Query, onwards: str, run_id: UUID) -> None:
    """Repeat a page's bound in each EXISTS, or PostgreSQL walks that from its start."""
    conditions: list[Any] = query.where.children
    for place, condition in enumerate(conditions):
        inner = getattr(condition, "lhs", None)
        if isinstance(inner, Exists) and (column := _RUN_COLUMNS.get(inner.query.model)):
            conditions[place] = bounded = copy(condition)  # The query's clones share it.
            bounded.lhs = inner.copy()
            bounded.lhs.query.add_q(Q((f"{column}__{onwards}", run_id)))
