"""What runs in a system's client process: starting runs, holding the clock, checking results."""

import fcntl
import os
import select
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import psycopg

from benchmarks.peers import seat
from benchmarks.peers.work import Job

PATIENCE_SECONDS = 120.0
APPLICATION_NAME = "benchmark-client"  # Tells its connections from those of the workers.


class Failed(Exception):
    """A system lost a run, ran one twice or computed a wrong result."""


def enter(environment: dict[str, str]) -> None:
    os.environ.pop("DJANGO_SETTINGS_MODULE", None)
    os.environ.update(environment, PGAPPNAME=APPLICATION_NAME)
    fcntl.fcntl(seat.pipe("bell"), fcntl.F_SETPIPE_SZ, 2**20)


def install() -> None:
    seat.system().install()


def start(job: Job, numbers: range, settings: seat.Settings, callers: int = 1) -> list[str]:
    """Each run is started by a call of its own, as a web request would start it."""
    begin = seat.system().start
    if callers == 1 or len(numbers) == 1:
        return [begin(job, number, settings) for number in numbers]
    return list(_threads(callers).map(lambda number: begin(job, number, settings), numbers))


def measure(job: Job, numbers: range, settings: seat.Settings, callers: int = 1) -> float:
    """Seconds from the first start until another connection sees the last run finished."""
    began = time.perf_counter()
    ids = start(job, numbers, settings, callers)
    for id in ids if job.shape == "reviewed" else ():
        _approve(id)
    rung = hear(len(ids))
    stored = _wait_until_stored(ids)
    seconds = time.perf_counter() - began
    expected = [job.result(number) for number in numbers]
    if sorted(rung) != sorted(expected):
        raise Failed(f"{seat.mine().system} ran a last step twice, or on a wrong value.")
    if stored and [seat.system().decode(stored[id]) for id in ids] != expected:
        raise Failed(f"{seat.mine().system} stored a wrong result.")
    return seconds


def one_at_a_time(job: Job, numbers: range, settings: seat.Settings) -> list[float]:
    seconds = []
    for number in numbers:
        # Uneven, so that no start keeps time with a polling loop.
        time.sleep(0.005 + number * 7 % 10 / 2000)
        seconds.append(measure(job, range(number, number + 1), settings))
    return seconds


def hear(runs: int) -> list[int]:
    """Sleep until the bell has rung so often, and return the results that it gave."""
    bell, heard = seat.pipe("bell"), bytearray()
    while (left := runs - heard.count(b"\n")) > 0:
        if not select.select([bell], [], [], PATIENCE_SECONDS)[0]:
            raise Failed(f"{seat.mine().system} left {left} of {runs} runs unfinished.")
        heard += os.read(bell, 2**20)
    return [int(result) for result in heard.split()]


def rings() -> list[int]:
    """The results that the bell has given and nobody has heard."""
    return hear(1) if select.select([seat.pipe("bell")], [], [], 0)[0] else []


def pace(runs: int) -> float:
    """Runs a second, while workers drain a queue. The first tenth is a warm-up."""
    hear(runs // 10 + 1)
    began = time.perf_counter()
    return len(hear(runs)) / (time.perf_counter() - began)


def _approve(id: str) -> None:
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while not seat.system().approve(id):
        if time.monotonic() > give_up_at:
            raise Failed(f"{seat.mine().system} never asked for an approval.")
        time.sleep(0.02)


def _wait_until_stored(ids: list[str]) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    query, give_up_at = seat.system().FINISHED, time.monotonic() + PATIENCE_SECONDS
    while query:
        stored.update(_observer().execute(query, [ids]).fetchall())
        if not (ids := [id for id in ids if id not in stored]):
            break
        if time.monotonic() > give_up_at:
            raise Failed(f"{seat.mine().system} never stored the end of {len(ids)} runs.")
        time.sleep(0.0002)
    return stored


@cache
def _observer() -> psycopg.Connection[Any]:
    return psycopg.connect(seat.mine().direct_url, autocommit=True)


@cache
def _threads(callers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(callers)
