"""Times as people type them, and as the database stores and finds them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from uuid import UUID

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from durable_agent import db
from durable_agent.clock_changes import LocalTime

MAX_AGE = timedelta(days=36_500)

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
# An id is stamped by its maker's clock, and `created_at` by the database's.
_CLOCK_SKEW = timedelta(minutes=10)


def now() -> datetime:
    """This process's clock, in the form of a stored time."""
    return _as_stored(datetime.now(UTC))


def parse_age(text: str) -> timedelta:
    """A length of time such as `30m`, `2h` or `7d`, of up to 100 years. Raises `ValueError`."""
    match = re.fullmatch(r"([0-9]{1,10})([smhdw])", text)
    if not match or (seconds := int(match[1]) * _UNIT_SECONDS[match[2]]) > MAX_AGE.total_seconds():
        raise ValueError(f"{text!r} is not an age of up to 100 years. Write 90d, 12h or 4w.")
    return timedelta(seconds=seconds)


def parse_moment(text: str, time_of_day: time = time.min) -> datetime:
    """An age, an ISO time, or a date at `time_of_day`, as a stored time. Raises `ValueError`."""
    try:
        moment = _read_moment(text, time_of_day)
        return _as_stored(moment if moment.tzinfo else timezone.make_aware(moment))
    except (OverflowError, ValueError):
        raise ValueError(
            f"{text!r} is not a time. Write 2030-01-31, 2030-01-31T09:00, or an age: 30m, 2h, 7d."
        ) from None


def first_id(moment: datetime) -> UUID:
    """No run that started since then has a lower id, nor has any of its operations."""
    milliseconds = max(int((db.aware(moment) - _CLOCK_SKEW).timestamp() * 1000), 0)
    return UUID(int=milliseconds << 80 | 7 << 76 | 2 << 62)


def created_since(moment: datetime) -> Q:
    """A condition on runs. Their ids sort by time, so the primary key serves as the index."""
    return Q(id__gte=first_id(moment), created_at__gte=moment)


def _read_moment(text: str, time_of_day: time) -> datetime:
    with suppress(ValueError):
        return datetime.now(UTC) - parse_age(text)
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text), time_of_day)
    return datetime.fromisoformat(text)


def _as_stored(moment: datetime) -> datetime:
    if settings.USE_TZ:
        return moment.astimezone(UTC)
    # With USE_TZ off, only PostgreSQL's clock reads local time.
    return LocalTime.of(moment) if db.is_postgresql() else timezone.make_naive(moment, UTC)
