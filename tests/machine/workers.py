"""Workers that run the real engine, and die or freeze at a chosen point. One runs at a time."""

from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event, Thread

from django.db import connections

from durable_agent.runs import runner
from tests.support.provider import Crash

# A number stands for the moment before the worker's n-th transaction.
POINTS = ["after the call", "before the call", "at the gate", "after the lookup", 2, 3, 4, 5, 1]
# A chain of two calls has more transactions. Without `verify=`, nothing can stop it at the gate.
CHAIN_POINTS = [
    *("before the paid call", "after the paid call"),
    *("before the call", "after the call", "after the lookup"),
    *range(1, 8),
]

at_work = ContextVar("at_work", default=None)


@dataclass(frozen=True)
class Mishap:
    fate: str = "answered"
    point: str | int | None = None
    freezes: bool = False  # Or else it dies there.
    lookup_can_tell: bool = True
    paid_fate: str = "answered"


class Worker:
    def __init__(self, lease, mishap, clock):
        self.lease, self.mishap, self.clock = lease, mishap, clock
        self.transactions = 0
        self.stopped_at = None
        self._is_killed = False
        self._rests, self._goes_on, self._done = Event(), Event(), Future()

    @property
    def is_frozen(self):
        return self._rests.is_set() and not self._done.done()

    def start(self):
        """Returns once the worker has finished, died or frozen."""
        if not self.mishap.freezes:
            self._drive()
            return
        Thread(target=self._drive_in_a_thread, daemon=True).start()
        self._rests.wait()
        if self._done.done():
            self._done.result()

    def thaw(self):
        self._goes_on.set()
        self._done.result()

    def kill(self):
        self._is_killed = True
        self.thaw()

    def begins_a_transaction(self):
        self.transactions += 1
        self.passes(self.transactions)

    def passes(self, point):
        if point != self.mishap.point or self.stopped_at:
            return
        self.stopped_at = point
        if self.mishap.freezes:
            self._rests.set()
            self._goes_on.wait()
        if self._is_killed or not self.mishap.freezes:
            raise Crash

    def _drive(self):
        token = at_work.set(self)
        try:
            with suppress(Crash):
                runner.drive(self.lease, lambda: False)
        finally:
            at_work.reset(token)

    def _drive_in_a_thread(self):
        try:
            try:
                with self.clock.in_the_database():
                    self._drive()
            finally:
                connections.close_all()
        except BaseException as error:
            self._done.set_exception(error)
        else:
            self._done.set_result(None)
        self._rests.set()
