"""Many slow paid calls at once in one worker process, each a run of its own, beside plain Celery.

A call is a request to the provider, which takes its time to answer.
"""

import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import psycopg

from benchmarks.peers import client
from benchmarks.peers.conditions import CONNECTIONS
from benchmarks.peers.contender import Contender, Venue, together
from benchmarks.peers.figures import Figure
from benchmarks.peers.settings import DEFAULTS
from benchmarks.peers.work import Job
from benchmarks.stage.settings import SERVER_URL


class Body(NamedTuple):
    title: str
    pool: str
    job: Job


BODIES = {
    "sync": Body("threads", "threads", Job("slow", 1)),
    "async": Body("threads and `async def`", "threads", Job("slow-async", 1)),
    "gevent": Body("gevent", "gevent", Job("slow", 1)),
}

_SAMPLE_SECONDS = 0.05
# The connections of the worker and its sweeper, and whether the server has any left.
_COUNT = f"""
    SELECT count(*) FILTER (WHERE datname = %s AND application_name <> %s),
        count(*) >= current_setting('max_connections')::int
            - current_setting('superuser_reserved_connections')::int
    {CONNECTIONS}
"""


def open_files(calls: int) -> int:
    """A call has a socket, and an async one may have an event loop, which takes three files."""
    return 4 * calls + 500


def measure(venue: Venue, options: Namespace) -> Iterator[Figure]:
    systems = [one for one in options.systems if one in ("durable", "plain")]
    for name in options.bodies:
        with venue.seating(systems) as seated:
            yield from _compare(seated, name, options)


def _compare(seated: list[Contender], name: str, options: Namespace) -> list[Figure]:
    body = BODIES[name]
    chosen = {"pool": body.pool, "threads": options.calls, "workers": 1}
    chosen["call_seconds"] = options.call_seconds
    together(lambda one: one.configure(DEFAULTS[one.system] | chosen), seated)
    turns = []
    for one in seated:
        with one.awake():
            one.measure(Job("pipeline", 4), 2)  # Loads what a first run loads.
        facts = "loopback", one.system
        seconds = Figure(f"flight-{name}", *facts, "s", one.seat.settings)
        peaks = Figure(f"connections-{name}", *facts, "connections", one.seat.settings)
        turns.append((one, seconds, peaks))
    figures = [seconds for _, seconds, _ in turns]
    figures += [peaks for one, _, peaks in turns if one.system == "durable"]
    for _ in range(options.rounds or 3):
        for one, seconds, peaks in turns:
            if not seconds.failure:
                try:
                    seconds.samples.append(_round(one, body.job, peaks, options))
                except (client.Failed, psycopg.OperationalError) as error:
                    seconds.failure, peaks.is_floor = " ".join(str(error).split()), True
        turns.reverse()
    return [one for one in figures if one.samples or one.failure]


def _round(one: Contender, job: Job, peaks: Figure, options: Namespace) -> float:
    """Seconds from the first start to the last finish. Adds the most connections to `peaks`."""
    patience = 30 + 6 * options.call_seconds
    with (
        psycopg.connect(SERVER_URL, autocommit=True) as server,
        ThreadPoolExecutor(1) as thread,
        one.awake(),
    ):
        peaks.samples.append(0)
        give_up_at = time.monotonic() + patience
        calls = thread.submit(one.measure, job, options.calls)
        try:
            while True:
                [(held, is_full)] = server.execute(_COUNT, [one.seat.name, client.APPLICATION_NAME])
                peaks.samples[-1] = max(peaks.samples[-1], held)
                if is_full:
                    raise client.Failed(f"PostgreSQL ran out of connections; it held {held}")
                if time.monotonic() > give_up_at:
                    raise client.Failed(f"not finished after {patience:g} s")
                if wait([calls], _SAMPLE_SECONDS).done:
                    return calls.result()
        except BaseException:
            one.vacate()  # Frees the server, and ends the wait of the thread.
            raise
