"""A list whose every page costs the same: each begins at a row, and not at an offset."""

from typing import Any

from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import ValidationError
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext

from durable_agent.admin.lists.filters import TypedFilter
from durable_agent.models import Operation, Run, labels, visibility
from durable_agent.reports import concerning, counting, joins
from durable_agent.reports.viewers import Viewer

AFTER, BEFORE = "after", "before"


class KeysetList(ChangeList):
    """A `ChangeList` that pages by the values of the last row shown.

    The admin's ordering must name columns that are never NULL, and unique together. One that begins
    with the run lets PostgreSQL walk a tenant's runs, and stop at a full page.
    """

    model_admin: Any

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        """All that the filters match, whichever page is shown: bulk actions start from it."""
        for name in (AFTER, BEFORE):
            self.params.pop(name, None)
            self.filter_params.pop(name, None)
        rows: QuerySet[Any] = super().get_queryset(request, exclude_parameters)
        return rows

    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        return list(self.model_admin.get_ordering(request))

    def get_ordering_field_columns(self) -> dict[int, Any]:
        return {}

    def get_results(self, request: HttpRequest) -> None:
        self.order = self.get_ordering(request, self.queryset)
        self.is_limited = visibility.is_limited(request.user)
        after, before = request.GET.get(AFTER), request.GET.get(BEFORE)
        order = [_reversed(one) for one in self.order] if before else self.order
        rows = self.model_admin.for_list(self.queryset).order_by(*order)
        ids = labels.few(visibility.runs(request.user)) if self.is_limited else None
        if ids is not None:
            rows = rows.filter(Q(pk__in=ids) if self.model is Run else Q(run_id__in=ids))
        if edge := before or after:
            rows = self._beyond(rows, edge, order)
        found = list(rows[: self.list_per_page + 1])
        has_more = len(found) > self.list_per_page
        shown = found[: self.list_per_page][:: -1 if before else 1]

        has_previous, has_next = (has_more, True) if before else (bool(after), has_more)
        self.first_url = self.get_query_string() if has_previous or (edge and not shown) else None
        self.previous_url = self._url(BEFORE, shown[0]) if has_previous and shown else None
        self.next_url = self._url(AFTER, shown[-1]) if has_next and shown else None
        self.multi_page = bool(edge) or has_more
        self.result_list = shown
        if self.model_admin.says_whom:
            concerning.attach(shown, Viewer(request.user))
        self.result_count = self._count(len(shown))
        # Where these two differ, the admin's templates print the count, and read a cap as exact.
        self.full_result_count = self.result_count
        self.show_full_result_count = self.can_show_all = False
        self.show_admin_actions = bool(shown)

    def filters_in_force(self) -> list[tuple[str, str]]:
        """The title and the value of each filter that narrows the list, a default included."""
        specs = self.filter_specs
        return [(str(spec.title), value) for spec in specs for value in self._chosen(spec)]

    def _chosen(self, spec: Any) -> list[str]:
        if isinstance(spec, TypedFilter):
            return [typed] if (typed := spec.value()) else []
        selected = [choice["display"] for choice in spec.choices(self) if choice["selected"]]
        return [words for words in selected if words not in ("All", gettext("All"))]

    def _count(self, shown: int) -> counting.Count:
        """Count the matches up to a cap. If no index serves the filter, only say "over a page"."""
        if not self.multi_page:
            return counting.Count(shown)
        asked = {name for name, value in self.params.items() if value}
        slow = {"q", "label"}
        if self.model is not Operation:
            slow |= {"channel"} if self.model is Run else {"channel", "task", "first_task", "since"}
        if asked & slow or self.is_limited:
            return counting.Count(self.list_per_page + 1, cap=self.list_per_page)
        return counting.at_most(self.queryset, order=self.order)

    def _url(self, direction: str, row: Model) -> str:
        edge = ",".join(str(getattr(row, one.lstrip("-"))) for one in self.order)
        return self.get_query_string({direction: edge})

    def _beyond(self, rows: QuerySet[Any], edge: str, order: list[str]) -> QuerySet[Any]:
        names = [one.lstrip("-") for one in order]
        fields: list[Any] = [self.opts.get_field(name) for name in names]
        try:
            pairs = zip(fields, edge.split(","), strict=True)
            values = [field.to_python(text) for field, text in pairs]
        except (ValidationError, ValueError) as error:
            raise IncorrectLookupParameters(error) from error
        # Only the first column's bound narrows much, or PostgreSQL would count it twice.
        beyond, ties = ~Q((names[0], values[0])), Q()
        for one, name, value in zip(order[1:], names[1:], values[1:], strict=True):
            beyond |= ties & Q((f"{name}__{'gt' if one == name else 'lt'}", value))
            ties &= Q((name, value))
        onwards = "gte" if order[0] == names[0] else "lte"
        rows = rows.filter(beyond, Q((f"{names[0]}__{onwards}", values[0])))
        if names[0] == "run_id" or self.model is Run:
            joins.bound(rows.query, onwards, values[0])
        return rows


def _reversed(column: str) -> str:
    return column[1:] if column.startswith("-") else f"-{column}"
