"""The log: who did what, to runs and to channels."""

from contextlib import suppress
from datetime import time
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from durable_agent.admin.base import ReadOnlyAdmin
from durable_agent.models import Approval, Operation, Run
from durable_agent.reports import log, times
from durable_agent.reports.viewers import Viewer
from durable_agent.text import storable

_FILTERS = ("q", "action", "since", "until")


class ActivityAdmin(ReadOnlyAdmin):
    """The log merges two tables, so it uses no `ChangeList`. Its entries have no pages."""

    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self.changelist_view, "changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view_permission(request)
        typed = {name: storable(request.GET.get(name, "").strip()) for name in _FILTERS}
        after, query = request.GET.get("after", ""), {k: v for k, v in typed.items() if v}
        try:
            wanted = _wanted(typed)
        except ValueError as error:
            found, mistake = log.Page([], None), str(error)
        else:
            found, mistake = log.page(Viewer(request.user), self.list_per_page, wanted, after), ""
        context = {
            "title": "Activity",
            "original": typed["q"] or ("Filtered" if query else "Everything"),
            "chosen": typed,
            "is_filtered": bool(query),
            "mistake": mistake,
            "log_actions": log.ACTIONS,
            "entries": [(one, _rows_of(one)) for one in found.entries],
            "newest": after and f"?{urlencode(query)}",
            "older": found.older and f"?{urlencode({**query, 'after': found.older})}",
        }
        return self.render(request, "activity/list.html", context)


def _wanted(typed: dict[str, str]) -> log.Wanted:
    """Raises `ValueError` for a filter that means nothing, rather than ignore it."""
    term, action, since, until = typed.values()
    if action and action not in log.ACTIONS:
        raise ValueError(f"{action!r} is not an action. Choose one from the list.")
    run = None
    with suppress(ValueError):
        run = UUID(term)
    return log.Wanted(
        run=run,
        by=None if run else term,
        action=action,
        since=times.parse_moment(since) if since else None,
        until=times.parse_moment(until, time.max) if until else None,
    )


def _rows_of(entry: log.Entry) -> dict[str, Model | None]:
    """Unsaved rows with the ids that the entry names, so that linking to them takes no query."""
    return {
        "run": Run(pk=entry.run) if entry.run else None,
        "approval": Approval(pk=entry.approval) if entry.approval else None,
        "operation": Operation(pk=entry.operation) if entry.operation else None,
    }
