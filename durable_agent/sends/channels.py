"""Pausing channels. Once a pause has committed, no attempt on that channel commits.

A run of unknown outcomes pauses their channel too, and word from the provider lifts that again.
"""

import logging
from functools import partial

from django.db.models import QuerySet

from durable_agent import db
from durable_agent.celery import wakeups
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Attempt, Channel
from durable_agent.rules.gate import EVERY_CHANNEL, OUTAGE_STREAK
from durable_agent.rules.people import Person
from durable_agent.rules.states import Outcome
from durable_agent.sends.ledger import channel_index_key
from durable_agent.store import activity, pauses, transitions
from durable_agent.store.connections import CALLERS
from durable_agent.store.leases import Lease
from durable_agent.text import storable

log = logging.getLogger(__name__)


def pause(name: str, by: Person | None) -> None:
    with db.transaction():
        pauses.lock()
        not_by_a_person = _row(name).exclude(paused_at__isnull=False, by_outage=False)
        not_by_a_person.update(paused_at=db.Now(), by_outage=False)
        _record("pause", by, name)


def unpause(name: str, by: Person | None) -> None:
    """Lift one pause or, for `*`, all of them."""
    paused = Channel.objects.exclude(paused_at=None)
    _lift(paused if name == EVERY_CHANNEL else paused.filter(name_hash=sha256(name)), name, by)
    db.on_commit(lambda: wakeups.announce_each(transitions.wake_awaiting()))


def note_unknown(name: str) -> None:
    """Pause the channel if its latest outcomes are all unknown."""
    if not _is_failing(name):
        return
    with db.transaction():
        pauses.lock()
        running = _row(name).filter(paused_at=None)
        if _is_failing(name) and running.update(paused_at=db.Now(), by_outage=True):
            _record("pause", None, name)
            log.warning("A channel is paused after %s unknown outcomes in a row.", OUTAGE_STREAK)


def note_recovery(name: str, lease: Lease | None = None) -> None:
    """The provider has answered about a call that was in doubt, so its outage is over."""
    if lease:
        lease.flush()
    read = lease.read if lease else CALLERS.run
    channel = Channel.objects.filter(name_hash=sha256(name), by_outage=True)
    if read(channel.exists) and read(partial(_lift, channel, name, None)):
        wakeups.announce_each(read(transitions.wake_awaiting))


def _lift(channels: QuerySet[Channel], name: str, by: Person | None) -> bool:
    with db.transaction():
        pauses.lock()
        if is_lifted := bool(channels.update(paused_at=None, by_outage=False, resumed_at=db.Now())):
            _record("unpause", by, name)
    return is_lifted


def _record(action: str, by: Person | None, name: str) -> None:
    pauses.count_change()
    activity.record(action, by, None, name)


def _is_failing(name: str) -> bool:
    made = Attempt.objects.filter(channel_hash=channel_index_key(name), presumed="")
    latest = list(made.exclude(reported="", lost_at=None).order_by("-id")[:OUTAGE_STREAK])
    since = Channel.objects.filter(pk=sha256(name)).values_list("resumed_at", flat=True).first()
    return len(latest) == OUTAGE_STREAK and all(
        attempt.result == Outcome.UNKNOWN and (since is None or attempt.started_at >= since)
        for attempt in latest
    )


def _row(name: str) -> QuerySet[Channel]:
    channel, _ = Channel.objects.get_or_create(pk=sha256(name), defaults={"name": storable(name)})
    return Channel.objects.filter(pk=channel.pk)
