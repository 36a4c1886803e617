"""This engine with many finished runs stored, or many queued, beside a database with few.

The two databases take turns, and each pair of rounds gives one ratio. A machine that slows down for
a while then slows both sides of that ratio.
"""

import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg

from benchmarks.peers import client
from benchmarks.peers.contender import Contender, Venue, together
from benchmarks.peers.figures import Figure
from benchmarks.peers.speed import SHORT, Work

RUN, STEP = "durable_agent_run", "durable_agent_step"
REAL_STARTS = 40
SETTLING_SECONDS = 90

# A version 7 UUID for the copy number `n`, a millisecond after the one before it.
_ID = """(lpad(to_hex((extract(epoch FROM run.created_at) * 1000)::bigint - 86400000 + n), 12, '0')
    || '7' || left(md5(n::text), 19))::uuid"""
_COLUMNS = """
    SELECT column_name, data_type FROM information_schema.columns
    WHERE table_schema = current_schema() AND table_name = %s
        AND is_identity = 'NO' AND is_generated = 'NEVER'
"""
_TABLES_OF_A_RUN = """
    SELECT table_name FROM information_schema.columns
    WHERE table_schema = current_schema() AND starts_with(table_name, 'durable_agent_')
        AND column_name = 'run_id'
"""


def stored(venue: Venue, options: Namespace) -> Iterator[Figure]:
    """Timed as `short` is."""
    work = Work.sized("short", options)
    with _two_databases(venue, work, options) as (empty, full):
        with _settling([empty, full]):
            _store(full, options.stored)
        for one in (empty, full):
            work.round(one)  # The load has pushed what they read most out of the server's cache.
        sides = {"stored-none": empty, "stored": full}
        yield from _alternate(sides, "stored-ratio", work.round, options.rounds or 15)


def queued(venue: Venue, options: Namespace) -> Iterator[Figure]:
    """Workers drain a long queue and a short one."""
    work, rounds = Work.sized("short", options), options.rounds or 7

    def drain(one: Contender) -> float:
        with one.awake():
            one.ask(client.rings)
            return one.ask(client.pace, work.runs) * SHORT.steps

    with _two_databases(venue, work, options) as (few, many):
        enough = rounds * (2 * work.runs + 200)
        with _settling([few, many]):
            originals = {few: _queue(few, enough), many: _queue(many, max(options.queued, enough))}
        figures = _alternate({"queued-few": few, "queued": many}, "queued-ratio", drain, rounds)
        for one, original in originals.items():
            _check_copies(one, original)
        yield from figures


@contextmanager
def _two_databases(venue: Venue, work: Work, options: Namespace) -> Iterator[list[Contender]]:
    with venue.seating(["durable", "durable"]) as seated:
        together(lambda one: one.configure(options.choose("durable", "short", "loopback")), seated)
        together(work.round, seated)
        yield seated


def _alternate(
    sides: dict[str, Contender], ratio: str, rate: Callable[[Contender], float], rounds: int
) -> list[Figure]:
    """The rates of the small side and of the large one, and the large one's share in each round."""
    turns = [
        (one, Figure(name, "loopback", "durable", "steps/s", one.seat.settings))
        for name, one in sides.items()
    ]
    small, large = (figure for _, figure in turns)
    for _ in range(rounds):
        for one, figure in turns:
            figure.samples.append(rate(one))
        turns.reverse()  # So that neither always goes first.
    shares = [b / a for a, b in zip(small.samples, large.samples, strict=True)]
    return [small, large, Figure(ratio, "loopback", "durable", "times", large.settings, shares)]


@contextmanager
def _settling(seated: list[Contender]) -> Iterator[None]:
    """After a load, finish the writing that it left, and wait until commits are as quick as before.

    Otherwise the rounds would measure a disk that is still busy with the load.
    """
    before = sorted(_commit_seconds(seated[0]) for _ in range(5))[2]
    yield
    for one in seated:
        one.sql("VACUUM (FREEZE, ANALYZE)")
    seated[0].sql("CHECKPOINT")
    os.sync()
    quiet, give_up_at = 0, time.monotonic() + SETTLING_SECONDS
    while quiet < 3:
        if time.monotonic() > give_up_at:
            print(f"Commits are still slow {SETTLING_SECONDS} s after the load. Measuring anyway.")
            return
        time.sleep(1)
        quiet = quiet + 1 if _commit_seconds(seated[0]) < 2 * before else 0


def _commit_seconds(one: Contender) -> float:
    """The time of 200 commits that flush the log and touch no table."""
    with psycopg.connect(one.seat.direct_url, autocommit=True) as connection:
        began = time.perf_counter()
        for _ in range(200):
            connection.execute("SELECT pg_logical_emit_message(true, 'probe', '')")
        return time.perf_counter() - began


def _store(one: Contender, runs: int) -> None:
    """Copies of a finished run and its rows, as if one had run each millisecond yesterday."""
    [(original,)] = one.sql(f"SELECT id FROM {RUN} ORDER BY finished_at DESC LIMIT 1")
    _copy(one, original, runs, "n * interval '1 millisecond' - interval '1 day'")
    if one.sql(f"SELECT count(*) FROM {STEP}")[0][0] < runs * SHORT.steps:
        raise client.Failed("The stored runs lack steps.")


def _queue(one: Contender, runs: int) -> object:
    """Real starts, until the backlog is such that a start publishes nothing. Then copies."""
    one.start(SHORT, REAL_STARTS)
    [(last,)] = one.sql(f"SELECT id FROM {RUN} ORDER BY created_at DESC LIMIT 1")
    _copy(one, last, runs - REAL_STARTS, "n * interval '1 microsecond'")
    return last


def _check_copies(one: Contender, original: object) -> None:
    """They all began with the number of the last real start."""
    results = one.sql(f"""
        SELECT DISTINCT result_json FROM {RUN} WHERE finished_at NOTNULL
        AND created_at > (SELECT created_at FROM {RUN} WHERE id = '{original}')
    """)
    if {result for (result,) in results} - {str(SHORT.result(one.next_number - 1))}:
        raise client.Failed(f"The queued runs gave wrong results: {results}.")


def _copy(one: Contender, original: object, runs: int, shift: str) -> None:
    """Copy a run, and its rows in every table. The times of the copy `n` are moved by `shift`."""
    keys = {RUN: "id"} | {table: "run_id" for (table,) in one.sql(_TABLES_OF_A_RUN)}
    statements = [
        _copies(one, table, key, original, runs, shift)
        for table, key in keys.items()
        if one.sql(f"SELECT 1 FROM {table} WHERE {key} = %s LIMIT 1", original)
    ]
    with ThreadPoolExecutor() as threads:
        list(threads.map(one.sql, statements))


def _copies(one: Contender, table: str, key: str, original: object, runs: int, shift: str) -> str:
    def value(name: str, kind: str) -> str:
        column = f'original."{name}"'
        if name == "result_id":  # As random as Celery's, so that new ones land all over its index.
            return "gen_random_uuid()::text"
        if kind == "uuid":
            other = "gen_random_uuid()" if name == "id" else column
            return f"CASE {column} WHEN '{original}' THEN copy ELSE {other} END"
        return f"{column} + {shift}" if kind.startswith("timestamp") else column

    values = {f'"{name}"': value(name, kind) for name, kind in one.sql(_COLUMNS, table)}
    return f"""
        SET session_replication_role = replica;  -- Checks no foreign key.
        WITH copies AS MATERIALIZED (
            SELECT n, {_ID} AS copy FROM {RUN} AS run, generate_series(1, {runs}) AS n
            WHERE run.id = '{original}'
        ), original AS MATERIALIZED (SELECT * FROM {table} WHERE {key} = '{original}')
        INSERT INTO {table} ({", ".join(values)})
        SELECT {", ".join(values.values())}
        FROM copies, LATERAL (SELECT * FROM original WHERE n > 0 OFFSET 0) AS original
    """
