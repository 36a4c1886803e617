"""A connection for work that an event loop is blocked on, such as `.delay()` in an async view.

Under ASGI each request has a connection of its own, which it keeps until the loop lets it finish.
If such work opened that one, a burst of requests would use up the server's connections. With
Django's pool it would wait for a connection that only the blocked loop can give back. A loop does
one such piece of work at a time, so they can all share one connection from outside the pool.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from durable_agent import db, tenants
from durable_agent.store import connections

IDLE_SECONDS = 1.0  # It is then closed, so it cannot go stale, or keep a test's database in use.

# By process and alias, each with the timer that closes it. Whoever removes one from here owns it.
_idle: dict[tuple[int, str], dict[Any, threading.Timer]] = {}


def is_connected() -> bool:
    """Whether this thread's own connection is in use already, and so must be the one to use."""
    theirs = db.connection()
    return theirs.connection is not None or theirs.in_atomic_block


@contextmanager
def standing_in() -> Iterator[None]:
    """In here the spare is this thread's connection to the runs' database."""
    theirs = db.connection()
    idle, chosen = _idle.setdefault((os.getpid(), theirs.alias), {}), tenants.chosen_here()
    try:
        ours, timer = idle.popitem()
        timer.cancel()
    except KeyError:
        ours = connections.unpooled(theirs.alias)
    try:
        with connections.standing_in(ours), tenants.entered(chosen):
            yield
    except BaseException:
        ours.close()
        raise
    timer = idle[ours] = threading.Timer(IDLE_SECONDS, _close, [idle, ours])
    timer.daemon = True
    timer.start()


def _close(idle: dict[Any, threading.Timer], ours: Any) -> None:
    if idle.pop(ours, None):
        ours.close()
