"""Stages 3 and 4: asking for approval of exact content, and storing people's answers."""

from datetime import timedelta
from uuid import UUID

from durable_agent import codec
from durable_agent.errors import Conflict, InvalidValue, Rejected, Stale
from durable_agent.models import Approval, Run
from durable_agent.rules import withdrawals
from durable_agent.rules.people import Person
from durable_agent.rules.states import UNDECIDED, Action, ApprovalState, OperationState
from durable_agent.sends import holds, ledger, recipients
from durable_agent.sends.review import ReviewRequest
from durable_agent.store import notices, receipts, transitions
from durable_agent.store.loaded import LoadedRun, locked
from durable_agent.store.loaded_operation import LoadedOperation


class NoteNeeded(InvalidValue):
    """A rejection, or an approval in careful review, came without a note."""


# The worker's decisions


def ask(
    operation_id: UUID,
    request: ReviewRequest,
    replacing: Approval | None,
    because: str,
    run: LoadedRun,
) -> None:
    """Open a review, unless the operation or its approval has moved since the gate looked."""
    operation = run.operation(operation_id)
    if operation.approval == replacing and operation.row.state == OperationState.PENDING:
        ledger.void_approval(run, operation, because)
        _open(run, operation, request)


def withdraw(operation_id: UUID, error: Stale, run: LoadedRun) -> None:
    """Void the approval of a send whose precondition no longer holds, and abandon the send."""
    operation = run.operation(operation_id)
    if operation.row.state == OperationState.PENDING:
        ledger.void_approval(run, operation, withdrawals.because(str(error)))
        ledger.abandon(run, operation, error)


def expire(operation_id: UUID, run: LoadedRun) -> None:
    """Close the approval if it is undecided and overdue. The send then raises `Rejected`."""
    operation = run.operation(operation_id)
    approval = operation.approval
    if approval and approval.state in UNDECIDED and approval.is_overdue(run.now):
        ledger.close_approval(run, approval, ApprovalState.EXPIRED)
        ledger.abandon(run, operation, Rejected("Nobody decided before the review expired."))


# People's decisions. Repeating one changes nothing.


def approve(approval: Approval, person: Person, digest: str, note: str) -> tuple[Run, Approval]:
    with locked(approval.run_id) as run:
        approval, operation = _reload(run, approval)
        _check_digest(approval, digest)
        # Voters are compared by id alone, unlike in `decisions_by`, or a user who changed their
        # name could vote twice.
        has_voted = approval.state == ApprovalState.PENDING and any(
            one.id == person.id for one in operation.approvers
        )
        if approval.state != ApprovalState.APPROVED and not has_voted:
            _check_open(run, operation, approval)
            _vote(run, operation, approval, person, note)
    return run.row, approval


def edit(
    approval: Approval,
    person: Person,
    digest: str,
    note: str,
    request: ReviewRequest,
    *,
    vote: bool,
) -> tuple[Run, Approval]:
    """Replace the content. Earlier votes lapse; with `vote`, the editor's is the first new one."""
    with locked(approval.run_id) as run:
        approval, operation = _reload(run, approval)
        _check_digest(approval, digest)
        if approval.decisions.filter(action=Action.EDIT, user_id=person.id).exists():
            successor = operation.row.approvals.filter(id__gt=approval.pk).earliest("id")
            if successor.digest == request.digest(operation.row):
                return run.row, successor
        _check_open(run, operation, approval)
        _check_note(approval, note)
        if operation.row.attempt_count:
            raise Conflict(
                f"{approval} was already attempted, which fixed its payload. "
                "Approve it as it is, or reject it."
            )
        ledger.void_approval(run, operation, f"{person.name} edited the content.")
        receipts.record_decision(run, operation.row, Action.EDIT, person, note, approval)
        successor = _open(run, operation, request)
        ledger.change_payload(run, operation, arguments_json=successor.content_json)
        ledger.change(run, operation, payload_hash=operation.payload.hash_of(request.arguments))
        recipients.replace(operation.id, request.recipients, run)
        if vote:
            _vote(run, operation, successor, person, note)
        transitions.wake(run)
    return run.row, successor


def reject(approval: Approval, person: Person, note: str) -> tuple[Run, Approval]:
    if approval.rejection_needs_a_note and not note.strip():
        raise NoteNeeded(f"Rejecting {approval} needs a note. Say why.")
    with locked(approval.run_id) as run:
        approval, operation = _reload(run, approval)
        if approval.state != ApprovalState.REJECTED:
            _check_open(run, operation, approval)
            ledger.close_approval(run, approval, ApprovalState.REJECTED)
            receipts.record_decision(run, operation.row, Action.REJECT, person, note, approval)
            ledger.abandon(run, operation, Rejected(note))
            transitions.wake(run)
    return run.row, approval


def _open(run: LoadedRun, operation: LoadedOperation, request: ReviewRequest) -> Approval:
    review, task, lifetime = request.review, operation.row.task, request.lifetime
    approval = Approval.unsaved(
        run_id=run.id,
        operation_id=operation.id,
        title=request.title_for(operation.row),
        state=ApprovalState.HELD if run.ancestry.is_in_question else ApprovalState.PENDING,
        digest=request.digest(operation.row),
        content_json=codec.dumps(request.arguments, f"The payload of {task}", run=run.id),
        preview_json=codec.dumps(request.preview, f"The preview of {task}", run=run.id),
        score=request.score.value,
        careful=request.score.is_doubtful(review),
        permission=review.who if isinstance(review.who, str) else "",
        quorum=review.quorum,
        exclude_starter=review.exclude_starter,
        editable=list(review.editable),
        created_at=run.now,
        expires_at=None if lifetime is None else run.now + timedelta(seconds=lifetime),
    )
    run.add(approval)
    notices.note_opened(run, approval, review)
    operation.approval, operation.approvers = approval, []
    return approval


def _vote(
    run: LoadedRun, operation: LoadedOperation, approval: Approval, person: Person, note: str
) -> None:
    _check_note(approval, note)
    operation.approvers.append(person)
    receipts.record_decision(run, operation.row, Action.APPROVE, person, note, approval)
    if len(operation.approvers) >= approval.quorum:
        ledger.close_approval(run, approval, ApprovalState.APPROVED)
        transitions.wake(run)
    else:
        notices.note_changed(run, approval, votes=len(operation.approvers))


def _reload(run: LoadedRun, approval: Approval) -> tuple[Approval, LoadedOperation]:
    """Return the approval and its operation as they are now that the run is locked."""
    operation = run.operation(approval.operation_id)
    if (latest := operation.approval) and latest == approval:
        return latest, operation
    return Approval.objects.get(pk=approval.pk), operation


def _check_digest(approval: Approval, digest: str) -> None:
    if digest != approval.digest:
        raise Conflict(
            f"The digest given is not that of {approval}, so it may not be what you saw. "
            "Look at the content again, and quote its digest."
        )


def _check_note(approval: Approval, note: str) -> None:
    if approval.careful and not note.strip():
        raise NoteNeeded(
            f"{approval} is in careful review, because its score is low or failed. "
            "Add a note that says what you checked."
        )


def _check_open(run: LoadedRun, operation: LoadedOperation, approval: Approval) -> None:
    if approval.state == ApprovalState.VOID:
        raise Conflict(f"{approval} is void. {approval.void_because} Look at the run again.")
    if approval.state == ApprovalState.APPROVED:
        raise Conflict(f"{approval} is already approved. If it has not left yet, cancel the run.")
    if approval.state not in UNDECIDED:
        raise Conflict(f"{approval} is already {approval.state}. To send it, start a new run.")
    if approval.is_overdue(run.now):
        raise Conflict(f"{approval} has expired. To send it, start a new run.")
    # The state alone is not enough: version 0.1.0 revised runs without holding their approvals.
    if approval.state == ApprovalState.HELD or holds.in_question(run, [operation]):
        raise Conflict(f"{approval} is held. {withdrawals.HELD}")
