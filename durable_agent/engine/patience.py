"""Outlasting a database that is away, locked or restarting."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from django.db import InterfaceError, OperationalError

from durable_agent import conf
from durable_agent.store import db, sharing

T = TypeVar("T")

log = logging.getLogger(__name__)


def patiently(action: Callable[[], T], *, forever: bool = False) -> T:
    """Repeat a store call on a fresh connection, for as long as a lease lasts or `forever`."""
    give_up_at, pause = None, 0.0
    while True:
        sharing.reclaim()
        try:
            return action()
        except (InterfaceError, OperationalError, *sharing.SPOILT_SESSION) as error:
            if give_up_at and isinstance(error, sharing.SPOILT_SESSION):
                raise  # A fresh connection did not help.
            give_up_at = give_up_at or time.monotonic() + conf.LEASE_SECONDS()
            if db.connection().in_atomic_block or (not forever and time.monotonic() > give_up_at):
                raise
            if pause:  # The first failure is most often a connection that idled out.
                log.warning("The database did not answer (%s); trying again.", type(error).__name__)
            db.connection().close()
            time.sleep(pause)
            pause = min(pause * 2 + 0.05, 2.0)
