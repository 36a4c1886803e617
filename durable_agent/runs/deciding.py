"""Deciding an approval: who may do it, what it is checked against, and waking the run."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from django.core.exceptions import PermissionDenied

from durable_agent import access, codec
from durable_agent.celery import wakeups
from durable_agent.errors import Conflict, InvalidValue, Unreadable
from durable_agent.models import Approval, Run, visibility
from durable_agent.rules import permissions
from durable_agent.rules.edits import InvalidEdit, apply_edits, misfits
from durable_agent.rules.emptied import check_nothing_emptied
from durable_agent.rules.mail import without_stale_parts
from durable_agent.rules.people import Person
from durable_agent.rules.policies import STARTER, Review
from durable_agent.rules.states import Kind
from durable_agent.runs import dry_replay
from durable_agent.sends import approvals, recipients, review
from durable_agent.sends.review import ReviewRequest
from durable_agent.steps import context
from durable_agent.steps.context import Current
from durable_agent.steps.spec import StepSpec, find_spec

log = logging.getLogger(__name__)


def may_decide(approval: Approval, user: Any) -> bool:
    """Whether `approve` and `reject` would accept this user. It does not say if it is still open.

    It never raises: if the project's code cannot give an answer, the user may not decide.
    """
    return _is_visible(approval, user) and why_not_decider(approval, user) is None


def is_decider(approval: Approval, user: Any) -> bool:
    """As `may_decide`, but it raises if there is no answer, for a caller that can ask again."""
    return (
        _is_visible_or_raise(approval, user) and _why_not_decider_or_raise(approval, user) is None
    )


def may_read(approval: Approval, user: Any) -> bool:
    """Whether the user may see its content: as a reviewer, or by the admin's permissions."""
    if not _is_visible(approval, user):
        return False
    opens_inbox = user.has_perm(permissions.VIEW_APPROVAL) or user.has_perm(permissions.DECIDE)
    return (opens_inbox and user.has_perm(permissions.VIEW_PAYLOAD)) or is_reviewer(approval, user)


def is_reviewer(approval: Approval, user: Any) -> bool:
    """Whether its review names the user, or is a function that did so when they decided it."""
    if not approval.permission and approval.decisions_by(user).exists():
        return True
    return why_not_decider(approval, user) is None


def why_not_decider(approval: Approval, user: Any) -> str | None:
    """None if the review's rules let `user` decide it. An error in them is a reason too."""
    try:
        return _why_not_decider_or_raise(approval, user)
    except (Conflict, Unreadable) as error:
        return str(error)
    except Exception as error:
        log.exception("Could not tell who may decide %s.", approval)
        return f"the code of its review raised {type(error).__name__}. The log has the traceback."


def approve(
    approval: Approval,
    user: Any,
    digest: str,
    edits: Mapping[str, Any] | None,
    note: str,
    *,
    by_sight: bool = False,
    via: Mapping[str, str] | None = None,
) -> Approval:
    """Vote for the approval, or replace it with an edited one, and wake its run.

    With `by_sight`, which is for a person at a page, an edit that changes the preview gets no vote,
    since they have not seen the new one. `via` is the account outside the site through which they
    decide, for the receipt.
    """
    person = replace(_decider(approval, user, note), via=via)
    for stored in (approval.content_json, approval.preview_json):
        codec.loads(stored)  # Nobody approves what nobody can read.
    if edits and (request := _edited(approval, edits)):
        with context.inside(_current(approval)):
            vote = not _why_not(request.review, user, approval.run)
            vote = vote and _is_preview_unchanged(approval)
        vote = vote and (not by_sight or _was_shown(approval, request.preview))
        run, approval = approvals.edit(approval, person, digest, note, request, vote=vote)
    else:
        run, approval = approvals.approve(approval, person, digest, note)
    wakeups.announce(run)
    return approval


def reject(
    approval: Approval, user: Any, note: str, *, via: Mapping[str, str] | None = None
) -> Approval:
    person = replace(_decider(approval, user, note), via=via)
    run, approval = approvals.reject(approval, person, note)
    wakeups.announce(run)
    return approval


def types_of(approval: Approval) -> codec.Types:
    """Return the types that an edit is validated against."""
    return _spec(approval).types


def _decider(approval: Approval, user: Any, note: str) -> Person:
    """Return the person to record, or raise if the user may not decide this approval."""
    if not _asks_this_starter(approval, user):
        access.require_visible(user, approval)
    if why_not := _why_not_decider_or_raise(approval, user):
        raise PermissionDenied(f"{user} may not decide {approval}: {why_not}")
    return access.person_of(user, note)


def _is_visible(approval: Approval, user: Any) -> bool:
    """As `_is_visible_or_raise`, but an error in `VISIBLE` is logged and hides the approval."""
    try:
        return _is_visible_or_raise(approval, user)
    except Exception:
        log.exception("Could not tell who may see %s.", approval)
        return False


def _is_visible_or_raise(approval: Approval, user: Any) -> bool:
    """Whether the account is active, and `VISIBLE` does not hide the approval's run from it."""
    if user is None or not user.is_active:
        return False
    if _asks_this_starter(approval, user) or not (visible := visibility.condition(user)):
        return True
    return Run.objects.filter(visible, pk=approval.run_id).exists()


def _asks_this_starter(approval: Approval, user: Any) -> bool:
    """Whether the review has who="starter", and this user started the run.

    They may then decide even if `VISIBLE` hides the run, since a site may show its customers no
    runs.
    """
    return approval.permission == STARTER and visibility.is_starter(user, approval.run)


def _why_not_decider_or_raise(approval: Approval, user: Any) -> str | None:
    who = approval.permission or review_of(approval).who
    with context.inside(_current(approval)) if callable(who) else nullcontext():
        return _why_not(Review(who, exclude_starter=approval.exclude_starter), user, approval.run)


def _why_not(policy: Review, user: Any, run: Run) -> str | None:
    if not user.is_active:
        return "the account is not active."
    if policy.exclude_starter and run.started_by_id == user.pk:
        return "whoever started the run is excluded from its review."
    if policy.who == STARTER:
        return None if visibility.is_starter(user, run) else "its review asks the run's starter."
    if callable(policy.who):
        return None if policy.who(user, run) else "its review names other people."
    return None if user.has_perm(policy.who) else f"that needs the permission {policy.who}."


def review_of(approval: Approval) -> Review:
    """Its review as the code gives it now, with the functions that no row can store."""
    operation = approval.operation
    if operation.kind == Kind.APPROVAL and not operation.steps.current().exists():
        # The workflow would give the review of the new content, which may name other people.
        raise Conflict(f"A revision has replaced {approval}, so its review cannot be asked.")
    with context.inside(_current(approval)):
        policy = review.policy(_spec(approval), codec.loads(approval.content_json))
    return policy or Review()


def _edited(approval: Approval, edits: Mapping[str, Any]) -> ReviewRequest | None:
    """The request that the edits lead to, or None if they change nothing."""
    spec, before = _spec(approval), codec.loads(approval.content_json)
    edited = codec.with_notes_of(before, apply_edits(before, edits, approval.editable))
    after = _validated(spec.types, edited, edits)
    if in_step := without_stale_parts(spec.types, before, after):
        after = _validated(spec.types, codec.with_notes_of(after, in_step), edits)
    if codec.canonical(after) == codec.canonical(before):
        return None
    check_nothing_emptied(spec.types, before, after, edits)
    try:
        with context.inside(_current(approval)):
            _check_same_work(spec, before, after)
            request = replace(review.request(spec, after), recipients=recipients.of(spec, after))
    except InvalidValue:
        raise
    except Exception as error:  # Such as a preview that finds no row with the edited id.
        raise InvalidEdit(
            f"With these edits, key=, about=, review= or preview= of {spec.types.task} raised "
            f"{type(error).__name__}. Nothing changed. Check the edits."
        ) from error
    if review.lacks_its_starter(request.review, approval.run):
        raise InvalidEdit(
            f'With these edits, the review of {spec.types.task} has who="starter", but the run has '
            "no starter to decide it. Nothing changed. Make other edits, or reject this send."
        )
    return request


def _check_same_work(
    spec: StepSpec, before: Mapping[str, codec.Tree], after: Mapping[str, codec.Tree]
) -> None:
    """Refuse an edit that changes the business key.

    The operation holds only the original key, so another run could send the edited work too.
    """
    if spec.key and spec.ask(spec.key, before) != spec.ask(spec.key, after):
        raise InvalidEdit(
            f"These edits change the business key of {spec.types.task}, which makes it other work. "
            "Nothing changed. Reject this send, and start that work as a run of its own."
        )


def _validated(
    types: codec.Types, payload: Mapping[str, codec.Tree], edits: Mapping[str, Any]
) -> dict[str, codec.Tree]:
    try:
        return types.payload(*types.spread(payload))
    except InvalidValue as error:
        raise InvalidEdit(str(error), misfits(types, payload, edits)) from None


def _is_preview_unchanged(approval: Approval) -> bool:
    """Whether the unedited content still gives the preview that the reviewer saw.

    An edit makes a new preview. If the data behind it has changed too, a vote for the edit would
    approve that change unseen.
    """
    try:
        now = review.preview(_spec(approval), codec.loads(approval.content_json))
    except Exception:
        return False
    return _was_shown(approval, now)


def _was_shown(approval: Approval, preview: codec.Tree) -> bool:
    return codec.canonical(preview) == codec.canonical(codec.loads(approval.preview_json))


def _current(approval: Approval) -> Current:
    run, operation = approval.run, approval.operation
    attempt = operation.attempt_count + 1
    return Current(run.id, operation.step_name, attempt, run.signing_key_id, operation.id)


def _spec(approval: Approval) -> StepSpec:
    task = approval.operation.task
    if approval.operation.kind == Kind.APPROVAL:
        task = approval.run.chain
        spec = dry_replay.spec_of(approval.run, approval.operation.step_name)
    else:
        spec = find_spec(task)
    if spec is None:
        raise Conflict(
            f"{approval} needs the code of {task}, which this process does not have. "
            "Import the project's Celery app in the project's __init__.py."
        )
    return spec
