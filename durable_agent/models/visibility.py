"""Which runs exist for a user, by the `VISIBLE` setting. With no user, every run does."""

from typing import Any, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Exists, Model, OuterRef, Q, QuerySet
from django.utils.module_loading import import_string

from durable_agent import conf, tenants
from durable_agent.models import Run, labels

M = TypeVar("M", bound=Model)


class OfRun(Exists):
    """That a row's run meets a condition. `run` is the path from the row to its run's id."""

    def __init__(self, condition: Q, run: str = "run_id") -> None:
        super().__init__(Run.objects.filter(condition, pk=OuterRef(run)))
        self.condition = condition


def is_configured() -> bool:
    return conf.VISIBLE() is not None


def condition(user: Any) -> Q:
    """An empty Q if nothing limits this user."""
    return labels.indexed(_as_written(user))


def as_labels(user: Any) -> dict[str, Any] | None:
    """The labels that make a run visible to this user. None if the rule is not as simple."""
    return labels.required_by(_as_written(user))


def _as_written(user: Any) -> Q:
    rule = conf.VISIBLE()
    if user is None:
        return Q()
    if rule is None:  # The runs' tables are shared, so a tenant's own admin would show them all.
        here = tenants.labels_here().items()
        return Q(*((f"labels__{name}", value) for name, value in here))
    found = (import_string(rule) if isinstance(rule, str) else rule)(user)
    if not isinstance(found, Q):
        raise ImproperlyConfigured(
            f"DURABLE_AGENT['VISIBLE'] gave a {type(found).__name__}. Return a Q over runs: "
            "Q() for all of them, and Q(pk=None) for none."
        )
    return found


def is_limited(user: Any) -> bool:
    return bool(condition(user))


def limit(rows: QuerySet[M], user: Any, run: str = "run_id") -> QuerySet[M]:
    """Those of `rows` whose run the user may see."""
    if not (visible := condition(user)):
        return rows
    if rows.model is Run:
        return rows.filter(visible)
    return rows.filter(OfRun(visible, run))


def runs(user: Any) -> QuerySet[Run]:
    return limit(Run.objects.all(), user)


def is_starter(user: Any, run: Run) -> bool:
    """Whether the run was started with `by=user`, whatever `VISIBLE` says.

    With django-tenants each schema may have its own users, so an id means that user only in the
    schema in which they called `start`. A child, or a run that a step starts, inherits the id even
    into another schema. So the schema that counts is that of the first run with this starter.
    """
    if run.started_by_id is None or run.started_by_id != user.pk:
        return False
    if tenants.schema() is None:
        return True
    theirs = Run.objects.filter(started_by=user.pk).only("labels", "parent_id", "origin_id")
    while (source_id := run.parent_id or run.origin_id) and (
        source := theirs.filter(pk=source_id).first()
    ):
        run = source
    return tenants.Tenant.of(run.labels).schema == tenants.Tenant.of(tenants.labels_here()).schema
