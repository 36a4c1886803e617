"""Starting, claiming, checkpointing and completing a run."""

import json
import time
from collections.abc import Callable, Mapping
from functools import cache
from uuid import UUID

from durable_agent import conf
from durable_agent.codec import columns
from durable_agent.models import Run, Step
from durable_agent.store.db import COMMIT_DURABLY
from durable_agent.store.postgres.rows import Insert, after
from durable_agent.store.postgres.statements import Row, Statement, Values, run

MOMENTS = ("created_at", "queued_at", "parked_at", "due_at", "deadline_at", "finished_at")
OURS = "id = %(run)s::uuid AND lease_token = %(token)s::uuid"
RENEWED = f"lease_until = {after('lease')}"
COMPLETED = f"""state = 'completed', result_json = %(result)s::text, due_at = {after("report_in")},
    finished_at = STATEMENT_TIMESTAMP(), deadline_at = NULL,
    lease_token = NULL, lease_until = NULL"""
CLOCK = "EXTRACT(EPOCH FROM STATEMENT_TIMESTAMP())"

STEP = Insert(Step, run_id="%(run)s::uuid", updated_at="STATEMENT_TIMESTAMP()")
_RUN = Insert(Run, **{name: after(name) for name in MOMENTS})
_QUEUED = "SELECT id FROM durable_agent_run WHERE state = 'queued'"
PAUSE_LOCK = int.from_bytes(b"durable", "big")
_CASTS = {"id": "uuid", "lane": "text"}


def clock_offset(clock: str) -> float:
    """Taken after the answer has come, so it never puts the database's clock too far ahead."""
    return float(clock) - time.monotonic()


_CLAIMED: dict[str, Callable[[str], object]] = {
    "id": UUID,
    **dict.fromkeys(["plan_json", "route_json", "routed_step", "signing_key_id"], str),
    **dict.fromkeys(["signals", "crashes", "revision"], int),
    "parent_id": UUID,
    "trace": str,
    "EXISTS (SELECT FROM durable_agent_step WHERE run_id = run.id)": json.loads,
    "COALESCE(purse_id, id)": UUID,
    "restarts": int,
    "{followers}": json.loads,
    CLOCK: clock_offset,
}


def insert(row: Run, moments: Mapping[str, float | None], backlog: int) -> bool:
    """`moments` are in seconds from now. True if `backlog` runs stand before it in its lane."""
    found = run({**_RUN.values(row), **moments}, _insert(backlog))
    return found is not None and found[0] == "true"


def claim(token: UUID, holder: str, which: Mapping[str, object], *, peek: bool) -> Row | None:
    """The fields of a `Lease`, after its token."""
    values = {"token": token, "holder": holder, "lease": conf.LEASE_SECONDS(), **which}
    row = run(values, _claim(tuple(which), peek))
    return row and [cell and read(cell) for cell, read in zip(row, _CLAIMED.values(), strict=True)]


def append(token: UUID, step: Step) -> bool:
    """A new step's checkpoint at half the cost, as it only locks the run's row.

    False if the lease is lost, or if the step has a row already.
    """
    return bool(run(of_step(token, step), _append()))


def checkpoint(token: UUID, step: Step, *, progress: bool) -> bool:
    """Write the step and renew the lease. False if `token` no longer holds the run."""
    values = {**of_step(token, step), "lease": conf.LEASE_SECONDS()}
    return bool(run(values, _checkpoint(RENEWED + ", crashes = 0" * progress)))


def complete(token: UUID, run_id: UUID, result_json: str, *, report: bool) -> bool:
    return bool(run({"run": run_id, "token": token, **of_end(result_json, report)}, _COMPLETE))


def complete_with(token: UUID, step: Step, *, report: bool) -> bool:
    """The last checkpoint, whose result is the run's."""
    values = {**of_step(token, step), "report_in": conf.LEASE_SECONDS() if report else None}
    return bool(run(values, _checkpoint(COMPLETED.replace("(result)", "(step_result_json)"))))


def leave_to_siblings(run_id: UUID) -> bool:
    return bool(run({"run": run_id}, _LEAVE_TO_SIBLINGS))


def lock_pauses(*, shared: bool) -> None:
    run({"pause_lock": PAUSE_LOCK}, SHARE_PAUSES if shared else _OWN_PAUSES)


def of_step(token: UUID, step: Step) -> dict[str, object]:
    return {"run": step.run_id, "token": token, **STEP.values(step)}


def of_end(result_json: str, report: bool) -> Values:
    report_in = conf.LEASE_SECONDS() if report else None
    return {"result": columns.write(result_json, is_json=True), "report_in": report_in}


def upsert_step(source: str) -> str:
    changes = ", ".join(f'"{name}" = EXCLUDED."{name}"' for name in STEP.columns)
    return f"{STEP.sql(source)} ON CONFLICT (run_id, position) DO UPDATE SET {changes}"


@cache
def _insert(backlog: int) -> Statement:
    ahead = f"{_QUEUED} AND lane = %(run_lane)s::varchar AND rank <= %(run_rank)s::smallint"
    last = f"{ahead} ORDER BY rank, created_at OFFSET {backlog - 1} LIMIT 1"
    return Statement(f"{_RUN.sql()} RETURNING (({last}) IS NOT NULL)::text, {COMMIT_DURABLY}")


@cache
def _claim(which: tuple[str, ...], peek: bool) -> Statement:
    queued = _QUEUED + "".join(f" AND {name} = %({name})s::{_CASTS[name]}" for name in which)
    queued += " ORDER BY rank, created_at LIMIT 1"
    followers = f"({queued} OFFSET 1) IS NOT NULL" if peek else "false"
    return Statement(f"""
    UPDATE durable_agent_run AS run
    SET state = 'running', due_at = NULL, reminders = 0,
        lease_token = %(token)s::uuid, holder = %(holder)s::varchar, {RENEWED}
    WHERE id = ({queued} FOR NO KEY UPDATE SKIP LOCKED)
    RETURNING {", ".join(f"({one.format(followers=followers)})::text" for one in _CLAIMED)}
    """)


@cache
def _append() -> Statement:
    source = f"FROM durable_agent_run WHERE {OURS} FOR SHARE"
    return Statement(f"{STEP.sql(source)} ON CONFLICT DO NOTHING RETURNING {COMMIT_DURABLY}")


@cache
def _checkpoint(changes: str) -> Statement:
    owned = f"UPDATE durable_agent_run SET {changes} WHERE {OURS} RETURNING id"
    step = upsert_step("FROM owned")
    return Statement(f"WITH owned AS ({owned}) {step} RETURNING {COMMIT_DURABLY}")


_COMPLETE = Statement(
    f"UPDATE durable_agent_run SET {COMPLETED} WHERE {OURS} RETURNING {COMMIT_DURABLY}"
)
_LEAVE_TO_SIBLINGS = Statement("""
    UPDATE durable_agent_run AS own SET due_at = NULL
    WHERE id = %(run)s::uuid AND state = 'completed' AND EXISTS (
        SELECT FROM durable_agent_run WHERE parent_id = own.parent_id
        AND parent_position = own.parent_position AND finished_at IS NULL OFFSET 0
    ) RETURNING ''
""")
# These are held until the transaction ends, so they are safe behind PgBouncer.
SHARE_PAUSES = Statement("SELECT pg_advisory_xact_lock_shared(%(pause_lock)s::bigint)::text")
_OWN_PAUSES = Statement("SELECT pg_advisory_xact_lock(%(pause_lock)s::bigint)::text")
