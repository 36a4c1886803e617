"""The list of runs."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html

from durable_agent.admin.base import Rows
from durable_agent.admin.lists.bulk import BulkAdmin
from durable_agent.admin.lists.filters import OF_RUNS
from durable_agent.bulk import acts
from durable_agent.models import Run
from durable_agent.reports import concerning, sentences
from durable_agent.reports.viewers import Viewer
from durable_agent.templatetags.durable_labels import badge, moment
from durable_agent.templatetags.durable_values import visible
from durable_agent.text import storable

MAX_TITLE = 200


class RunList(BulkAdmin):
    acts = (
        (
            acts.RESUME,
            "Each goes on at the step that stopped it. No stored step runs again, but a plain "
            "task that failed or was interrupted does, and may repeat its effect.",
        ),
        (
            acts.CANCEL,
            "Each ends for good, with its children. A call that is in flight may still land.",
        ),
    )
    empty_value_display = ""
    list_filter = ("state", *OF_RUNS, "reason")
    says_whom = True

    def for_list(self, rows: Rows) -> Rows:
        return rows.only("chain", "key", "created_at", "parent", "version", *sentences.COLUMNS)

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        viewer = Viewer(request.user)

        @admin.display(description="reason")
        def why(run: Run) -> str:
            return visible(sentences.explanation(run, viewer) or "")

        return ["name", "status", why, "started"]

    @admin.display(description="run")
    def name(self, run: Run) -> str:
        whom = concerning.attached(run)
        about = [
            whom.in_brief,
            storable(run.chain, MAX_TITLE) if whom.title else "",
            run.key or str(run.id),
            f"version {run.version}" if run.version else "",
            "child run" if run.parent_id else "",
        ]
        title, small = storable(whom.title or run.chain, MAX_TITLE), " · ".join(filter(None, about))
        return format_html("{}<small>{}</small>", visible(title), visible(small))

    @admin.display(description="state")
    def status(self, run: Run) -> str:
        return badge(run.state)

    @admin.display
    def started(self, run: Run) -> str:
        return moment(run.created_at)
