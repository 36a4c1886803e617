"""Inserting a new run, in the transaction of whoever starts it."""

from collections.abc import Mapping
from functools import cache
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from django.db import DatabaseError

from durable_agent import db, failover
from durable_agent.models import Run
from durable_agent.rules.states import RunState
from durable_agent.store import claims, connections, postgres

PREPARE_AT, PREPARE_EVERY = 3, 1_000  # Counts of the starts on one connection.
_NO_SUCH_STATEMENT = "26000"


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
        # By the end of a transaction, the backlog may be gone.
        sql = _sql(tuple(moments), backlog if connection.get_autocommit() else None)
        [(is_in_a_backlog, _)] = _execute(connection, sql, params)
        run._state.adding, run._state.db = False, connection.alias
    else:
        vars(run).update({name: db.after(at) for name, at in moments.items() if at is not None})
        run.save(force_insert=True, using=connection.alias)
    for name, seconds in moments.items():
        if seconds is not None:
            del vars(run)[name]  # Django then loads the real value when it is asked for.
    return is_in_a_backlog


def _execute(connection: Any, sql: str, params: list[Any]) -> list[Any]:
    """Planning is two thirds of the insert's cost, so a connection that often starts runs keeps it.

    That is not done in a transaction, which the error for a forgotten statement would abort.
    """
    if connection.get_autocommit():
        known = _statements.setdefault(connection.connection, {})
        statement = known.setdefault(sql, _Statement())
        try:
            if statement.is_prepared(connection, sql):
                call = f"EXECUTE {statement.name}({', '.join(['%s'] * len(params))})"
                return _fetch(connection, connection.ops.compose_sql(call, params))
        except DatabaseError as error:
            if failover.code_of(error) != _NO_SUCH_STATEMENT:
                raise
            known.clear()  # The site has discarded it, or Django has reconnected.
    return _fetch(connection, sql, params)


class _Statement:
    """The insert, on one of the site's connections."""

    def __init__(self) -> None:
        self.starts = 0
        self.name: str | None = None

    def is_prepared(self, connection: Any, sql: str) -> bool:
        """Prepare it anew at times, or a plan made for a small table would read all of it later."""
        self.starts += 1
        if self.starts % PREPARE_EVERY == PREPARE_AT and connections.is_direct(connection):
            with connection.cursor() as cursor:
                if old := self.name:
                    self.name = None
                    cursor.execute(f"DEALLOCATE {old}")
                name = f"durable_start_{uuid4().hex}"
                cursor.execute(f"PREPARE {name} AS {postgres.numbered_sql(sql)}")
                self.name = name
        return self.name is not None


_statements: WeakKeyDictionary[Any, dict[str, _Statement]] = WeakKeyDictionary()


def _fetch(connection: Any, sql: str, params: list[Any] | None = None) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


@cache
def _columns() -> list[str]:
    return [str(field.column) for field in Run.written_fields()]


@cache
def _sql(moments: tuple[str, ...], backlog: int | None) -> str:
    table, given = Run._meta.db_table, [f'"{name}"' for name in _columns() if name not in moments]
    times = [f"{db.POSTGRESQL_CLOCK} + make_interval(secs => %s)" for _ in moments]
    ahead = "NULL"
    if backlog:
        ahead = f"""SELECT 1 FROM {table} WHERE state = '{RunState.QUEUED}' AND lane = new.lane AND
            rank <= new.rank ORDER BY {", ".join(claims.ORDER)} OFFSET {backlog - 1} LIMIT 1"""
    return f"""INSERT INTO {table} AS new ({", ".join([*moments, *given])})
        SELECT {", ".join([*times, *given])} FROM json_populate_record(NULL::{table}, %s)
        RETURNING ({ahead}) IS NOT NULL, {db.COMMIT_DURABLY}"""
