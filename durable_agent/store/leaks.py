"""Users' code may leave a transaction open on one of Django's connections.

Its locks could keep the engine waiting for ever, and whatever ran next on that connection would
join it and never commit. So it is rolled back, as it is at the end of a plain Celery task.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.core.cache import close_caches
from django.db import Error, close_old_connections, connections
from kombu.utils.compat import detect_environment

from durable_agent.store import stale
from durable_agent.store.connections import in_a_worker

log = logging.getLogger(__name__)

_POSTGRESQL_IN_A_TRANSACTION = (1, 2, 3)  # libpq's ACTIVE, INTRANS and INERROR.
_MYSQL_IN_A_TRANSACTION = 1


class Connections:
    """Django's connections and their open `atomic` blocks. Any block opened later is a leak."""

    def __init__(self, every: Iterable[Any]) -> None:
        # The caller of `apply()` may have turned autocommit off, which is then no leak.
        self._depths = [(one, len(one.atomic_blocks)) for one in every if not _is_manual(one)]
        self._caches_closed_at = time.monotonic()

    def again(self) -> "Connections":
        return Connections(connection for connection, _ in self._depths)

    def with_open_blocks(self) -> "Connections":
        """The same connections. The `atomic` blocks that are open on them now are no leaks."""
        kept = Connections([])
        kept._depths = [(one, len(one.atomic_blocks)) for one, _ in self._depths]
        return kept

    def roll_back_leaks(self) -> list[str]:
        """Returns the aliases on which a transaction was rolled back."""
        return [one.alias for one, depth in self._depths if _reset(one, depth)]

    def check_before_use(self) -> None:
        for connection, _ in self._depths:
            stale.check_before_use(connection)

    def tidy(self, *, keep_for: float = 0.0) -> None:
        """Between two steps, what Celery does between two tasks.

        Each is closed as `CONN_MAX_AGE` says, or `keep_for` seconds later. One from Django's pool
        goes back there, since taking it again costs nothing and other threads may wait for it.
        Caches are closed too, at most once in `keep_for` seconds.
        """
        long_ago = time.monotonic() - keep_for
        for connection, _ in self._depths:
            if _may_close(connection):
                is_old = connection.close_at is not None and connection.close_at <= long_ago
                if is_old or stale.is_pooled(connection):
                    connection.close()
            stale.check_before_use(connection, may_close=True)
        if self._caches_closed_at <= long_ago:
            self._caches_closed_at = time.monotonic()
            close_caches()

    def close_broken(self) -> None:
        for connection, _ in self._depths:
            if connection.errors_occurred and _may_close(connection):
                if connection.is_usable():
                    connection.errors_occurred = False
                else:
                    connection.close()


def _may_close(connection: Any) -> bool:
    """A workflow may call a step on another thread, where Django forbids closing this one's."""
    is_idle = connection.connection is not None and not connection.in_atomic_block
    return is_idle and connections[connection.alias] is connection


@contextmanager
def as_a_task(on_waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Around a worker's message: what Celery does for a plain task, or Django for a request.

    With `CELERY_DB_REUSE_MAX`, an earlier task may have left its transaction open. With that or
    `CONN_MAX_AGE`, a connection may have gone stale while it was idle.
    """
    for connection in connections.all(initialized_only=True):
        _reset(connection, 0)
        connection.close_if_unusable_or_obsolete()
        stale.check_before_use(connection, may_close=True)
    try:
        with in_a_worker(on_waiting):
            yield
    finally:
        close_caches()
        if detect_environment() == "default":
            close_old_connections()
        else:  # The next message comes in a new greenlet, which cannot reuse them.
            connections.close_all()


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
    # PyMySQL shows a raw BEGIN, and mysqlclient does not.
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
