"""Stored times that count real seconds when the clocks go forward or back.

PostgreSQL stores instants. With `USE_TZ = False`, Django gives them as naive local times, and with
a `TIME_ZONE` in `DATABASES`, as times in that zone. Python adds to and compares both by the wall
clock, so a sleep or a lease across a change of the clocks would be an hour out. The times of this
app's tables therefore pass through here, and no other code has to think of it.

MariaDB and SQLite need none of this: their times are the digits of UTC.
"""

import operator
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

from django.db.backends.signals import connection_created
from django.db.models import DateTimeField
from django.dispatch import receiver
from django.utils.timezone import get_default_timezone

from durable_agent import conf


def _by_instant(operation: Callable[[Any, Any], Any]) -> Callable[[datetime, Any], Any]:
    def method(self: datetime, other: Any) -> Any:
        if isinstance(other, datetime) and not (self.tzinfo or other.tzinfo):
            return operation(with_offset(self), with_offset(other))
        return operation(_plain(self), other)

    return method


class LocalTime(datetime):
    """A naive local time, as a project without `USE_TZ` expects. Its arithmetic is an instant's."""

    @classmethod
    def of(cls, moment: datetime) -> "LocalTime":
        local = moment.astimezone(get_default_timezone()) if moment.tzinfo else moment
        return cls(*local.timetuple()[:6], local.microsecond, fold=local.fold)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, timedelta) and not self.tzinfo:
            return self.of(with_offset(self) + other)
        return _plain(self) + other

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, timedelta) else self._minus(other)

    __radd__ = __add__
    __rsub__ = _by_instant(lambda self, other: other - self)
    _minus = _by_instant(operator.sub)
    __lt__, __le__ = _by_instant(operator.lt), _by_instant(operator.le)
    __gt__, __ge__ = _by_instant(operator.gt), _by_instant(operator.ge)


def with_offset(moment: datetime) -> datetime:
    """The same time of day, at a fixed offset from UTC. A naive one is local time."""
    offset = (moment.tzinfo or get_default_timezone()).utcoffset(moment) or timedelta()
    return datetime.combine(moment.date(), moment.time().replace(fold=0), timezone(offset))


def _plain(moment: datetime) -> datetime:
    return datetime.combine(moment.date(), moment.timetz())


def affect(connection: Any) -> bool:
    """Whether the times that this connection gives are in a zone whose clocks may change."""
    return connection.vendor == "postgresql" and connection.timezone is not UTC


def read(value: Any, *_: object) -> Any:
    """A value that such a connection gave."""
    if not isinstance(value, datetime):
        return value
    return with_offset(value) if value.tzinfo else LocalTime.of(value)


def write(value: Any) -> Any:
    """A value for such a connection. Without an offset, the hour that is repeated is ambiguous."""
    return with_offset(value) if isinstance(value, datetime) else value


def adapt(field: "DateTimeField[Any, Any]") -> "DateTimeField[Any, Any]":
    """Make the ORM use `read` and `write` for this field.

    A subclass of the field would not do: Django refuses to mix one with `Now()` in a `Case`.
    """
    prepare = field.get_db_prep_value

    def get_db_prep_value(value: Any, connection: Any, prepared: bool = False) -> Any:
        value = prepare(value, connection, prepared)
        return write(value) if affect(connection) else value

    def get_db_converters(connection: Any) -> list[Callable[..., Any]]:
        return [read] if affect(connection) else []

    vars(field).update(get_db_prep_value=get_db_prep_value, get_db_converters=get_db_converters)
    return field


@receiver(connection_created)
def _keep_fold_with_psycopg2(connection: Any, **_: Any) -> None:
    """psycopg 3 sets `fold` on the second 02:30 of a night. psycopg2 must be told to."""
    is_ours = connection.alias == conf.DATABASE.raw() and affect(connection)
    if not (is_ours and connection.Database.__name__ == "psycopg2"):
        return
    types = connection.Database.extensions

    def parse(text: str | None, cursor: Any) -> Any:
        moment = types.PYDATETIMETZ(text, cursor)
        if text and with_offset(moment) != with_offset(second := moment.replace(fold=1)):
            return second if with_offset(second) == datetime.fromisoformat(text) else moment
        return moment

    kind = types.new_type(types.PYDATETIMETZ.values, "TIMESTAMPTZ", parse)
    types.register_type(kind, connection.connection)
