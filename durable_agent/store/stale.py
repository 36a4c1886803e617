"""Django's connections go stale between two steps: they die, go silent or turn read-only.

Celery closes them around each plain task, so that one never meets a stale connection. A send that
did would have an unknown outcome. Reconnecting for each step would cost more than most steps do,
so each connection is checked instead, when the step first uses it.
"""

import time
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from django.db import Error

from durable_agent import conf, failover

# Django calls this method before it makes a cursor or begins a transaction.
_HOOK = "close_if_health_check_failed"

# A check has no timeout on MariaDB, and a firewall may have dropped one that was idle for so long.
_IDLE_SECONDS = 60.0
_checked_at: WeakKeyDictionary[Any, float] = WeakKeyDictionary()

_has_been_writable: set[str] = set()  # The aliases that have taken writes.
_replaced_at: dict[str, float] = {}  # When the connection to each other alias was last replaced.


def check_before_use(connection: Any, *, may_close: bool = False) -> None:
    """Have the connection checked, and replaced if it is stale, when it is next used.

    Without `may_close`, somebody may hold a cursor on it, so it is kept if it is of any use.
    """
    is_checked = connection.connection is not None or is_pooled(connection)
    if (
        is_checked
        and connection.vendor != "sqlite"
        and (may_close or _HOOK not in vars(connection))
    ):
        vars(connection)[_HOOK] = partial(_check, connection, connection.connection, may_close)


def is_pooled(connection: Any) -> bool:
    return bool(connection.settings_dict["OPTIONS"].get("pool"))


def _check(connection: Any, driver: Any, may_close: bool) -> None:
    del vars(connection)[_HOOK]
    if connection.in_atomic_block or (connection.connection is driver and _is_manual(connection)):
        return
    if not is_pooled(connection):
        if connection.connection is driver and _is_stale(connection, may_close):
            failover.discard(connection)
        return
    # Every connection of the pool may be stale. After that many, they are new.
    for _ in range(connection.pool.get_stats()["pool_size"]):
        connection.ensure_connection()
        if not _is_stale(connection, may_close):
            return
        failover.discard(connection)


def _is_manual(connection: Any) -> bool:
    return connection.connection is not None and not connection.autocommit


def _is_stale(connection: Any, may_close: bool) -> bool:
    alias, now = connection.alias, time.monotonic()
    if connection.vendor == "mysql":
        idle, _checked_at[connection] = now - _checked_at.get(connection, now), now
        if may_close and idle > _IDLE_SECONDS:
            return True
    with suppress(Error):
        if not failover.is_read_only(connection):
            _has_been_writable.add(alias)
            return False
        if alias not in _has_been_writable and alias != conf.DATABASE():
            # Most likely a replica. If it is not, a new connection will show that.
            if not may_close or now < _replaced_at.get(alias, 0) + 1:
                return False
            _replaced_at[alias] = now
    return True
