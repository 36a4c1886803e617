"""The list of steps."""

from django.contrib import admin
from django.utils.html import format_html

from durable_agent.admin.base import ReadOnlyAdmin, Rows
from durable_agent.admin.lists.filters import OF_RUNS
from durable_agent.models import Step
from durable_agent.templatetags.durable_labels import badge, moment, short
from durable_agent.templatetags.durable_timeline import duration


class StepList(ReadOnlyAdmin):
    list_display = ("step", "status", "attempts", "took", "updated")
    ordering = ("-run_id", "-position")
    list_filter = ("state", *OF_RUNS, "kind")

    def for_list(self, rows: Rows) -> Rows:
        large = ("result_json", "error_json", "retry_call_json", "input_hashes")
        return rows.select_related("operation").defer(*large)

    @admin.display
    def step(self, step: Step) -> str:
        return format_html("{}<small>run {}</small>", short(step.name), step.run_id)

    @admin.display(description="state")
    def status(self, step: Step) -> str:
        return badge(step.shown_state)

    @admin.display
    def took(self, step: Step) -> str:
        return "" if step.seconds is None else duration(step.seconds)

    @admin.display
    def updated(self, step: Step) -> str:
        return moment(step.updated_at)
