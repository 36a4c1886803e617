"""Two transactions at once, with the winner chosen."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from django.db import connections

from durable_agent import db

_WAITING = {
    "postgresql": """SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'""",
    "mysql": """SELECT count(*) FROM information_schema.innodb_trx
        JOIN information_schema.processlist ON id = trx_mysql_thread_id
        WHERE db = database() AND trx_state = 'LOCK WAIT'""",
}


def race(winner, loser, *, after, loser_waits=True):
    """Stop `winner` once it has run a statement holding the words `after`, and start `loser`.

    The winner goes on only when the database says that the loser waits for its lock, or when a
    loser that is not meant to wait has finished. Returns both futures, done.
    """
    stopped, go_on, loser_began = threading.Event(), threading.Event(), threading.Event()

    def stop_there(execute, sql, *rest):
        result = execute(sql, *rest)
        if not stopped.is_set() and all(word in sql for word in after.split()):
            stopped.set()
            go_on.wait(60)
        return result

    def notice_begin(execute, sql, *rest):
        if sql.startswith("BEGIN"):
            loser_began.set()
        return execute(sql, *rest)

    with ThreadPoolExecutor(2) as threads:
        try:
            first = threads.submit(_watched, winner, stop_there)
            _until(lambda: stopped.is_set() or first.done())
            assert stopped.is_set(), f"The winner never got there: {first.result()}"
            second = threads.submit(_watched, loser, notice_begin)
            # SQLite has one lock, which every transaction waits for.
            if loser_waits or db.connection().vendor == "sqlite":
                _until(lambda: second.done() or _someone_waits(loser_began))
                assert not (loser_waits and second.done()), f"No wait: {second.result()}"
            else:
                _until(second.done)
        finally:
            go_on.set()
    return first, second


def _watched(action, watcher):
    try:
        with db.connection().execute_wrapper(watcher):
            return action()
    finally:
        connections.close_all()


def _someone_waits(loser_began):
    connection = db.connection()
    if connection.vendor == "sqlite":
        return loser_began.is_set()
    if connection.vendor == "mysql":
        time.sleep(0.15)  # InnoDB refreshes that table only once it has lain unread for 0.1 s.
    with connection.cursor() as cursor:
        cursor.execute(_WAITING[connection.vendor])
        return cursor.fetchone()[0] > 0


def _until(condition):
    give_up_at = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.01)
