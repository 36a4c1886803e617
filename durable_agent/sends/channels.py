"""Pausing a channel by hand. Once a pause has committed, no attempt on that channel commits.

Such a pause never lifts by itself. `outages.py` has the one that does.
"""

import logging

from django.db.models import QuerySet

from durable_agent import db
from durable_agent.celery import wakeups
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Channel
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.rules.people import Person
from durable_agent.sends import channel_names
from durable_agent.store import activity, pauses, transitions
from durable_agent.text import storable

log = logging.getLogger(__name__)


def pause(name: str, by: Person | None) -> str | None:
    """Pause it, in place of any outage's pause. Returns a warning if the name looks mistyped."""
    with db.transaction():
        pauses.lock()
        not_by_a_person = row_of(name).exclude(paused_at__isnull=False, by_outage=False)
        not_by_a_person.update(paused_at=db.Now(), by_outage=False)
        _record("pause", by, name)
    doubt = channel_names.doubt_about(name)  # Last, so that nothing keeps the pause from holding.
    return _logged(doubt and f"The pause holds, but may not stop what you meant. {doubt}")


def unpause(name: str, by: Person | None) -> str | None:
    """Lift one pause or, for `*`, all of them. That goes for an outage's too.

    Returns a warning if the calls that were probably meant stay paused.
    """
    paused = Channel.objects.exclude(paused_at=None)
    chosen = paused if name == EVERY_CHANNEL else paused.filter(name_hash=sha256(name))
    with db.transaction():
        pauses.lock()
        if was_paused := chosen.update(paused_at=None, by_outage=False, resumed_at=db.Now()):
            _record("unpause", by, name)
    db.on_commit(lambda: wakeups.announce_each(transitions.wake_awaiting()))
    left = pauses.paused()
    if EVERY_CHANNEL in left:
        return _logged(f"Every channel is still paused, {name!r} too: unpause all to lift that.")
    if left and not was_paused:
        return _logged(f"{name!r} had no pause of its own.{channel_names.question(name, left)}")
    return None


def row_of(name: str) -> QuerySet[Channel]:
    channel, _ = Channel.objects.get_or_create(pk=sha256(name), defaults={"name": storable(name)})
    return Channel.objects.filter(pk=channel.pk)


def _logged(warning: str | None) -> str | None:
    """Log the warning too, for a caller who does not look at what is returned."""
    if warning:
        log.warning("%s", warning)
    return warning


def _record(action: str, by: Person | None, name: str) -> None:
    pauses.count_change()
    activity.record(action, by, None, name)
