"""Who may do what, and to which runs. With no user the caller is the site's own code, which may."""

from typing import Any
from uuid import UUID

from django.core.exceptions import PermissionDenied

from durable_agent.errors import Conflict, InvalidValue
from durable_agent.models import Approval, Operation, Run, visibility
from durable_agent.rules import permissions
from durable_agent.rules.people import Person

MAX_NOTE = 10_000


def why_not(user: Any, permission: str) -> str | None:
    """None if the user may do that to the runs that they see."""
    if user is None:
        return None
    if not user.is_active:
        return "the account is not active."
    if not user.has_perm(permission):
        return f"that needs {permission}."
    if permission == permissions.PAUSE and visibility.is_limited(user):
        return "a channel also carries the calls of runs that this user cannot see."
    return None


def require(user: Any, permission: str, row: Run | Operation | None = None) -> Person | None:
    """The person to log. The permission comes first, so a refusal tells nothing of the row."""
    if reason := why_not(user, permission):
        verb = permission.partition(".")[2].partition("_")[0].replace("set", "set a budget")
        raise PermissionDenied(f"{user} may not {verb}: {reason}")
    if row is not None:
        require_visible(user, row)
    return None if user is None else Person.of(user)


def require_visible(user: Any, row: Run | Operation | Approval) -> None:
    """A row that the user may not see is refused in the same words as one that is gone."""
    model: Any = type(row)
    if not visibility.limit(model.objects.filter(pk=row.pk), user).exists():
        raise not_found(model, row.pk)


def require_follower(user: Any, run_id: UUID) -> Run:
    """The run, if the user may follow its feed: they started it, or may see it and its payloads."""
    needed = ("started_by", "labels", "parent", "origin_id")
    if (run := Run.objects.only(*needed).filter(pk=run_id).first()) is None:
        raise not_found(Run, run_id)
    if user is not None and not (user.is_active and visibility.is_starter(user, run)):
        if why_not(user, permissions.VIEW_RUN) or why_not(user, permissions.VIEW_PAYLOAD):
            raise not_found(Run, run_id)
        require_visible(user, run)
    return run


def not_found(model: Any, pk: object) -> Conflict:
    return Conflict(f"No {model._meta.verbose_name} has the id {pk}.")


def require_own_budget(user: Any, run: Run) -> None:
    """A run that a step started with other labels may share the budget of a hidden run."""
    if visibility.is_limited(user) and not visibility.runs(user).filter(pk=run.budget_id).exists():
        raise PermissionDenied(
            f"{user} may not set this budget: it belongs to a run that this user cannot see."
        )


def person_of(user: Any, note: str) -> Person:
    """The person who gives this note."""
    if len(note) > MAX_NOTE:
        raise InvalidValue(f"The note is longer than the limit of {MAX_NOTE:,} characters.")
    return Person.of(user)
