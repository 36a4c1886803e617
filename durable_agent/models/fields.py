"""Columns that may hold users' values. With `ENCRYPTION_KEYS`, the database sees them sealed."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from django.db import models

from durable_agent.codec import columns
from durable_agent.errors import Unreadable
from durable_agent.rules.failures import Failure

_Set = TypeVar("_Set", contravariant=True)
_Get = TypeVar("_Get", covariant=True)

if TYPE_CHECKING:
    _Text = models.TextField
else:

    class _Text(models.TextField, Generic[_Set, _Get]):
        """Only the stubs of Django's fields take type arguments."""


class PrivateText(_Text[_Set, _Get]):
    """SQL cannot search, group, sort or cut it."""

    is_json = False

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        if isinstance(value, str):
            return columns.write(value, is_json=self.is_json)
        return super().get_db_prep_save(value, connection)

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> str | None:
        return value and columns.read(value)


class PrivateJSON(PrivateText[_Set, _Get]):
    """Read it with `codec.loads`."""

    is_json = True


class HasError:
    error_json: Any

    @property
    def has_error(self) -> bool:
        return bool(self.error_json)

    @property
    def error(self) -> Failure | None:
        """The error that it failed with, or `None`."""
        return Failure.loads(self.error_json) if self.has_error else None

    @property
    def shown_error(self) -> Failure | None:
        return shown_failure(self.error_json) if self.has_error else None


def shown_failure(error_json: str | None) -> Failure | None:
    """The stored error, for display. If it cannot be read, an error that says why stands in."""
    try:
        return Failure.loads(error_json) if error_json else None
    except Unreadable as error:
        return Failure.of(Unreadable(str(error)))
