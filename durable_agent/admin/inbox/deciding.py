"""What the buttons Approve and Reject do."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest

from durable_agent import api
from durable_agent.admin.actions import DONE_ALREADY, Done
from durable_agent.admin.inbox import queue
from durable_agent.content import layout
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.models import Approval
from durable_agent.reports import review_queue
from durable_agent.rules import mail, withdrawals
from durable_agent.rules.edits import InvalidEdit
from durable_agent.rules.states import Action, ApprovalState
from durable_agent.runs import deciding
from durable_agent.web import drafts, repeats
from durable_agent.web.editing import edits_of, keep_findings, note_of

Button = Callable[[HttpRequest, Approval], Done]


def _repeatable(action: Action) -> Callable[[Button], Button]:
    """Make a button safe to press twice.

    The second half of a double click is told that it is done, and not that it is denied. If a later
    request changes nothing, the browser keeps its note, which was not saved.
    """

    def decorate(perform: Button) -> Button:
        @wraps(perform)
        def button(request: HttpRequest, approval: Approval) -> Done:
            try:
                done = perform(request, approval)
            except PermissionDenied:
                if repeats.is_repeat(request, approval, action):
                    return Done(DONE_ALREADY, changed=False)
                raise
            if not (done.changed or repeats.is_repeat(request, approval, action)):
                drafts.keep(request)
            return done

        return button

    return decorate


@_repeatable(Action.APPROVE)
def approve(request: HttpRequest, approval: Approval) -> Done:
    check(approval, request.user)
    layout.reviewed(approval)  # Nobody approves what nobody can read.
    try:
        digest, edits = request.POST.get("digest", ""), edits_of(request, approval)
        options = {"digest": digest, "edits": edits, "note": note_of(request)}
        after, changed = decide(deciding.approve, approval, request.user, by_sight=True, **options)
    except InvalidEdit as error:
        if not error.findings:
            raise
        keep_findings(request, error)
        raise InvalidValue("Nothing was approved. Correct your changes below.") from None
    said = f"Approved {approval}." if after == approval else f"Approved {after} with your changes."
    dropped = _dropped(approval, after)
    said += dropped
    if after.state != ApprovalState.PENDING:
        return Done(said, changed)
    votes = after.decisions.filter(action=Action.APPROVE).count()
    if not votes and deciding.why_not_decider(after, request.user):
        said = f"Saved your changes as {after}, which someone else must approve.{dropped}"
        return Done(said, changed)
    if not votes:
        review_queue.release(request.user)
        review_queue.take(after, request.user)
        why = "its preview is not the one that you saw. Read it again"
        said = f"Saved your changes as {after}, but approved nothing: {why}.{dropped}"
        return Done(said, changed, after)
    return Done(f"{said} It waits for {after.quorum - votes} more to approve.", changed)


@_repeatable(Action.REJECT)
def reject(request: HttpRequest, approval: Approval) -> Done:
    check(approval, request.user)
    _, changed = decide(api.reject, approval, request.user, note=note_of(request))
    return Done(f"Rejected {approval}.", changed)


def check(approval: Approval, user: Any) -> None:
    """Raise unless this user may decide the approval now.

    The state is checked first: once it is closed, its review may no longer be able to say who may
    decide.
    """
    state = review_queue.state_of(approval)
    if state == ApprovalState.HELD:
        raise Conflict(f"{approval} is held. {withdrawals.HELD} Nothing changed.")
    if state != ApprovalState.PENDING and not approval.decisions_by(user).exists():
        raise too_late(approval, state, user)
    if why_not := deciding.why_not_decider(approval, user):
        raise PermissionDenied(f"You may not decide {approval}: {why_not}")


def decide(
    how: Callable[..., Approval], approval: Approval, user: Any, **options: Any
) -> tuple[Approval, bool]:
    """Call `how`. Returns the approval, and whether this was a new decision and no repeat."""
    actions = [Action.REJECT] if how is api.reject else [Action.APPROVE, Action.EDIT]
    own = approval.decisions_by(user).filter(action__in=actions)
    before = own.count()
    after = how(approval, user=user, **options)
    if not (count := own.count()):
        raise too_late(after, after.state, user)
    return after, count > before


def _dropped(before: Approval, after: Approval) -> str:
    """A sentence for each kind of part that an edited e-mail no longer has."""
    if after == before:
        return ""
    lost = mail.lost_parts(before.content, after.content)
    return "".join(f" The e-mail's {part} was dropped, and is not sent." for part in lost)


def too_late(approval: Approval, state: str, user: Any) -> Conflict:
    if state in (ApprovalState.APPROVED, ApprovalState.REJECTED):
        return Conflict(f"Someone else has already {state} {approval}. Nothing changed.")
    why = approval.void_because if queue.may_read(approval, user) else ""
    return Conflict(" ".join(filter(None, [f"{approval} is {state}.", why, "Nothing changed."])))
