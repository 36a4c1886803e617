"""SQL that is planned once for each connection, and sent straight through libpq.

Nothing depends on that. Inside a transaction, under a query log or a wrapper, with another driver
or a backend that has cursors of its own, under gevent, or behind a pooler that forgets prepared
statements, the same SQL goes through Django.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper
from kombu.utils.compat import detect_environment

from durable_agent.evidence.hashes import sha256
from durable_agent.store import db

Values: TypeAlias = Mapping[str, object]  # Each is sent as its `str`, or as NULL.
Row: TypeAlias = list[Any]  # Text, or None.

# A plan made for a small table reads all of it, and PostgreSQL keeps that until the next ANALYZE.
REPLAN_SECONDS = 2.0

# This app's own `execute_wrapper`s, which look only at users' queries and need not see these.
OWN_WRAPPERS: list[object] = []

_PARAMETER = re.compile(r"%\((\w+)\)s")
_NOT_OUR_SESSION = (b"26000", b"42P05")  # No such prepared statement, or one already.
_COMMAND_OK, _TUPLES_OK, _SQLSTATE = 1, 2, ord("C")


class Statement:
    """Its parameters are `%(name)s`, each with a cast, and all that it returns is text."""

    def __init__(self, sql: str) -> None:
        self.sql = sql
        self.parameters = list(dict.fromkeys(_PARAMETER.findall(sql)))
        # Named by its text, so that no session, whoever made it, holds another under this name.
        self.name = f"durable_{sha256(sql)[:24]}".encode()

    def numbered(self) -> bytes:
        sql = _PARAMETER.sub(lambda found: f"${self.parameters.index(found[1]) + 1}", self.sql)
        return sql.encode()


class Session:
    """One of psycopg's connections, and what is prepared on it."""

    def __init__(self, raw: Any) -> None:
        from psycopg.pq import Escaping

        self.pgconn, self.quote = raw.pgconn, Escaping(raw.pgconn).escape_literal
        self.prepared: set[Statement] = set()
        self.is_ours = True  # Until it shows that a pooler stands between.
        self.planned_at = time.monotonic()

    def run(self, values: Values, statements: tuple[Statement, ...]) -> Row | None:
        """None if it failed. Django's cursor then tries, and raises what it would have raised."""
        calls = [(statement.name, _texts(values, statement)) for statement in statements]
        if any("\0" in "".join(filter(None, texts)) for _, texts in calls):
            return None  # libpq would cut it off there.
        for statement in statements:
            if statement not in self.prepared:
                # Not by SQL's PREPARE: a PgBouncer that tracks names drops a client for a new one.
                if self._read(self.pgconn.prepare(statement.name, statement.numbered())) is None:
                    return None
                self.prepared.add(statement)
        commands = [db.READ_COMMITTED.encode()]
        if time.monotonic() - self.planned_at >= REPLAN_SECONDS:
            commands.append(b"DISCARD PLANS")
            self.planned_at = time.monotonic()
        elif len(calls) == 1:
            [(name, texts)] = calls
            given = [None if text is None else text.encode() for text in texts]
            return self._read(self.pgconn.exec_prepared(name, given))
        # Several commands share a round trip and a transaction only as one text.
        for name, texts in calls:
            quoted = [b"NULL" if text is None else self.quote(text.encode()) for text in texts]
            commands.append(b"EXECUTE %b(%b)" % (name, b",".join(quoted)))
        return self._send(b";".join(commands))

    def _send(self, commands: bytes) -> Row | None:
        return self._read(self.pgconn.exec_(commands))

    def _read(self, result: Any) -> Row | None:
        if result.status not in (_COMMAND_OK, _TUPLES_OK):
            self.is_ours = result.error_field(_SQLSTATE) not in _NOT_OUR_SESSION
            return None
        cells = [result.get_value(0, i) for i in range(result.nfields if result.ntuples else 0)]
        return [cell if cell is None else cell.decode() for cell in cells]


_sessions: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()


def run(values: Values, *statements: Statement) -> Row | None:
    """Run them in one transaction. Returns the first row of the last, if it gives one."""
    connection: Any = db.connection()
    if session := _session_of(connection):
        with suppress(connection.Database.Error):
            if (cells := session.run(values, statements)) is not None:
                return cells or None
    if len(statements) == 1:
        try:
            return _through_django(values, statements)
        except OperationalError as error:
            # One statement is right at any isolation level, but a stricter one may turn it down.
            if connection.in_atomic_block or not _is_a_serialization_failure(error.__cause__):
                raise
    with db.transaction():
        return _through_django(values, statements)


def _is_a_serialization_failure(error: Any) -> bool:
    return getattr(getattr(error, "diag", None), "sqlstate", None) == "40001"


def _through_django(values: Values, statements: tuple[Statement, ...]) -> Row | None:
    with db.connection().cursor() as cursor:
        for statement in statements:
            texts = zip(statement.parameters, _texts(values, statement), strict=True)
            cursor.execute(statement.sql, dict(texts))
        row = cursor.fetchone()
    return row and list(row)


def _texts(values: Values, statement: Statement) -> list[str | None]:
    return [
        None if (value := values[name]) is None else str(value) for name in statement.parameters
    ]


def _session_of(connection: Any) -> Session | None:
    is_wrapped = any(wrapper not in OWN_WRAPPERS for wrapper in connection.execute_wrappers)
    is_watched = is_wrapped or connection.queries_logged
    is_stock = type(connection)._cursor is BaseDatabaseWrapper._cursor  # type: ignore[attr-defined]
    if is_watched or not (is_stock and connection.autocommit) or detect_environment() != "default":
        return None
    # Now, or Django's cursor could reconnect after a lost answer, and run the statement twice.
    connection.close_if_health_check_failed()
    if not hasattr(raw := connection.connection, "pgconn"):
        return None
    if (session := _sessions.get(raw)) is None:
        _sessions[raw] = Session(raw)  # A connection that is used once would gain nothing.
    return session if session and session.is_ours else None
