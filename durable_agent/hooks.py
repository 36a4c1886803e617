"""The points at which the test kit, or an integration, takes part in the engine's work.

In production every hook just does the work that it is handed. The kit installs a subclass, with
which it counts steps, records calls and kills the worker. It patches nothing inside the engine.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from uuid import UUID


class Hooks:
    #: In a test, the engine uses the test's own connection, so that it sees uncommitted rows. It
    #: also renews no leases and publishes no wake-ups, since the kit looks in the database itself.
    is_test = False
    #: The kit has killed the worker. Unlike a real process, it still unwinds its stack, and on the
    #: way it must send no signal and call no handler.
    is_dead = False

    def around_pass(self, lease: Any, work: Callable[[], None]) -> None:
        """All that a worker does with one claimed run. `lease` is a `store.leases.Lease`."""
        work()

    def before_step(self, run_id: UUID, step: str) -> None:
        """A step that has no stored result is about to be worked on."""

    def around_body(self, execution: Any, body: Callable[[], Any]) -> Any:
        """One execution of a task's function. `execution` is a `celery.execution.Execution`."""
        return body()

    def around_queries(self) -> AbstractContextManager[None]:
        """The user's code has a connection that it shares with other steps to itself."""
        return nullcontext()

    def on_side_effect(self, sentence: str) -> None:
        """A workflow's own function tried to write or send, and was refused."""


active = Hooks()

#: What integrations have entered around each pass of a workflow's function, in production too.
around_workflows: list[Callable[[], AbstractContextManager[None]]] = []


@contextmanager
def installed(hooks: Hooks) -> Iterator[None]:
    global active
    before, active = active, hooks
    try:
        yield
    finally:
        active = before
