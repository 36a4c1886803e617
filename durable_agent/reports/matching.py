"""Conditions that find rows among millions. Each is written as an index needs it."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from uuid import UUID

from django.conf import settings
from django.db.models import Q
from django.db.models.functions import Left
from django.db.models.lookups import Exact
from django.utils import timezone

from durable_agent import db
from durable_agent.models.indexes import CHANNEL_PREFIX, MOVING

# An id is stamped by its maker's clock, and `created_at` by the database's.
_SKEW = timedelta(minutes=10)


def now() -> datetime:
    """This process's clock, in the form of a stored time."""
    moment = datetime.now(UTC)
    if settings.USE_TZ:
        return moment
    return timezone.make_naive(
        moment, timezone.get_default_timezone() if db.is_postgresql() else UTC
    )


def first_id(moment: datetime) -> UUID:
    """No run that started since then has a lower id, nor has any of its operations."""
    milliseconds = max(int((db.aware(moment) - _SKEW).timestamp() * 1000), 0)
    return UUID(int=milliseconds << 80 | 7 << 76 | 2 << 62)


def created_since(moment: datetime) -> Q:
    """Runs. Their ids sort by time, so the primary key serves as the index."""
    return Q(id__gte=first_id(moment), created_at__gte=moment)


def first_task(names: Collection[str]) -> Q:
    """Runs. One that is moving is not in the index of tasks, but in that of lanes."""
    is_it = Q(task__in=names)
    return (is_it & ~Q(state__in=MOVING)) | (is_it & Q(state__in=MOVING))


def channel(name: str, column: str = "channel") -> Q:
    if not db.is_postgresql():
        # `contains` makes the comparison heed case on MariaDB too.
        return Q(**{column: name, f"{column}__contains": name})
    begins = Q(Exact(Left(column, CHANNEL_PREFIX), name[:CHANNEL_PREFIX]))
    return begins if len(name) < CHANNEL_PREFIX else begins & Q(**{column: name})
