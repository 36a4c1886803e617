"""Recent runs as stacked bars: by when each started, and by what became of it."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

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
    is_cut: bool  # More runs started in the past day than it shows.


def of(runs: QuerySet[Run], now: datetime) -> Chart | None:
    """The past day's runs or, on a busy site, the latest of them on a finer scale."""
    recent = runs.filter(times.created_since(now - timedelta(hours=BARS))).order_by("-id")
    found = list(recent.values_list("created_at", "state")[: MAX_RUNS + 1])
    if not found:
        return None
    is_cut = len(found) > MAX_RUNS
    started = [(db.aware(moment).timestamp(), state) for moment, state in found[:MAX_RUNS]]
    end = max(db.aware(now).timestamp(), max(started)[0])
    begin = min(started)[0] if is_cut else end - BARS * _HOUR
    width = next((one for one in _WIDTHS if end - begin <= one * 2 * BARS), _HOUR)

    places = range(int(min(begin, min(started)[0]) // width), int(end // width) + 1)
    states: dict[int, Counter[str]] = {place: Counter() for place in places}
    for seconds, state in started:
        states[int(seconds // width)][state] += 1
    bars = [_bar(place * width, counts) for place, counts in states.items()]
    whole = _bar(begin, sum(states.values(), Counter()))
    return Chart(bars, whole, max(bar.total for bar in bars), _WIDTHS[width], is_cut)


def _bar(start: float, counts: Counter[str]) -> Bar:
    parts, total = [], 0
    for tone, (words, states) in GROUPS.items():
        count = sum(counts[state] for state in states)
        parts.append(Part(tone, words, count, total))
        total += count
    return Bar(datetime.fromtimestamp(start, UTC), parts, total)
