"""Delivering notices: which sweeper takes each, and when one that failed is tried again.

A medium is delivered in one of two ways. `one_by_one` makes a call for each notice. `gathered`
makes one message of all that is due for a recipient, and then leaves them alone for a while.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery, Value
from django.db.models.functions import Coalesce
from django.db.models.lookups import Exact

from durable_agent import db, tenants
from durable_agent.celery import headers
from durable_agent.errors import NotSent
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Approval, Digest, Notice, Operation, Run
from durable_agent.models.notices import Medium
from durable_agent.rules.policies import Backoff, seconds
from durable_agent.rules.states import ApprovalState
from durable_agent.steps import option_errors

log = logging.getLogger(__name__)

T = TypeVar("T")

# A notice that was taken and not told in this time is taken again. Also the pause between digests.
HOLD_SECONDS = 300.0
_WAITS = Backoff(attempts=64, first=4, max=900)  # Only its waits are used.
_MAX_TRIES = 1_000  # About a week. The notice of a wait lasts as long as that wait instead.
_BATCH = 100

# The same news may be noted again for these, so a notice stays after it is told.
_REMEMBERED = (Medium.NEEDS_A_PERSON, Medium.ALERT, Medium.SLACK_CLICK)
# These ask nobody to decide. Any other notice of an approval waits for as long as that is held.
_NEVER_HELD = (Medium.SLACK_UPDATE, Medium.SLACK_ERASE, Medium.SLACK_CLICK)


class Letter(NamedTuple):
    """One message that is ready to go, and the notices that it covers."""

    notices: Sequence[Notice]
    send: Callable[[], object]


def due(*media: str) -> QuerySet[Notice]:
    rows = Notice.objects.filter(medium__in=media, due_at__lte=db.Now())
    return rows.filter(Q(medium__in=_NEVER_HELD) | ~_is_held()).order_by("due_at")


def one_by_one(
    medium: Medium, deliver: Callable[[Notice], object], *, only_while_waiting: bool = False
) -> None:
    """If `deliver` raises, that notice is tried again later, and the others go on."""
    while batch := list(due(medium)[:_BATCH]):
        for notice in batch:
            if not take(notice) or (only_while_waiting and drop_if_over(notice)):
                continue
            try:
                deliver(notice)
            except Exception as error:
                if notice.tries >= _MAX_TRIES and not only_while_waiting:
                    log.error("Gave up on the %s. %r", notice, error)
                    mark_told([notice])
                    continue
                retry_later([notice], error)
                if asked_for := _retry_after(error):
                    due(medium).update(due_at=db.after(asked_for))  # It would refuse these too.
            else:
                mark_told([notice])


def gathered(medium: Medium, compose: Callable[[list[Notice]], Letter | None]) -> None:
    """`compose` gets the due notices of one target whose waits still stand, oldest first."""
    Digest.objects.filter(due_at__lte=db.Now()).delete()
    for target in list(due(medium).order_by().values_list("target", flat=True).distinct()):
        own = due(medium).filter(target=target)
        pause_id = int(sha256(f"{medium}:{target}")[:15], 16)
        if pause := Digest.objects.filter(pk=pause_id).first():
            own.update(due_at=pause.due_at)
            continue
        for notice in over(own):
            drop_if_over(notice)
        # A pause makes them all due at one moment, so the time alone would leave them unsorted.
        notices, is_ours = list(standing(own).order_by("due_at", "approval_id")), False
        try:
            if letter := compose(notices) if notices else None:
                notices, until = list(letter.notices), {"due_at": db.after(HOLD_SECONDS)}
                # Of two sweepers, the one that begins the pause sends. If it dies, the notices are
                # still due when the pause is over.
                if is_ours := Digest.objects.get_or_create(until, pk=pause_id)[1]:
                    letter.send()
                    mark_told(notices)
        except Exception as error:
            wait = retry_later(notices, error)
            if is_ours:
                Digest.objects.filter(pk=pause_id).update(due_at=db.after(wait))
                own = Notice.objects.filter(medium=medium, target=target).exclude(due_at=None)
                own.update(due_at=db.after(wait))


def take(notice: Notice) -> bool:
    """Claim the notice for `HOLD_SECONDS`. False if another sweeper was first."""
    row = due(notice.medium).filter(pk=notice.pk)
    return bool(row.update(due_at=db.after(HOLD_SECONDS), tries=notice.tries + 1))


def mark_told(notices: Sequence[Notice]) -> None:
    """Record the delivery of these notices, which must all be of one medium."""
    for keys in db.chunks([notice.pk for notice in notices]):
        rows = Notice.objects.filter(pk__in=keys)
        if notices[0].medium in _REMEMBERED:
            rows.update(due_at=None, click=None)
        else:
            rows.delete()


def retry_later(notices: Sequence[Notice], error: Exception) -> float:
    """Returns the wait. What only a change of the site can mend is shown on the run's page too."""
    if not notices:
        raise error
    log.warning("Telling people failed, and will be repeated. The %s: %r", notices[0], error)
    if isinstance(error, ImproperlyConfigured):
        option_errors.report_finding(notices[0].run_id, str(error).rstrip("."))
    tries = max(notice.tries for notice in notices) + 1
    wait = _WAITS.wait(tries, elapsed=0, at_least=_retry_after(error))
    assert wait is not None
    for keys in db.chunks([notice.pk for notice in notices]):
        untold = Notice.objects.filter(pk__in=keys).exclude(due_at=None)
        untold.update(due_at=db.after(wait), tries=tries)
    return wait


def _retry_after(error: Exception) -> float:
    return seconds(error.retry_after or 0) if isinstance(error, NotSent) else 0


def as_tenant_of(run: Run, work: Callable[[], T]) -> T:
    """Call it where the run's steps work: in its tenant's schema, which has that tenant's users."""
    given = headers.of_run(run)
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            if problem := tenants.why_not_entered(given):
                raise ImproperlyConfigured(problem)
            outcome.set_result(work())
        except Exception as error:  # Raised in here, it would be reported as a task's failure.
            outcome.set_exception(error)

    headers.call_within(given, run.id, call)
    return outcome.result(timeout=0)


def ask_site(name: str, function: Callable[[Run], T], run: Run) -> T:
    """Call one of the site's functions of a run, as its tenant. An error shows on its page."""

    def call() -> T:
        try:
            return function(run)
        except Exception as error:
            option_errors.report(run.id, name, error)
            raise

    return as_tenant_of(run, call)


# Whether the wait that a notice tells of still stands


def standing(notices: QuerySet[Notice]) -> QuerySet[Notice]:
    return notices.filter(_still_waits())


def over(notices: QuerySet[Notice]) -> QuerySet[Notice]:
    return notices.exclude(_still_waits() | _is_held())


def _is_held() -> Q:
    # Not EXISTS, which under an OR may be planned as a scan of the approvals.
    state = Approval.objects.filter(pk=OuterRef("approval_id")).values("state")
    return Q(Exact(Coalesce(Subquery(state), Value("")), ApprovalState.HELD))


def _still_waits() -> Q:
    blocked = Run.objects.filter(pk=OuterRef("run_id"), reason=OuterRef("reason"))
    pending = Approval.objects.decidable().filter(pk=OuterRef("approval_id"))
    unsettled = Operation.objects.needing_resolution().filter(pk=OuterRef("operation_id"))
    return (
        Q(Exists(blocked), approval_id=None, operation_id=None)
        | Q(Exists(pending))
        | Q(Exists(unsettled))
    )


def drop_if_over(notice: Notice) -> bool:
    """Delete the notice if its wait is over, and say whether it was.

    That takes the run's lock. The run may be blocking again just now, in which case it would find
    this notice and add no new one.
    """
    row = Notice.objects.filter(pk=notice.pk)
    if not over(row).exists():
        return False
    with db.transaction():
        if notice.approval_id is None:
            list(Run.objects.select_for_update().filter(pk=notice.run_id).values_list("pk"))
        if is_over := over(row).exists():
            row.delete()
    return is_over
