"""On PostgreSQL, a call that meets no obstacle takes two round trips, and its run's end one.

They write the very rows that `operations`, `attempts` and `endings` would. Each may decline, having
written nothing, and the caller then takes the long way.
"""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.db import Error, IntegrityError
from django.utils import timezone

from durable_agent import conf
from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import Attempt, Charge, Observation, Receipt, Step
from durable_agent.rules.budgets import Cost
from durable_agent.rules.gate import EVERY_CHANNEL, Clearance
from durable_agent.rules.states import Kind, OperationState, RunState, StepState
from durable_agent.store import (
    attempt_rows,
    db,
    history,
    key_holders,
    leases,
    operations,
    receipts,
    sharing,
)
from durable_agent.store.attempt_rows import Report, Terms
from durable_agent.store.leases import Lease
from durable_agent.store.operations import Intent
from durable_agent.store.postgres import calls, runs, statements
from durable_agent.store.postgres.statements import Row, Statement


class Begun(NamedTuple):
    attempt: Attempt
    lag: float  # Its times were taken at most this long before the database got it.


def are_open() -> bool:
    sharing.reclaim()
    connection = db.connection()
    return connection.vendor == "postgresql" and not connection.in_atomic_block


def begin(
    lease: Lease, step: Step, intent: Intent, clearance: Clearance, terms: Terms
) -> Begun | None:
    """Stages 1 and 6 for a step that has no row. Raises if it may or may not have committed."""
    if key_holders.is_within_a_tenant(intent.key_hash):
        return None  # An older operation may hold that key for the whole site.
    now = _now(lease)
    operation, payload = operations.build(lease, now, step, intent)
    cleared = attempt_rows.clearance_json(None, clearance)
    attempt = attempt_rows.build(operation, now, lease.token, terms, [], clearance_json=cleared)
    vars(operation).update(attempt_rows.in_flight(attempt, terms), revision=1)
    receipt = _receipt(
        lease, now, ReceiptKind.INTENT, operation, **attempt_rows.intent_facts(attempt)
    )
    values = {
        **calls.OPERATION.values(operation),
        **calls.PAYLOAD.values(payload),
        **calls.ATTEMPT.values(attempt),
        **runs.STEP.values(step),
        "step_state": StepState.RUNNING,
        "step_operation_id": operation.id,
        "step_attempts": 1,
        "signing_key": lease.signing_key_id,
        "every_channel": EVERY_CHANNEL,
        "max_calls": conf.MAX_PAID_CALLS(),
        "pause_lock": runs.PAUSE_LOCK,
    }
    statement = calls.begin(is_paid=step.kind == Kind.PAID, is_child=bool(lease.parent_id))
    row = _write(lease, receipt, values, runs.SHARE_PAUSES, calls.LOCK_RUN, statement)
    if row is None:
        return None
    attempt.pk = int(row[0])
    history.remember(lease, payload)
    return _as_begun(step, attempt, float(row[-1]) - db.aware(now).timestamp())


def find_begun(lease: Lease, step: Step) -> Begun | None:
    """After `begin` has raised. The run's lock makes this wait for a commit that is on its way."""
    with db.transaction():
        leases.lock(lease)
        ours = Attempt.objects.filter(operation=operations.id_for(step), lease_token=lease.token)
        attempt = ours.select_related("operation").first()
    return _as_begun(step, attempt, calls.MAX_LAG) if attempt else None


def attest(lease: Lease, attempt: Attempt, report: Report, step: Step) -> bool:
    """Stage 7 for a first attempt whose result has completed its step."""
    operation, effect, is_paid = attempt.operation, report.effect, step.kind == Kind.PAID
    is_plain = attempt.number == 1 and step.state == StepState.COMPLETED
    if not (is_plain and effect and (is_paid or not report.cost) and are_open()):
        return False
    with suppress(Error):  # The long way is safe after a commit whose answer was lost.
        now, cost = _now(lease), report.cost or Cost()
        facts = attempt_rows.outcome_facts(attempt, report)
        receipt = _receipt(lease, now, ReceiptKind.OUTCOME, operation, **facts)
        observation = Observation.unsaved(
            operation_id=operation.id,
            attempt_number=1,
            kind=Observation.EFFECT,
            ref=effect.ref,
            is_stand_in=effect.is_stand_in,
            source=Observation.WORKER,
            observed_at=now,
        )
        where = {"run_id": lease.run_id, "position": step.position, "attempt": 1}
        charge = Charge.unsaved(**where, **vars(cost), restarts=lease.restarts, created_at=now)
        values = {
            **calls.OBSERVATION.values(observation),
            **calls.CHARGE.values(charge),
            **runs.STEP.values(step),
            "revision": operation.revision,
            "attempt": attempt.pk,
        }
        statement = calls.attest(is_paid=is_paid, is_charged=bool(report.cost))
        if _write(lease, receipt, values, calls.LOCK_RUN, statement):
            operation.state, operation.revision = OperationState.DONE, operation.revision + 1
            return True
    return False


def complete(lease: Lease, result_json: str, *, report: bool) -> bool:
    """The end of a run that has receipts, with the closing one."""
    if not are_open():
        return False
    receipt = _receipt(lease, _now(lease), ReceiptKind.CLOSING, None, state=RunState.COMPLETED)
    values = dict(runs.of_end(result_json, report))
    return receipt.sequence > 1 and bool(
        _write(lease, receipt, values, calls.LOCK_RUN, calls.complete())
    )


def _write(lease: Lease, receipt: Receipt, values: dict[str, Any], *sql: Statement) -> Row | None:
    values |= calls.RECEIPT.values(receipt)
    values |= {"run": lease.run_id, "token": lease.token, "purse": lease.purse}
    values |= {"lease": conf.LEASE_SECONDS(), "renew_below": conf.LEASE_SECONDS() * 0.9}
    lease.last_receipt, row = None, None
    # Another run took the business key at the same moment, or a body has spoilt the session.
    with suppress(IntegrityError, *sharing.SPOILT_SESSION):
        row = statements.run(values, *sql)
    if row:
        lease.last_receipt = receipt.sequence, receipt.hash
        lease.clock_offset = runs.clock_offset(row[-1])
    return row


def _receipt(
    lease: Lease, now: datetime, kind: ReceiptKind, operation: Any, **facts: Any
) -> Receipt:
    last = lease.last_receipt or receipts.last_of(lease.run_id)
    return receipts.build(lease.run_id, now, last, kind, operation, **facts)


def _now(lease: Lease) -> datetime:
    """The database's clock, late by at most the time that its last answer took to arrive."""
    now = datetime.fromtimestamp(lease.clock_offset + time.monotonic(), UTC)
    return now if settings.USE_TZ else timezone.make_naive(now, timezone.get_default_timezone())


def _as_begun(step: Step, attempt: Attempt, lag: float) -> Begun:
    step.operation, step.attempts, step._state.adding = attempt.operation, 1, False
    return Begun(attempt, lag)
