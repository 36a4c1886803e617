"""Committing a list of writes under fences, on any database."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from durable_agent import db
from durable_agent.models import Run
from durable_agent.models.base import Table
from durable_agent.store import budgets, postgres
from durable_agent.store.changes import Changes, Fence, FenceFailed, Verb, Write
from durable_agent.store.clock import Clock
from durable_agent.store.connections import Database


def commit(changes: Changes, database: Database) -> Clock:
    """Write everything and return the database's clock, or write nothing and raise `FenceFailed`.

    After an error of the connection, nobody knows which of the two happened. `Lease` finds out.
    """
    is_one_statement = database.takes_statements and postgres.fits(changes)
    if is_one_statement and not changes.budget_uses:
        return postgres.commit(changes, database)
    with database.connected(), db.transaction():
        clock = postgres.commit(changes, None) if is_one_statement else _check_and_apply(changes)
        if changes.budget_uses:
            budgets.repeat(changes.budget_uses)
    return clock


def _check_and_apply(changes: Changes) -> Clock:
    check(changes.fences)
    clock = Clock.read(_now)
    earliest, latest = changes.not_before, changes.not_after
    if (earliest and clock.reading < earliest) or (latest and clock.reading > latest):
        raise FenceFailed
    apply(changes.writes.values())
    return clock


def check(fences: Sequence[Fence]) -> None:
    """Lock their rows, in order, or raise `FenceFailed`. Fences of one kind share a query."""
    no_key = db.connection().features.has_select_for_no_key_update
    for (model, names), alike in groupby(fences, lambda one: (one.model, tuple(one.expected))):
        for batch in db.chunks(list(alike)):
            expected = {(one.pk, *one.expected.values()) for one in batch}
            rows = model.objects.filter(pk__in=[one.pk for one in batch]).order_by("pk")
            if set(rows.select_for_update(no_key=no_key).values_list("pk", *names)) != expected:
                raise FenceFailed


def apply(writes: Iterable[Write]) -> None:
    """In the open transaction. Rows that get the same change, or are new, share one statement."""
    updates: dict[tuple[type[Table], str], list[Write]] = defaultdict(list)
    inserts: dict[tuple[type[Table], Verb], list[Table]] = defaultdict(list)
    upserts = []
    for write in writes:
        if write.verb is Verb.UPDATE:
            updates[type(write.row), repr(_values(write.row, write.fields))].append(write)
        elif write.verb is Verb.UPSERT:
            upserts.append(write.row)
        else:
            inserts[type(write.row), write.verb].append(write.row)
    # Updates come first, as one may free a unique key. Upserts may refer to the inserted rows.
    for alike in updates.values():
        _update([write.row for write in alike], alike[0].fields)
    for (_, verb), rows in inserts.items():
        insert(rows, if_missing=verb is Verb.INSERT_IF_MISSING)
    for row in upserts:
        if not _update([row], [field.attname for field in row.written_fields()]):
            insert([row])


def insert(rows: Sequence[Table], *, if_missing: bool = False) -> None:
    """Rows of one table. A single row is given its automatic id."""
    if len(rows) == 1 and not if_missing:
        rows[0].save(force_insert=True, using=db.connection().alias)
        return
    for batch in db.by_size(rows, lambda row: len(vars(row).get("plan_json", ""))):
        if db.is_postgresql() and not if_missing:
            postgres.insert(batch)
        else:
            type(rows[0]).objects.bulk_create(batch, ignore_conflicts=if_missing)


def _update(rows: Sequence[Table], fields: Sequence[str]) -> int:
    table, key, values = type(rows[0]).objects, rows[0].KEY, _values(rows[0], fields)
    if len(rows) == 1 or key != ("pk",):
        return sum(table.filter(**_values(row, key)).update(**values) for row in rows)
    batches = db.chunks([row.pk for row in rows])
    return sum(table.filter(pk__in=ids).update(**values) for ids in batches)


def _values(row: Table, fields: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(row, name) for name in fields}


def _now() -> datetime:
    now: datetime = Run.objects.values_list(db.Now(), flat=True)[0]
    return now
