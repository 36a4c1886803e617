"""Which channels are paused, and the fence that keeps that true until an attempt is committed.

Each pause and unpause by a person raises the `revision` of one row, the switch. An attempt commits
only if that revision is still the one that its worker read.
"""

from collections.abc import Mapping
from typing import NamedTuple

from django.db.models import F, QuerySet

from durable_agent import db
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Channel
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.store.postgres import PAUSE_LOCK

SWITCH = sha256(EVERY_CHANNEL)


class Pauses(NamedTuple):
    switch: Channel
    #: Each paused channel, and whether an outage paused it.
    channels: Mapping[str, bool]


def load(*, lock: bool) -> Pauses:
    """The pauses. The switch is read first, so a pause between the two reads fails the fence."""
    if lock:
        lock_shared()
    return Pauses(_switch(Channel.objects.all()), paused())


def none_at(revision: int) -> Pauses:
    return Pauses(Channel.unsaved(name_hash=SWITCH, revision=revision), {})


def paused() -> dict[str, bool]:
    return dict(Channel.objects.exclude(paused_at=None).values_list("name", "by_outage"))


def lock_shared() -> None:
    """Keep every pause as it is until this transaction ends."""
    _lock("pg_advisory_xact_lock_shared")


def lock() -> None:
    """Take this before changing a pause. It waits for the attempts that are being committed."""
    _lock("pg_advisory_xact_lock")


def count_change() -> None:
    switch = _switch(Channel.objects.all())
    Channel.objects.filter(pk=switch.pk).update(revision=F("revision") + 1)


def _lock(function: str) -> None:
    if db.is_postgresql():
        with db.connection().cursor() as cursor:
            cursor.execute(f"SELECT {function}({PAUSE_LOCK})")
    else:
        _switch(Channel.objects.select_for_update())


def _switch(channels: QuerySet[Channel]) -> Channel:
    return channels.get_or_create(pk=SWITCH, defaults={"name": EVERY_CHANNEL})[0]
