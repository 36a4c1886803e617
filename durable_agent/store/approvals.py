"""Stages 3 and 4: asking for approval of exact content, and people's answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.errors import Conflict, InvalidValue, Rejected
from durable_agent.evidence.hashes import approval_digest
from durable_agent.models import Approval, Decision, Operation, Run, Step
from durable_agent.rules.policies import Review, seconds
from durable_agent.rules.states import Action, ApprovalState, OperationState
from durable_agent.store import db, leases, notices, operations, receipts, runs
from durable_agent.store.leases import Lease
from durable_agent.store.receipts import Person
from durable_agent.text import short_name

_LIVE = (ApprovalState.PENDING, ApprovalState.APPROVED)


@dataclass(frozen=True)
class Request:
    """What a reviewer is to see, and the rules for deciding on it."""

    arguments: Mapping[str, Tree]
    preview: Tree
    score: float | None
    careful: bool
    review: Review
    title: str | None = None

    def digest(self, operation: Operation) -> str:
        return approval_digest(operation.payload.salt, operation.task, self.arguments, self.preview)


def ask(
    lease: Lease, operation: Operation, request: Request, replacing: Approval | None, because: str
) -> None:
    """Open a review, and void the one that it replaces for that reason. Safe to repeat."""
    with db.transaction():
        run = leases.lock(lease)
        latest = operation.approvals.order_by("id").last()
        if latest != replacing or operations.fetch(operation.id).state != OperationState.PENDING:
            return
        if latest and latest.state in _LIVE:
            void(run, latest, because)
        _insert(run, operation, request)


def withdraw(lease: Lease, operation: Operation, error: Exception) -> None:
    """The send is no longer wanted: void its approval and give it up."""
    with db.transaction():
        run = leases.lock(lease)
        operation = operations.fetch(operation.id)
        if operation.state == OperationState.PENDING:
            void_all(run, operation, str(error))
            operations.abandon(run, operation, error)


def conclude(lease: Lease, step: Step) -> None:
    """A workflow's `approval()` is done once it is approved. Safe to repeat."""
    with db.transaction():
        leases.checkpoint(lease, step)
        Operation.objects.filter(pk=operations.id_for(step)).update(state=OperationState.DONE)


def expire(lease: Lease, approval: Approval) -> None:
    with db.transaction():
        run = leases.lock(lease)
        approval, operation = _reload(approval)
        if approval.state == ApprovalState.PENDING:
            operations.change(approval, state=ApprovalState.EXPIRED, closed_at=run.now)
            operations.abandon(
                run, operation, Rejected("Nobody decided before the review expired.")
            )


def approve(approval: Approval, person: Person, digest: str, note: str) -> tuple[Run, Approval]:
    with db.transaction():
        run = runs.lock(approval.run_id)
        approval, operation = _reload(approval)
        _check_digest(approval, digest)
        voted = person.id in [one.id for one in approvers(approval)]
        if approval.state != ApprovalState.APPROVED and not (voted and approval.state in _LIVE):
            _check_open(run, approval)
            _vote(run, operation, approval, person, note)
    return run, approval


def edit(
    approval: Approval, person: Person, digest: str, note: str, request: Request, *, vote: bool
) -> tuple[Run, Approval]:
    """Replace the content. Earlier votes lapse; with `vote`, the editor's is the first new one."""
    with db.transaction():
        run = runs.lock(approval.run_id)
        approval, operation = _reload(approval)
        _check_digest(approval, digest)
        if approval.decisions.filter(action=Action.EDIT, user_id=person.id).exists():
            successor = operation.approvals.filter(id__gt=approval.pk).earliest("id")
            if successor.digest == request.digest(operation):
                return run, successor
        _check_open(run, approval)
        _check_note(approval, note)
        if operation.attempt_count:
            raise Conflict(
                f"{approval} was already attempted, which fixed its payload. "
                "Approve it as it is, or reject it."
            )
        void(run, approval, f"{person.name} edited the content.")
        receipts.record_decision(run, operation, Action.EDIT, person, note, approval)
        successor = _insert(run, operation, request)
        operations.change(operation.payload, arguments_json=successor.content_json)
        operations.change(operation, payload_hash=operation.payload.hash_of(request.arguments))
        if vote:
            _vote(run, operation, successor, person, note)
        runs.signal(run)
    return run, successor


def reject(approval: Approval, person: Person, note: str) -> tuple[Run, Approval]:
    if not note.strip():
        raise InvalidValue(f"Rejecting {approval} needs a note. Say why.")
    with db.transaction():
        run = runs.lock(approval.run_id)
        approval, operation = _reload(approval)
        if approval.state != ApprovalState.REJECTED:
            _check_open(run, approval)
            operations.change(approval, state=ApprovalState.REJECTED, closed_at=run.now)
            receipts.record_decision(run, operation, Action.REJECT, person, note, approval)
            operations.abandon(run, operation, Rejected(note))
            runs.signal(run)
    return run, approval


def void(run: Run, approval: Approval, because: str) -> None:
    operations.change(approval, state=ApprovalState.VOID, closed_at=run.now, void_because=because)


def void_all(run: Run, operation: Operation, because: str) -> None:
    for approval in operation.approvals.filter(state__in=_LIVE):
        void(run, approval, because)


def approvers(approval: Approval | None) -> list[Person]:
    if approval is None:
        return []
    votes = Decision.objects.filter(approval=approval, action=Action.APPROVE)
    return [Person(*names) for names in votes.values_list("user_id", "username")]


def _insert(run: Run, operation: Operation, request: Request) -> Approval:
    review = request.review
    lifetime = None if review.expires is None else timedelta(seconds=seconds(review.expires))
    approval = Approval.objects.create(
        run=run,
        operation=operation,
        title=request.title or short_name(operation.step_name),
        state=ApprovalState.PENDING,
        digest=request.digest(operation),
        content_json=codec.dumps(request.arguments, f"The payload of {operation.task}", run=run.id),
        preview_json=codec.dumps(request.preview, f"The preview of {operation.task}", run=run.id),
        score=request.score,
        careful=request.careful,
        permission=review.who if isinstance(review.who, str) else "",
        quorum=review.quorum,
        exclude_starter=review.exclude_starter,
        editable=list(review.editable),
        created_at=run.now,
        expires_at=None if lifetime is None else run.now + lifetime,
    )
    notices.note_approval(run, approval)
    return approval


def _vote(run: Run, operation: Operation, approval: Approval, person: Person, note: str) -> None:
    _check_note(approval, note)
    receipts.record_decision(run, operation, Action.APPROVE, person, note, approval)
    if len(approvers(approval)) >= approval.quorum:
        operations.change(approval, state=ApprovalState.APPROVED, closed_at=run.now)
        runs.signal(run)


def _reload(approval: Approval) -> tuple[Approval, Operation]:
    return Approval.objects.get(pk=approval.pk), operations.fetch(approval.operation_id)


def _check_digest(approval: Approval, digest: str) -> None:
    if digest != approval.digest:
        raise Conflict(
            f"The digest given is not that of {approval}, so it may not be what you saw. "
            "Look at the content again, and quote its digest."
        )


def _check_note(approval: Approval, note: str) -> None:
    if approval.careful and not note.strip():
        raise InvalidValue(
            f"{approval} is in careful review, because its score is low or failed. "
            "Add a note that says what you checked."
        )


def _check_open(run: Run, approval: Approval) -> None:
    if approval.state == ApprovalState.VOID:
        raise Conflict(f"{approval} is void. {approval.void_because} Look at the run again.")
    if approval.state == ApprovalState.APPROVED:
        raise Conflict(f"{approval} is already approved. If it has not left yet, cancel the run.")
    if approval.state != ApprovalState.PENDING:
        raise Conflict(f"{approval} is already {approval.state}. To send it, start a new run.")
    if approval.expires_at and approval.expires_at <= run.now:
        raise Conflict(f"{approval} has expired. To send it, start a new run.")
