"""Choosing runs, operations or approvals by the same filters."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce

from durable_agent import codec, registry
from durable_agent.models import Approval, Attempt, Operation, Run, Step, labels
from durable_agent.reports import matching
from durable_agent.rules.plan import GROUP
from durable_agent.rules.states import IN_LEDGER, TASK_KINDS, Kind
from durable_agent.text import short_name


@dataclass(frozen=True)
class Selection:
    """`first_task`, `labels` and `reason` are those of the run, and the others the row's own."""

    state: str | None = None
    task: str | None = None
    first_task: str | None = None
    channel: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    reason: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    def __bool__(self) -> bool:
        return self != Selection()

    def runs(self, rows: QuerySet[Run]) -> QuerySet[Run]:
        if self.task is not None:
            rows = rows.filter(_has_task(self.task))
        if self.first_task is not None:
            rows = rows.filter(begins_with(self.first_task))
        if self.channel is not None:
            # Through its steps, because a business key may have led one to another run's operation.
            calls = Step.objects.filter(run=OuterRef("pk"), kind__in=IN_LEDGER)
            rows = rows.filter(Exists(calls.filter(self._on("operation__channel"))))
        if self.since is not None:
            rows = rows.filter(matching.created_since(self.since))
        carries = [labels.has(name, value) for name, value in self.labels]
        return rows.filter(*carries, _given(reason=self.reason), self._own("created_at"))

    def operations(self, rows: QuerySet[Operation]) -> QuerySet[Operation]:
        """An operation's time is that of its last attempt, since that is when an outage hit it."""
        last = Attempt.objects.filter(operation=OuterRef("pk"), number=OuterRef("attempt_count"))
        rows = rows.alias(tried_at=Coalesce(Subquery(last.values("started_at")), "created_at"))
        own = self._on("channel") & self._own("tried_at") & _is_task("task", self.task)
        return rows.filter(own, self._of_run(), kind__in=IN_LEDGER)

    def approvals(self, rows: QuerySet[Approval]) -> QuerySet[Approval]:
        """A workflow's `approval()` counts as that workflow's."""
        asked_by = Q(operation__kind=Kind.APPROVAL) & _is_task("run__task", self.task)
        task = Q() if self.task is None else _is_task("operation__task", self.task) | asked_by
        own = self._on("operation__channel") & self._own("created_at") & task
        return rows.filter(own, self._of_run())

    def _on(self, column: str) -> Q:
        return Q() if self.channel is None else matching.channel(self.channel, column)

    def _own(self, time: str) -> Q:
        return _given(state=self.state, **{f"{time}__gte": self.since, f"{time}__lte": self.until})

    def _of_run(self) -> Q | Exists:
        about_run = Selection(first_task=self.first_task, labels=self.labels, reason=self.reason)
        if not about_run:
            return Q()
        return Exists(about_run.runs(Run.objects.filter(pk=OuterRef("run_id"))))


def full_names(task: str) -> list[str]:
    """An index finds only whole names, so a short one stands for the tasks that it is short for."""
    return sorted({task, *(one for one in registry.names_like(task) if short_name(one) == task)})


def begins_with(task: str) -> Q:
    return matching.first_task(full_names(task))


def _given(**lookups: object) -> Q:
    return Q(**{lookup: value for lookup, value in lookups.items() if value is not None})


def _is_task(field: str, name: str | None) -> Q:
    return Q() if name is None else Q(**{field: name}) | Q(**{f"{field}__endswith": f".{name}"})


def _has_task(name: str) -> Q:
    steps = Step.objects.filter(_is_task("task", name), run=OuterRef("pk"), kind__in=TASK_KINDS)
    children = Run.objects.filter(_plans(name), parent=OuterRef("pk"))
    return _plans(name) | Exists(steps) | Exists(children)


def _plans(name: str) -> Q:
    """The title spares most runs a search of their plan, and stands in for an unsearchable one."""
    ending = f'{json.dumps(name)[1:]},"id":'
    in_plan = Q(plan_json__contains=f'"{ending}') | Q(plan_json__contains=f".{ending}")
    is_away = Q(plan_json__startswith=codec.NOT_JSON)
    if not all(f".{one}".endswith(f".{name}") for one in registry.names_like(name)):
        is_away &= _is_task("task", name)  # In a title, it could be another app's task.
    return (_in_title(name) & (in_plan | is_away)) | (_in_title(GROUP) & in_plan)


def _in_title(name: str) -> Q:
    short = short_name(name)
    inside = Q(title=short) | Q(title__contains=f" | {short} | ")
    return inside | Q(title__startswith=f"{short} | ") | Q(title__endswith=f" | {short}")
