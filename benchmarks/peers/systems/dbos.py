"""DBOS, with synchronous workflows.

A client puts them on one queue. Or, with `start=local`, a worker's thread calls them, as the
handler of a web request would, and no queue is involved.
"""

import base64
import pickle
import threading
from functools import cache
from typing import Any

import psycopg
from dbos import DBOS, DBOSClient, SetWorkflowID  # type: ignore[import-not-found]
from sqlalchemy import create_engine  # type: ignore[import-not-found]

from benchmarks.peers import seat
from benchmarks.peers.work import BODIES, Job, add_one

FINISHED = """
    SELECT workflow_uuid, stored.output
    FROM dbos.workflow_status JOIN dbos.workflow_output AS stored USING (workflow_uuid)
    WHERE workflow_uuid = ANY(%s) AND status = 'SUCCESS'
"""

_NAME = "peers"  # Of the application, its version, its queue and the channel that wakes it.

steps = {name: DBOS.step(name=name)(body) for name, body in BODIES.items()}


@DBOS.workflow(name="child")
def child(number: int) -> int:
    return add_one(number)


@DBOS.workflow(name="workflow")
def workflow(shape: str, length: int, number: int) -> Any:
    job, value, settings = Job(shape, length), number, seat.mine().settings
    if shape == "fan-out":
        children = [_start_child(one) for one in job.children(number)]
        results = (one.get_result(polling_interval_sec=settings["poll"]) for one in children)
        return steps["finish"](sum(results))
    for name in job.names():
        value = steps[name](value)
    return value


def install() -> None:
    _launch("installer", threads=1)
    DBOS.destroy()


def start(job: Job, number: int, settings: seat.Settings) -> str:
    if settings["start"] == "local":
        seat.hand_over(*job, number)
        return str(number)
    options = {"queue_name": _NAME, "workflow_name": "workflow", "app_version": _NAME}
    handle = _client().enqueue(options, *job, number)
    if settings["notify"]:
        _notifier().execute(f"NOTIFY {_NAME}")
    return str(handle.workflow_id)


def decode(stored: str) -> Any:
    return pickle.loads(base64.b64decode(stored))


def serve(place: int) -> None:
    settings = seat.mine().settings
    is_local = settings["start"] == "local"
    _launch(f"worker-{place}", settings["threads"])  # It recovers what ran under the same id.
    DBOS.register_queue(
        _NAME,
        worker_concurrency=settings["threads"] * settings["batch"],
        polling_interval_sec=60 if is_local else settings["poll"],
        on_conflict="always_update",
    )
    for _ in range(settings["threads"] if is_local else 0):
        threading.Thread(target=_call_workflows).start()
    seat.say_ready()
    if is_local or not settings["notify"]:
        threading.Event().wait()
    _notifier().execute(f"LISTEN {_NAME}")
    for _ in _notifier().notifies():
        DBOS.wake_queue(_NAME)


def _call_workflows() -> None:
    while True:
        shape, length, number = seat.take_over()
        with SetWorkflowID(str(number)):
            workflow(shape, length, number)


def _start_child(number: int) -> Any:
    if seat.mine().settings["children"] == seat.mine().settings["start"] == "queue":
        return DBOS.enqueue_workflow(_NAME, child, number)
    return DBOS.start_workflow(child, number)


def _launch(executor: str, threads: int) -> None:
    DBOS(
        config={
            "name": _NAME,
            "application_version": _NAME,
            "executor_id": executor,
            "system_database_url": _url(),
            "db_engine_kwargs": _engine_options(),
            "max_executor_threads": threads,
            # Its default of 20 would keep the threads beyond that waiting for a connection.
            "sys_db_pool_size": min(max(threads + 4, 20), seat.MOST_CONNECTIONS),
            "log_level": "ERROR",
        }
    )
    DBOS.launch()


def _engine_options() -> dict[str, Any]:
    """By default it pings before each use of a connection, and prepares no statement."""
    threshold = 5 if seat.mine().settings.get("prepare", True) else None
    return {"pool_pre_ping": False, "connect_args": {"prepare_threshold": threshold}}


def _url() -> str:
    return "postgresql+psycopg://" + seat.mine().url.partition("://")[2]


@cache
def _client() -> Any:
    return DBOSClient(system_database_engine=create_engine(_url(), **_engine_options()))


@cache
def _notifier() -> psycopg.Connection[Any]:
    return psycopg.connect(seat.mine().url, autocommit=True)
