"""Inserting a new run, in the transaction of whoever starts it."""

from collections.abc import Mapping
from functools import cache

from durable_agent import db
from durable_agent.models import Run
from durable_agent.rules.states import RunState
from durable_agent.store import claims, postgres


def insert(run: Run, moments: Mapping[str, float | None], backlog: int) -> bool:
    """`moments` are the run's times, in seconds from the database's now.

    Returns True if it is sure that `backlog` queued runs stand before this one in its lane.
    """
    connection, is_in_a_backlog = db.connection(), False
    if connection.vendor == "postgresql":
        values = dict(zip(_columns(), postgres.values_of(run), strict=True))
        if run.started_by_id is not None:  # The user's key may be of any type.
            field = Run._meta.get_field("started_by")
            values[field.column] = field.get_db_prep_save(run.started_by_id, connection)
        params = [*moments.values(), postgres.as_json(values)]
        [(is_behind, _)] = postgres.execute(connection, _sql(tuple(moments), backlog), params)
        # By the end of a transaction, the backlog may be gone.
        is_in_a_backlog = is_behind and connection.autocommit
        run._state.adding, run._state.db = False, connection.alias
    else:
        vars(run).update({name: db.after(at) for name, at in moments.items() if at is not None})
        run.save(force_insert=True, using=connection.alias)
    for name, seconds in moments.items():
        if seconds is not None:
            del vars(run)[name]  # Django then loads the real value when it is asked for.
    return is_in_a_backlog


@cache
def _columns() -> list[str]:
    return [str(field.column) for field in Run.written_fields()]


@cache
def _sql(moments: tuple[str, ...], backlog: int) -> str:
    """Nothing stays prepared on the starter's connection, so this is quick to parse and to plan."""
    table, given = Run._meta.db_table, [f'"{name}"' for name in _columns() if name not in moments]
    times = [f"{db.POSTGRESQL_CLOCK} + make_interval(secs => %s)" for _ in moments]
    ahead = f"""SELECT 1 FROM {table} WHERE state = '{RunState.QUEUED}' AND lane = new.lane
        AND rank <= new.rank ORDER BY {", ".join(claims.ORDER)} OFFSET {backlog - 1} LIMIT 1"""
    return f"""INSERT INTO {table} AS new ({", ".join([*moments, *given])})
        SELECT {", ".join([*times, *given])} FROM json_populate_record(NULL::{table}, %s)
        RETURNING ({ahead}) IS NOT NULL, {db.COMMIT_DURABLY}"""
