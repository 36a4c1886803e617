"""The filters that choose runs and their rows, for the admin's lists and the commands alike.

Each condition is written in the form that an index serves (see `models.indexes`), so that a list
stays fast among millions of runs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Left
from django.db.models.lookups import Exact

from durable_agent import codec, db, registry
from durable_agent.models import (
    Approval,
    Attempt,
    Identifier,
    Operation,
    Run,
    Step,
    labels,
    visibility,
)
from durable_agent.models.indexes import CHANNEL_PREFIX, MOVING
from durable_agent.reports import counting, times
from durable_agent.reports.joins import Rows, any_of, by_operation, by_run, of_identifiers
from durable_agent.rules.permissions import VIEW_PAYLOAD
from durable_agent.rules.plan import GROUP
from durable_agent.rules.states import IN_LEDGER, TASK_KINDS, Kind
from durable_agent.text import short_name, storable


@dataclass(frozen=True)
class Filters:
    """Conditions that a row must all meet. It is false if it has none.

    `first_task`, `labels` and `reason` are asked of the row's run, `task` and `channel` of its
    operation, and the others of the row itself.
    """

    state: str | None = None
    task: str | None = None
    first_task: str | None = None
    channel: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    about: Sequence[str] = ()  # Any of these. See `Run.objects.about`.
    reason: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    #: Also find the matches that no index leads to, at the cost of reading a whole table. A
    #: command can take that time, and a page cannot. The methods below say what this adds.
    may_scan: bool = field(default=False, compare=False)

    def __bool__(self) -> bool:
        return self != Filters()

    def apply(self, rows: Rows, user: Any = None) -> Rows:
        """Narrow runs, steps, operations, approvals or receipts, already limited to the user's."""
        if self.state is not None:
            rows = rows.filter(state=self.state)
        if self.task is not None:
            rows = self._by_task(rows, self.task)
        if self.first_task is not None:
            rows = by_run(rows, _begins_with(self.first_task))
        if self.channel is not None:
            rows = self._by_channel(rows, self.channel)
        for name, value in self.labels:
            rows = by_run(rows, _has_label(name, value, user))
        if self.about:
            rows = _by_about(rows, self.about, user)
        if self.reason is not None:
            rows = by_run(rows, Q(reason=self.reason))
        if self.since is not None:
            rows = self._by_since(rows, self.since)
        if self.until is not None:
            rows = _by_until(rows, self.until)
        return rows

    def _by_task(self, rows: Rows, name: str) -> Rows:
        """Filter by task. `may_scan` adds removed tasks, and a workflow's `approval()`s."""
        if rows.model is Run:
            return rows.filter(_has_task(name))  # Always a scan, so no page offers it.
        if not self.may_scan:
            return by_operation(rows, Q(task__in=_full_names(name)))
        asked_by_it = Q(kind=Kind.APPROVAL) & _ends_with("run__task", name)
        return by_operation(rows, _ends_with("task", name) | asked_by_it)

    def _by_channel(self, rows: Rows, name: str) -> Rows:
        """Filter by channel. `may_scan` adds the runs that share another run's call by a key."""
        if not (self.may_scan and rows.model is Run):
            return by_operation(rows, _on_channel("channel", name))
        own = Operation.objects.calls().filter(_on_channel("channel", name), run=OuterRef("pk"))
        steps = Step.objects.filter(run=OuterRef("pk"), kind__in=IN_LEDGER)
        shared = steps.filter(_on_channel("operation__channel", name))
        return rows.filter(Exists(own) | Exists(shared))

    def _by_since(self, rows: Rows, moment: datetime) -> Rows:
        """An operation's time is its last attempt's, since that is when an outage hit it.

        A scan adds those that were opened since, and have no attempt yet.
        """
        if rows.model is Approval:
            return rows.filter(created_at__gte=moment)
        if rows.model is not Operation:
            return by_run(rows, times.created_since(moment))
        tried = _has_attempt(started_at__gte=moment)
        return rows.filter(tried | Q(created_at__gte=moment) if self.may_scan else tried)


def parse_label(text: str) -> tuple[str, str]:
    """The name and the value of `name=value`. Raises `ValueError`."""
    name, equals, value = (part.strip() for part in storable(text).partition("="))
    is_number = name.lstrip("+-").replace("_", "").isdigit()  # Django takes it for a list index.
    if not (name and equals) or is_number:
        raise ValueError(f"{text!r} is not a label. Write a name and a value: team=cards.")
    return name, value


def _by_about(rows: Rows, about: Sequence[str], user: Any) -> Rows:
    if user is not None and not user.has_perm(VIEW_PAYLOAD):
        raise PermissionDenied(
            f"{user} may not choose rows by whom they concern, which would confirm a guess at a "
            f"payload. That needs the permission {VIEW_PAYLOAD}."
        )
    return any_of(rows, of_identifiers(rows.model, Identifier.objects.naming(about)))


def _by_until(rows: Rows, moment: datetime) -> Rows:
    existed = Q(created_at__lte=moment)
    if rows.model is Operation:
        return rows.filter(existed, ~_has_attempt(started_at__gt=moment))
    return rows.filter(existed) if rows.model is Approval else by_run(rows, existed)


def _has_attempt(**lookups: datetime) -> Exists:
    return Exists(Attempt.objects.filter(operation=OuterRef("pk"), **lookups))


def _has_label(name: str, value: str, user: Any) -> Q:
    if labels.implies(visibility.condition(user), name, value):
        # `VISIBLE` asks for it already. Asked twice, PostgreSQL would underestimate the rows.
        return Q()
    has_it = labels.has(name, value)
    ids = labels.few(visibility.runs(user).filter(has_it))
    return has_it if ids is None else Q(pk__in=ids)


def _begins_with(task: str) -> Q:
    is_it = Q(task__in=_full_names(task))
    # A run that is moving is not in the index of tasks, but in that of lanes.
    begins = (is_it & ~Q(state__in=MOVING)) | (is_it & Q(state__in=MOVING))
    runs = Run.objects.filter(begins)
    # For a rare task, PostgreSQL would read all of a tenant's entries in the index of labels.
    ids = labels.few(runs) if counting.seems_few(runs) else None
    return begins if ids is None else Q(pk__in=ids)


def _on_channel(column: str, name: str) -> Q:
    if not db.is_postgresql():
        # `contains` makes the comparison heed case on MariaDB too.
        return Q(**{column: name, f"{column}__contains": name})
    begins = Q(Exact(Left(column, CHANNEL_PREFIX), name[:CHANNEL_PREFIX]))
    return begins if len(name) < CHANNEL_PREFIX else begins & Q(**{column: name})


def _full_names(task: str) -> list[str]:
    """An index finds only whole names, so an ending stands for the defined tasks that have it."""
    return sorted({task, *(one for one in registry.names_like(task) if one.endswith(f".{task}"))})


def _ends_with(column: str, task: str) -> Q:
    return Q(**{column: task}) | Q(**{f"{column}__endswith": f".{task}"})


def _has_task(name: str) -> Q:
    """Runs with the task in their plan, among their stored steps, or in a child's plan."""
    steps = Step.objects.filter(_ends_with("task", name), run=OuterRef("pk"), kind__in=TASK_KINDS)
    children = Run.objects.filter(_plans(name), parent=OuterRef("pk"))
    return _plans(name) | Exists(steps) | Exists(children)


def _plans(name: str) -> Q:
    """A condition on runs whose plan has this task.

    `Run.chain` is tested first, which spares most runs a search of their plan. For a plan that is
    encrypted or in storage, it is all there is to go by.
    """
    ending = f'{json.dumps(name)[1:]},"id":'
    in_plan = Q(plan_json__contains=f'"{ending}') | Q(plan_json__contains=f".{ending}")
    is_away = Q(plan_json__startswith=codec.NOT_JSON)
    if not all(f".{one}".endswith(f".{name}") for one in registry.names_like(name)):
        is_away &= _ends_with("task", name)  # In `chain`, it could be another app's task.
    return (_in_chain(name) & (in_plan | is_away)) | (_in_chain(GROUP) & in_plan)


def _in_chain(name: str) -> Q:
    short = short_name(name)
    inside = Q(chain=short) | Q(chain__contains=f" | {short} | ")
    return inside | Q(chain__startswith=f"{short} | ") | Q(chain__endswith=f" | {short}")
