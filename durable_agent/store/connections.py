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
from contextvars import ContextVar
from functools import cache
from itertools import chain, repeat
from typing import Any, TypeVar

from django.db import InterfaceError, InternalError, OperationalError, ProgrammingError, connections

from durable_agent import conf, db, failover, hooks, watchdog
from durable_agent.models import Worker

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

_LOCK_TIMEOUTS = ("55P03", 1205)  # PostgreSQL's code, and MariaDB's.

_CONNECT_SECONDS = 5
# How long a start waits for a writable node. It is short, since a user may be waiting for a page.
_READ_ONLY_SECONDS = 10.0

# Set only in a worker. See `in_a_worker`.
_on_waiting: ContextVar[Callable[[], None] | None] = ContextVar(
    "durable_agent.on_waiting", default=None
)


class Database:
    """The caller's own connection, as for a start, a person's action or a test."""

    #: Whether a commit may be one PostgreSQL statement, which needs a transaction to itself.
    takes_statements = False

    def connected(self) -> AbstractContextManager[object]:
        """In here, this app's queries go to this database."""
        return nullcontext()

    def run(
        self, action: Callable[[], T], *, forever: bool = False, within: float | None = None
    ) -> T:
        """Call `action`, and again on a fresh connection while it fails. It must be safe to repeat.

        It is tried for as long as a lease lasts, unless `forever` or `within` says otherwise. In a
        worker, that is counted only while the database takes writes: a worker that gave up in an
        outage would lose its step's result, and the run would count that as a crash.

        In an open transaction an error is raised at once, since reconnecting would lose what the
        caller has written.
        """
        give_up_at, is_last_try, pauses, log_at = 0.0, False, _pauses(), 0.0
        while True:
            try:
                return self._attempt(action)
            except OUTAGES as error:
                if db.connection().in_atomic_block:
                    raise
                self._disconnect(error)
                if on_waiting := _on_waiting.get():
                    on_waiting()
                give_up_at = give_up_at or time.monotonic() + (within or conf.LEASE_SECONDS())
                if not forever and time.monotonic() > give_up_at:
                    if within or not on_waiting:
                        raise
                    if failover.says_no_writes(error) or not self._takes_writes():
                        give_up_at, is_last_try = 0.0, False
                    elif is_last_try:
                        raise
                    else:
                        is_last_try = True  # The outage may have ended this very moment.
                if (pause := next(pauses)) and time.monotonic() >= log_at:
                    # Not the first failure, which is most often a connection that idled out.
                    log.warning("The database %s; trying again.", describe(error))
                    log_at = time.monotonic() + 30
            time.sleep(pause)

    def _takes_writes(self) -> bool:
        try:
            self._attempt(try_a_write)
        except OUTAGES as error:
            self._disconnect(error)
            return False
        return True

    def _attempt(self, action: Callable[[], T]) -> T:
        """Call `action` once, or twice if the session's own settings may be why it failed."""
        try:
            return action()
        except ProgrammingError:  # A step may have set a `search_path` or a role that hides us.
            if db.connection().in_atomic_block:
                raise
        db.connection().close()
        return action()

    def _disconnect(self, error: Exception) -> None:
        disconnect(db.connection(), error)


CALLERS = Database()


def once_writable(action: Callable[[], T]) -> T:
    """On the caller's connection, call an action that is not safe to repeat.

    Only a refusal by a read-only node shows that nothing was written, so only that is outlasted.
    """
    give_up_at, pauses = time.monotonic() + _READ_ONLY_SECONDS, _pauses()
    while True:
        try:
            return action()
        except OUTAGES as error:
            failover.let_go(connection := db.connection(), error)
            is_late = connection.in_atomic_block or time.monotonic() > give_up_at
            if is_late or not failover.says_read_only(error):
                raise
        time.sleep(next(pauses))


@contextmanager
def in_a_worker(on_waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """In here no caller is kept waiting, so `Database.run` outlasts any outage.

    It calls `on_waiting` after each failure, so that the wait need not count against a time limit.
    """
    outer = _on_waiting.set(on_waiting or (lambda: None))
    try:
        yield
    finally:
        _on_waiting.reset(outer)


def try_a_write(connection: Any = None) -> None:
    """Raise what a write would if the database is away, read-only or locked. It changes nothing."""
    connection = connection or db.connection()
    connection.ensure_connection()
    failover.execute(connection, f"UPDATE {Worker._meta.db_table} SET hostname = '' WHERE 1 = 0")


def disconnect(connection: Any, error: Exception) -> None:
    """Close a connection after an error. The next query gets a new session, even from a pool."""
    failover.let_go(connection, error)
    connection.close()


def describe(error: Exception) -> str:
    """Words to follow "The database". The error's own message may name a host or hold a value."""
    if failover.says_read_only(error):
        return "is read-only"
    finding = "is full or locked" if failover.says_no_writes(error) else "did not answer"
    return f"{finding} ({type(error).__name__})"


def _pauses() -> Iterator[float]:
    return chain([0.0, 0.05, 0.1, 0.25, 0.5], repeat(1.0))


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
        self.for_live_text = threading.Lock()
        self._idle: list[Any] = []

    @contextmanager
    def connected(self, share: AbstractContextManager[bool] | None = None) -> Iterator[None]:
        """One of ours stands in for Django's connection of this thread, under the same alias."""
        if connections[self.alias] in db.engines_connections:
            yield
            return
        with share or self.for_queries, self.borrowed() as ours, standing_in(ours):
            yield

    @contextmanager
    def borrowed(self) -> Iterator[Any]:
        """One of Django's `DatabaseWrapper`s. The caller has taken a place in one of the shares."""
        ours = self._take_idle() or unpooled(self.alias)
        try:
            with watchdog.Watch(ours):
                if ours.connection is None:
                    _connect(ours)
                yield ours
        except OUTAGES as error:
            if not _is_lock_timeout(error):
                disconnect(ours, error)
                self.close_idle()  # After a restart or a failover, they are no better.
            raise
        finally:
            if ours.connection is not None:
                self._idle.append(ours)

    def run(
        self, action: Callable[[], T], *, forever: bool = False, within: float | None = None
    ) -> T:
        if connections[self.alias] in db.engines_connections:
            return action()  # Whoever borrowed that connection is the one to try again.
        return super().run(action, forever=forever, within=within)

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

    def _disconnect(self, error: Exception) -> None:
        """Nothing to do, since `borrowed` has closed the connection that failed."""

    def _take_idle(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def for_worker() -> Database:
    """The engine's pool or, if only the caller's connection sees the runs as in a test, that."""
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


def unpooled(alias: str) -> Any:
    """Like the project's own connection, but outside Django's pool, which tasks may use up.

    It does not wait long for a silent server. On PostgreSQL that also takes a `watchdog.Watch`.
    """
    theirs = connections[alias]
    options = {name: one for name, one in theirs.settings_dict["OPTIONS"].items() if name != "pool"}
    if theirs.vendor != "sqlite":
        options.setdefault("connect_timeout", _CONNECT_SECONDS)
    if theirs.vendor == "mysql":
        seconds = int(2 * watchdog.patience())
        options = {"read_timeout": seconds, "write_timeout": seconds, **options}
    ours: Any = type(theirs)({**theirs.settings_dict, "OPTIONS": options}, alias)
    ours.inc_thread_sharing()
    return ours


@contextmanager
def standing_in(ours: Any) -> Iterator[None]:
    """In this block, `ours` replaces this thread's connection to its alias."""
    theirs, connections[ours.alias] = connections[ours.alias], ours
    try:
        yield
    finally:
        connections[ours.alias] = theirs


def _connect(ours: Any) -> None:
    """Connect, and refuse a read-only node: on a lagging standby, a stored step would look new."""
    db.engines_connections.add(ours)
    try:
        if ours.vendor != "sqlite":
            try_a_write(ours)
        with ours.cursor() as cursor:
            if ours.vendor == "postgresql":
                _set_up_postgresql(ours, cursor)
            elif ours.vendor == "mysql":
                cursor.execute(_MYSQL_SESSION)
    except BaseException:
        failover.discard(ours)
        raise


def is_direct(connection: Any) -> bool:
    """Whether it reaches PostgreSQL itself. A pooler such as PgBouncer makes up a process id."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] == connection.connection.info.backend_pid)


def _set_up_postgresql(ours: Any, cursor: Any) -> None:
    """Set the session up, unless it is a pooler's, which other clients are given too."""
    driver = ours.connection
    if has_own_session := is_direct(ours):
        cursor.execute(_POSTGRESQL_SESSION)
    if hasattr(driver, "prepare_threshold"):  # psycopg2 has no prepared statements.
        is_djangos_default = not ours.features.uses_server_side_binding
        driver.prepare_threshold = 0 if has_own_session and is_djangos_default else None


def _is_lock_timeout(error: Exception) -> bool:
    return failover.code_of(error) in _LOCK_TIMEOUTS
