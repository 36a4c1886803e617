"""Recent runs as stacked bars: by when each ended or else started, and by its state."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import QuerySet

from durable_agent import db
from durable_agent.models import Run
from durable_agent.reports import times
from durable_agent.rules.states import RunState

MAX_RUNS = 1_000
BARS = 24
# From the bottom of a bar to its top, each by the tone that it is drawn in.
GROUPS = {
    "bad": ("failed or blocked", (RunState.FAILED, RunState.BLOCKED)),
    "good": ("completed", (RunState.COMPLETED,)),
    "plain": ("rejected or cancelled", (RunState.REJECTED, RunState.CANCELLED)),
    "wait": ("waiting", (RunState.WAITING,)),
    "busy": ("queued or running", (RunState.QUEUED, RunState.RUNNING)),
}

_HOUR = 3600
_WIDTHS = {1: "second", 5: "5 seconds", 15: "15 seconds", 60: "minute", 300: "5 minutes"}
_WIDTHS |= {900: "15 minutes", _HOUR: "hour"}


@dataclass(frozen=True)
class Part:
    tone: str
    words: str
    count: int
    below: int


@dataclass(frozen=True)
class Bar:
    start: datetime
    parts: list[Part]
    total: int


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    whole: Bar
    highest: int
    width: str
    is_cut: bool  # The past day has more runs than it shows.


def of(runs: QuerySet[Run], now: datetime) -> Chart | None:
    """The past day's runs or, on a busy site, the latest of them on a finer scale."""
    if not (found := _latest(runs, now - timedelta(hours=BARS))):
        return None
    is_cut = len(found) > MAX_RUNS
    placed = [(db.aware(moment).timestamp(), state) for moment, state in found[:MAX_RUNS]]
    end = max(db.aware(now).timestamp(), max(placed)[0])
    begin = min(placed)[0] if is_cut else end - BARS * _HOUR
    width = next((one for one in _WIDTHS if end - begin <= one * 2 * BARS), _HOUR)

    places = range(int(min(begin, min(placed)[0]) // width), int(end // width) + 1)
    states: dict[int, Counter[str]] = {place: Counter() for place in places}
    for seconds, state in placed:
        states[int(seconds // width)][state] += 1
    bars = [_bar(place * width, counts) for place, counts in states.items()]
    whole = _bar(begin, sum(states.values(), Counter()))
    return Chart(bars, whole, max(bar.total for bar in bars), _WIDTHS[width], is_cut)


def _latest(runs: QuerySet[Run], since: datetime) -> list[tuple[datetime, str]]:
    """Newest first. A run that waited for days and has just failed is among them."""
    ended = runs.filter(finished_at__gte=since).order_by("-finished_at")
    found: list[Any] = list(ended.values_list("finished_at", "state")[: MAX_RUNS + 1])
    if len(found) > MAX_RUNS:  # Nothing older is shown, so it need not be searched.
        since = found[-1][0]
    unfinished = runs.filter(times.created_since(since), finished_at=None).order_by("-id")
    found += unfinished.values_list("created_at", "state")[: MAX_RUNS + 1]
    return sorted(found, reverse=True)


def _bar(start: float, counts: Counter[str]) -> Bar:
    parts, total = [], 0
    for tone, (words, states) in GROUPS.items():
        count = sum(counts[state] for state in states)
        parts.append(Part(tone, words, count, total))
        total += count
    return Bar(datetime.fromtimestamp(start, UTC), parts, total)
