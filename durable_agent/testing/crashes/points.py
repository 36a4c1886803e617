"""One round: it counts the crash points as they pass, and kills the worker at one of them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from durable_agent.celery.execution import Execution
from durable_agent.steps import context
from durable_agent.store.leases import Lease
from durable_agent.testing import commits
from durable_agent.testing.crashes.bodies import Body
from durable_agent.testing.stubs import Stubs
from durable_agent.testing.worker import Worker

_STORE_WRITE = re.compile(r"\b(INSERT INTO|UPDATE|DELETE FROM) [\"`]?durable_agent_")


class Round:
    """The `Watcher` of one round. It kills the worker at point number `fatal`, or never if None."""

    def __init__(self, worker: Worker, stubs: Stubs, fatal: int | None) -> None:
        self.worker, self.stubs, self.fatal = worker, stubs, fatal
        self.points: list[str] = []
        self.bodies: list[Body] = []
        self.lost: list[Body] = []  # The executions whose outcomes died with the worker.
        self._writes = 0
        self._calling_out: set[UUID | None] = set()  # Operations whose bodies are running.

    @property
    def crash(self) -> str | None:
        is_reached = self.fatal is not None and self.fatal <= len(self.points)
        return self.points[-1] if is_reached else None

    def applied(self) -> dict[str, Counter[UUID]]:
        """For each paid or send task, how often each of its operations took effect."""
        found: dict[str, Counter[UUID]] = {}
        for body in self.bodies:
            if body.operation_id and body.has_returned:
                found.setdefault(body.task, Counter())[body.operation_id] += 1
        return found

    def before_body(self, execution: Execution) -> None:
        self.bodies.append(body := Body.of(execution))
        self._pass(f"before the body of {body.step}")
        if body.operation_id:
            self._calling_out.add(body.operation_id)

    def after_body(self, execution: Execution, value: Any, error: Exception | None) -> None:
        place = execution.current.run_id, execution.current.step
        body = next(one for one in reversed(self.bodies) if (one.run_id, one.step) == place)
        body.has_run, body.value, body.error = True, value, error
        self._calling_out.discard(body.operation_id)
        self._pass(f"after the body of {body.step}")

    def query(self, connection: Any, sql: str, execute: Callable[[], Any]) -> Any:
        """Execute a query, with a crash point before and after it if it writes to our tables.

        A transaction counts as one write, since a crash anywhere inside it leaves nothing. There
        are no points inside a paid call or a send, where nobody could say what it had done.
        """
        is_calling_out = (step := context.active()) and step.operation_id in self._calling_out
        if not _STORE_WRITE.search(sql) or is_calling_out or _has_commit_point(connection):
            return execute()
        self._writes += 1
        which = f"store write {self._writes}"
        if ran := next((body for body in reversed(self.bodies) if body.has_run), None):
            which += f" (which follows the body of {ran.step})"
        self._pass(f"before {which}")
        committed = _Committed(lambda: self._pass(f"after {which}"))
        if not commits.is_at_the_top(connection):
            # This hook goes first, since a worker that dies at its commit runs none of the others.
            connection.run_on_commit.insert(0, (set(connection.savepoint_ids), committed, False))
            return execute()
        result = execute()
        committed()
        return result

    def after_death(self, lease: Lease) -> None:
        """Note the executions whose outcomes were lost. Their stubs give the same results again."""
        if self.lost or not self.crash:
            return
        latest = {body.step: body for body in Body.announced_in(lease.run_id)}
        own = {body.step: body for body in self.bodies if body.run_id == lease.run_id}
        latest |= {step: body for step, body in own.items() if not body.is_stored}
        self.lost = list(latest.values())
        for body in self.lost:
            if body.has_run:
                self.stubs.repeat_at((body.run_id, body.step))

    def _pass(self, point: str) -> None:
        if not self.crash:
            self.points.append(point)
            if self.crash:
                self.worker.die()


@dataclass
class _Committed:
    action: Callable[[], None]

    def __call__(self) -> None:
        self.action()


def _has_commit_point(connection: Any) -> bool:
    return any(isinstance(hook, _Committed) for _, hook, _ in connection.run_on_commit)
