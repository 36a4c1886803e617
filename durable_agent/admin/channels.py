"""The page of channels, and the pause and unpause that it shares with the overview."""

from functools import partial
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.urls import URLPattern, reverse

from durable_agent import access, api
from durable_agent.admin.actions import DONE_ALREADY, quote_of
from durable_agent.admin.base import ReadOnlyAdmin
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.models import Channel
from durable_agent.reports import quotes
from durable_agent.rules import permissions
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.templatetags.durable_values import visible
from durable_agent.web import drafts


class ChannelAdmin(ReadOnlyAdmin):
    acting_permissions = (permissions.PAUSE, permissions.RESOLVE, "durable_agent.view_operation")
    stylesheets = ("durable_agent/overview.css",)
    ordering = ()

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("pause/", partial(self.switch_view, "pause"), "pause"),
            self.route("unpause/", partial(self.switch_view, "unpause"), "unpause"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view_permission(request)
        return self.render(request, "channel/page.html", {"title": "Channels", "original": "All"})

    def switch_view(self, verb: str, request: HttpRequest) -> HttpResponse:
        access.require(request.user, permissions.PAUSE)
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        try:
            said, level = _switch(verb, request)
            self.message_user(request, visible(said), level)
        except (Conflict, InvalidValue) as error:
            drafts.keep(request)
            self.message_user(request, visible(error), messages.ERROR)
        if request.POST.get("from") == "channels":
            return HttpResponseRedirect(self.url("changelist"))
        app, site = self.opts.app_label, self.admin_site.name
        return HttpResponseRedirect(reverse("admin:app_list", args=[app], current_app=site))


def _switch(verb: str, request: HttpRequest) -> tuple[str, int]:
    """Returns a message and its level."""
    name = request.POST.get("channel") or request.POST.get("typed", "").strip()
    if not name:
        raise InvalidValue(f"Nothing was {verb}d. Give the name of a channel.")
    channel, quote = Channel(name=name), quote_of(request)
    try:
        with quotes.unchanged(channel, verb, quote):
            warning = (api.pause if verb == "pause" else api.unpause)(name, user=request.user)
    except Conflict:
        if quotes.done_by(request.user, channel, verb, quote):
            return DONE_ALREADY, messages.INFO
        raise
    which = "every channel" if name == EVERY_CHANNEL else f"the channel {name}"
    done = f"{verb.capitalize()}d {which}."
    return (warning, messages.WARNING) if warning else (done, messages.SUCCESS)
