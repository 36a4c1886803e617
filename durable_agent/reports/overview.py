"""The overview's figures. Each reads a bounded number of rows, and only the viewer's own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q
from django.utils.timesince import timesince

from durable_agent.models import Run
from durable_agent.reports import concerning, counting, needs, sentences
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import ENDED, PARKED, Reason, RunState
from durable_agent.rules.waiting import STUCK

OLDEST = 6


@dataclass(frozen=True)
class Tile:
    """How many rows need a person in one way, and the address that lists them."""

    address: str
    count: int
    words: str
    advice: str
    tone: str


@dataclass(frozen=True)
class Wait:
    run: Run
    sentence: str
    age: str


def tiles(viewer: Viewer, lists: Mapping[str, str], now: datetime) -> list[Tile]:
    """`lists` has the address of each list that the viewer may open, by its model's name."""
    found, cap = [], counting.cap_for(viewer.is_limited)
    for need in needs.NEEDS:
        if need.list in lists and (count := counting.at_most(rows := need.rows(viewer), cap)):
            words, advice, tone = need.noun + "s" * (count > 1), need.advice, need.tone
            if need is needs.STUCK_SENDS:
                since = needs.ready_since(rows)
                advice += f" for {_age(since, now)}"
                tone = tone if needs.is_overdue(since, now) else "wait"
            address = f"{lists[need.list]}?{needs.PARAMETER}={need.name}"
            found.append(Tile(address, count, words, advice, tone))
    return found


def unseen(lists: Collection[str]) -> str | None:
    """What the tiles leave out, for want of a permission."""
    if not (barred := sorted({need.list for need in needs.NEEDS} - set(lists))):
        return None
    names = " or ".join(f"{name}s" for name in barred)
    return f"You may not view {names}, so this page cannot tell whether any of them needs a person."


def doubt(viewer: Viewer, lists: Collection[str], problems: Collection[str]) -> str | None:
    """Why a page without tiles is still no all-clear."""
    if problems:
        return "The workers need a person: see the warning above."
    held = Run.objects.filter(state__in=PARKED, reason__in=STUCK)
    # Retries and an outage's pause, which awaits its channel, need only a sweeper to end.
    if not viewer.fleet.why_no_wait_ends:
        held = held.filter(reason__in=set(STUCK) - {Reason.RETRY})
        held = held.exclude(reason=Reason.PAUSED, awaited_id__isnull=False)
    if "run" in lists and viewer.limit(held).exists():
        return "Some runs are held, and may go on only once somebody acts: see Oldest waits."
    return None


def states(viewer: Viewer) -> dict[str, str]:
    """Past the cap, ended runs are estimated, since their number changes slowly."""
    counts = {}
    for state in RunState:
        runs = viewer.limit(Run.objects.filter(state=state))
        count = counting.at_most(runs, counting.cap_for(viewer.is_limited))
        may_guess = count.is_capped and state in ENDED and not viewer.is_limited
        guess = (counting.estimate(runs) or 0) if may_guess else 0
        counts[str(state)] = f"~{guess:,}" if guess > count else str(count)
    return counts


def oldest_waits(viewer: Viewer, now: datetime) -> list[Wait]:
    """The runs that have waited longest, but not for a timer. One that is rechecking counts."""
    is_waiting = ~Q(reason__in=["", Reason.TIMER]) | Q(woken_from__in=STUCK)
    parked = Run.objects.filter(is_waiting, parked_at__isnull=False)
    runs = viewer.limit(parked).only("chain", "key", "parked_at", *sentences.COLUMNS)
    concerning.attach(oldest := list(runs.order_by("parked_at")[:OLDEST]), viewer)
    return [Wait(run, sentences.sentence(run, viewer), _age(run.parked_at, now)) for run in oldest]


def _age(since: datetime | None, now: datetime) -> str:
    if since is None or (now - since).total_seconds() < 60:
        return "under a minute"
    return timesince(since, now, depth=1)
