"""Saying whom rows concern, in a template."""

from collections.abc import Iterable
from typing import Any

from django.template import Context, Library

from durable_agent.reports import concerning
from durable_agent.reports.viewers import Viewer

register = Library()


@register.simple_tag(takes_context=True)
def load_whom(context: Context, rows: Iterable[Any]) -> str:
    """Give each row its `whom`, which is empty for a user who may not see payloads."""
    concerning.attach(rows, Viewer(context["request"].user))
    return ""
