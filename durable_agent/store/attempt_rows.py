"""An attempt as a row, and what its receipts say. Nothing here writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from durable_agent import codec
from durable_agent.models import Approval, Attempt, Operation
from durable_agent.rules import recovery
from durable_agent.rules.budgets import Cost
from durable_agent.rules.failures import Failure
from durable_agent.rules.gate import Clearance
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.states import (
    OperationState,
    Outcome,
)
from durable_agent.store import (
    approvals,
    channels,
    receipts,
)
from durable_agent.store.observations import Effect


@dataclass(frozen=True)
class Terms:
    timeout: float
    settle: float
    recoverable: bool = False
    key: ProviderKey | None = None
    relies_on_key: bool = False


@dataclass(frozen=True)
class Report:
    """What the worker saw of its own call."""

    outcome: Outcome
    effect: Effect | None = None
    failure: Failure | None = None
    is_wrong: bool = False  # Its `outcome=` check says that this is not the effect that was meant.
    cost: Cost | None = None


def clearance_json(approval: Approval | None, clearance: Clearance) -> str:
    approvers = [one.for_receipt() for one in approvals.approvers(approval)]
    digest = approval.digest if approval else None
    return codec.canonical({"approvers": approvers, "digest": digest, "gate": clearance.findings})


def build(
    operation: Operation,
    now: datetime,
    token: UUID,
    terms: Terms,
    earlier: Sequence[Attempt],
    **fields: str,
) -> Attempt:
    deadline = now + timedelta(seconds=terms.timeout)
    return Attempt(
        operation=operation,
        number=operation.attempt_count + 1,
        payload_hash=operation.payload_hash,
        channel_hash=channels.short_hash(operation.channel),
        lease_token=token,
        key_number=recovery.next_key_number(earlier),
        key_scope=terms.key.scope if terms.key else "",
        key_expires_at=recovery.key_expiry(terms.key, earlier, now) if terms.key else None,
        started_at=now,
        deadline=deadline,
        settles_at=deadline + timedelta(seconds=terms.settle),
        **fields,
    )


def in_flight(attempt: Attempt, terms: Terms) -> dict[str, object]:
    """The fields of the operation while this attempt is under way."""
    return {
        "state": OperationState.IN_FLIGHT,
        "attempt_count": attempt.number,
        "deadline": attempt.deadline,
        "recoverable": terms.recoverable,
    }


def intent_facts(attempt: Attempt) -> dict[str, Any]:
    expiry = attempt.key_expires_at
    key = expiry and {"scope": attempt.key_scope, "expiresAt": receipts.timestamp(expiry)}
    fresh = {"idempotencyKey": attempt.idempotency_key} if attempt.key_number else {}
    return facts(attempt, deadline=receipts.timestamp(attempt.deadline), providerKey=key, **fresh)


def outcome_facts(attempt: Attempt, report: Report) -> dict[str, Any]:
    effect, error = report.effect and report.effect.ref, report.failure and report.failure.name
    return facts(attempt, result=report.outcome, effect=effect, error=error)


def facts(attempt: Attempt, **more: object) -> dict[str, Any]:
    return {"attempt": attempt.number, **codec.loads(attempt.clearance_json), **more}
