"""What steps need of an event loop that may be the user's own, and so may close under them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from durable_agent.steps import context

_MAX_ROUNDS_TO_REST = 200


class EnginesTask(asyncio.Task[None]):
    """A task that ignores `cancel()`. `asyncio.run` cancels all at its end, but steps must run."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class Shelter:
    """Keeps the end of `asyncio.run` from cutting a call off, which would make it unknown.

    That end cancels every task while the loop is stopped, and then waits for them. The tasks of a
    step's body put such a cancel off until `release`. Any other, such as a timeout, works as ever.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, is_in_use: Callable[[], bool]) -> None:
        self.loop, self.is_in_use = loop, is_in_use
        self.put_off: list[asyncio.Task[Any]] = []
        if loop.get_task_factory() is None:
            loop.set_task_factory(self._make_task)

    def release(self) -> None:
        while self.put_off:
            self.put_off.pop().cancel()

    def remove(self) -> None:
        if self.loop.get_task_factory() == self._make_task:
            self.loop.set_task_factory(None)

    def _make_task(self, loop: Any, work: Any, /, **options: Any) -> Any:
        if context.active() is None or context.flow():
            return asyncio.Task(work, loop=loop, **options)
        return _BodysTask(work, self, loop=loop, **options)


class _BodysTask(asyncio.Task[Any]):
    def __init__(self, work: Coroutine[Any, Any, Any], shelter: Shelter, **options: Any) -> None:
        self.shelter = shelter
        super().__init__(work, **options)

    def cancel(self, msg: Any = None) -> bool:
        if self.get_loop().is_running() or not self.shelter.is_in_use():
            return super().cancel(msg)
        self.shelter.put_off.append(self)
        return False


def log_no_waits(loop: asyncio.AbstractEventLoop) -> None:
    """Keep asyncio from logging the `Suspend` that unwinds a branch which nobody awaits."""
    if loop.get_exception_handler() is None:
        loop.set_exception_handler(_unless_a_wait)


def _unless_a_wait(loop: asyncio.AbstractEventLoop, report: dict[str, Any]) -> None:
    if isinstance(report.get("exception"), Exception | None):
        loop.default_exception_handler(report)


async def come_to_rest() -> None:
    """Yield until every branch has gone as far as it can.

    asyncio has no public way to ask whether a task is ready to run, so this reads the loop's
    `_ready`.
    """
    loop = asyncio.get_running_loop()
    for _ in range(_MAX_ROUNDS_TO_REST):
        await asyncio.sleep(0)
        if not getattr(loop, "_ready", True):
            return
