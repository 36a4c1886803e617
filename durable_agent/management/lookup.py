"""From what a person typed to the thing meant, or to an error that says where to find it."""

from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any
from uuid import UUID

from celery import current_app
from django.contrib.auth import get_user_model
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied, ValidationError
from django.core.management.base import CommandError

from durable_agent import registry, tenants
from durable_agent.celery.names import REPORT, WAKE
from durable_agent.models import Approval, Operation, Run, key_holders, visibility
from durable_agent.tenants import Tenant
from durable_agent.text import short_name, storable


def task_names() -> list[str]:
    """The project's own tasks."""
    registry.find_task("")  # A miss imports the task modules.
    return sorted(n for n in current_app.tasks if not n.startswith(("celery.", WAKE, REPORT)))


def task(name: str) -> str:
    """The full name of a task, from that name or from an ending that only it has."""
    known = task_names()
    matches = [name] if name in known else [one for one in known if one.endswith(f".{name}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise CommandError(f"{name!r} could be {' or '.join(matches)}. Give the full name.")
    advice = did_you_mean(name, known) or (
        f"The tasks are {storable(', '.join(known), 500)}."
        if known
        else "None is registered: import the project's Celery app in the project's __init__.py."
    )
    raise CommandError(f"No task is named {name!r}. {advice}")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question that offers the closest names, or nothing."""
    known = list(known)
    close = get_close_matches(short_name(name).lower(), {short_name(n).lower() for n in known})
    names = [one for near in close for one in known if short_name(one).lower() == near]
    return f"Did you mean {' or '.join(names)}?" if names else ""


def user(name: str) -> Any:
    model = get_user_model()
    with suppress(ObjectDoesNotExist, ValidationError, ValueError):
        return model._default_manager.get_by_natural_key(name)
    raise CommandError(
        f"No user has the {model.USERNAME_FIELD} {name!r}. "
        "Give the name that you log in to the admin with."
    )


def acting(options: Namespace) -> Any:
    """The user that --user names, or None."""
    if (name := getattr(options, "user", None)) is None:
        return None
    if not (found := user(name)).is_active:
        raise PermissionDenied(f"{found} may do nothing: the account is not active.")
    return found


def run(id_or_key: str, user: Any = None) -> Run:
    runs = visibility.runs(user)
    with suppress(ObjectDoesNotExist, ValueError):
        return runs.get(pk=UUID(id_or_key))
    if found := key_holders.find_by_key(runs, id_or_key, Tenant.of(tenants.labels_here())):
        return found
    raise CommandError(
        f"No run has the id or key {id_or_key!r}. `manage.py durable list` shows the ids."
    )


def approval(number: str, user: Any = None) -> Approval:
    with suppress(ObjectDoesNotExist, ValueError):
        return visibility.limit(Approval.objects.all(), user).get(pk=int(number))
    raise CommandError(
        f"No approval has the id {number!r}. `manage.py durable show RUN` gives the number and "
        "the digest of each approval of a run."
    )


def operation(given: str, user: Any = None) -> Operation:
    operations = visibility.limit(Operation.objects.calls(), user)
    with suppress(ObjectDoesNotExist, ValueError):
        return operations.get(pk=UUID(given))
    raise CommandError(
        f"No operation has the id {given!r}. `manage.py durable status` shows the unknown ones."
    )
