"""The connection to the configured database, its transactions and its clock."""

import sqlite3
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakSet

from django.core.exceptions import EmptyResultSet
from django.db import Error, connections, models
from django.db import transaction as django_transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from durable_agent import clock_changes, conf, failover

T = TypeVar("T")
_Find = Callable[..., "models.QuerySet[Any, Any]"]

READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"

# The engine has only a few connections, so it waits for a lock in turns. See `store.connections`.
LOCK_TIMEOUT = "SET LOCAL lock_timeout = '250ms'"

# Expressions for PostgreSQL. A site's choice among the `remote_` levels stands.
COMMITS_ARE_NOT_DURABLE = "current_setting('synchronous_commit') IN ('off', 'local')"
COMMIT_DURABLY = f"""CASE WHEN {COMMITS_ARE_NOT_DURABLE}
    THEN set_config('synchronous_commit', 'on', true) ELSE '' END"""

_SQLITE_FULL = 2

POSTGRESQL_CLOCK = "STATEMENT_TIMESTAMP()"
_CLOCKS = {
    "postgresql": POSTGRESQL_CLOCK,
    "mysql": "UTC_TIMESTAMP(6)",  # Django's Now() is in the server's time zone here.
    "sqlite": "STRFTIME('%%Y-%%m-%%d %%H:%%M:%%f', 'NOW')",
}

_TIME = clock_changes.adapt(models.DateTimeField())

#: Those that `store.connections` has opened, as opposed to the project's.
engines_connections: WeakSet[BaseDatabaseWrapper] = WeakSet()
# Those on which a `transaction()` is open, so that a nested one need not repeat its settings.
_in_a_transaction: set[BaseDatabaseWrapper] = set()


class Now(models.Expression):
    """The database's clock, so that workers need not agree on the time."""

    output_field = _TIME

    def as_sql(self, compiler: Any, connection: BaseDatabaseWrapper) -> tuple[str, tuple[()]]:
        return _CLOCKS[connection.vendor], ()


class Later(models.Func):
    """So many seconds after a time. PostgreSQL would add a `timedelta`'s days by the calendar."""

    output_field = _TIME

    def __init__(self, moment: Any, seconds: float) -> None:
        super().__init__(moment)
        self.seconds = seconds

    def as_sql(self, compiler: Any, connection: Any, *_: Any, **__: Any) -> Any:
        [moment] = self.source_expressions
        if connection.vendor != "postgresql":
            later = moment + timedelta(seconds=self.seconds)
            return compiler.compile(later.resolve_expression(compiler.query))
        sql, params = compiler.compile(moment)
        return f"({sql} + make_interval(secs => %s))", (*params, self.seconds)


def after(seconds: float) -> models.Expression:
    return Later(Now(), seconds)


def aware(moment: datetime) -> datetime:
    """A stored time. With USE_TZ off, PostgreSQL's clock reads local time and the others' UTC."""
    if timezone.is_aware(moment):
        return moment
    return clock_changes.with_offset(moment) if is_postgresql() else moment.replace(tzinfo=UTC)


def connection() -> BaseDatabaseWrapper:
    return connections[conf.DATABASE()]


def is_postgresql() -> bool:
    return connection().vendor == "postgresql"


@contextmanager
def transaction(*, for_a_body: bool = False) -> Iterator[None]:
    """Begin a transaction, or join the caller's.

    It sets what the promises rest on, whatever the server's defaults are or earlier code has set.
    Under read committed, a read after a lock sees all that the lock's last holder wrote, such as a
    pause. A durable commit keeps an intent on record when the server crashes during the call.
    Both last only for this transaction, so the site's own code and a pooler see no change.

    A transaction `for_a_body` keeps the site's isolation level, which that body may rely on.
    """
    current = connection()
    try:
        with _transaction(current, for_a_body):
            yield
    except Error as error:
        failover.let_go(current, error)
        raise


@contextmanager
def _transaction(current: Any, for_a_body: bool) -> Iterator[None]:
    block = django_transaction.atomic(current.alias)
    if current in _in_a_transaction:
        with block:
            yield
        return
    begins = not current.in_atomic_block and current.get_autocommit()
    with _on_sqlite(current, block) if begins and current.vendor == "sqlite" else block:
        settings = [READ_COMMITTED] if begins and not for_a_body else []
        if current.vendor == "postgresql":
            settings += [LOCK_TIMEOUT] if current in engines_connections else []
            _execute(current, "; ".join([*settings, f"SELECT {COMMIT_DURABLY}"]))
        elif current.vendor == "mysql" and settings:
            _execute(current, READ_COMMITTED)
        _in_a_transaction.add(current)
        try:
            yield
        finally:
            _in_a_transaction.discard(current)


@contextmanager
def _on_sqlite(current: Any, block: AbstractContextManager[None]) -> Iterator[None]:
    """SQLite has no row locks, so BEGIN IMMEDIATE stands in for them, whatever the settings."""
    driver = current.connection
    with current.wrap_database_errors:
        [synchronous] = driver.execute("PRAGMA synchronous").fetchone()
    with ExitStack() as stack:
        if synchronous < _SQLITE_FULL:
            driver.execute(f"PRAGMA synchronous = {_SQLITE_FULL}")
            stack.callback(_restore_synchronous, driver, synchronous)
        configured, current.transaction_mode = current.transaction_mode, "IMMEDIATE"
        try:
            stack.enter_context(block)
        finally:
            current.transaction_mode = configured
        yield


def _restore_synchronous(driver: sqlite3.Connection, synchronous: int) -> None:
    with suppress(sqlite3.Error):  # The connection has been closed meanwhile.
        driver.execute(f"PRAGMA synchronous = {synchronous}")


def _execute(current: BaseDatabaseWrapper, sql: str) -> None:
    with current.cursor() as cursor:
        cursor.execute(sql)


def column(find: _Find, *arguments: Hashable, limit: int | None = None) -> list[Any]:
    """The one column of `find(*arguments)`, as the driver gives it. The SQL is written only once.

    It is for a query that is repeated every second and mostly finds nothing, which takes Django
    longer to write than the database to answer. So `find` must depend on its arguments alone.
    """
    current = connection()
    if (statement := _compiled(current.alias, limit, find, *arguments)) is None:
        return []
    with current.cursor() as cursor:
        cursor.execute(*statement)
        return [row[0] for row in cursor.fetchall()]


@lru_cache(maxsize=256)
def _compiled(
    alias: str, limit: int | None, find: _Find, *arguments: Hashable
) -> tuple[str, Any] | None:
    try:
        sql, params = find(*arguments)[:limit].query.get_compiler(alias).as_sql()
    except EmptyResultSet:
        return None
    return sql, params


def by_size(items: Sequence[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Batches that one statement can carry on every database."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and (len(batch) == 500 or total + size(item) > 1_000_000):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


def chunks(ids: Sequence[T]) -> Iterator[list[T]]:
    return by_size(ids, lambda _: 0)


def on_commit(action: Callable[[], object]) -> None:
    """As Django's, which would connect only to learn that no transaction is open."""
    if connection().connection is None:
        action()
    else:
        django_transaction.on_commit(action, using=conf.DATABASE())
