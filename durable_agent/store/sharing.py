"""The engine shares Django's connections with users' code, which may leave a transaction open.

The engine's writes would join that transaction and never commit. A call would then leave with no
intent on record, and be made again after a restart. So the engine takes its connection back before
it writes, and rolls back whatever was left open, as the end of a plain Celery task does.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from django.db import Error, InternalError, ProgrammingError, connections

from durable_agent.store import db

log = logging.getLogger(__name__)

# What the engine's queries raise after a body has set a search path, a role or read-only mode.
SPOILT_SESSION = (InternalError, ProgrammingError)

_POSTGRESQL_IN_A_TRANSACTION = (1, 2, 3)  # libpq's ACTIVE, INTRANS and INERROR.
_MYSQL_IN_A_TRANSACTION = 1


class _Hold(NamedTuple):
    """The engine's hold on this thread's connections."""

    ours: Any
    depth: int  # How many `atomic` blocks were open on it before: a test's own, or none.
    every: Sequence[Any]


_hold: ContextVar[_Hold | None] = ContextVar("durable_agent.connections", default=None)


@contextmanager
def held() -> Iterator[None]:
    """While a worker advances a run. In here, `reclaim` takes effect."""
    ours: Any = db.connection()
    token = _hold.set(_Hold(ours, len(ours.atomic_blocks), connections.all()))
    try:
        yield
    finally:
        reclaim()
        _hold.reset(token)


def reclaim() -> None:
    """Make sure that the engine's next write is a commit of its own."""
    if hold := _hold.get():
        _reset(hold.ours, hold.depth)


def reclaim_from_earlier_tasks() -> None:
    """At the start of a message. With `CELERY_DB_REUSE_MAX`, connections outlive a plain task."""
    for connection in connections.all(initialized_only=True):
        blocks: list[Any] = connection.atomic_blocks
        _reset(connection, sum(block._from_testcase for block in blocks))


class Lent:
    """Around users' code. Its transactions are its own, and end with it on every database.

    A workflow's function is lent with `calls_steps`, since the engine writes from within it.
    """

    def __init__(self, *, calls_steps: bool = False) -> None:
        self.calls_steps = calls_steps
        self.left_open: list[str] = []  # The aliases on which a transaction was rolled back.

    def __enter__(self) -> None:
        hold = _hold.get()
        self._token = _hold.set(hold if self.calls_steps else None)
        self._before = [
            (connection, len(connection.atomic_blocks))
            for connection in (hold.every if hold else ())
            if not _is_manual(connection)  # As the caller of `apply()` may have set it.
        ]

    def __exit__(self, *_: object) -> None:
        _hold.reset(self._token)
        self.left_open = [one.alias for one, depth in self._before if _reset(one, depth)]


def _reset(connection: Any, depth: int) -> bool:
    """Put the connection back to `depth` open blocks. True if that rolled a transaction back."""
    leaked = connection.atomic_blocks[depth:]
    for block in reversed(leaked):
        block.__exit__(Error, Error(), None)
    was_open = bool(leaked)
    if _is_manual(connection):
        was_open |= _is_in_a_transaction(connection)
        with suppress(Error):  # For SQLite in memory, which is never closed.
            connection.rollback()
            connection.set_autocommit(True)
        connection.close()
    if was_open:
        log.warning("A task left a transaction open on %r. It was rolled back.", connection.alias)
    return was_open


def _is_manual(connection: Any) -> bool:
    """Whether a write outside `atomic` would wait for a commit, whatever Django believes."""
    driver = connection.connection
    if driver is None or connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]:
        return False
    if not connection.autocommit:
        return True
    if connection.vendor == "postgresql":
        return not driver.autocommit or _is_in_a_transaction(connection)
    if connection.vendor == "sqlite":
        return driver.isolation_level is not None or _is_in_a_transaction(connection)
    # PyMySQL shows a raw BEGIN. With mysqlclient, the engine's next SET TRANSACTION fails on it,
    # and is repeated on a fresh connection.
    has_begun = bool(getattr(driver, "server_status", 0) & _MYSQL_IN_A_TRANSACTION)
    return connection.vendor == "mysql" and (has_begun or not driver.get_autocommit())


def _is_in_a_transaction(connection: Any) -> bool:
    """Where the database cannot say, the answer is yes."""
    driver = connection.connection
    if connection.vendor == "postgresql":
        return driver.info.transaction_status in _POSTGRESQL_IN_A_TRANSACTION
    if connection.vendor == "sqlite":
        return bool(driver.in_transaction)
    with suppress(Error), connection.cursor() as cursor:
        cursor.execute("SELECT @@in_transaction")  # MariaDB's.
        return bool(cursor.fetchone()[0])
    return True
