"""The list of operations."""

from typing import Any, cast

from django.contrib import admin
from django.db.models import Prefetch, Q, prefetch_related_objects
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from durable_agent.admin.base import Rows
from durable_agent.admin.lists.filters import OF_CALLS
from durable_agent.admin.lists.settling import BulkOperations
from durable_agent.models import Attempt, Operation, Run
from durable_agent.models.querysets import IS_DISPUTED, OperationQuerySet
from durable_agent.reports import concerning, counting, needs, sentences
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import DISPUTES
from durable_agent.templatetags.durable_labels import badge, moment, short, words
from durable_agent.templatetags.durable_values import visible


class DisputeFilter(admin.SimpleListFilter):
    title = parameter_name = "dispute"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("any", "any dispute"), *((one, words(one)) for one in DISPUTES)]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        if not (wanted := self.value()):
            return queryset
        return queryset.filter(IS_DISPUTED if wanted == "any" else Q(dispute=wanted))


def _lists_stuck_sends(request: HttpRequest) -> bool:
    return request.GET.get(needs.PARAMETER) == needs.STUCK_SENDS.name


class OperationList(BulkOperations):
    list_display = ("operation", "status", "verdict", "tries", "created")
    ordering = ("-run_id", "-id")
    says_whom = True
    list_filter = ("state", *OF_CALLS, DisputeFilter, "kind")

    def get_queryset(self, request: HttpRequest) -> OperationQuerySet:
        return cast(OperationQuerySet, super().get_queryset(request)).calls()

    def for_list(self, rows: Rows) -> Rows:
        attempts = Prefetch("attempts", Attempt.objects.defer("clearance_json"))
        return rows.prefetch_related(attempts, "observations")

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        listing = super().get_changelist_instance(request)
        if _lists_stuck_sends(request):
            runs = Run.objects.only(*sentences.COLUMNS)
            prefetch_related_objects(listing.result_list, Prefetch("run", runs))
        return listing

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        """For stuck sends, replace the verdict with the reason why each one's run is held."""
        columns, viewer = list(super().get_list_display(request)), Viewer(request.user)

        @admin.display(description="reason")
        def why(operation: Operation) -> str:
            return visible(sentences.sentence(operation.run, viewer))

        is_stuck = _lists_stuck_sends(request) and self.may_view(request)["run"]
        return [why if is_stuck and one == "verdict" else one for one in columns]

    @admin.display
    def operation(self, operation: Operation) -> str:
        name, channel = short(operation.step_name), visible(operation.channel)
        # With no payloads to show, the end of the id still tells the rows apart.
        whom = str(concerning.attached(operation)) or f"…{operation.pk.hex[-8:]}"
        html = "{}<small>{}</small><small>{} · {}</small>"
        return format_html(html, name, visible(whom), operation.kind, channel)

    @admin.display(description="state")
    def status(self, operation: Operation) -> str:
        dispute = badge(operation.dispute) if operation.dispute else ""
        return format_html("{} {}", badge(operation.state), dispute)

    @admin.display
    def verdict(self, operation: Operation) -> str:
        return words(operation.verdict)

    @admin.display(description="attempts")
    def tries(self, operation: Operation) -> int:
        return operation.attempt_count

    @admin.display
    def created(self, operation: Operation) -> str:
        return moment(operation.created_at)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        rows = self.get_queryset(request)
        in_need = {
            "unknown": counting.at_most(rows.unknown()),
            "disputed": counting.at_most(rows.disputed()),
        }
        return super().changelist_view(request, {**in_need, **(extra_context or {})})
