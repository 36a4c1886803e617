"""The log: who did what, to runs and to channels."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from durable_agent.admin.base import ReadOnlyAdmin
from durable_agent.models import Run
from durable_agent.reports import log
from durable_agent.reports.viewers import Viewer
from durable_agent.text import storable


class ActivityAdmin(ReadOnlyAdmin):
    """One page for two tables, so it is no list of Django's, and an entry has no page."""

    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self.changelist_view, "changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        term, after = storable(request.GET.get("q", "").strip()), request.GET.get("after", "")
        wanted: dict[str, Any] = {"by": term}
        with suppress(ValueError):
            wanted = {"run": UUID(term)}
        found = log.page(Viewer(request.user), self.list_per_page, after=after, **wanted)
        context = {
            "title": "Activity",
            "original": term or "Everything",
            "term": term,
            "entries": [(one, one.run and Run(pk=one.run)) for one in found.entries],
            "newest": after and urlencode({"q": term}),
            "older": found.older and urlencode({"q": term, "after": found.older}),
        }
        return self.render(request, "activity/list.html", context)
