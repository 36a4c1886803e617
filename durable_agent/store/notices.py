"""Noting what people and receivers are to be told. `sweeper.notices` tells them.

A notice commits together with the change that it tells of, so no crash loses it. With nobody to
tell, nothing is written.
"""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from django.db.models import Q

from durable_agent import conf, db
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Approval, Decision, Notice, Operation, Run, SlackMessage
from durable_agent.models.notices import Medium
from durable_agent.rules.policies import Review
from durable_agent.rules.states import UNDECIDED, OperationState, Reason, RunState
from durable_agent.signals import needs_a_person, person_decided, run_ended
from durable_agent.store import commit
from durable_agent.store.changes import Verb
from durable_agent.store.loaded import LoadedRun
from durable_agent.store.loaded_operation import LoadedOperation
from durable_agent.tenants import NO_TENANT, Tenant


def build(medium: Medium, run_id: UUID, news: Sequence[Any], **columns: Any) -> Notice:
    """`news` makes the key, so the same news is noted only once while its notice exists."""
    key = sha256(":".join(map(str, [medium, run_id, *news])))
    return Notice.unsaved(key=key, medium=medium, run_id=run_id, **columns)


def add(notices: Sequence[Notice]) -> None:
    """Insert notices that are due at once, for a caller that has no `LoadedRun`."""
    for notice in notices:
        notice.due_at = db.Now()
    commit.insert(notices, if_missing=True)


def _note(run: LoadedRun, medium: Medium, news: Sequence[Any], **columns: Any) -> None:
    run.add(build(medium, run.id, news, due_at=run.now, **columns), Verb.INSERT_IF_MISSING)


# Waits for a person. Such a notice stays after it is delivered. So when the run checks its cause
# and blocks again, the new notice has the same key, and nobody is told twice.


def note_parked(run: LoadedRun) -> None:
    row = run.row
    if row.state == RunState.BLOCKED:
        # It is the same wait until its cause changes, or a person or evidence moves the run.
        # News for another branch moves it too, and is no new wait.
        moves = 0 if row.other_reasons else row.change_count
        _note_wait(run, row.reason, [row.detail, moves, row.revision])
    if row.waits_for(Reason.APPROVAL) and media_for_waits():
        undecided = Approval.objects.undecided().filter(run=run.id)
        for pk in run.read(lambda: list(undecided.values_list("pk", flat=True))):
            _note_wait(run, Reason.APPROVAL, [pk], approval_id=pk)


def note_operation(run: LoadedRun, operation: Operation) -> None:
    """Note an operation that needs a person after its run has ended, and so cannot block it."""
    if run.row.has_ended and (operation.dispute or operation.state == OperationState.UNKNOWN):
        wait = [operation.id, operation.attempt_count, operation.accepted_effects]
        reason = operation.dispute or Reason.UNKNOWN_OUTCOME
        _note_wait(run, reason, wait, operation_id=operation.id)


def _note_wait(run: LoadedRun, reason: str, wait: list[Any], **about: Any) -> None:
    for medium in media_for_waits():
        _note(run, medium, [reason, *wait], reason=reason, **about)


def media_for_waits() -> list[Medium]:
    wanted = {
        Medium.NEEDS_A_PERSON: needs_a_person.has_listeners(Run),
        Medium.ALERT: conf.ALERT_EMAILS.raw(),
    }
    return [medium for medium in wanted if wanted[medium]]


# Approvals


def note_opened(run: LoadedRun, approval: Approval, review: Review) -> None:
    """Tell those who may decide it, in the ways that its review asks for."""
    mail = review.wants_mail(by_default=conf.MAIL_REVIEWERS.raw() is True)
    if not (mail or review.slack):
        return
    run.require_lock()  # Only under the lock is the approval inserted at once, and given its id.
    if mail:
        how = Notice.BY_FUNCTION if callable(review.mail) else ""
        _note(run, Medium.FIND_REVIEWERS, [approval.pk], approval_id=approval.pk, target=how)
    if review.slack:
        has_tenant = Tenant.of(run.row.labels) != NO_TENANT
        message = SlackMessage.unsaved(
            approval_id=approval.pk,
            channel="" if callable(review.slack) else review.slack,
            with_content=review.shows_content_in_slack(has_tenant=has_tenant),
        )
        run.add(message)
        _note(run, Medium.SLACK_POST, [approval.pk], approval_id=approval.pk)


def note_changed(run: LoadedRun, approval: Approval, votes: int = 0) -> None:
    """Have the approval's message in Slack updated, after a vote or a change of state."""
    if conf.SLACK_BOT_TOKEN.raw() and approval.pk:
        news = [approval.pk, approval.state, votes]
        _note(run, Medium.SLACK_UPDATE, news, approval_id=approval.pk)


def note_expiry(run: LoadedRun, operation: LoadedOperation) -> None:
    """No worker closes a failed run's approval when it expires, but its buttons must go then."""
    approval = operation.approval if conf.SLACK_BOT_TOKEN.raw() else None
    if approval and approval.pk and approval.state in UNDECIDED and approval.expires_at:
        columns = {"approval_id": approval.pk, "due_at": approval.expires_at}
        notice = build(Medium.SLACK_UPDATE, run.id, [approval.pk, "overdue"], **columns)
        run.add(notice, Verb.INSERT_IF_MISSING)


def note_erased(run_ids: Sequence[UUID]) -> None:
    """Have their content taken out of Slack, and forget the notes that came from there.

    Call it before their pending approvals become void, which even a bare link must then say.
    """
    Notice.objects.filter(run__in=run_ids, medium=Medium.SLACK_CLICK).delete()
    is_outdated = Q(with_content=True) | Q(approval__state__in=UNDECIDED)
    messages = SlackMessage.objects.filter(is_outdated, approval__run__in=run_ids)
    found = messages.values_list("approval__run", "pk")
    add([build(Medium.SLACK_ERASE, run_id, [pk], approval_id=pk) for run_id, pk in found])


# The other signals


def note_decision(run: LoadedRun, decision: Decision) -> None:
    """Note a person's decision. It is made under the run's lock, so its row has an id."""
    if person_decided.has_listeners(Run):
        _note(run, Medium.PERSON_DECIDED, [decision.pk], target=str(decision.pk))


def note_end(run: LoadedRun) -> None:
    """Note the end of a run. A failed run may be resumed, so each end has its own notice."""
    if run_ended.has_listeners(Run):
        _note(run, Medium.RUN_ENDED, [run.now, run.row.state], target=run.row.state)


def note_failed_start(run: Run) -> None:
    """The end of a run that is inserted as failed, because its message could not be run."""
    if run_ended.has_listeners(Run):
        add([build(Medium.RUN_ENDED, run.id, [], target=run.state)])
