"""The hidden field in which an action's form quotes the state that its page shows."""

from django.db.models import Model
from django.template import Library
from django.utils.html import format_html
from django.utils.safestring import SafeString

from durable_agent.reports import quotes

register = Library()

FIELD = "seen"


@register.simple_tag
def seen(shown: Model | str) -> SafeString:
    """`shown` is a row, or a quote that was taken already."""
    quote = shown if isinstance(shown, str) else quotes.of(shown)
    return format_html('<input type="hidden" name="{}" value="{}">', FIELD, quote)
