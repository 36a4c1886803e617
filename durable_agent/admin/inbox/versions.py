"""The approval before one, and what changed between two versions."""

from typing import Any

from django.db.models import Q

from durable_agent.admin.base import PageContext
from durable_agent.admin.inbox import queue
from durable_agent.admin.inbox.diffs import diff
from durable_agent.content import layout
from durable_agent.errors import Unreadable
from durable_agent.models import Approval
from durable_agent.rules.states import ApprovalState


def earlier(approval: Approval) -> Approval | None:
    """The approval to compare with: the same step's last, or a rejected draft just before it."""
    before = approval.run.approvals.filter(id__lt=approval.pk).order_by("id")
    redrafted = Q(
        pk=before.values_list("pk", flat=True).last(),
        state=ApprovalState.REJECTED,
        operation__task=approval.operation.task,
    )
    same_step = Q(operation__step_name=approval.operation.step_name)
    return before.filter(same_step | redrafted).select_related("operation").last()


def changes(old: Approval | None, new: Approval | None, user: Any) -> PageContext | None:
    """The differences between two versions, or None unless the user may read both."""
    if not (old and new and queue.may_read(old, user) and queue.may_read(new, user)):
        return None
    try:
        (was, old_preview), (now, new_preview) = layout.reviewed(old), layout.reviewed(new)
    except Unreadable:
        return None
    diffs = [("", diff(was, now)), ("Preview", diff(old_preview, new_preview))]
    return {
        "old": old,
        "last_word": old.decisions.last(),
        "diffs": [(name, found) for name, found in diffs if found.fields],
    }
