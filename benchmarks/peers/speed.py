"""Steps a second and latency, in alternating rounds."""

import math
import statistics
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

import psycopg

from benchmarks.peers import client, settings
from benchmarks.peers.contender import Contender, Venue
from benchmarks.peers.figures import Figure
from benchmarks.peers.seat import Settings
from benchmarks.peers.work import Job

WORKS = ("short", "large", "pipeline", "fan-out", "paid-fan-out", "latency", "long")
SHORT = Job("count", 10)

_UNITS = {"latency": "ms", "long": "s"}
# The works that a target depends on get more rounds.
_JUDGED = {
    "loopback": ("short", "pipeline", "fan-out", "latency", "long"),
    "slow-disk": ("pipeline",),
}


@dataclass(frozen=True)
class Work:
    """A batch is so many runs of the job. A round repeats the batch until `seconds` have passed."""

    name: str
    job: Job
    runs: int
    seconds: float

    @classmethod
    def sized(cls, name: str, options: Namespace) -> "Work":
        sizes = {
            "short": (SHORT, options.runs),
            "large": (Job("large", 10), options.runs // 6 or 1),
            "pipeline": (Job("pipeline", 4), options.runs),
            "fan-out": (Job("fan-out", options.children + 1), 1),
            "paid-fan-out": (Job("paid-fan-out", options.children + 1), 1),
            "latency": (SHORT, options.runs // 30 or 1),
            "long": (Job("count", options.steps), 1),
        }
        return cls(name, *sizes[name], options.round_seconds)

    @property
    def unit(self) -> str:
        return _UNITS.get(self.name, "steps/s")

    def suits(self, system: str, condition: str) -> bool:
        if self.name == "paid-fan-out":
            return system == "durable"  # No peer has budgets.
        if system == "plain" and condition != "loopback":
            return False  # It never meets the database.
        return self.name != "fan-out" or system not in ("plain", "bare")

    def warm_up(self, one: Contender) -> None:
        """Opens the connections of every thread, and prepares their statements."""
        job = SHORT if self.name == "long" else self.job
        runs = min(max(self.runs, 4), max(12 * one.seat.settings["threads"], 40))
        with one.awake():
            one.measure(job, 1 if job.fans_out else runs)

    def round(self, one: Contender) -> float:
        seconds: list[float] = []
        with one.awake():
            one.measure(Job("count", 2), 2)  # Plans its statements again, after a vacuum.
            while sum(seconds) < self.seconds:
                seconds += self._batch(one)
        if self.name == "latency":
            return statistics.median(seconds) * 1000
        mean = statistics.mean(seconds)
        return mean if self.name == "long" else self.runs * self.job.steps / mean

    def _batch(self, one: Contender) -> list[float]:
        if self.name != "latency":
            return [one.measure(self.job, self.runs)]
        return one.ask(client.one_at_a_time, self.job, one.numbers(self.runs), one.seat.settings)


def measure(venue: Venue, options: Namespace) -> Iterator[Figure]:
    condition = venue.condition.name
    works = [Work.sized(name, options) for name in WORKS if name in options.only]
    systems = [one for one in options.systems if any(w.suits(one, condition) for w in works)]
    with venue.seating(systems) as seated:
        for work in works:
            able = [one for one in seated if work.suits(one.system, condition)]
            for one in able if options.tune else ():
                _tune(one, work, seated, options)
            yield from _compare(able, work, seated, options)


def _compare(
    able: list[Contender], work: Work, seated: list[Contender], options: Namespace
) -> list[Figure]:
    condition = seated[0].venue.condition.name
    figures = [
        Figure(work.name, condition, one.system, work.unit, _chosen(one, work, options))
        for one in able
    ]
    turns = list(zip(able, figures, strict=True))
    for _ in range(options.rounds or (7 if work.name in _JUDGED.get(condition, ()) else 3)):
        for one, figure in turns:
            # Each message of a plain chain carries the rest, so one long round takes long enough.
            if not (figure.samples and (work.name, one.system) == ("long", "plain")):
                _take_turn(one, work, figure, seated)
        turns = turns[1:] + turns[:1]
    return figures


def _take_turn(one: Contender, work: Work, figure: Figure, seated: list[Contender]) -> None:
    """Add one round to the figure."""
    one.make_room(figure.settings, seated)
    if not (figure.samples and one.workers):
        one.configure(figure.settings)
        work.warm_up(one)
    one.sql("VACUUM ANALYZE")  # Now, so that autovacuum has no reason to come in a round.
    figure.samples.append(work.round(one))
    one.note_connections()


def _tune(one: Contender, work: Work, seated: list[Contender], options: Namespace) -> None:
    condition, costs = one.venue.condition.name, dict[str, float]()

    def attempt(candidate: Settings) -> float:
        figure = Figure(work.name, condition, one.system, work.unit, candidate)
        try:
            for _ in range(options.rounds or 3):
                _take_turn(one, work, figure, seated)
        except (client.Failed, psycopg.OperationalError) as error:
            # Most likely it wanted more connections than the server has.
            figure.failure = " ".join(str(error).split())
            one.start_afresh()
        print(f"  Tried {one.system} {work.name} {candidate}: {figure}")
        if figure.failure:
            return math.inf
        return figure.median if work.name in _UNITS else -figure.median

    def cost(candidate: Settings) -> float:
        if (key := str(candidate)) not in costs:
            costs[key] = attempt(candidate)
        return costs[key]

    best, fixed = _chosen(one, work, options), options.choose.overrides.get(one.system, {})
    for choices in settings.CHOICES[one.system]:
        candidates = [best | choice | fixed for choice in choices if _applies(choice, work)]
        best = min([best, *candidates], key=cost)
    if cost(best) == math.inf:
        raise client.Failed(f"{one.system} failed at {work.name} with every setting.")
    settings.keep(one.system, work.name, condition, best)


def _applies(choice: Settings, work: Work) -> bool:
    if work.name in _UNITS and choice.keys() & {"batch", "prefetch"}:
        return False
    if work.job.fans_out:  # The parent holds a thread while it waits.
        return choice != {"threads": 1}
    return "children" not in choice


def _chosen(one: Contender, work: Work, options: Namespace) -> Settings:
    return dict(options.choose(one.system, work.name, one.venue.condition.name))
