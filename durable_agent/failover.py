"""Recognising a connection that has landed on a read-only node, and getting rid of it.

Such a connection answers `SELECT 1`, so Django, its pool and PgBouncer all keep it. After a
failover, only a new one reaches the new primary.
"""

from contextlib import suppress
from typing import Any

from django.db import Error

from durable_agent.watchdog import Watch

_ANSWER_SECONDS = 2.0  # For a query that reads no table. A wrong guess costs only a reconnect.

_READ_ONLY_FLAGS = {
    "postgresql": "SHOW transaction_read_only",
    "mysql": "SELECT @@read_only, @@innodb_read_only",
}
# PostgreSQL's codes, MariaDB's and SQLite's.
_READ_ONLY = ("25006", 1290, 1792, 1836, "SQLITE_READONLY")
_FULL_OR_LOCKED = ("53100", 1021, 1114, "SQLITE_FULL", "SQLITE_BUSY")


def code_of(error: BaseException) -> str | int | None:
    """The database's own code for one of Django's errors."""
    cause: Any = error.__cause__
    if name := getattr(cause, "sqlite_errorname", None):
        return "_".join(name.split("_")[:2])
    if hasattr(cause, "diag"):
        state: str | None = cause.diag.sqlstate
        return state
    return error.args[0] if error.args and isinstance(error.args[0], int) else None


def says_read_only(error: BaseException) -> bool:
    """If so, the statement has written nothing."""
    return code_of(error) in _READ_ONLY


def says_no_writes(error: BaseException) -> bool:
    """Whether the database is read-only, full or locked, which is no fault of the statement."""
    return code_of(error) in _READ_ONLY + _FULL_OR_LOCKED


def is_read_only(connection: Any) -> bool:
    """Ask the server of this open connection. Raises if it does not answer."""
    with Watch(connection, _ANSWER_SECONDS):
        flags = execute(connection, _READ_ONLY_FLAGS[connection.vendor])
    return any(str(flag).lower() not in ("0", "off") for flag in flags)


def let_go(connection: Any, error: BaseException) -> None:
    """Call it after an error. If that says that the connection is read-only, it is not reused."""
    if not says_read_only(error):
        return
    if connection.in_atomic_block:
        connection.close_at = 0  # Django closes it at the end of the request or the task.
    else:
        discard(connection)


def discard(connection: Any) -> None:
    """Close it for good, so that neither Django's pool nor a pooler hands its session out again."""
    if connection.vendor == "postgresql" and connection.connection is not None:
        # PgBouncer drops a server's session only if its client leaves in mid-transaction.
        with suppress(Error), Watch(connection, _ANSWER_SECONDS):
            execute(connection, "BEGIN")
            if not is_read_only(connection):
                execute(connection, "ROLLBACK")
        connection.connection.close()
    with suppress(Error):
        connection.close()


def execute(connection: Any, sql: str) -> tuple[Any, ...]:
    """The first row, if any. Like Django's own health check, it is not logged or wrapped."""
    with connection.wrap_database_errors:
        cursor = connection.connection.cursor()
        cursor.execute(sql)
        row = tuple(cursor.fetchone()) if cursor.description else ()
        cursor.close()
    return row
