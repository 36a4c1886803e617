"""What a body, or an option's callable, can learn about the step that it is in."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from durable_agent.errors import Unsupported
from durable_agent.rules import recovery
from durable_agent.rules.budgets import Cost
from durable_agent.rules.money import Dollars
from durable_agent.rules.plan import Plan


class PastAttempt(NamedTuple):
    """What came of an earlier attempt, for a lookup that must know what an empty search proves.

    Attributes:
        outcome: `"unknown"`, `"not_sent"`, `"refused"` or `"key_conflict"`.
        error: The name of the class that the body raised, or `""` if no worker reported one.
    """

    outcome: str
    error: str


@dataclass
class Current:
    """What `current()` returns.

    Attributes:
        run_id: The id of the run.
        step: The name of the step.
        attempt: The number of this try, from 1.
        version: The workflow's `version` when the run started.
        past_attempts: In a lookup, what came of each attempt so far, oldest first.
    """

    run_id: UUID
    step: str
    attempt: int
    signing_key_id: str
    operation_id: UUID | None = None
    version: Any = None
    position: int | None = None  # The step's position in its run, if this is a step.
    predecessors: int = 0  # How many steps of its name revisions have set aside.
    guard_start: Callable[[Plan], None] | None = None  # See `Call.guard_start`.
    flow: Any = None  # Set in a workflow's own function, and not in its steps.
    lease: Any = None  # Set in a worker.
    stream: Any = None  # Set in a paid call's body: where its live text goes.
    deadline: float = math.inf  # On the monotonic clock.
    is_body: bool = False  # False in an option's function, such as `preview`.
    cost: Cost | None = None
    # Further ids of the effect, for the search. They are stored with the outcome.
    provider_ids: list[str] = field(default_factory=list)
    key_number: int = 0  # Which of its operation's idempotency keys a body or a lookup is given.
    past_attempts: tuple[PastAttempt, ...] = ()
    started: dict[str, int] = field(default_factory=dict)

    @property
    def idempotency_key(self) -> str:
        """A UUID, as text, to pass to the provider. It is the same on every attempt.

        It changes only after a refusal under a `provider_key`, at most 15 times, since the provider
        may repeat its refusal for the old key. It stays the same if any attempt was ever in doubt.
        A function that is asked before the call, such as `preview`, always gets the first key,
        which is the operation's id.
        """
        if self.operation_id is None:
            return str(uuid5(self.run_id, self.step))
        return str(recovery.idempotency_key(self.operation_id, self.key_number))

    @property
    def remaining(self) -> float | None:
        """The seconds until this attempt counts as unknown, for your client's timeout.

        It is `None` outside a paid call, a send and a lookup.
        """
        return None if self.deadline == math.inf else max(self.deadline - time.monotonic(), 0.0)

    def spend(self, *, usd: Dollars | None = None, tokens: int = 0) -> None:
        """In a body, add to what this attempt has cost.

        The sum is stored even if the body then raises. Any step may report a cost, but a budget
        holds back only paid calls.
        """
        if not self.is_body or self.flow:
            raise Unsupported(
                "spend() was called in a workflow's own function or in an option, which run again "
                "on each replay. Call it in the body of the step that pays."
            )
        cost = self.cost or Cost()
        cost.add(usd, tokens)
        self.cost = cost

    def next_start_key(self, work: str) -> str:
        """The key of a run or an event that this step makes, so that a retry finds it again."""
        self.started[work] = self.started.get(work, 0) + 1
        return f"step:{self.run_id}:{self.step}:{self.predecessors}:{work}:{self.started[work]}"


_current: ContextVar[Current | None] = ContextVar("durable_agent.current", default=None)
enter, leave = _current.set, _current.reset
#: Stored with each step that is called under it. On a replay it tells apart calls with equal input.
branch: ContextVar[str] = ContextVar("durable_agent.branch", default="")


def active() -> Current | None:
    return _current.get()


def flow() -> Any:
    """The `Flow` of the workflow whose own function is running. None anywhere else."""
    return step.flow if (step := _current.get()) else None


@contextmanager
def inside(step: Current) -> Iterator[None]:
    token = _current.set(step)
    try:
        yield
    finally:
        _current.reset(token)
