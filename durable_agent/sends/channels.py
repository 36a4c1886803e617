"""A person's pause. Once it has committed, no attempt on that channel commits.

It never lifts by itself. `outages` has the pause that does.
"""

from django.db.models import QuerySet

from durable_agent import db
from durable_agent.celery import wakeups
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Channel
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.rules.people import Person
from durable_agent.store import activity, pauses, transitions
from durable_agent.text import storable


def pause(name: str, by: Person | None) -> None:
    """It takes the place of an outage's pause."""
    with db.transaction():
        pauses.lock()
        not_by_a_person = row_of(name).exclude(paused_at__isnull=False, by_outage=False)
        not_by_a_person.update(paused_at=db.Now(), by_outage=False)
        _record("pause", by, name)


def unpause(name: str, by: Person | None) -> None:
    """Lift one pause or, for `*`, all of them. That goes for an outage's too."""
    paused = Channel.objects.exclude(paused_at=None)
    chosen = paused if name == EVERY_CHANNEL else paused.filter(name_hash=sha256(name))
    with db.transaction():
        pauses.lock()
        if chosen.update(paused_at=None, by_outage=False, resumed_at=db.Now()):
            _record("unpause", by, name)
    db.on_commit(lambda: wakeups.announce_each(transitions.wake_awaiting()))


def row_of(name: str) -> QuerySet[Channel]:
    channel, _ = Channel.objects.get_or_create(pk=sha256(name), defaults={"name": storable(name)})
    return Channel.objects.filter(pk=channel.pk)


def _record(action: str, by: Person | None, name: str) -> None:
    pauses.count_change()
    activity.record(action, by, None, name)
