"""The notices that are yet to be told, and which sweeper tells each."""

from collections.abc import Sequence

from django.db.models import Exists, F, OuterRef, Q, QuerySet

from durable_agent import db
from durable_agent.models import Approval, Digest, Notice, Operation, Run

# A notice that was taken and not told in this time is taken again. Also the pause between digests.
HOLD_SECONDS = 300.0


def due(medium: str) -> QuerySet[Notice]:
    return Notice.objects.filter(medium=medium, due_at__lte=db.Now()).order_by("due_at")


def standing(notices: QuerySet[Notice]) -> QuerySet[Notice]:
    return notices.filter(_still_waits())


def over(notices: QuerySet[Notice]) -> QuerySet[Notice]:
    return notices.exclude(_still_waits())


def _still_waits() -> Q:
    blocked = Run.objects.filter(pk=OuterRef("run_id"), reason=OuterRef("reason"))
    pending = Approval.objects.pending().filter(pk=OuterRef("approval_id"))
    unsettled = Operation.objects.needing_resolution().filter(pk=OuterRef("operation_id"))
    return (
        Q(Exists(blocked), approval_id=None, operation_id=None)
        | Q(Exists(pending))
        | Q(Exists(unsettled))
    )


def take(notice: Notice) -> bool:
    """False if another sweeper was first."""
    row = due(notice.medium).filter(pk=notice.pk)
    return bool(row.update(due_at=db.after(HOLD_SECONDS), tries=F("tries") + 1))


def drop_if_over(notice: Notice) -> bool:
    """Under the run's lock: it may be blocking again just now, find this notice and add none."""
    row = Notice.objects.filter(pk=notice.pk)
    if standing(row).exists():
        return False
    with db.transaction():
        if notice.approval_id is None:
            list(Run.objects.select_for_update().filter(pk=notice.run_id).values_list("pk"))
        if is_over := not standing(row).exists():
            row.delete()
    return is_over


def mark_told(keys: Sequence[str]) -> None:
    for batch in db.by_size(keys, len):
        Notice.objects.filter(pk__in=batch).update(due_at=None)


def is_digest_due() -> bool:
    return due(Notice.MAIL).exists() and not Digest.objects.filter(due_at__gt=db.Now()).exists()


def take_digest() -> bool:
    """Begin the pause before the next one. False if another sweeper was first."""
    Digest.objects.get_or_create(pk=1, defaults={"due_at": db.Now()})
    return bool(Digest.objects.filter(due_at__lte=db.Now()).update(due_at=db.after(HOLD_SECONDS)))
