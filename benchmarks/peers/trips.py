"""This engine's round trips to the database, as the relay counts them, with the sweeper at rest."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from benchmarks.peers.contender import Contender, Venue
from benchmarks.peers.figures import Figure
from benchmarks.peers.work import Job

REVIEWED = Job("reviewed", 2)
# psycopg prepares a statement at its sixth use on a connection, which takes a round trip.
WARM_UP_RUNS = 14


def of_steps(venue: Venue, options: Namespace) -> Iterator[Figure]:
    """What each further step of a run adds."""
    more = min(options.steps, 50)
    with _counted(venue, options, "workflow") as one:

        def fewest(job: Job) -> int:
            """A process's first runs also connect and prepare statements."""
            return min(_trips(one, job) for _ in range(4))

        for name, shape in {"trips-step": "count", "trips-paid": "paid"}.items():
            added = fewest(Job(shape, 10 + more)) - fewest(Job(shape, 10))
            yield _figure(name, one, [added / more])


def of_a_reviewed_send(venue: Venue, options: Namespace) -> Iterator[Figure]:
    """Both passes over a chain of a paid draft and a send: before its approval, and after."""
    with _counted(venue, options, "chain") as one:
        for _ in range(WARM_UP_RUNS):
            one.measure(REVIEWED, 1)
        time.sleep(0.1)
        samples = [float(_trips(one, REVIEWED)) for _ in range(options.rounds or 7)]
        yield _figure("trips-reviewed", one, samples)


@contextmanager
def _counted(venue: Venue, options: Namespace, form: str) -> Iterator[Contender]:
    """The client, which starts and approves, goes past the relay and so is not counted."""
    chosen = options.choose("durable", "long", "distant") | {"form": form, "sweep": 3600}
    with replace(venue, relays_clients=False).seating(["durable"]) as (one,):
        one.configure(chosen)
        with one.awake():
            yield one


def _trips(one: Contender, job: Job) -> int:
    before = one.venue.condition.round_trips()
    one.measure(job, 1)
    time.sleep(0.1)  # The worker looks for another run.
    return one.venue.condition.round_trips() - before


def _figure(name: str, one: Contender, samples: list[float]) -> Figure:
    return Figure(name, "distant", "durable", "round trips", one.seat.settings, samples)
