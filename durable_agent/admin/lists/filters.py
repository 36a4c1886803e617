"""The filters that every list has. None asks the database for its choices."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from celery import current_app
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Exists, OuterRef, Q
from django.http import HttpRequest

from durable_agent import registry
from durable_agent.admin.lists.joins import Rows, by_operation, by_run
from durable_agent.models import Approval, Attempt, Operation, Run, labels, visibility
from durable_agent.reports import counting, matching, selection
from durable_agent.text import short_name


def label(text: str, user: Any) -> Q | None:
    """A condition for the runs that the user sees. None unless the text is `name=value`."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals) or name.lstrip("+-").replace("_", "").isdigit():
        return None  # Django reads a number as a place in a list.
    has_it = labels.has(name, value)
    if labels.implies(visibility.condition(user), name, value):
        return Q()  # Asked twice, PostgreSQL would take it for far rarer than it is.
    ids = labels.few(visibility.runs(user).filter(has_it))
    return has_it if ids is None else Q(pk__in=ids)


class TypedFilter(admin.SimpleListFilter):
    """A field to type in, where a list of choices would be long, or would name others' rows."""

    template = "admin/durable_agent/parts/typed_filter.html"
    example = ""

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return []

    def has_output(self) -> bool:
        return True

    def choices(self, changelist: Any) -> Iterator[Any]:
        others = {**changelist.filter_params}
        others.pop(self.parameter_name, None)
        yield {
            "others": [(name, value) for name, values in others.items() for value in values],
            "without": changelist.get_query_string(remove=[self.parameter_name]),
        }

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        typed = (self.value() or "").strip()
        return self.narrow(queryset, typed) if typed else queryset

    def narrow(self, rows: Rows, typed: str) -> Rows:
        raise NotImplementedError


class TaskFilter(TypedFilter):
    """The task that made the call."""

    title = parameter_name = "task"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        registry.find_task("")  # Which imports the task modules.
        names = sorted(name for name in current_app.tasks if not name.startswith("celery."))
        return [(name, short_name(name)) for name in names]

    def narrow(self, rows: Rows, typed: str) -> Rows:
        return by_operation(rows, Q(task__in=selection.full_names(typed)))


class FirstTaskFilter(TaskFilter):
    """No index finds a run by a task anywhere in its chain, as the commands' `--task` does."""

    title, parameter_name = "first task", "first_task"

    def narrow(self, rows: Rows, typed: str) -> Rows:
        runs = Run.objects.filter(begins := selection.begins_with(typed))
        # For a rare task, PostgreSQL would read all of a tenant's entries in the index of labels.
        ids = labels.few(runs) if counting.seems_few(runs) else None
        return by_run(rows, begins if ids is None else Q(pk__in=ids))


class ChannelFilter(TypedFilter):
    title = parameter_name = "channel"

    def narrow(self, rows: Rows, typed: str) -> Rows:
        return by_operation(rows, matching.channel(typed))


class LabelFilter(TypedFilter):
    title = parameter_name = "label"
    example = "name=value"

    def narrow(self, rows: Rows, typed: str) -> Rows:
        condition = label(typed, self.request.user)
        return rows.none() if condition is None else by_run(rows, condition)


class TimeFilter(admin.SimpleListFilter):
    """When an operation was last tried or an approval opened. Otherwise, when the run started."""

    title = "time"
    parameter_name = "since"
    spans = {
        "15m": ("Past 15 minutes", timedelta(minutes=15)),
        "1h": ("Past hour", timedelta(hours=1)),
        "6h": ("Past 6 hours", timedelta(hours=6)),
        "24h": ("Past 24 hours", timedelta(hours=24)),
        "7d": ("Past 7 days", timedelta(days=7)),
        "30d": ("Past 30 days", timedelta(days=30)),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        titles = {Run: "start", Operation: "last attempt", Approval: "opening"}
        self.title = titles.get(model_admin.model, "run's start")
        return [(code, words) for code, (words, _) in self.spans.items()]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        if not (code := self.value()):
            return queryset
        if code not in self.spans:
            raise IncorrectLookupParameters(code)
        moment = matching.now() - self.spans[code][1]
        if queryset.model is Operation:
            tried = Attempt.objects.filter(operation=OuterRef("pk"), started_at__gte=moment)
            return queryset.filter(Exists(tried))
        if queryset.model is Approval:
            return selection.Selection(since=moment).approvals(queryset)
        return by_run(queryset, matching.created_since(moment))


OF_CALLS = (TaskFilter, ChannelFilter, LabelFilter, TimeFilter)
OF_RUNS = (FirstTaskFilter, ChannelFilter, LabelFilter, TimeFilter)
