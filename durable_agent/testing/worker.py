"""A worker in the test's own thread, which can be killed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NoReturn, Protocol
from uuid import UUID

import pytest
from django.db import connections

from durable_agent import db
from durable_agent.celery.execution import Execution
from durable_agent.hooks import Hooks
from durable_agent.models import Run
from durable_agent.rules.states import Kind
from durable_agent.steps import context
from durable_agent.steps.context import Current
from durable_agent.store.leases import Lease
from durable_agent.testing import commits
from durable_agent.testing.calls import Calls
from durable_agent.testing.draining import StepLimit

BEFORE, AFTER = "before_call", "after_call"

_UNDOING = ("ROLLBACK TO SAVEPOINT", "RELEASE SAVEPOINT")


class Killed(BaseException):
    """Unwinds the stack of a worker that is dead."""


class Watcher(Protocol):
    """Told of what the worker does, and free to kill it there."""

    def before_body(self, execution: Execution) -> None: ...

    def after_body(self, execution: Execution, value: Any, error: Exception | None) -> None: ...

    def query(self, connection: Any, sql: str, execute: Callable[[], Any]) -> Any: ...

    def after_death(self, lease: Lease) -> None: ...


class Worker(Hooks):
    is_test = True

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.crashes: list[tuple[str, str]] = []  # A task's name, and where in it.
        self.watcher: Watcher | None = None
        self.limit: StepLimit | None = None  # While it drains.
        self._in_flight: list[Current] = []

    def before_step(self, run_id: UUID, step: str) -> None:
        if self.limit:
            self.limit.count(f"{step} of the run {run_id}")

    def on_side_effect(self, sentence: str) -> None:
        pytest.fail(sentence)

    def die(self) -> NoReturn:
        """Kill the worker. Other branches' bodies finish, as if it had died just after them."""
        self.is_dead = True
        self._in_flight = [one for one in self._in_flight if one is not context.active()]
        raise Killed

    def around_pass(self, lease: Lease, work: Callable[[], None]) -> None:
        try:
            with ExitStack() as stack:
                for connection in connections.all():
                    stack.enter_context(connection.execute_wrapper(self._query))
                work()
        except Killed:
            self._clean_up_after_kill(lease)

    def _clean_up_after_kill(self, lease: Lease) -> None:
        """Drop the dead worker's commit hooks and expire its lease, so that no time has to pass."""
        self.is_dead = False
        for connection in filter(commits.is_at_the_top, connections.all()):
            connection.needs_rollback = False
            connection.run_on_commit.clear()
        Run.objects.filter(pk=lease.run_id, lease_token=lease.token).update(
            lease_until=db.after(-1)
        )
        if self.watcher:
            self.watcher.after_death(lease)

    def _query(self, execute: Any, sql: str, params: Any, many: bool, call: Any) -> Any:
        """Wrap every query, to stop those that a killed worker's `finally` blocks still make."""
        is_in_flight = any(one is context.active() for one in self._in_flight)
        if self.is_dead and not (is_in_flight or sql.startswith(_UNDOING)):
            raise Killed
        if self.watcher is None:
            return execute(sql, params, many, call)
        connection = call["connection"]
        return self.watcher.query(connection, sql, lambda: execute(sql, params, many, call))

    def around_queries(self) -> AbstractContextManager[None]:
        return commits.surviving_errors()

    def around_body(self, execution: Execution, body: Callable[[], Any]) -> Any:
        if execution.is_silent:  # A dry replay, which executes no step.
            return body()
        is_workflow = getattr(execution.task, "step_kind", None) == Kind.WORKFLOW
        watcher = None if is_workflow else self.watcher
        self._crash_if_asked(execution, BEFORE)
        if watcher:
            watcher.before_body(execution)
        if not execution.is_replay:
            self.calls.record(execution.task, execution.args, execution.kwargs)
        value, error = None, None
        if not is_workflow:
            self._in_flight.append(execution.current)
        try:
            with nullcontext() if is_workflow or execution.stands_aside else self.around_queries():
                value = body()
        except Exception as raised:
            error = raised
        finally:
            self._in_flight = [one for one in self._in_flight if one is not execution.current]
        self._crash_if_asked(execution, AFTER)
        if watcher:
            watcher.after_body(execution, value, error)
        if error:
            raise error
        return value

    def _crash_if_asked(self, execution: Execution, at: str) -> None:
        name = execution.task.name
        if next((where for task, where in self.crashes if task == name), None) == at:
            self.crashes.remove((name, at))
            self.die()
