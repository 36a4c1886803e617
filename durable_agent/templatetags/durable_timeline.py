"""Times of day and lengths of time, as a timeline shows them."""

from datetime import datetime

from django.template import Library
from django.utils.safestring import SafeString

from durable_agent.templatetags.durable_labels import moment

register = Library()

_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))


@register.filter
def clock(when: datetime) -> SafeString:
    return moment(when, "H:i:s")


@register.filter
def duration(seconds: float) -> str:
    """`12 ms`, `3.4 s`, and from a minute on the two largest units: `2 h 5 min`."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    left = round(seconds)
    parts: list[tuple[int, str]] = []
    for name, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append((count, name))
    return " ".join(f"{count:,} {name}" for count, name in parts[:2] if count)


@register.filter
def until(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0)
