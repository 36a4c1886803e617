"""The side bar of every list, over `reports.filters`. None asks the database for its choices."""

from collections.abc import Iterator
from typing import Any

from celery import current_app
from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.http import HttpRequest

from durable_agent import registry
from durable_agent.models import Approval, Operation, Run
from durable_agent.reports import channels, needs, times
from durable_agent.reports.filters import Filters, parse_label
from durable_agent.reports.joins import Rows
from durable_agent.reports.viewers import Viewer
from durable_agent.templatetags.durable_values import visible
from durable_agent.text import short_name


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
        if not (typed := (self.value() or "").strip()):
            return queryset
        try:
            filters = self.parse(typed)
        except ValueError:
            return queryset.none()
        return filters.apply(queryset, request.user)

    def parse(self, typed: str) -> Filters:
        raise NotImplementedError


class TaskFilter(TypedFilter):
    """The task that made the call."""

    title = parameter_name = "task"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        registry.find_task("")  # A miss makes it import the task modules.
        names = sorted(name for name in current_app.tasks if not name.startswith("celery."))
        return [(name, short_name(name)) for name in names]

    def parse(self, typed: str) -> Filters:
        return Filters(task=typed)


class FirstTaskFilter(TaskFilter):
    """A run's first task. No index serves a search of the whole chain, as `--task` makes."""

    title, parameter_name = "first task", "first_task"

    def parse(self, typed: str) -> Filters:
        return Filters(first_task=typed)


class ChannelFilter(TypedFilter):
    title = parameter_name = "channel"

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        """Warn of a mistyped name, or its empty list would pass for a healthy channel."""
        typed = (self.value() or "").strip() if request.method == "GET" else ""
        if typed and (doubt := channels.doubt_about(typed, Viewer(request.user))):
            messages.warning(request, visible(doubt))
        return super().queryset(request, queryset)

    def parse(self, typed: str) -> Filters:
        return Filters(channel=typed)


class LabelFilter(TypedFilter):
    title = parameter_name = "label"
    example = "name=value"

    def parse(self, typed: str) -> Filters:
        return Filters(labels=[parse_label(typed)])


class TimeFilter(admin.SimpleListFilter):
    """When an operation was last tried or an approval opened. Otherwise, when the run started."""

    title = "time"
    parameter_name = "since"
    ages = {
        "15m": "Past 15 minutes",
        "1h": "Past hour",
        "6h": "Past 6 hours",
        "24h": "Past 24 hours",
        "7d": "Past 7 days",
        "30d": "Past 30 days",
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        titles = {Run: "start", Operation: "last attempt", Approval: "opening"}
        self.title = titles.get(model_admin.model, "run's start")
        return list(self.ages.items())

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        if not (age := self.value()):
            return queryset
        if age not in self.ages:  # The side bar could not show that it is in force.
            raise IncorrectLookupParameters(age)
        return Filters(since=times.now() - times.parse_age(age)).apply(queryset, request.user)


class NeedFilter(admin.SimpleListFilter):
    """What the overview's tiles link to. A list of rows that need nobody does not show it."""

    title, parameter_name = "need", needs.PARAMETER

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        self.kinds = {one.name: one for one in needs.NEEDS if one.model is model_admin.model}
        return [(name, one.label) for name, one in self.kinds.items()]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        if not (name := self.value()):
            return queryset
        if name not in self.kinds:  # The side bar could not show that it is in force.
            raise IncorrectLookupParameters(name)
        return self.kinds[name].narrow(queryset)


OF_CALLS = (NeedFilter, TaskFilter, ChannelFilter, LabelFilter, TimeFilter)
OF_RUNS = (NeedFilter, FirstTaskFilter, ChannelFilter, LabelFilter, TimeFilter)
