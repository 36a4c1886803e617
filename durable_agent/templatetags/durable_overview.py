"""The overview. It is a tag, so that any admin site shows it as the app's index."""

from typing import Any

from django.template import Context, Library
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from durable_agent import access
from durable_agent.models import Run
from durable_agent.reports import channels, chart, overview, quotes, recent_spend, times
from durable_agent.reports.liveness import liveness
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import permissions
from durable_agent.templatetags.durable_values import visible

register = Library()

MAX_CHANNELS = 12


@register.simple_tag(takes_context=True)
def overview_of(context: Context, app: dict[str, Any]) -> dict[str, Any]:
    """`app` is Django's entry for this app, which holds the models that the user may view."""
    viewer, now = Viewer(context["request"].user), times.now()
    lists = {one["model"]._meta.model_name: one["admin_url"] for one in app["models"]}
    problems = liveness(viewer.fleet).problems_for(viewer)
    tiles = overview.tiles(viewer, lists, now)
    found: dict[str, Any] = {
        "lists": lists,
        "problems": problems,
        "tiles": tiles,
        "unseen": overview.unseen(lists),
        "doubt": None if tiles else overview.doubt(viewer, lists, problems),
    }
    if "run" in lists:
        found["states"] = overview.states(viewer)
        found["is_empty"] = set(found["states"].values()) == {"0"}
        found["waits"] = overview.oldest_waits(viewer, now)
        found["chart"] = chart.of(viewer.limit(Run.objects.all()), now)
    return found


@register.simple_tag(takes_context=True)
def sending_of(context: Context, *, is_whole: bool = False) -> dict[str, Any]:
    """The flag and the channels. The page of channels `is_whole`, and lists them all."""
    viewer, quote = Viewer(context["request"].user), quotes.of_channels()
    found = channels.of(viewer, times.now())
    shown = found.each if is_whole else found.each[:MAX_CHANNELS]
    return {
        "is_whole": is_whole,
        "fleet": viewer.fleet,
        "every_pause": found.every_pause,
        "calls": found.calls,
        "quote": quote,
        "shown": shown,
        "more": len(found.each) - len(shown),
        "may_pause": access.why_not(viewer.user, permissions.PAUSE) is None,
    }


@register.simple_tag(takes_context=True)
def spend_of_late(context: Context) -> recent_spend.Recent | None:
    return recent_spend.of(Viewer(context["request"].user))


@register.filter
def with_code(sentence: str) -> SafeString:
    """Sets what stands between backticks as code."""
    parts = enumerate(map(visible, sentence.split("`")))
    marked = ((format_html("<code>{}</code>", text) if n % 2 else text,) for n, text in parts)
    return format_html_join("", "{}", marked)
