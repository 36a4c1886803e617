"""Stand-ins for bodies. Everything around a body stays real."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias
from unittest.mock import patch
from uuid import UUID

import pytest
from asgiref.sync import sync_to_async
from celery import Task

from durable_agent.celery import private
from durable_agent.steps import context

Results: TypeAlias = Sequence[Any] | Callable[..., Any]
Place: TypeAlias = tuple[UUID, str]  # A run, and the name of a step in it.


class Stubs:
    def __init__(self) -> None:
        self._patches = ExitStack()
        self._used: dict[object, int] = {}  # Of each list, how many results.
        self._last: dict[Place | None, Any] = {}
        self._again: dict[Place | None, Any] = {}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """On leaving, stubs made in here are gone, and older ones have their results back."""
        before = self._patches, dict(self._used), dict(self._last), dict(self._again)
        try:
            with ExitStack() as self._patches:
                yield
        finally:
            self._patches, self._used, self._last, self._again = before

    def add(self, task: Task, results: Results) -> None:
        if not (callable(results) or isinstance(results, list | tuple)):
            raise TypeError(
                f"The stub of {task.name} was given a {type(results).__name__}. "
                "Give a list with one result for each call, or a function."
            )
        getattr(task, "step_spec", None)  # Its types are read once, and from the real body.
        name = private.body_attribute(task)
        real = getattr(task, name)
        answer = results if callable(results) else self._one_by_one(task, list(results))
        is_async = inspect.iscoroutinefunction(real)
        if is_async and not callable(results):
            answer = _on_the_loop(answer)
        body: Any = _body(task, answer, is_async=is_async)
        body.__signature__ = inspect.signature(real)
        self._patches.enter_context(patch.object(task, name, body))

    def repeat_at(self, place: Place) -> None:
        """If this step is executed again, it gets the result that it got last."""
        if place in self._last:
            self._again[place] = self._last[place]

    def _one_by_one(self, task: Task, results: list[Any]) -> Callable[..., Any]:
        def take() -> Any:
            used = self._used.get(take, 0)
            if used == len(results):
                pytest.fail(
                    f"The stub of {task.name} has no result for call {used + 1}: it was given "
                    f"{used}. Give it more, or a function."
                )
            self._used[take] = used + 1
            return results[used]

        def answer(*args: Any, **kwargs: Any) -> Any:
            place = (step.run_id, step.step) if (step := context.active()) else None
            result = self._last[place] = self._again.pop(place) if place in self._again else take()
            is_error_class = isinstance(result, type) and issubclass(result, BaseException)
            if is_error_class or isinstance(result, BaseException):
                raise result
            return result

        return answer


def _on_the_loop(answer: Callable[..., Any]) -> Callable[..., Any]:
    """Make `answer` async, so that concurrent steps take results in the order of their calls."""

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return answer(*args, **kwargs)

    return awaited


def _body(task: Task, answer: Callable[..., Any], *, is_async: bool) -> Callable[..., Any]:
    @contextmanager
    def asserting() -> Iterator[None]:
        """Fail the test on an assertion, which the engine would store as the step's error."""
        try:
            yield
        except AssertionError as error:
            pytest.fail(f"An assertion failed in the stub of {task.name}: {error}")

    adapted = getattr(task, "from_stub", lambda result: result)

    def body(*args: Any, **kwargs: Any) -> Any:
        with asserting():
            return adapted(answer(*args, **kwargs))

    async def async_body(*args: Any, **kwargs: Any) -> Any:
        awaitable = answer if inspect.iscoroutinefunction(answer) else sync_to_async(answer)
        with asserting():
            return adapted(await awaitable(*args, **kwargs))

    return async_body if is_async or inspect.iscoroutinefunction(answer) else body
