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
        vars(run).update(moments)
        if run.started_by_id is not None:  # The user's key may be of any type.
            key = Run._meta.get_field("started_by").get_db_prep_save(run.started_by_id, connection)
            values = postgres.values_of(Run.unsaved(**{**run.columns(), "started_by_id": key}))
        else:
            values = postgres.values_of(run)
        sql = _sql(tuple(moments), backlog)
        [(is_behind, _)] = postgres.execute(connection, sql, [postgres.as_json(values)])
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
def _sql(moments: tuple[str, ...], backlog: int) -> str:
    values = {
        f'"{field.column}"': f"{db.POSTGRESQL_CLOCK} + (v->>{place})::float8 * INTERVAL '1 second'"
        if field.attname in moments
        else postgres.value_sql(field, place)
        for place, field in enumerate(Run.written_fields())
    }
    table = Run._meta.db_table
    ahead = f"""SELECT 1 FROM {table} WHERE state = '{RunState.QUEUED}' AND lane = new.lane
        AND rank <= new.rank ORDER BY {", ".join(claims.ORDER)} OFFSET {backlog - 1} LIMIT 1"""
    return f"""INSERT INTO {table} AS new ({", ".join(values)})
        SELECT {", ".join(values.values())} FROM (SELECT %s::jsonb OFFSET 0) AS given(v)
        RETURNING ({ahead}) IS NOT NULL, {db.COMMIT_DURABLY}"""
