"""From an annotation to the pydantic adapter that checks and restores its values."""

import dataclasses
import typing
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from types import SimpleNamespace, UnionType
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate an annotation. One whose name is imported under TYPE_CHECKING only gives `Any`."""
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError:
        return Any


def adapter_for(hint: Any) -> TypeAdapter[Any] | None:
    if hint is Any:
        return None
    # pydantic refuses a config for a model, which has its own, so try without one too.
    for config in (ConfigDict(arbitrary_types_allowed=True), None):
        with suppress(PydanticUserError):
            return TypeAdapter(hint, config=config)
    return None  # Such as typing.TypedDict before Python 3.12, which is plain data anyway.


def lookalikes(hint: Any, package: str) -> tuple[type, type] | None:
    """Find two classes in a union, the second of which would come back from JSON as the first.

    Only models of the task's own `package` are looked into, since users cannot change the others.
    """
    for union in _unions(hint, package, set()):
        for first, second in combinations(filter(_fields, typing.get_args(union)), 2):
            wide, narrow = _fields(first), _fields(second)
            same = all(name in wide and wide[name][0] == kind for name, (kind, _) in narrow.items())
            if same and not any(wide[name][1] for name in wide.keys() - narrow.keys()):
                return first, second
    return None


def _unions(hint: Any, package: str, seen: set[type]) -> Iterator[Any]:
    if typing.get_origin(hint) in (typing.Union, UnionType):
        yield hint
    inner = list(typing.get_args(hint))
    if isinstance(hint, type) and hint not in seen and hint.__module__.startswith(package):
        seen.add(hint)
        inner += [kind for kind, _ in _fields(hint).values()]
    for one in inner:
        yield from _unions(one, package, seen)


def _fields(kind: Any) -> dict[str, tuple[Any, bool]]:
    """Each field's annotation, and whether it is required."""
    if isinstance(kind, type) and not typing.get_origin(kind) and issubclass(kind, BaseModel):
        return {name: (f.annotation, f.is_required()) for name, f in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        return {f.name: (f.type, f.default is f.default_factory) for f in dataclasses.fields(kind)}
    return {}
