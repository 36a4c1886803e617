"""States, names, times and links, in the same form on every page."""

from datetime import datetime

from django.db.models import Model
from django.template import Context, Library
from django.urls import reverse
from django.utils import dateformat, timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from durable_agent import db
from durable_agent.models import Run
from durable_agent.rules.states import DISPUTES
from durable_agent.templatetags.durable_values import visible
from durable_agent.text import short_name, storable

register = Library()

_TONES = {
    "good": ("completed", "done", "healthy", "open", "sent", "success"),
    # What is approved has not yet been sent, so it is not green.
    "busy": ("approved", "in_flight", "queued", "running", "sending"),
    "wait": (
        "careful",
        "closed",
        "held",
        "mixed",
        "not_sent_yet",
        "partly_sent",
        "paused",
        "pending",
        "waiting",
    ),
    "bad": (
        "blocked",
        "disputed",
        "failed",
        "given_up",
        "not_sent",
        "outage",
        "refused",
        "uncertain",
        "unknown",
        *DISPUTES,
    ),
}


@register.filter
def tone(state: str) -> str:
    return next((name for name, states in _TONES.items() if state in states), "plain")


@register.filter
def words(code: str) -> str:
    return code.replace("_", " ")


@register.filter
def badge(state: str) -> SafeString:
    return format_html('<span class="da-badge da-{}">{}</span>', tone(state), words(state))


@register.filter
def short(name: str) -> SafeString:
    return visible(short_name(name))


@register.filter
def moment(when: datetime, form: str = "Y-m-d H:i:s") -> SafeString:
    """To the second, in the current time zone: it is compared with a provider's log."""
    local = timezone.localtime(db.aware(when))
    shown = dateformat.format(local, form)
    return format_html('<time datetime="{0}" title="{0}">{1}</time>', local.isoformat(), shown)


@register.filter
def number(count: int) -> str:
    return f"{count:,}"


@register.simple_tag(takes_context=True)
def link(context: Context, row: Model, text: object, style: str = "") -> SafeString:
    """A link to the row's page, or just the text for a user who may not view that page."""
    label = text if isinstance(text, SafeString) else visible(text)
    name = row._meta.model_name
    if not context["may_view"][name]:
        return label
    site = context["request"].current_app
    url = reverse(f"admin:durable_agent_{name}_change", args=[row.pk], current_app=site)
    return format_html('<a href="{}" class="{}">{}</a>', url, style, label)


@register.simple_tag(takes_context=True)
def run_link(context: Context, run: Run) -> SafeString:
    """By its title, which is a payload, or else by its tasks."""
    name = run.title if context.get("may_see_payloads") else run.chain
    return link(context, run, storable(name, 200))
