"""Reading another library's exception without importing that library, which may be absent."""

import traceback
from collections.abc import Iterator, Mapping
from typing import Any


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its explicit causes, outermost first.

    `__context__` is not followed: an error raised while handling a refusal may come from a second
    request.
    """
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__


def is_a(value: object, *names: str) -> bool:
    """Like `isinstance`, with each class named as "package.Class"."""
    return any(f"{_package(cls.__module__)}.{cls.__name__}" in names for cls in type(value).__mro__)


def calls(error: BaseException) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each call that the error interrupted, as "package.function" and its local variables."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        yield f"{_package(module)}.{frame.f_code.co_name}", frame.f_locals


def _package(module: object) -> str:
    return str(module).partition(".")[0]
