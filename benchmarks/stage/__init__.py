"""A real worker on PostgreSQL and Redis, with a database and a queue of its own.

DATABASE_URL and CELERY_BROKER_URL name the servers.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

import django
import psycopg
from django.core.management import call_command
from django.db import connection
from redis import Redis

from benchmarks.stage.settings import CELERY_BROKER_URL, SCRATCH, SERVER_URL

os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.stage.settings"

redis = Redis.from_url(CELERY_BROKER_URL)


@contextmanager
def scratch_space() -> Iterator[None]:
    django.setup()
    with psycopg.connect(SERVER_URL, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {SCRATCH}")
        try:
            call_command("migrate", verbosity=0)
            yield
        finally:
            connection.close()
            server.execute(f"DROP DATABASE {SCRATCH} WITH (FORCE)")
            redis.delete(SCRATCH, f"_kombu.binding.{SCRATCH}")


@contextmanager
def worker(concurrency: int, *options: str) -> Iterator[None]:
    command = [sys.executable, "-m", "celery", "--quiet", "--app", "benchmarks.stage.tasks"]
    command += ["worker", f"--concurrency={concurrency}", f"--hostname={SCRATCH}", *options]
    command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    with subprocess.Popen(command, env={**os.environ, "C_FORCE_ROOT": "1"}) as process:
        try:
            yield
        finally:
            process.terminate()


def messages() -> int:
    return int(redis.llen(SCRATCH))


def peak_connections(condition: str, value: object, is_over: Event) -> int:
    """The most connections to the scratch database that met the condition, sampled every 20 ms."""
    count = f"""SELECT count(*) FROM pg_stat_activity
        WHERE datname = %s AND backend_type = 'client backend' AND {condition}"""
    peak = 0
    with psycopg.connect(SERVER_URL, autocommit=True) as server:
        while not is_over.wait(0.02):
            [(held,)] = server.execute(count, [SCRATCH, value])
            peak = max(peak, held)
    return peak


def wait_until(condition: Callable[[], object], what: str, *, every: float = 0.01) -> None:
    give_up_at = time.monotonic() + 600
    while not condition():
        if time.monotonic() > give_up_at:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(every)
