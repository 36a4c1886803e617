"""One thread in each process renews the leases of all the runs whose steps take long."""

import logging
import mmap
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from uuid import UUID

from durable_agent import conf, db
from durable_agent.models import Run
from durable_agent.store.connections import Pool, describe
from durable_agent.store.leases import Lease

log = logging.getLogger(__name__)

# Shared memory, in which a worker's pool tells its parent that it has been holding a run.
_has_held = mmap.mmap(-1, 1)


@contextmanager
def keeping_alive(lease: Lease) -> Iterator[None]:
    """Renew the lease during this block. A run on the caller's connection needs no renewal."""
    if not isinstance(lease.database, Pool):
        yield
        return
    held = _leases_of(lease.database, os.getpid())
    held.add(lease)
    _has_held[0] = 1
    try:
        yield
    finally:
        held.discard(lease)


def has_held_a_run() -> bool:
    """Whether this process, or one that it has forked, has held a run since the last call."""
    if has_held := bool(_has_held[0]):
        _has_held[0] = 0
    return has_held


def renew(leases: Sequence[Lease]) -> set[UUID]:
    """Renew the leases, and return their runs' ids. A locked run is skipped, to delay no other."""
    ours = Run.objects.filter(
        pk__in=[one.run_id for one in leases], lease_token__in={one.token for one in leases}
    )
    with db.transaction():
        ids = set(ours.locked(skip_locked=True).values_list("pk", flat=True))
        Run.objects.filter(pk__in=ids).update(lease_until=db.after(conf.LEASE_SECONDS()))
    return ids


@cache
def _leases_of(pool: Pool, process_id: int) -> set[Lease]:
    """Threads do not survive a fork, so each process starts its own."""
    held: set[Lease] = set()
    threading.Thread(target=_beat, args=[pool, held], name="durable-heartbeat", daemon=True).start()
    return held


def _beat(pool: Pool, held: set[Lease]) -> None:
    is_failing = False
    while True:
        interval = conf.LEASE_SECONDS() / 3
        time.sleep(min(interval / 4, 0.5))
        began = time.monotonic()
        due = [lease for lease in held.copy() if began - lease.renewed_at >= interval]
        try:
            for batch in db.chunks(due):
                with pool.connected(pool.for_leases):
                    renewed = renew(batch)
                for lease in batch:
                    if lease.run_id in renewed:
                        lease.renewed_at = began
            is_failing = False
            if held:
                _has_held[0] = 1
        except Exception as error:
            if not is_failing:
                log.warning("A lease could not be renewed: the database %s.", describe(error))
            is_failing = True
