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

from django.db import InterfaceError, InternalError, OperationalError, connections

from durable_agent import conf, db, hooks

T = TypeVar("T")

log = logging.getLogger(__name__)

#: What a database raises while it is away, locked, restarting or read-only.
OUTAGES = (InterfaceError, InternalError, OperationalError)

# A connection that is ours alone keeps prepared statements. Their plans are made while the tables
# may still be small, and would go on reading whole tables as those grow.
_SESSION = """SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET jit = off"""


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
            with self.connected():
                try:
                    return action()
                except OUTAGES as error:
                    give_up_at = give_up_at or time.monotonic() + conf.LEASE_SECONDS()
                    is_late = not forever and time.monotonic() > give_up_at
                    if is_late or db.connection().in_atomic_block:
                        raise
                    if pause:  # The first failure is most often a connection that idled out.
                        finding = type(error).__name__
                        log.warning("The database did not answer (%s); trying again.", finding)
                    db.connection().close()
            time.sleep(pause)
            pause = min(pause * 2 + 0.05, 2.0)


CALLERS = Database()


class Pool(Database):
    """The engine's own connections to one alias. They are opened when they are needed.

    Work that may wait for a lock has its own share, so that it cannot hold up the commits of other
    runs, or the renewal of their leases.
    """

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.takes_statements = connections[alias].vendor == "postgresql"
        self.for_queries = threading.Semaphore(4)
        self.for_statements = threading.Semaphore(1)
        self.for_leases = threading.Semaphore(1)
        self._all: list[Any] = []
        self._idle: list[Any] = []

    @contextmanager
    def connected(self, share: threading.Semaphore | None = None) -> Iterator[None]:
        """One of ours stands in for Django's connection of this thread, under the same alias."""
        theirs = connections[self.alias]
        if theirs in self._all:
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
        try:
            ours = self._idle.pop()
        except IndexError:
            self._all.append(ours := _new_connection(self.alias))
        try:
            yield ours
        except BaseException as error:
            if isinstance(error, OUTAGES):
                ours.close()
            raise
        finally:
            self._idle.append(ours)

    def close_idle(self) -> None:
        idle, self._idle = self._idle, []
        for ours in idle:
            self._all.remove(ours)
            ours.close()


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


def _new_connection(alias: str) -> Any:
    """Like the project's own, but outside Django's pool, which tasks may use up."""
    ours: Any = connections.create_connection(alias)
    ours.inc_thread_sharing()
    configured, connect = connections[alias].settings_dict, ours.connect

    def connect_as_configured() -> None:
        options = {name: one for name, one in configured["OPTIONS"].items() if name != "pool"}
        ours.settings_dict = {**configured, "OPTIONS": options, "CONN_HEALTH_CHECKS": False}
        connect()
        if ours.vendor == "postgresql":
            _set_up_session(ours)

    ours.connect = connect_as_configured
    return ours


def _set_up_session(ours: Any) -> None:
    """Leave a pooler's sessions as they are, since other clients get them too.

    A pooler such as PgBouncer gives itself away by reporting a process id of its own making.
    """
    driver = ours.connection
    with ours.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        is_direct = cursor.fetchone()[0] == driver.info.backend_pid
        if is_direct:
            cursor.execute(_SESSION)
    if hasattr(driver, "prepare_threshold"):  # psycopg2 has no prepared statements.
        is_djangos_default = not ours.features.uses_server_side_binding
        driver.prepare_threshold = 0 if is_direct and is_djangos_default else None
