"""Two transactions at once, with the winner chosen, and ways to step into a worker's commits."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import count
from unittest.mock import patch

from django.db import connections

from durable_agent import db
from durable_agent.models import Run
from durable_agent.runs import runner
from durable_agent.store import batches, claims, commit
from durable_agent.store.changes import Verb
from durable_agent.store.connections import Pool

_WAITING = {
    "postgresql": """SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'""",
    "mysql": """SELECT count(*) FROM information_schema.innodb_trx
        JOIN information_schema.processlist ON id = trx_mysql_thread_id
        WHERE db = database() AND trx_state = 'LOCK WAIT'""",
}


def work(lease):
    """One pass of a worker over the run that it has claimed."""
    runner.drive(lease, lambda: False)


def work_elsewhere(lease):
    """The same in another process, whose commits never queue behind those of this one."""
    lease.database = _other_pool(db.connection().alias)
    try:
        work(lease)
    finally:
        lease.database.close_idle()


def claim_elsewhere():
    pool = _other_pool(db.connection().alias)
    try:
        with patch("durable_agent.store.connections.for_worker", lambda: pool):
            return claims.claim()
    finally:
        pool.close_idle()


_other_pool = cache(Pool)


def race(winner, loser, *, after, skip=0, loser_waits=True, waiters=1):
    """Stop `winner` once it has run a statement holding the words `after`, and start `loser`.

    The winner goes on only when the database says that the loser waits for its lock, or when a
    loser that is not meant to wait has finished. Returns both futures, done.

    It passes the first `skip` such statements. `waiters` is how many connections the loser blocks.
    """
    stopped, go_on, loser_began = threading.Event(), threading.Event(), threading.Event()
    matches = count()

    def stop_there(execute, sql, params, many, context):
        if not _holds(sql, after) or next(matches) != skip:
            return execute(sql, params, many, context)
        # On PostgreSQL a claim or a commit is one statement. It is stopped before its locks go.
        connection = context["connection"]
        is_alone = "SKIP LOCKED" in sql and not connection.in_atomic_block
        with connection.connection.transaction() if is_alone else nullcontext():
            result = execute(sql, params, many, context)
            stopped.set()
            assert go_on.wait(60), "The loser neither finished nor waited for a lock."
        return result

    def notice_begin(execute, sql, *rest):
        if sql.startswith("BEGIN"):
            loser_began.set()
        return execute(sql, *rest)

    with ThreadPoolExecutor(2) as threads:
        try:
            first = threads.submit(_watched, winner, stop_there)
            until(lambda: stopped.is_set() or first.done())
            assert stopped.is_set(), f"The winner never got there: {first.result()}"
            second = threads.submit(_watched, loser, notice_begin)
            # SQLite has one lock, which every transaction waits for.
            if loser_waits or db.connection().vendor == "sqlite":
                until(lambda: second.done() or someone_waits(loser_began, waiters))
                assert not (loser_waits and second.done()), f"No wait: {second.result()}"
            else:
                until(second.done)
        finally:
            go_on.set()
    return first, second


def overtake(slow, rival, *, at):
    """On PostgreSQL, run `rival` once a statement of `slow` has its snapshot, and no lock yet.

    That statement is the first to hold the words `at`. Returns what `slow` returns.
    """
    is_held = threading.Event()

    def hold(execute, sql, *rest):
        if not is_held.is_set() and _holds(sql, at):
            is_held.set()
            wait = "(SELECT true FROM pg_advisory_xact_lock(7))"
            sql = sql.replace(" WHERE ", f" WHERE {wait} AND ", 1)
        return execute(sql, *rest)

    with ThreadPoolExecutor(2) as threads, db.connection().cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(7)")
        try:
            held = threads.submit(_watched, slow, hold)
            until(lambda: held.done() or someone_waits())
            assert not held.done(), f"It never got there: {held.result()}"
            threads.submit(closing_connections, rival).result()
        finally:
            cursor.execute("SELECT pg_advisory_unlock(7)")
    return held.result()


@contextmanager
def at_commit_of(model, instead, *, skip=0):
    """The first commit that adds a `model` is handed to `instead`, as a function to call.

    By then the worker has made its decision, and holds no lock. The first `skip` do not count.
    `Run` stands for any commit.
    """
    real, matches = commit.commit, count()

    def intercept(changes, database):
        if not _adds(changes, model) or next(matches) != skip:
            return real(changes, database)
        return instead(partial(real, changes, database))

    with patch.object(commit, "commit", intercept):
        yield
    assert next(matches) > skip, f"No commit wrote a {model.__name__}."


def before_commit_of(model, rival, *, skip=0):
    """`rival` commits between a worker's decision and the commit of that decision."""

    def let_it_pass(go_on):
        rival()
        return go_on()

    return at_commit_of(model, let_it_pass, skip=skip)


def work_together(leases, *, sharing, work=work):
    """On PostgreSQL, work on all at once. Their first commits of the model `sharing` are one
    statement, in this order. Returns a future for each, done.
    """
    real, pool, waiting = commit.commit, leases[0].database, threading.local()
    turns = [threading.Event() for _ in leases]
    ready = threading.Semaphore(0)

    def intercept(changes, database):
        if waiting.turn and _adds(changes, sharing):
            turn, waiting.turn = waiting.turn, None
            ready.release()
            turn.wait(60)
        return real(changes, database)

    def work_in_turn(lease, turn):
        waiting.turn = turn
        closing_connections(partial(work, lease))

    def has_joined(so_many):
        return [len(batch.items) for batch in list(batches._open.values())] == [so_many]

    with patch.object(commit, "commit", intercept), ThreadPoolExecutor(len(leases)) as threads:
        passes = [threads.submit(work_in_turn, *one) for one in zip(leases, turns, strict=True)]
        assert all(ready.acquire(timeout=60) for _ in leases)
        with pool.for_statements:
            for so_many, turn in enumerate(turns, 1):
                turn.set()
                until(partial(has_joined, so_many))
    return passes


def _holds(sql, words):
    """A commit on PostgreSQL has many parts, and one of them must hold all the words."""
    parts = re.split(r"\bwrite_\d+ AS ", sql)
    return any(all(word in part for word in words.split()) for part in parts)


def _adds(changes, model):
    added = {type(one.row) for one in changes.writes.values() if one.verb is not Verb.UPDATE}
    return model is Run or model in added


def closing_connections(action):
    """For a thread, which has connections of its own."""
    try:
        return action()
    finally:
        connections.close_all()


def _watched(action, watcher):
    with db.connection().execute_wrapper(watcher):
        return closing_connections(action)


def someone_waits(loser_began=None, at_least=1):
    connection = db.connection()
    if connection.vendor == "sqlite":
        return loser_began.is_set()
    if connection.vendor == "mysql":
        time.sleep(0.15)  # InnoDB refreshes that table only once it has lain unread for 0.1 s.
    with connection.cursor() as cursor:
        cursor.execute(_WAITING[connection.vendor])
        return cursor.fetchone()[0] >= at_least


def until(condition):
    give_up_at = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.01)
