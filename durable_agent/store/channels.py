"""Pausing. Once a pause has committed, no attempt on that channel commits.

An outage's pause is narrower: it keeps new operations out of doubt, and lets those that are in
doubt already be repeated, which is how the end of the outage shows.
"""

from django.db.models import F, Q, QuerySet

from durable_agent.evidence.hashes import sha256
from durable_agent.models import Attempt, Channel, Run
from durable_agent.rules.gate import EVERY_CHANNEL, OUTAGE_STREAK
from durable_agent.rules.states import Outcome, Reason, RunState
from durable_agent.store import activity, db
from durable_agent.store.postgres import runs as postgres
from durable_agent.store.receipts import Person
from durable_agent.text import storable


def short_hash(name: str) -> str:
    return sha256(name)[:16]


def paused(*, for_repeat: bool = False) -> dict[str, bool]:
    """Each paused channel, and whether an outage paused it."""
    channels = Channel.objects.exclude(paused_at=None)
    if for_repeat:
        channels = channels.filter(by_outage=False)
    return dict(channels.values_list("name", "by_outage"))


def hold_still(*, for_repeat: bool) -> dict[str, bool]:
    """The paused channels, which cannot change until this transaction ends."""
    lock(shared=True)
    return paused(for_repeat=for_repeat)


def pause(name: str, by: Person | None) -> None:
    with db.transaction():
        lock(shared=False)
        _row(name).exclude(paused_at__isnull=False, by_outage=False).update(
            paused_at=db.Now(), by_outage=False
        )
        activity.record("pause", by, None, name)


def pause_if_failing(name: str) -> bool:
    """Pause the channel if its latest outcomes are all unknown. True if this did."""
    if not _is_failing(name):
        return False
    with db.transaction():
        lock(shared=False)
        running = _row(name).filter(paused_at=None)
        if not (_is_failing(name) and running.update(paused_at=db.Now(), by_outage=True)):
            return False
        activity.record("pause", None, None, name)
    return True


def unpause(name: str, by: Person | None) -> None:
    """Lift one pause or, for `*`, all of them. The sweeper then wakes the runs that waited."""
    channels = Channel.objects.exclude(paused_at=None)
    _lift(channels if name == EVERY_CHANNEL else channels.filter(name_hash=sha256(name)), name, by)


def end_outage(name: str) -> bool:
    channel = Channel.objects.filter(name_hash=sha256(name), by_outage=True)
    return channel.exists() and _lift(channel, name, None)


def _lift(channels: QuerySet[Channel], name: str, by: Person | None) -> bool:
    with db.transaction():
        lock(shared=False)
        if not channels.update(paused_at=None, by_outage=False, resumed_at=db.Now()):
            return False
        activity.record("unpause", by, None, name)
        # A running run may have seen the pause and be about to wait on it.
        affected = Q(state=RunState.RUNNING) | Q(state=RunState.WAITING, reason=Reason.PAUSED)
        Run.objects.filter(affected).update(signals=F("signals") + 1, due_at=db.Now())
    return True


def _is_failing(name: str) -> bool:
    made = Attempt.objects.filter(channel_hash=short_hash(name), presumed="")
    latest = list(made.exclude(reported="", lost_at=None).order_by("-id")[:OUTAGE_STREAK])
    since = Channel.objects.filter(pk=sha256(name)).values_list("resumed_at", flat=True).first()
    return len(latest) == OUTAGE_STREAK and all(
        attempt.result == Outcome.UNKNOWN and (since is None or attempt.started_at >= since)
        for attempt in latest
    )


def _row(name: str) -> QuerySet[Channel]:
    channel, _ = Channel.objects.get_or_create(pk=sha256(name), defaults={"name": storable(name)})
    return Channel.objects.filter(pk=channel.pk)


def lock(*, shared: bool) -> None:
    """Attempts share this lock, and whatever changes a pause holds it alone."""
    if db.is_postgresql():
        postgres.lock_pauses(shared=shared)
    else:
        everything = Channel.objects.select_for_update()
        everything.get_or_create(name_hash=sha256(EVERY_CHANNEL), defaults={"name": EVERY_CHANNEL})
