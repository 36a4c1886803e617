"""What every table shares."""

import os
import time
from collections.abc import Callable, Iterable
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar, Self, TypeVar
from uuid import UUID

from django.db import models
from django.db.models.base import ModelState
from django.db.models.signals import class_prepared
from django.dispatch import receiver

from durable_agent import clock_changes, conf

M = TypeVar("M", bound=models.Model)


class Manager(models.Manager[M]):
    """Reads and writes on the configured database alias, whatever the routers say."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or conf.DATABASE())


class Table(models.Model):
    objects: ClassVar[Manager[Self]] = Manager()

    #: The fields that name a row before the database has given it an automatic id.
    KEY: ClassVar[tuple[str, ...]] = ("pk",)

    class Meta:
        abstract = True
        base_manager_name = "objects"  # So that following a relation ignores the routers too.

    @classmethod
    def unsaved(cls, **columns: Any) -> Self:
        """As the constructor, at a fifth of its cost. Give a relation as its `_id`."""
        row, (constants, makers) = cls.__new__(cls), _defaults(cls)
        made = {name: make() for name, make in makers if name not in columns}
        row.__dict__ = {"_state": ModelState(), **constants, **made, **columns}
        return row

    @classmethod
    def written_fields(cls) -> list["models.Field[Any, Any]"]:
        """All that an insert gives a value."""
        return [field for field in cls._meta.concrete_fields if field is not cls._meta.auto_field]

    def columns(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in _written_names(type(self))}

    def identity(self) -> object:
        """Equal for two instances of one row. A row with no key yet is only equal to itself."""
        key = _key_of(type(self))(vars(self))
        return id(self) if key is None else (type(self), key)


@receiver(class_prepared)
def _allow_for_clock_changes(sender: type[models.Model], **_: Any) -> None:
    if issubclass(sender, Table):
        for field in sender._meta.local_fields:
            if isinstance(field, models.DateTimeField):
                clock_changes.adapt(field)


@cache
def _key_of(model: type[Table]) -> Callable[[dict[str, Any]], object]:
    return itemgetter(*(model._meta.pk.attname if name == "pk" else name for name in model.KEY))


@cache
def _written_names(model: type[Table]) -> list[str]:
    return [field.attname for field in model.written_fields()]


@cache
def _defaults(model: type[Table]) -> tuple[dict[str, Any], list[tuple[str, Callable[[], Any]]]]:
    fields = model._meta.concrete_fields
    made = [field for field in fields if field.has_default() and callable(field.default)]
    constants = {field.attname: field.get_default() for field in fields if field not in made}
    return constants, [(field.attname, field.default) for field in made]


def new_id() -> UUID:
    """A version 7 UUID: ids sort by time, so new rows land at the end of an index."""
    milliseconds, rest = divmod(time.time_ns(), 1_000_000)
    stamp = milliseconds << 16 | 7 << 12 | rest * 4096 // 1_000_000
    return UUID(int=stamp << 64 | 2 << 62 | int.from_bytes(os.urandom(8)) >> 2)


def choices(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(str(value), value.replace("_", " ")) for value in values]


def one_of(field: str, values: Iterable[str]) -> models.Q:
    return models.Q(**{f"{field}__in": [str(value) for value in values]})
