"""A task's `Limit`: a step holds a slot in its bucket for as long as its body runs.

A bucket's row is locked after a run's, and never waits for one.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime, timedelta
from functools import partial

from django.db.models import Exists, OuterRef, Q, QuerySet

from durable_agent import conf, db
from durable_agent.celery import wakeups
from durable_agent.codec import Tree
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Bucket, Run, Slot
from durable_agent.models.indexes import MOVING
from durable_agent.rules import causes
from durable_agent.rules.policies import Limit, window
from durable_agent.rules.states import Reason
from durable_agent.steps.call import Call, Suspend
from durable_agent.store import transitions
from durable_agent.store.leases import Lease
from durable_agent.store.loaded import LoadedRun, locked_together

BATCH = 100
# A run that is woken for a slot and does not take it in this time, as when its queue has no free
# worker, lets those behind it pass.
GRACE = timedelta(seconds=5)


def slot(call: Call, payload: Callable[[], Mapping[str, Tree]]) -> AbstractContextManager[None]:
    """Raises `Suspend` if there is no room. The run is woken when its turn has come."""
    return _slot(call, call.spec.limit, payload) if call.spec.limit else nullcontext()


@contextmanager
def _slot(call: Call, limit: Limit, payload: Callable[[], Mapping[str, Tree]]) -> Iterator[None]:
    """A slot ends with its holder's lease, so a worker that dies does not keep it."""
    name = f"task:{call.step.task}" if limit.key is None else f"shared:{limit.key}"
    if callable(limit.key):
        with call.asking("limit"):
            name = f"task:{call.step.task}:{call.spec.ask(limit.key, payload())}"
    lease, bucket_id, position = call.lease, sha256(name), call.step.position
    # Of a run's steps that find no room, only the first stands in line. The rest follow it.
    is_first = lease.first_in_line.setdefault(bucket_id, position) == position
    if not (is_first and lease.commit(partial(_enter, bucket_id, position, limit))):
        raise Suspend(causes.LIMIT(step=call.step.name, bucket=bucket_id))
    del lease.first_in_line[bucket_id]
    try:
        yield
    finally:
        try:
            lease.flush()
        finally:  # Even if that finds the lease gone, as after a cancel.
            wakeups.announce_each(lease.read(partial(leave, lease, bucket_id, position)))


def _enter(bucket_id: str, position: int, limit: Limit, run: LoadedRun) -> bool:
    """Take a slot, or else a place in line for one."""
    run.require_lock()
    bucket, _ = Bucket.objects.select_for_update().get_or_create(
        pk=bucket_id, defaults={"created_at": run.now, "due_at": run.now}
    )
    is_the_steps = Q(position=position) | Q(position=None)
    slot = Slot.objects.filter(is_the_steps, run_id=run.id, bucket_id=bucket_id).first()
    bucket.concurrent, bucket.per_second = limit.concurrent, limit.per_second
    now = _clock(bucket)  # Read after the wait for the lock.
    slot = slot or Slot(run_id=run.id, bucket_id=bucket_id, rank=run.row.rank, created_at=now)
    earlier = Q(rank__lt=slot.rank) | Q(rank=slot.rank, created_at__lt=slot.created_at)
    room = _room(bucket, now)
    has_room = room > _line(bucket, now).filter(earlier)[:room].count()
    if has_room and limit.per_second:
        bucket.starts = [*_recent(bucket, now), _age(bucket, now)]
    slot.lease_token, slot.called_at = run.row.lease_token if has_room else None, None
    slot.position = position
    slot.save(using=db.connection().alias)
    bucket.due_at = now if room and not has_room else _next_chance(bucket, now)
    bucket.save(using=db.connection().alias)
    return has_room


def leave(lease: Lease, bucket_id: str, position: int) -> list[Run]:
    """Give the slot back. Returns the runs that are next in line."""
    Slot.objects.filter(run_id=lease.run_id, position=position, lease_token=lease.token).delete()
    return _call_next(bucket_id, skip_locked=False)


def admit_waiting() -> list[Run]:
    """Wake the runs that have room now because time has passed or a holder has died."""
    ids = db.column(_due_buckets, limit=BATCH)
    return [run for pk in ids for run in _call_next(pk, skip_locked=True)]


def _due_buckets() -> QuerySet[Bucket, str]:
    due = Bucket.objects.filter(due_at__lte=db.Now()).order_by("due_at")
    return due.values_list("pk", flat=True)


def _call_next(bucket_id: str, *, skip_locked: bool) -> list[Run]:
    """Wake the runs at the head of the line for which there is room, and return them."""
    with db.transaction():
        locked = Bucket.objects.select_for_update(skip_locked=skip_locked).filter(pk=bucket_id)
        if (bucket := locked.first()) is None:
            return []
        now = _clock(bucket)
        first = dict(_line(bucket, now).values_list("pk", "run_id")[: _room(bucket, now)])
        called, is_settled = [], True
        theirs = Run.objects.locked(skip_locked=True).filter(pk__in=first.values())
        with locked_together(theirs) as runs:
            found = {run.id: run for run in runs}
            for slot_id, run_id in first.items():
                slot, run = Slot.objects.filter(pk=slot_id), found.get(run_id)
                if run and (run.row.waits_for(Reason.LIMIT) or run.row.state in MOVING):
                    if slot.filter(called_at=None).update(called_at=now):
                        transitions.wake(run)
                        called.append(run.row)
                    continue
                is_settled = False
                if run:
                    slot.delete()  # The run no longer waits for this slot.
        slots = Slot.objects.filter(bucket_id=bucket_id)
        if _line(bucket, now).exists() or _held(bucket).exists() or _recent(bucket, now):
            due_at = _next_chance(bucket, now) if is_settled else now
            Bucket.objects.filter(pk=bucket_id).update(
                due_at=min(due_at, now + GRACE) if first else due_at
            )
        else:
            slots.delete()
            Bucket.objects.filter(pk=bucket_id).delete()
    return called


def _room(bucket: Bucket, now: datetime) -> int:
    room = [BATCH]
    if bucket.concurrent:
        room.append(bucket.concurrent - _held(bucket).count())
    if bucket.per_second:
        room.append(window(bucket.per_second)[0] - len(_recent(bucket, now)))
    return max(min(room), 0)


def _next_chance(bucket: Bucket, now: datetime) -> datetime:
    """When the oldest start stops counting, or when a holder may have died unannounced."""
    waits = [conf.LEASE_SECONDS()] if bucket.concurrent else []
    if bucket.per_second and (recent := _recent(bucket, now)):
        waits.append(recent[0] + window(bucket.per_second)[1] - _age(bucket, now))
    return now + timedelta(seconds=min(waits, default=0))


def _recent(bucket: Bucket, now: datetime) -> list[float]:
    span = window(bucket.per_second)[1] if bucket.per_second else 0
    return [start for start in bucket.starts if start > _age(bucket, now) - span]


def _held(bucket: Bucket) -> QuerySet[Slot]:
    leased = Run.objects.filter(pk=OuterRef("run_id"), lease_token=OuterRef("lease_token"))
    return Slot.objects.filter(Exists(leased), bucket_id=bucket.id, lease_token__isnull=False)


def _line(bucket: Bucket, now: datetime) -> QuerySet[Slot]:
    waiting = Slot.objects.filter(bucket_id=bucket.id, lease_token=None)
    return waiting.exclude(called_at__lt=now - GRACE).order_by("rank", "created_at")


def _clock(bucket: Bucket) -> datetime:
    now: datetime = Bucket.objects.values_list(db.Now(), flat=True).get(pk=bucket.id)
    return now


def _age(bucket: Bucket, now: datetime) -> float:
    return (now - bucket.created_at).total_seconds()
