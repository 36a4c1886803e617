"""Giving stored runs the identifiers that they would get today, beside live workers.

A run is marked in the transaction that adds its identifiers, so this can be stopped at any point.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import QuerySet

from durable_agent import codec, db, tenants
from durable_agent.models import Approval, Identifier, Payload, Run, Step, paging, visibility
from durable_agent.rules.identifiers import (
    NAMING,
    About,
    Description,
    IdentifierKind,
    normalized,
)
from durable_agent.rules.states import IN_LEDGER
from durable_agent.sends import recipients
from durable_agent.steps.spec import find_spec
from durable_agent.store import identifiers
from durable_agent.tenants import Tenant

BATCH = 100

AboutRun = Callable[[Run], About | None]


class Reindexed(NamedTuple):
    run_id: UUID
    names_somebody: bool
    #: What kept it from being read whole. It quotes no payload.
    problems: list[str]


def why_incomplete(user: Any) -> str | None:
    """Why a search or an erasure by customer might miss some of the runs that this user sees."""
    if not visibility.limit(Run.objects.unindexed(), user).exists():
        return None
    return (
        "Some runs are from version 0.1.0, and cannot be found by their customers yet. "
        "Run `manage.py durable reindex`."
    )


def reindex(runs: QuerySet[Run], about_run: AboutRun | None, *, force: bool) -> Iterator[Reindexed]:
    """A run with a problem gets what could be read, and stays unindexed unless `force` is set."""
    for run in paging.each(runs.filter(erased_at=None).defer("plan_json", "result_json"), BATCH):
        yield _reindex(run, about_run, force)


def _reindex(run: Run, about_run: AboutRun | None, force: bool) -> Reindexed:
    """Add one run's missing identifiers. The project's functions run before it is locked."""
    rows: list[Identifier] = []
    problems, given = [], Description()
    for step in _calls(run):
        try:
            with tenants.in_schema(Tenant.of(run.labels).schema):
                rows += _recipients(step)
        except Exception as error:
            problems.append(_problem(f"The about= of {step.task}", error))
    try:
        with tenants.in_schema(Tenant.of(run.labels).schema):
            given = Description.of(None, about_run and about_run(run))
    except Exception as error:
        problems.append(_problem("The function for runs", error))

    with db.transaction():
        row = Run.objects.filter(pk=run.pk, erased_at=None)
        if not row.locked().values_list("pk"):  # It was erased or pruned meanwhile.
            return Reindexed(run.pk, False, [])
        has = {_identity(one) for one in Identifier.objects.filter(run=run.pk, kind__in=NAMING)}
        new = {_identity(one): one for one in reversed(rows) if _identity(one) not in has}
        identifiers.insert(list(reversed(new.values())))
        if given.about:
            identifiers.amend(run.pk, given)
        if force or not problems:
            row.update(is_indexed=True)
    return Reindexed(run.pk, bool(has or rows or given.about), list(dict.fromkeys(problems)))


def _calls(run: Run) -> QuerySet[Step]:
    """Return the run's paid and send steps, even if superseded or shared with another run."""
    steps = Step.objects.filter(run=run.pk, kind__in=IN_LEDGER).exclude(operation=None)
    return steps.only("run", "position", "name", "task", "operation").order_by("position")


def _recipients(step: Step) -> Iterator[Identifier]:
    """Yield the identifiers in the call's payload, and then those that a reviewer edited out."""
    if (spec := find_spec(step.task)) is None:
        raise _UnknownTask
    if spec.about is None:
        return
    payload = Payload.objects.defer("result_json").get(pk=step.operation_id)
    if payload.is_erased:
        return
    versions = [(IdentifierKind.RECIPIENT, payload.arguments)]
    approvals = Approval.objects.filter(run=step.run_id, operation=step.operation_id)
    for content in approvals.values_list("content_json", flat=True):
        versions.append((IdentifierKind.FORMER, codec.loads(content)))
    for kind, arguments in versions:
        for text in recipients.of(spec, arguments):
            yield Identifier.of(step.run_id, kind, text, step.own_operation_id)


def _identity(row: Identifier) -> tuple[UUID | None, str]:
    return row.operation_id, normalized(row.text)


def _problem(asked: str, error: Exception) -> str:
    """Describe an error by its class alone, since its message may quote the customer."""
    if isinstance(error, _UnknownTask):
        return f"{asked} is unknown, since this process has no such task."
    return f"{asked} raised {type(error).__name__}."


class _UnknownTask(Exception):
    pass
