"""The queue that hands each reviewer a different approval.

A claim only keeps reviewers from doing the same work. It never stops anybody from deciding.
"""

from typing import Any

from django.db.models import OuterRef, Q, QuerySet, Subquery

from durable_agent import db
from durable_agent.errors import Stale
from durable_agent.models import Approval, Payload, Run, visibility
from durable_agent.models.querysets import ApprovalQuerySet
from durable_agent.reports import counting
from durable_agent.rules.states import UNDECIDED, ApprovalState

ORDER = ("-careful", "id")
CLAIM_SECONDS = 600


def waiting() -> ApprovalQuerySet:
    """The queue, in the order in which it is handed out."""
    return Approval.objects.decidable().order_by(*ORDER)


def state_of(approval: Any) -> str:
    """Return the approval's state, but `expired` as soon as its time is up.

    The row stays `pending` until a worker gets to its run. The caller must have annotated the
    approval with the database's time as `now`.
    """
    if approval.state in UNDECIDED and approval.is_overdue(approval.now):
        return ApprovalState.EXPIRED
    return str(approval.state)


def latest_version(approval: Approval) -> Approval | None:
    """The newest approval of the same step, if an edit or a change has replaced this one."""
    after = approval.run.approvals.filter(
        operation__step_name=approval.operation.step_name, id__gt=approval.pk
    )
    return after.select_related("operation").order_by("id").last()


def reason_of_precondition(approval: Approval) -> str:
    """Return why the approval is void if its precondition withdrew it, and otherwise "".

    That reason is written for anybody who may read the approval. Other reasons may name a reviewer,
    so only the admin and the commands show those.
    """
    if approval.state != ApprovalState.VOID or latest_version(approval):
        return ""
    rows = Payload.objects.filter(pk=approval.operation_id).only("error_json")
    error = payload.shown_error if (payload := rows.first()) else None
    return approval.void_because if error and error.is_a(Stale) else ""


def free_for(user: Any) -> QuerySet[Approval]:
    """The approvals that this user has not decided and nobody else holds. `who=` is not asked."""
    started = Run.objects.filter(pk=OuterRef("run_id"), started_by=user.pk)
    # Not EXISTS, which under an OR may be planned as a scan of every run.
    rows = waiting().not_decided_by(user).alias(own_run=Subquery(started.values("pk")))
    rows = rows.filter(_free(user), Q(exclude_starter=False) | Q(own_run=None))
    return visibility.limit(rows, user).defer("content_json", "preview_json")


def span_of_queue(user: Any) -> Q:
    """A lower bound on the ids of the runs with pending approvals, if that speeds the queue up.

    Those runs are mostly recent. Told so, PostgreSQL reads only a tenant's recent runs.
    """
    if not (db.is_postgresql() and visibility.is_limited(user)):
        return Q()
    pending = Approval.objects.pending().order_by("run_id")
    oldest = pending.values_list("run_id", flat=True).first()
    span = Q(pk__gte=oldest) if oldest else Q()
    return span if counting.seems_few(visibility.runs(user).filter(span)) else Q()


def held_by(user: Any) -> QuerySet[Approval]:
    return Approval.objects.filter(claimed_until__gt=db.Now(), claimed_by=str(user.pk))


def take(approval: Approval, user: Any) -> bool:
    """Claim it for the user. False if someone else has it, or is taking or deciding it now."""
    row = waiting().filter(_free(user), pk=approval.pk)
    return _set(row, claimed_by=str(user.pk), claimed_until=db.after(CLAIM_SECONDS))


def release(user: Any) -> None:
    if ids := list(held_by(user).values_list("pk", flat=True)):
        rows = Approval.objects.filter(pk__in=ids, claimed_by=str(user.pk))
        _set(rows, claimed_by="", claimed_until=None)


def _free(user: Any) -> Q:
    return Q(claimed_until=None) | Q(claimed_until__lte=db.Now()) | Q(claimed_by=str(user.pk))


def _set(rows: QuerySet[Approval], **fields: Any) -> bool:
    """Update the rows that are not locked, and return whether there were any.

    Waiting for a row without holding its run's lock could deadlock with a decision.
    """
    with db.transaction():
        ids = list(rows.order_by().select_for_update(skip_locked=True).values_list("pk", flat=True))
        return bool(Approval.objects.filter(pk__in=ids).update(**fields))
