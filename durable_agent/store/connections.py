"""The connections on which a worker loads and commits, and what it does while they fail.

The engine has a few of its own in each process. It borrows one for a query or a commit, and never
while users' code runs. So a thousand calls in flight need no more connections than one does, and
nothing that a task does to Django's connection can reach the engine's.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from django.db import InterfaceError, InternalError, OperationalError, ProgrammingError, connections

from durable_agent import conf, db, hooks

T = TypeVar("T")

log = logging.getLogger(__name__)

#: What a database raises while it is away, locked, restarting or read-only.
OUTAGES = (InterfaceError, InternalError, OperationalError)

# A connection that is ours alone keeps prepared statements. Their plans are made while the tables
# may still be small, and would go on reading whole tables as those grow.
_POSTGRESQL_SESSION = f"""SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE {db.COMMITS_ARE_NOT_DURABLE}"""
_MYSQL_SESSION = "SET SESSION innodb_lock_wait_timeout = 1"  # See `db.LOCK_TIMEOUT`.

_POSTGRESQL_LOCK_TIMEOUT, _MYSQL_LOCK_TIMEOUT = "55P03", 1205


class Database:
    """The caller's own connection, as for a start, a person's action or a test."""

    #: Whether a commit may be one PostgreSQL statement, which needs a transaction to itself.
    takes_statements = False

    def connected(self) -> AbstractContextManager[object]:
        """In here, this app's queries go to this database."""
        return nullcontext()

    def run(self, action: Callable[[], T], *, forever: bool = False) -> T:
        """Call `action`, and again on a fresh connection for as long as a lease lasts.

        It must be safe to repeat. In an open transaction an error is raised at once, since
        reconnecting would lose what the caller has written.
        """
        give_up_at, pause = None, 0.0
        while True:
            try:
                return self._attempt(action)
            except OUTAGES as error:
                give_up_at = give_up_at or time.monotonic() + conf.LEASE_SECONDS()
                is_late = not forever and time.monotonic() > give_up_at
                if is_late or db.connection().in_atomic_block:
                    raise
                if pause:  # The first failure is most often a connection that idled out.
                    finding = type(error).__name__
                    log.warning("The database did not answer (%s); trying again.", finding)
                self._disconnect()
            time.sleep(pause)
            pause = min(pause * 2 + 0.05, 2.0)

    def _attempt(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except ProgrammingError:  # A step may have set a `search_path` or a role that hides us.
            if db.connection().in_atomic_block:
                raise
        self._disconnect()
        return action()

    def _disconnect(self) -> None:
        db.connection().close()


CALLERS = Database()


class Pool(Database):
    """The engine's own connections to one alias. They are opened when they are needed.

    Each kind of work has its own share of them, so that none can starve another. Work that has met
    a lock moves to the smallest, and so holds up neither other runs' commits nor their leases.
    """

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.takes_statements = connections[alias].vendor == "postgresql"
        self.for_queries = threading.Semaphore(4)
        self.for_statements = threading.Lock()
        self.for_leases = threading.Lock()
        self.for_waiting = threading.Lock()
        self._idle: list[Any] = []

    @contextmanager
    def connected(self, share: AbstractContextManager[bool] | None = None) -> Iterator[None]:
        """One of ours stands in for Django's connection of this thread, under the same alias."""
        theirs = connections[self.alias]
        if theirs in db.engines_connections:
            yield
            return
        with share or self.for_queries, self.borrowed() as ours:
            connections[self.alias] = ours
            try:
                yield
            finally:
                connections[self.alias] = theirs

    @contextmanager
    def borrowed(self) -> Iterator[Any]:
        """One of Django's `DatabaseWrapper`s. The caller has taken a place in one of the shares."""
        ours = self._take_idle() or _connect(self.alias)
        try:
            yield ours
        except OUTAGES as error:
            if not _is_lock_timeout(error):
                ours.close()
                self.close_idle()  # After a restart or a failover, they are no better.
            raise
        finally:
            if ours.connection is not None:
                self._idle.append(ours)

    def run(self, action: Callable[[], T], *, forever: bool = False) -> T:
        if connections[self.alias] in db.engines_connections:
            return action()  # Whoever borrowed that connection is the one to try again.
        return super().run(action, forever=forever)

    def close_idle(self) -> None:
        while ours := self._take_idle():
            ours.close()

    def _attempt(self, action: Callable[[], T]) -> T:
        """A lock is waited for however long it takes, in turns with the others who wait for one."""
        share: AbstractContextManager[bool] = self.for_queries
        while True:
            try:
                with self.connected(share):
                    return action()
            except OperationalError as error:
                if not _is_lock_timeout(error):
                    raise
            share = self.for_waiting
            time.sleep(0.01)  # Or this thread would take the next turn too.

    def _disconnect(self) -> None:
        """`borrowed` has done it."""

    def _take_idle(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def for_worker() -> Database:
    """Ours, unless the runs exist only on the caller's connection, as they do in a test."""
    theirs: Any = db.connection()
    is_in_memory = theirs.vendor == "sqlite" and theirs.is_in_memory_db()
    if hooks.active.is_test or theirs.in_atomic_block or is_in_memory:
        return CALLERS
    return _pools(os.getpid()).get(theirs.alias) or _new_pool(theirs.alias)


def close_idle() -> None:
    for pool in list(_pools(os.getpid()).values()):
        pool.close_idle()


def can_prepare(connection: Any) -> bool:
    """Whether statements stay prepared on this open connection."""
    return getattr(connection.connection, "prepare_threshold", None) == 0


@cache
def _pools(process_id: int) -> dict[str, Pool]:
    """A socket must not be shared across a fork, so each process has its own."""
    return {}


def _new_pool(alias: str) -> Pool:
    return _pools(os.getpid()).setdefault(alias, Pool(alias))


def _connect(alias: str) -> Any:
    """Like the project's own connection, but outside Django's pool, which tasks may use up."""
    theirs = connections[alias]
    options = {name: one for name, one in theirs.settings_dict["OPTIONS"].items() if name != "pool"}
    ours: Any = type(theirs)({**theirs.settings_dict, "OPTIONS": options}, alias)
    ours.inc_thread_sharing()
    db.engines_connections.add(ours)
    try:
        with ours.cursor() as cursor:
            if ours.vendor == "postgresql":
                _set_up_postgresql(ours, cursor)
            elif ours.vendor == "mysql":
                cursor.execute(_MYSQL_SESSION)
    except BaseException:
        ours.close()
        raise
    return ours


def is_direct(connection: Any) -> bool:
    """False behind a pooler such as PgBouncer, which reports a process id of its own making."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] == connection.connection.info.backend_pid)


def _set_up_postgresql(ours: Any, cursor: Any) -> None:
    """Leave a pooler's sessions as they are, since other clients get them too."""
    driver = ours.connection
    if has_own_session := is_direct(ours):
        cursor.execute(_POSTGRESQL_SESSION)
    if hasattr(driver, "prepare_threshold"):  # psycopg2 has no prepared statements.
        is_djangos_default = not ours.features.uses_server_side_binding
        driver.prepare_threshold = 0 if has_own_session and is_djangos_default else None


def sqlstate(error: Exception) -> str | None:
    """PostgreSQL's code for one of Django's errors."""
    return getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)


def _is_lock_timeout(error: Exception) -> bool:
    return error.args[:1] == (_MYSQL_LOCK_TIMEOUT,) or sqlstate(error) == _POSTGRESQL_LOCK_TIMEOUT
