"""What needs a person. The overview counts each kind, and its list filters by the same query."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Exists, Model, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce

from durable_agent import conf, db
from durable_agent.models import Approval, Operation, Run, Step
from durable_agent.models.indexes import MOVING
from durable_agent.reports import counting, review_queue
from durable_agent.reports.joins import Rows, by_run
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import (
    ENDED,
    OPEN_OPERATIONS,
    ApprovalState,
    Kind,
    OperationState,
    RunState,
    StepState,
)
from durable_agent.rules.waiting import STUCK

#: The parameter of a list's address that names a kind.
PARAMETER = "needs"
#: A retry, a short outage or a deploy keeps a send back for a while on a healthy site too.
_ROUTINE_DELAY = timedelta(minutes=30)


@dataclass(frozen=True)
class Need:
    name: str
    model: type[Model]
    #: From rows of that model to those of this kind.
    narrow: Callable[[Any], Rows]
    noun: str
    advice: str
    tone: str = "bad"
    scope: str = ""  # What the noun leaves unsaid.

    @property
    def list(self) -> str:
        return str(self.model._meta.model_name)

    @property
    def label(self) -> str:
        return f"{self.noun}s {self.scope}".strip()

    def rows(self, viewer: Viewer) -> Rows:
        rows = viewer.limit(self.model._default_manager.all())
        if self.model is Approval:
            rows = by_run(rows, review_queue.span_of_queue(viewer.user))
        return self.narrow(rows)


def _stuck_sends(calls: Rows) -> Rows:
    """Sends that need no further approval, and are kept back all the same.

    They stay so while their run is woken to check again. One whose outcome has blocked its run
    counts as unknown instead, one in line for a limit waits on purpose, and one whose error its
    workflow has caught is not tried again.
    """
    in_a_branch = ~Q(other_reasons="") & Q(other_reasons__regex="|".join(STUCK))
    is_checking = Q(state__in=MOVING, parked_at__isnull=False, woken_from__in=STUCK)
    is_not_taken = Q(state=RunState.QUEUED, queued_at__lt=db.after(-conf.BACKLOG_SECONDS()))
    is_kept_back = (~Q(reason="") & Q(reason__in=STUCK)) | in_a_branch | is_checking | is_not_taken
    in_review = Exists(Approval.objects.undecided().filter(operation=OuterRef("pk")))
    left = Run.objects.filter(pk=OuterRef("run_id"), state__in=[RunState.BLOCKED, *ENDED])
    failed = Step.objects.filter(
        operation=OuterRef("pk"), run=OuterRef("run_id"), state=StepState.FAILED
    )
    sends = calls.filter(~in_review, kind=Kind.SEND, state__in=OPEN_OPERATIONS)
    sends = sends.alias(left=Subquery(left.values("pk")), failed=Subquery(failed.values("pk")[:1]))
    sends = sends.filter(failed=None)
    return by_run(sends.filter(~Q(state=OperationState.UNKNOWN) | Q(left=None)), is_kept_back)


def ready_since(sends: Rows) -> datetime | None:
    """When the first of these sends was approved or, if it needed no approval, was opened."""
    approved = Approval.objects.filter(operation=OuterRef("pk"), state=ApprovalState.APPROVED)
    since = Coalesce(Subquery(approved.values("closed_at")[:1]), "created_at")
    oldest = sends.order_by("run_id").values_list(since, flat=True)[: counting.CAP]
    return min(oldest, default=None)


def is_overdue(since: datetime | None, now: datetime) -> bool:
    """Whether a send that has been ready since then is stuck for longer than is routine."""
    return since is not None and now - since > _ROUTINE_DELAY


def _failed_of_late(runs: Rows) -> Rows:
    a_day_ago = db.after(-timedelta(days=1).total_seconds())
    return runs.filter(state=RunState.FAILED, finished_at__gte=a_day_ago)


STUCK_SENDS = Need("stuck", Operation, _stuck_sends, "stuck send", "Not going out")

#: The gravest first.
# fmt: off
NEEDS = (
    Need("person", Operation, lambda calls: calls.left_unknown(),
         "unknown outcome", "Check with the provider", scope="that need a person"),
    Need("disputed", Operation, lambda calls: calls.disputed(),
         "disputed operation", "Reconcile the effects"),
    Need("blocked", Run, lambda runs: runs.filter(state=RunState.BLOCKED),
         "blocked run", "Each says why"),
    STUCK_SENDS,
    Need("care", Approval, lambda reviews: reviews.decidable().filter(careful=True),
         "careful review", "Low or failed score", "wait"),
    Need("review", Approval, lambda reviews: reviews.decidable().filter(careful=False),
         "review", "Approve, edit or reject", "wait"),
    Need("failed", Run, _failed_of_late,
         "failed run", "Failed in the past 24 hours", "plain", "of the past 24 hours"),
)
# fmt: on
