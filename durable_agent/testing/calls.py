"""The arguments with which bodies were executed."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from celery import Task

from durable_agent.celery import private


class Arguments:
    """One execution's arguments, defaults included.

    Read one as `call.reply`, `call["reply"]` or `call[0]`. It equals any tuple, and any dict by
    name, that would make the same call.
    """

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._signature = signature
        self._values = self._bind(args, kwargs) or {
            **{str(index): value for index, value in enumerate(args)},
            **kwargs,
        }

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Arguments):
            return self._values == other._values
        if isinstance(other, tuple):
            return other == tuple(self) or self._values == self._bind(other, {})
        if isinstance(other, dict):
            return self._values in (other, self._bind((), other))
        return NotImplemented

    def __getitem__(self, key: int | str) -> Any:
        return self._values[key] if isinstance(key, str) else tuple(self)[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"The call has no argument named {name!r}.")
        return self._values[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values.values())

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """None if they do not fit, as when a decorator supplies some."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:
            return None
        bound.apply_defaults()
        return dict(bound.arguments)


class Calls:
    def __init__(self) -> None:
        self.made: list[tuple[str, Arguments]] = []

    def record(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Copied, since a body may change what it is given."""
        signature = inspect.signature(getattr(task, private.body_attribute(task)))
        self.made.append((task.name, Arguments(signature, deepcopy(args), deepcopy(kwargs))))

    def of(self, task: Task) -> list[Arguments]:
        return [arguments for name, arguments in self.made if name == task.name]
