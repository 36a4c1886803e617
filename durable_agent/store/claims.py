"""Claiming a queued run, which also loads what its first decisions need."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast
from uuid import UUID, uuid4

from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.db.models.lookups import IsNull

from durable_agent import conf, db
from durable_agent.models import BudgetUsage, Channel, Receipt, Run, Step
from durable_agent.models.querysets import OUTCOME_COLUMNS
from durable_agent.rules.states import RunState
from durable_agent.store import batches, clock, connections, holders, pauses, postgres
from durable_agent.store.clock import Clock
from durable_agent.store.connections import CALLERS, Database, Pool
from durable_agent.store.leases import Lease, lease_until
from durable_agent.store.loaded import LoadedRun

log = logging.getLogger(__name__)

ORDER = ("rank", "created_at")

# A worker that holds no run has nothing to lose in an outage, and may have other work or be asked
# to stop. So it soon drops its wake-up, which a sweeper repeats once the database is back.
_OUTAGE_SECONDS = 5.0

Which = tuple[tuple[str, object], ...]  # Each is a column, and the value that it must have.


def claim(*, run_id: UUID | None = None, lane: str | None = None) -> Lease | None:
    """Take the first queued run, by priority and then age, that nobody else is taking."""
    which = tuple((name, value) for name, value in [("id", run_id), ("lane", lane)] if value)
    database = connections.for_worker()
    if database.takes_statements:
        try:
            send = partial(_claim_in_one_statement, which, database)
            return batches.share(cast(Pool, database), which, None, send)
        except connections.OUTAGES:
            pass
    take = partial(_claim_in_a_transaction, which, database)
    if lane is None:
        return database.run(take)
    try:
        return database.run(take, within=_OUTAGE_SECONDS)
    except connections.OUTAGES as error:
        log.warning("The database %s, so no run was taken.", connections.describe(error))
        return None


def unclaimed(row: Run) -> Lease:
    """A lease that holds nothing, for reading a run as a worker would. It cannot write."""
    reading = Clock.read(lambda: Run.objects.values_list(db.Now(), flat=True).get(pk=row.pk))
    row.now = reading.reading
    return Lease(LoadedRun(row), uuid4(), CALLERS, reading)


def _claimed_columns() -> dict[str, Any]:
    return {
        "state": RunState.RUNNING,
        "lease_token": uuid4(),
        "holder": holders.this_process(),
        "due_at": None,
        "reminders": 0,
    }


def _with_what_rules_need(runs: QuerySet[Run]) -> QuerySet[Run]:
    """Annotate what the first decisions ask, so that most runs need no further query."""
    run = OuterRef("pk")
    chain = Receipt.objects.filter(run=run).order_by("-sequence")
    budget_id = Coalesce(OuterRef("shared_budget_id"), run)
    return runs.defer(*OUTCOME_COLUMNS).annotate(
        has_steps=_exists(Step.objects.filter(run=run)),
        has_unfinished_children=_exists(Run.objects.unfinished().filter(parent=run)),
        has_budget=_exists(BudgetUsage.objects.filter(pk=budget_id)),
        has_pauses=_exists(Channel.objects.exclude(paused_at=None)),
        pause_revision=Subquery(Channel.objects.filter(pk=pauses.SWITCH).values("revision")),
        last_sequence=Subquery(chain.values("sequence")[:1]),
        last_hash=Subquery(chain.values("hash")[:1]),
    )


def _exists(rows: QuerySet[Any]) -> IsNull:
    """As `Exists`, for which PostgreSQL may hash a small table and keep that plan as it grows."""
    return IsNull(Subquery(rows.order_by().values("pk")[:1]), False)


def _lease(row: Any, database: Database, reading: Clock, *, has_followers: bool) -> Lease:
    row.now = reading.reading
    lease = Lease(run := LoadedRun(row), row.lease_token, database, reading)
    lease.has_steps, lease.has_followers = row.has_steps, has_followers
    run.has_loaded_open_operations = not row.has_steps
    run.has_unfinished_children = row.has_unfinished_children
    run.last_receipt = row.last_sequence or 0, row.last_hash
    if not (row.has_budget or row.shared_budget_id):
        run.assume_budget(None)
    if not row.has_pauses and row.pause_revision is not None:
        run.known_pauses = pauses.none_at(row.pause_revision)
    return lease


def _claim_in_a_transaction(which: Which, database: Database) -> Lease | None:
    queued = Run.objects.filter(*which, state=RunState.QUEUED)
    with db.transaction():
        asked_at = clock.monotonic()
        if (first := queued.locked(skip_locked=True).order_by(*ORDER).first()) is None:
            return None
        reading = Clock(first.now, asked_at, clock.monotonic())
        row = Run.objects.filter(pk=first.pk)
        row.update(**_claimed_columns(), lease_until=lease_until(first.now))
        claimed = _with_what_rules_need(row).get()
        return _lease(claimed, database, reading, has_followers=queued.exists())


def _claim_in_one_statement(
    which: Which, database: Database, connection: Any, wanted: list[None]
) -> list[Lease | None]:
    """A lease for each thread that wants one, for as long as there are runs."""
    changed, values = _claimed_columns(), [value for _, value in which]
    sql, as_row = _claim_sql(connection.alias, tuple(changed), tuple(dict(which)), len(wanted))
    params = [*changed.values(), conf.LEASE_SECONDS(), *values, *values]
    asked_at = clock.monotonic()
    found = postgres.execute(connection, sql, params)
    answered_at = clock.monotonic()
    leases: list[Lease | None] = [
        _lease(as_row(row), database, Clock(now, asked_at, answered_at), has_followers=has_more)
        for *row, now, has_more in found
    ]
    return leases + [None] * (len(wanted) - len(leases))


@cache
def _claim_sql(
    alias: str, changed: tuple[str, ...], which: tuple[str, ...], most: int
) -> tuple[str, Callable[[list[Any]], Run]]:
    """The statement, and a function that makes a run of a row that it returns.

    A statement sees the database as it was when it began. So it takes runs by `ctid`, the address
    of one version of a row, and leaves out a run that has changed since: what it loads about that
    run's steps and receipts could be out of date.
    """
    table, query = Run._meta.db_table, _with_what_rules_need(Run.objects.all()).query
    fields = [f for f in Run._meta.concrete_fields if f.name not in query.deferred_loading[0]]
    compose = db.connection().ops.compose_sql  # type: ignore[attr-defined]
    compiler = query.get_compiler(alias)
    loaded = [f'"{field.column}"' for field in fields]
    loaded += [compose(*compiler.compile(one)) for one in query.annotations.values()]
    tests = " AND ".join([f"state = '{RunState.QUEUED}'", *(f"{name} = %s" for name in which)])
    queued = f"SELECT ctid FROM {table} WHERE {tests} ORDER BY {', '.join(ORDER)}"
    sql = f"""UPDATE {table} SET {", ".join(f"{name} = %s" for name in changed)},
            lease_until = {db.POSTGRESQL_CLOCK} + %s * INTERVAL '1 second'
        WHERE ctid = ANY(ARRAY({queued} LIMIT {most} FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING {", ".join(loaded)}, {db.POSTGRESQL_CLOCK},
            ({queued} OFFSET {most} LIMIT 1) IS NOT NULL"""
    names = [*(field.attname for field in fields), *query.annotations]
    readers = [(f.attname, f.from_db_value) for f in fields if hasattr(f, "from_db_value")]

    def as_row(values: list[Any]) -> Run:
        columns = dict(zip(names, values, strict=True))
        for name, read in readers:
            columns[name] = read(columns[name], None, None)
        return Run.unsaved(**columns)

    return sql, as_row
