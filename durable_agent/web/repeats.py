"""Telling the second half of a double click on Approve or Reject from another decision."""

from typing import Any

from django.http import HttpRequest

from durable_agent.errors import Unreadable
from durable_agent.models import Approval
from durable_agent.rules.states import Action
from durable_agent.text import storable
from durable_agent.web.editing import EditForm, note_of, typed_edits


def is_on_record(approval: Approval, user: Any, note: str, action: Action) -> bool:
    """Whether this user has made this decision, with this note.

    The engine does not raise for a decision that is already made, whoever made it and with whatever
    note.
    """
    own = approval.decisions_by(user).filter(action=action)
    return any(one.note == storable(note) for one in own)


def is_repeat(request: HttpRequest, approval: Approval, action: Action) -> bool:
    """Whether the form asks for just what its user has decided already.

    By then `who=` may name other people, and the engine denies the form without reading its edits.
    They are compared here, since taking other edits for a repeat would drop them and claim success.
    """
    user, note, typed = request.user, note_of(request), request.POST.dict()
    if action == Action.REJECT or not typed_edits(typed):
        return is_on_record(approval, user, note, action)
    if is_on_record(approval, user, note, Action.EDIT):
        approval = approval.operation.approvals.filter(id__gt=approval.pk).earliest("id")
    elif not is_on_record(approval, user, note, action):
        return False
    try:
        return not EditForm(approval, typed).changed
    except Unreadable:
        return False
