"""Holding a channel's calls while its provider is away, and letting them go on afterwards.

`rules.breaker` has the rules. The channel's row says only since when the provider is away or back.
All else is read from the channel's attempts, so a worker that dies leaves nothing to clean up.
"""

import logging
from collections.abc import Iterable
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from durable_agent import db
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Attempt, Channel, Operation, Run
from durable_agent.rules import breaker, causes
from durable_agent.rules.breaker import Away, Recovering
from durable_agent.rules.causes import Stop
from durable_agent.rules.recovery import Stake
from durable_agent.rules.states import OPEN_OPERATIONS, Outcome, Reason, RunState
from durable_agent.sends import channels
from durable_agent.sends.ledger import channel_index_key
from durable_agent.store import activity, pauses, transitions

log = logging.getLogger(__name__)

# Enough to find a streak among the repeats of calls that have failed before, and an hour of probes.
_LOOK_BACK = 200
_FIELDS = (
    "number",
    "reported",
    "is_outage",
    "is_risky_probe",
    "key_scope",
    "lost_at",
    "started_at",
)
# The runs that an outage holds. One that a person's pause holds has no `awaited_id`.
_IS_HELD = Q(state=RunState.WAITING, reason=Reason.PAUSED, awaited_id__isnull=False)


# What workers see


def note(name: str, outcome: Outcome, is_probe: bool) -> None:
    """Tell the breaker of a committed outcome. Outside an outage, an answer costs no query."""
    if outcome not in breaker.ANSWERS:
        _note_failure(name)
    elif is_probe:
        note_answer(name)


def _note_failure(name: str) -> None:
    def must_trip() -> bool:
        channel = _find(name)
        is_open = channel is None or channel.paused_at is None or channel.is_recovering
        return is_open and _is_failing(name, channel)

    if not must_trip():
        return
    with db.transaction():
        pauses.lock()
        # Ask again under the lock, or a person's pause could become one that lifts itself.
        if must_trip():
            channels.row_of(name).update(paused_at=db.Now(), by_outage=True)
            activity.record("pause", None, None, name)
            # Its name may come from a call's arguments, so `durable status` gives that.
            log.warning("A channel holds its calls, because its provider is away.")


def note_answer(name: str) -> None:
    """The provider has answered a probe, or has shown what became of a call that was in doubt."""
    if is_away(name):
        with db.transaction():
            pauses.lock()
            if is_away(name):
                channels.row_of(name).update(resumed_at=db.Now())
    _reopen_if_recovered(name)


def hold(name: str, stake: Stake, *, is_in_a_hurry: bool, lock: bool) -> Stop | None:
    """Why the breaker holds this call, or None if it may start now.

    With `lock`, no other call starts before this one commits. A call that `is_in_a_hurry` has a
    retry deadline, so it would rather use up its tries than wait. It may, as long as the provider
    provably turns calls away, since that causes no doubt.
    """
    if lock:  # A query of its own, so that the clock is read after the wait for the lock.
        Channel.objects.select_for_update().filter(pk=sha256(name)).first()
    channel = _find(name)
    if channel is None or not channel.by_outage:
        return None
    phase = _phase(channel)
    if phase.room(stake) or (is_in_a_hurry and phase.is_turning_calls_away):
        return None
    return causes.HELD_IN_AN_OUTAGE[stake](channel=name).until_released(channel.id)


# What the sweeper does


def release_held() -> list[Run]:
    """Queue the held runs that may now make their call. The gate has the last word on each.

    Once a channel is open again, `transitions.wake_awaiting` queues the rest.
    """
    released = []
    for channel in _with_clock(_in_outage()):
        if not (channel.is_recovering and _reopen_if_recovered(channel.name)):
            released += transitions.queue_batch(Q(pk__in=_next_in_line(channel)) & _IS_HELD)
    return released


def seconds_until_release() -> float:
    """How long until a held run may go, or infinity if none is held. The test kit asks this."""
    waits = [
        _phase(channel).seconds_to_wait(stake)
        for channel in _with_clock(_in_outage())
        for stake in Stake
        if _held(channel, [stake]).exists()
    ]
    return min(waits, default=float("inf"))


def _next_in_line(channel: Channel) -> list[UUID]:
    """Probes take turns: the newest untried call, one that has failed before, the oldest untried.

    Any one of these alone could keep the channel shut for good. A provider may fail certain calls
    every time, or every call the first time, as a mail server's greylisting does.
    """
    phase = _phase(channel)
    if isinstance(phase, Recovering):
        oldest = _held(channel, Stake).order_by("rank", "created_at")
        room = min(phase.room(Stake.NOTHING), transitions.BATCH)
        return list(oldest.values_list("pk", flat=True)[:room])
    calls = Operation.objects.filter(channel=channel.name, state__in=OPEN_OPERATIONS)
    newest = calls.order_by("attempt_count", "-run_id")
    failed = calls.filter(attempt_count__gt=0).order_by("run__queued_at")
    line = [newest, failed, calls.order_by("attempt_count", "run_id")][phase.probes % 3]
    for stakes in ([Stake.NOTHING, Stake.DOUBT], [Stake.LAST_TRY]):
        held = _held(channel, filter(phase.room, stakes))
        for chosen in (line, newest):
            if run_id := chosen.filter(run__in=held).values_list("run_id", flat=True).first():
                return [run_id]
    return []


def _held(channel: Channel, stakes: Iterable[Stake]) -> QuerySet[Run]:
    codes = [causes.HELD_IN_AN_OUTAGE[stake].code for stake in stakes]
    return Run.objects.filter(_IS_HELD, awaited_id=channel.id, cause__in=codes)


def _reopen_if_recovered(name: str) -> bool:
    """End the outage if its recovery is over, or no call is held that could go gradually."""

    def has_recovered() -> bool:
        if (channel := _find(name)) is None or not channel.is_recovering:
            return False
        return _phase(channel).is_over or not _held(channel, Stake).exists()

    if not has_recovered():
        return False
    with db.transaction():
        pauses.lock()
        if is_open := has_recovered():
            channels.row_of(name).update(paused_at=None, by_outage=False)
            activity.record("unpause", None, None, name)
            log.info("A channel is open again, because its provider is back.")
    return is_open


# Reading


def _in_outage() -> QuerySet[Channel]:
    return Channel.objects.filter(by_outage=True)


def _with_clock(rows: Any) -> QuerySet[Channel]:
    timed: QuerySet[Channel] = rows.annotate(now=db.Now())
    return timed


def _find(name: str) -> Channel | None:
    return _with_clock(Channel.objects.filter(pk=sha256(name))).first()


def is_away(name: str) -> bool:
    return (channel := _find(name)) is not None and channel.is_away


def _attempts(name: str) -> QuerySet[Attempt]:
    made = Attempt.objects.filter(channel_hash=channel_index_key(name), presumed="")
    return made.only(*_FIELDS).order_by("-id")


def _is_failing(name: str, channel: Channel | None) -> bool:
    since = channel and channel.resumed_at
    latest = _attempts(name).exclude(reported="")[:_LOOK_BACK]
    return breaker.is_away(one for one in latest if not since or one.started_at >= since)


def _phase(channel: Channel) -> Away | Recovering:
    """Where the breaker of a channel in an outage stands. The row needs the clock as `now`."""
    since = channel.resumed_at if channel.is_recovering else channel.paused_at
    assert since is not None
    attempts, seconds = _attempts(channel.name), (channel.now - since).total_seconds()
    # By id, which is indexed. Comparing times would read every attempt that the channel has had.
    before = attempts.filter(started_at__lt=since).first()
    later = attempts.filter(id__gt=before.pk if before else 0)
    if channel.is_recovering:
        return Recovering(seconds, later.count())
    probes = list(later[:_LOOK_BACK])
    risky = later.filter(is_risky_probe=True).exclude(reported=Outcome.NOT_SENT)
    ended = next((one for one in probes if one.result != Outcome.IN_FLIGHT), before)

    def seconds_since(attempt: Attempt | None) -> float:
        return (channel.now - attempt.started_at).total_seconds() if attempt else seconds

    return Away(
        seconds,
        idle_seconds=seconds_since(next(iter(probes), None)),
        seconds_without_news=seconds_since(next(filter(breaker.is_news, probes), None)),
        probes=later.count(),
        doubts=sum(map(breaker.may_need_a_person, risky)),
        is_turning_calls_away=ended is not None and ended.result == Outcome.NOT_SENT,
        is_probing=bool(probes) and probes[0] is not ended,
    )
