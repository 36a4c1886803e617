"""How the steps of one run share the engine while their bodies run at once.

The engine's code is synchronous, and a lease is not thread-safe. So each step that is under way has
a thread, and the steps take turns: one holds a lock while it is in the engine, and gives it up only
for as long as its body runs. The gate, the attempt's commit and the checkpoint are thus never
interleaved with another step's, and no rule has to know that bodies overlap.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

from asgiref.sync import AsyncToSync
from django.db import connections

from durable_agent import hooks, tenants
from durable_agent.models import Step
from durable_agent.store.connections import CALLERS, standing_in
from durable_agent.store.leaks import Connections
from durable_agent.store.leases import Lease

T = TypeVar("T")


class Turns:
    """The lock that the steps of one pass take turns with. Create it on the worker's thread."""

    def __init__(self, lease: Lease, first_order: int) -> None:
        self.lease, self.lock = lease, threading.RLock()
        self.under_way: list[Turn] = []
        #: Two steps have been open at one time, so the order in which steps end is worth storing.
        self.has_branched = False
        self.workers_connections: list[Any] = list(connections.all())
        self.workers_callers = lease.callers
        #: What interrupted the worker's thread, such as a time limit, while that ran no step.
        self.interruption: BaseException | None = None
        self._orders = count(first_order)
        self._must_share = False

    def next_order(self) -> int | None:
        """The next `Step.end_order`, or None as long as no steps have overlapped."""
        return next(self._orders) if self.has_branched else None

    def wait_for_the_last(self) -> None:
        """Wait until no step is under way. A function may end while its threads are in steps."""
        while self.under_way:
            time.sleep(0.005)

    def interrupt(self, error: BaseException) -> bool:
        """End each async body with this error. False if no step is under way."""
        self.interruption, under_way = error, list(self.under_way)
        for turn in under_way:
            turn.cancel_body()
        return bool(under_way)

    @property
    def must_share_connections(self) -> bool:
        """Whether all steps must use the worker's connections to see its rows, as in a test."""
        if not self.under_way:  # While a step is under way, an open transaction may be its own.
            is_in_one = any(one.in_atomic_block for one in self.workers_connections)
            self._must_share = is_in_one or self.lease.database is CALLERS
        return self._must_share

    def share_with_sync_code(self) -> None:
        """Call it in async code, to make its `sync_to_async` calls take turns for their queries."""
        executor = AsyncToSync.executors.current
        submit = executor.submit
        executor.submit = lambda work, *args: submit(
            self.with_turn_on_first_query, partial(work, *args)
        )

    @contextmanager
    def workers_turn(self) -> Iterator[None]:
        """In here this thread has the worker's connections to itself."""
        with self.lock, _using(self.workers_connections), hooks.active.around_queries():
            yield

    def with_turn_on_first_query(self, work: Callable[[], T]) -> T:
        """Call the user's code so that it has shared connections to itself, once it uses one.

        Otherwise its transaction would take in another step's queries.
        """
        with ExitStack() as held:

            def claim() -> None:
                held.enter_context(self.workers_turn())

            for connection in self.workers_connections:
                held.enter_context(standing_in(_Unclaimed(connection.alias, claim)))
            return work()


class Turn:
    """One step's time in the engine. It ends when the step has ended or must wait."""

    def __init__(self, turns: Turns, *, runs_at_once: bool) -> None:
        self.turns, self.runs_at_once = turns, runs_at_once
        self.has_run_a_body = self.shares_connections = False
        self.cancel_body: Callable[[], object] = lambda: None
        # Callbacks for `Branches`. `on_body` is called as the body begins, and `on_end` before the
        # next step has its turn.
        self.on_body: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None

    @property
    def may_stand_aside(self) -> bool:
        """Whether the step releases the lock while its body runs.

        Even a plain step does if others are in flight, or their outcomes could not be stored until
        it ended.
        """
        return self.runs_at_once or len(self.turns.under_way) > 1

    @contextmanager
    def taken(self, *, is_for_the_worker: bool) -> Iterator[None]:
        """Hold the lock for this step, which uses the worker's connections or else its thread's."""
        turns = self.turns
        with turns.lock, ExitStack() as exits:
            self.shares_connections = turns.must_share_connections
            if is_for_the_worker or self.shares_connections:
                exits.enter_context(_using(turns.workers_connections))
                # The function may have a transaction open on another database, for the step.
                self._callers = turns.workers_callers.with_open_blocks()
            else:
                exits.callback(connections.close_all)
                exits.enter_context(tenants.entered(tenants.chosen_on(turns.workers_connections)))
                self._callers = Connections(connections.all())
            turns.under_way.append(self)
            turns.lease.callers = self._callers
            try:
                yield
            finally:
                turns.under_way.remove(self)
                turns.lease.callers = turns.workers_callers
                self.on_end()

    def stand_aside(self, step: Step, body: Callable[[], T]) -> T:
        """Let other steps into the engine while the body runs."""
        turns = self.turns
        turns.lock.release()
        try:
            return turns.with_turn_on_first_query(body) if self.shares_connections else body()
        finally:
            self._come_back(step)

    def _come_back(self, step: Step) -> None:
        """Take the lock again. A time limit is ignored here, since the outcome must be stored."""
        turns = self.turns
        while True:
            try:
                turns.lock.acquire()
            except Exception:
                continue
            break
        turns.lease.callers, step.end_order = self._callers, turns.next_order()


class _Unclaimed:
    """Stands in for a shared connection until the code touches it."""

    def __init__(self, alias: str, claim: Callable[[], None]) -> None:
        vars(self).update(alias=alias, claim=claim)

    def _real(self) -> Any:
        if isinstance(connections[self.alias], _Unclaimed):
            self.claim()
        return connections[self.alias]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real(), name, value)


@contextmanager
def _using(workers: list[Any]) -> Iterator[None]:
    """Make the worker's connections those of this thread, for the length of the block."""
    if all(connections[one.alias] is one for one in workers):
        yield
        return
    with ExitStack() as exits:
        for connection in workers:
            connection.inc_thread_sharing()
            exits.callback(connection.dec_thread_sharing)
            exits.enter_context(standing_in(connection))
        yield
