"""The health check. Each part gives a sentence if it is unwell."""

from collections.abc import Collection
from functools import cache

from django.db import Error
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from durable_agent import conf, db, failover
from durable_agent.reports.liveness import liveness
from durable_agent.store import connections

CHECKS = ("database", "migrations", "writes", "workers", "sweeper", "backlog")

_APP = "durable_agent"


def examine(checks: Collection[str] = CHECKS) -> dict[str, str | None]:
    """Each of these checks, and its problem. One that cannot be made has the problem before it."""
    found: dict[str, str | None] = {}
    try:
        with db.connection().cursor() as cursor:
            cursor.execute("SELECT 1")
        found["database"] = None
        found["migrations"] = obstacle = _migrations()
        if not obstacle and "writes" in checks:
            found["writes"] = _writes()
        if not obstacle and not found.keys() >= set(checks):
            alive = liveness()
            found["workers"], found["sweeper"] = alive.worker_problem, alive.sweeper_problem
            found["backlog"] = " ".join(alive.backlog_problems) or None
    except Error as error:  # Its message may name a host or a user.
        obstacle = f"The database {conf.DATABASE()!r} raised {type(error).__name__}: check it."
        found = {}
    return {name: found.get(name, obstacle) for name in CHECKS if name in checks}


def mistake_in(checks: Collection[str]) -> str | None:
    if unknown := [name for name in checks if name not in CHECKS]:
        return f"There is no check {unknown[0]!r}. Choose from {', '.join(CHECKS)}."
    return None


def document(found: dict[str, str | None]) -> dict[str, object]:
    checks = {name: problem or "ok" for name, problem in found.items()}
    return {"ok": not any(found.values()), "checks": checks}


def _writes() -> str | None:
    """It is tried twice, since this process's own connection may be to yesterday's primary."""
    for _ in range(2):
        try:
            connections.try_a_write()
        except Error as error:
            finding = connections.describe(error)
            failover.let_go(db.connection(), error)
            if not failover.says_read_only(error) or db.connection().in_atomic_block:
                break
        else:
            return None
    return f"The database {conf.DATABASE()!r} {finding}, so no run moves. Workers wait for it."


def _migrations() -> str | None:
    recorder = MigrationRecorder(db.connection())
    try:
        applied = set(recorder.migration_qs.filter(app=_APP).values_list("name", flat=True))
    except Error:
        if recorder.has_table():  # Asked only now, since it lists every table.
            raise
        applied = set()
    if missing := sorted(_latest_migrations() - applied):
        command = f"manage.py migrate --database {conf.DATABASE()}"
        return f"The migration {missing[0]} of {_APP} is not applied: run `{command}`."
    return None


@cache
def _latest_migrations() -> frozenset[str]:
    return frozenset(name for _, name in MigrationLoader(None).graph.leaf_nodes(_APP))
