"""The channels: which are paused, and how the latest calls on each went."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

from durable_agent.models import Channel, Operation
from durable_agent.reports import counting, times
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.sends import channel_names

MAX_CALLS = 500
MAX_DOUBTS = 12
RECENT = timedelta(days=7)


@dataclass(frozen=True)
class Traffic:
    name: str
    pause: Channel | None
    calls: Counter[str]  # By state.
    doubt: str | None  # A warning, if the name that a person paused looks mistyped.

    @property
    def by_state(self) -> list[tuple[str, int]]:
        return self.calls.most_common()


@dataclass(frozen=True)
class Channels:
    every_pause: Channel | None
    each: list[Traffic]
    calls: int


def doubt_about(name: str, viewer: Viewer) -> str | None:
    """A warning if the name looks mistyped.

    A viewer whom `VISIBLE` limits gets none, since it could name another tenant's channels.
    """
    return None if viewer.is_limited else channel_names.doubt_about(name)


def of(viewer: Viewer, now: datetime) -> Channels:
    """Paused ones first, then the busiest. A limited viewer has only those of their own calls."""
    first_id = times.first_id(now - RECENT)
    recent = Operation.objects.calls().filter(run_id__gte=first_id)
    latest = viewer.limit(recent).order_by("-run_id").values_list("channel", "state")
    latest = latest[: min(MAX_CALLS, counting.cap_for(viewer.is_limited))]
    calls: dict[str, Counter[str]] = defaultdict(Counter)
    for name, state in latest:
        calls[name][state] += 1
    paused = {one.name: one for one in Channel.objects.exclude(paused_at=None)}
    every_pause = paused.pop(EVERY_CHANNEL, None)
    names = {*calls} if viewer.is_limited else {*calls, *paused}
    doubts = channel_names.doubts(sorted(names - calls.keys())[:MAX_DOUBTS])
    each = [Traffic(name, paused.get(name), calls[name], doubts.get(name)) for name in names]
    each.sort(key=lambda one: (not one.pause, -one.calls.total(), one.name))
    return Channels(every_pause, each, len(latest))
