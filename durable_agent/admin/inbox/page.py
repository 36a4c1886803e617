"""What the page of one approval shows."""

from typing import Any

from django.contrib.auth import get_user_model
from django.http import HttpRequest

from durable_agent.access import MAX_NOTE
from durable_agent.admin.base import PageContext
from durable_agent.admin.inbox import queue, versions
from durable_agent.codec import storage
from durable_agent.content import layout
from durable_agent.models import Approval
from durable_agent.reports import redos, review_queue, run_rows
from durable_agent.reports.approval_outcomes import outcome_of
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import withdrawals
from durable_agent.rules.states import Action, ApprovalState, Kind
from durable_agent.runs import deciding
from durable_agent.text import short_name
from durable_agent.web import editing

# Of a long run, the page shows how it began and what came just before.
FIRST_STEPS, LAST_STEPS = 2, 6


def context(request: HttpRequest, approval: Approval, site: str) -> PageContext:
    user, state = request.user, review_queue.state_of(approval)
    is_open = state == ApprovalState.PENDING
    decisions = list(approval.decisions.all())
    votes = [one for one in decisions if one.action == Action.APPROVE]
    why_not = deciding.why_not_decider(approval, user) if is_open else None
    may_decide = is_open and not why_not
    may_read = may_decide or queue.may_read(approval, user)
    shown = content_of(approval, site) if may_read else {}
    successor = None if is_open else review_queue.latest_version(approval)
    has_voted = bool(votes) and approval.decisions_by(user).filter(action=Action.APPROVE).exists()
    may_approve = may_decide and "content" in shown and not has_voted
    name = approval.title if may_read else short_name(approval.operation.step_name)
    return {
        "title": f"Approval {approval.pk}: {name}",
        "name": name,
        "state": state,
        "score": score_of(approval),
        "is_open": is_open,
        "is_send": approval.operation.kind != Kind.APPROVAL,
        "decisions": decisions,
        "votes": len(votes),
        "approved_by": ", ".join(one.username for one in votes),
        "rejecter": next((one.username for one in decisions if one.action == Action.REJECT), None),
        "has_voted": has_voted,
        "why_not": why_not,
        "may_read": may_read,
        "may_approve": may_approve,
        "holder": _holder(approval, user),
        "outcome": outcome_of(approval, Viewer(user)),
        "successor": successor,
        "held_because": withdrawals.HELD,
        "outlasted_revision": redos.outlasted_revision(approval),
        "changes_since": versions.changes(approval, successor, user),
        "changes": versions.changes(versions.earlier(approval), approval, user),
        "shown": shown,
        "max_note": MAX_NOTE,
        **editing.context(
            request, approval, is_readable="content" in shown, may_approve=may_approve
        ),
        **_history(approval),
    }


def content_of(approval: Approval, site: str) -> PageContext:
    """The content as HTML. Files link to the admin, since the site may not include our URLs."""
    return layout.shown(approval, "admin:durable_agent_approval_file", current_app=site)


def score_of(approval: Approval) -> str:
    if approval.score is None:
        return "failed" if approval.careful else "none"
    return f"{approval.score:.2f}"


def _holder(approval: Approval, user: Any) -> str | None:
    """The name of another reviewer who has been handed it."""
    if (held_by := queue.holder_of(approval)) in (None, str(user.pk)):
        return None
    holder = get_user_model()._default_manager.filter(pk=held_by).first()
    return holder.get_username() if holder else None


def _history(approval: Approval) -> PageContext:
    if (own := approval.operation.steps.filter(run=approval.run).first()) is None:
        return {}
    steps = run_rows.steps_before(own)
    left_out = max(steps.count() - FIRST_STEPS - LAST_STEPS, 0)
    is_inline = not approval.content_json.startswith(storage.PREFIX)
    return {
        "first_steps": list(steps[:FIRST_STEPS]),
        "left_out": left_out,
        "last_steps": list(steps[FIRST_STEPS + left_out :][:LAST_STEPS]),
        "shown_json": approval.content_json if is_inline else "",
    }
