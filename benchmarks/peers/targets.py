"""The targets, each judged on the figures of one run."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.peers.figures import Figure
from benchmarks.peers.flight import BODIES
from benchmarks.peers.settings import DURABLE_PEERS

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "below": operator.lt}


@dataclass(frozen=True)
class Verdict:
    measure: str
    target: str
    value: float | None  # None if a system did not finish the work.
    is_floor: bool
    is_met: bool


class _Unfinished(Exception):
    """A system did not finish the work, so there is no number to judge."""


class _Reading:
    """Looks up the figures for one target, and notes whether one of them was only a floor."""

    def __init__(self, figures: list[Figure]) -> None:
        self.found = {(one.measure, one.condition, one.system): one for one in figures}
        self.is_floor = False

    def figure(self, measure: str, condition: str = "loopback", system: str = "durable") -> Figure:
        figure = self.found[measure, condition, system]
        if figure.failure:
            raise _Unfinished
        self.is_floor |= figure.is_floor
        return figure

    def median(self, measure: str, condition: str = "loopback", system: str = "durable") -> float:
        return self.figure(measure, condition, system).median

    def over(
        self, measure: str, condition: str = "loopback", peers: tuple[str, ...] = DURABLE_PEERS
    ) -> float:
        """Ours divided by the best of the peers: the highest rate, or the shortest time."""
        ours = self.figure(measure, condition)
        best = max if ours.unit == "steps/s" else min
        return ours.median / best(self.median(measure, condition, peer) for peer in peers)

    def peak(self, measure: str) -> float:
        return max(self.figure(measure).samples)

    def trips(self, measure: str) -> float:
        return round(self.median(measure, "distant"), 1)  # The relay counts the odd heartbeat.

    def extra_memory(self) -> float:
        return self.median("pss") - self.median("pss", system="plain")

    def unaccounted(self) -> float:
        """A system that never came back would repeat no send either."""
        accounted = self.median("sends-finished") + self.median("sends-unknown")
        return self.median("sends-received") - accounted


def judge(figures: list[Figure]) -> Iterator[Verdict]:
    """A target is left out unless all that it compares was measured."""
    read = _Reading(figures)
    for name, comparison, bound, measured in _targets(read):
        read.is_floor, target = False, f"{comparison} {bound}"
        try:
            value = measured()
        except KeyError:
            continue
        except _Unfinished:
            yield Verdict(name, target, None, False, False)
        else:
            is_met = _COMPARISONS[comparison](value, bound) and not read.is_floor
            yield Verdict(name, target, value, read.is_floor, is_met)


def _targets(read: _Reading) -> list[tuple[str, str, float, Callable[[], float]]]:
    over, of, trips = read.over, read.median, read.trips
    over_plain = partial(over, peers=("plain",))
    return [
        ("Paid call and send ÷ fastest peer", "at least", 1, lambda: over("pipeline")),
        ("Paid call and send, 1 ms commits", "at least", 1, lambda: over("pipeline", "slow-disk")),
        ("10-step runs ÷ fastest peer", "at least", 2, lambda: over("short")),
        ("Fan-out ÷ fastest peer", "at least", 1, lambda: over("fan-out")),
        ("Round trips, draft and reviewed send", "at most", 14, lambda: trips("trips-reviewed")),
        ("Round trips, checkpoint", "at most", 1, lambda: trips("trips-step")),
        ("Round trips, paid call", "at most", 2, lambda: trips("trips-paid")),
        *(
            (f"Calls in flight, {body.title}: {what}", "at most", bound, measured)
            for name, body in BODIES.items()
            for what, bound, measured in [
                ("time ÷ plain Celery", 1.4, partial(over_plain, f"flight-{name}")),
                ("connections", 10, partial(read.peak, f"connections-{name}")),
            ]
        ),
        ("Steps/s, stored ÷ empty", "at least", 0.9, lambda: of("stored-ratio")),
        ("Steps/s, long ÷ short queue", "at least", 0.8, lambda: of("queued-ratio")),
        ("Latency ÷ fastest peer", "below", 1, lambda: over("latency")),
        ("Latency ÷ plain Celery", "below", 1, lambda: over_plain("latency")),
        ("Long run ÷ fastest peer", "at most", 0.5, lambda: over("long")),
        ("MB of PSS gained after the first tenth", "at most", 5, lambda: of("pss-growth")),
        ("MB of PSS over plain Celery, with the sweeper", "at most", 25, read.extra_memory),
        ("Sends repeated after a kill", "at most", 0, lambda: of("sends-repeated")),
        ("Sends neither finished nor shown as unknown", "at most", 0, read.unaccounted),
        ("Seconds to resume, pool process killed", "at most", 2, lambda: of("resume-pool")),
        ("Seconds to resume, worker killed", "at most", 2, lambda: of("resume-worker")),
    ]
