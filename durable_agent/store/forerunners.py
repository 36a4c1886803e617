"""Earlier operations for the same work, which were once in doubt and then given up.

A revision opens a new operation for its step, and so does a run that finds a business key free. The
new one has another idempotency key, so the provider cannot tell that it is a repeat. If the earlier
call took effect after all, only asking about that one prevents a second effect.
"""

from datetime import datetime

from django.db.models import Exists, OuterRef, Q, QuerySet

from durable_agent.models import Attempt, Decision, Observation, Operation
from durable_agent.rules.states import IN_DOUBT, Action, Kind, OperationState
from durable_agent.store import approvals, db, leases, observations, operations, runs
from durable_agent.store.leases import Lease
from durable_agent.store.operations import Snapshot


def of(seen: Snapshot, *, is_revised: bool) -> list[Snapshot]:
    """The forerunners of a step's own operation. `is_revised` says that it replaces a step."""
    own = seen.operation
    found: list[Operation] = []
    if own.key_hash:
        found += with_key(own.key_hash)
    if is_revised and own.kind == Kind.SEND:
        found += _once_in_doubt().filter(run=own.run_id, step_name=own.step_name)
    others = [one for one in dict.fromkeys(found) if one != own]
    return [Snapshot(one, list(one.attempts.all()), None, seen.run) for one in others]


def with_key(key_hash: str) -> QuerySet[Operation]:
    """Those that once held this business key."""
    return _once_in_doubt().filter(~Q(key_hash=""), key_hash=key_hash, held_key=None)


def _once_in_doubt() -> QuerySet[Operation]:
    doubtful = Q(reported__in=IN_DOUBT) | Q(reported="", lost_at__isnull=False)
    attempts = Attempt.objects.filter(doubtful, operation=OuterRef("pk"))
    return Operation.objects.filter(Exists(attempts)).select_related("payload")


def is_cleared_by_person(own: Operation, earlier: Snapshot) -> bool:
    """Whether sending again rests on a person's word, and not on a lookup's alone."""
    if not observations.is_absent_by_lookup(earlier.operation):
        return True
    return _is_resend_ordered(own, earlier.operation, earlier.attempts[-1].started_at)


def _is_resend_ordered(own: Operation, earlier: Operation, since: datetime) -> bool:
    """Whether a person has said to send this work again, at that time or later."""
    about_it = Q(operation=earlier) | Q(run_id=own.run_id, operation__step_name=own.step_name)
    return Decision.objects.filter(about_it, action=Action.RESEND, decided_at__gte=since).exists()


def is_repeat_wanted(own: Operation, earlier: Operation) -> bool:
    """Whether a person ordered a resend when the earlier effect was on record already."""
    first_seen = earlier.observations.filter(kind=Observation.EFFECT).earliest("id")
    return _is_resend_ordered(own, earlier, first_seen.observed_at)


def hand_key_back(lease: Lease, own: Operation, earlier: Operation) -> None:
    """Give the business key back to the operation that turned out to have the effect.

    The step then shares that one's result, as with any key that is held. Safe to repeat.
    """
    with db.transaction():
        run = leases.lock(lease)
        if (own := operations.fetch(own.id)).state == OperationState.PENDING:
            approvals.void_all(run, own, "The provider already has this effect.")
            operations.change(own, held_key=None)
    with db.transaction():
        operations.settle(runs.lock(earlier.run_id), operations.fetch(earlier.id))
