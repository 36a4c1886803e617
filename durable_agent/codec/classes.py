"""Finding classes by the names in a tree's notes. A stored name never causes an import."""

import dataclasses
import sys
import typing
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

_SETS = (set, frozenset)


def name_of(kind: type) -> str:
    is_builtin = kind.__module__ == "builtins"
    # Python 3.13 moved pathlib's classes to a private module, and 3.14 moved them back.
    module = kind.__module__.removesuffix("._local")
    return kind.__qualname__ if is_builtin else f"{module}:{kind.__qualname__}"


def of(value: Any) -> Any:
    """Return the class that a value is stored as.

    An unparametrized `Page[T]` counts as `Page`, or it would hold only the default of `T`. One of
    the ordered sets in `sets` counts as the plain set that it stands for.
    """
    if isinstance(value, _SETS):
        return getattr(value, "__durable_class__", type(value))
    generic = getattr(type(value), "__pydantic_generic_metadata__", None)
    return (generic and generic["parameters"] and generic["origin"]) or type(value)


def is_record(kind: type) -> bool:
    """Whether it is a pydantic model or a dataclass."""
    return hasattr(kind, "__dataclass_fields__") or BaseModel in kind.__mro__


def named_in(hint: Any) -> frozenset[type]:
    """The classes that an annotation asks for, without those in the fields of its models."""
    found: set[type] = set()
    hints, seen = [hint], {}
    while hints:
        if id(hint := hints.pop()) in seen:
            continue
        seen[id(hint)] = hint
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is typing.Literal:
            hints += map(type, arguments)
        elif origin is typing.Annotated:
            hints.append(arguments[0])
        elif origin:
            hints += [origin, *arguments]
        elif not isinstance(hint, type):  # A NewType, a type alias or a bound type variable.
            hints += [getattr(hint, at, None) for at in ("__supertype__", "__value__", "__bound__")]
        elif hint in (Sequence, Collection, Iterable):
            found |= {tuple, deque}
        elif hint.__module__ not in ("typing", "collections.abc"):
            found.add(hint)
            if issubclass(hint, dict | tuple):  # A TypedDict or a NamedTuple.
                hints += _hints(hint)
    return frozenset(found)


@lru_cache(maxsize=1024)
def named_in_fields(kind: type) -> frozenset[type]:
    return frozenset().union(*map(named_in, _hints(kind)))


def among(name: str, named: Iterable[type]) -> type | None:
    """Find the class of this name among `named` and their subclasses.

    Subclasses of built-in types, such as `str` or `dict`, are not searched: they count as plain
    data.
    """
    unseen = deque(named)
    while unseen:
        if name_of(kind := unseen.popleft()) == name:
            return kind
        if kind.__module__ != "builtins":
            unseen += type.__subclasses__(kind)
    return None


def loaded(name: str) -> type | None:
    """The class of this name, if its module is loaded and it is not local to a function."""
    module, _, path = name.rpartition(":")
    holder: Any = sys.modules.get(module or "builtins")
    for part in path.split("."):
        holder = getattr(holder, "__dict__", {}).get(part)
    return holder if isinstance(holder, type) else None


def field_names(kind: Any) -> Collection[str]:
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    return [field.name for field in dataclasses.fields(kind)]


def _hints(kind: type) -> list[Any]:
    if issubclass(kind, BaseModel):
        return [field.annotation for field in kind.model_fields.values()]
    with suppress(NameError, TypeError):
        return list(typing.get_type_hints(kind).values())
    return []
