"""The provider. It keeps its contract and no more, and knows nothing of our tables."""

from dataclasses import dataclass
from uuid import UUID

from durable_agent import NotSent, Refused

TIMEOUT, SETTLE, RETENTION = 20, 40, 300

FATES = ["reply lost", "request lost", "lands late", "not sent", "refused", "answered"]


@dataclass(frozen=True)
class Request:
    key: str
    operation_id: UUID  # Only the checks read it. An operation may have several keys.
    run_id: UUID
    amount: int
    began_at: float
    objections: tuple[str, ...]  # Why it should not have begun.

    @property
    def lands_by(self):
        return self.began_at + TIMEOUT + SETTLE - 1


@dataclass(frozen=True)
class Refund:
    id: str
    request: Request
    applied_at: float


class Bank:
    def __init__(self, clock, reached, *, honours_keys):
        self.clock, self.reached, self.honours_keys = clock, reached, honours_keys
        self.requests, self.on_the_wire, self.refunds = [], [], []

    def call(self, request, fate):
        """A call that would land after `settle` is beyond the promises, so it does not leave."""
        if fate == "not sent" or self.clock.now > request.lands_by:
            raise NotSent("Connection refused.")
        if fate == "refused":
            raise Refused("No such charge.")
        if fate == "answered":
            return self._apply(request, self.clock.now).id
        if fate == "reply lost":
            self._apply(request, self.clock.now)
        if fate == "lands late":
            self.on_the_wire.append(request)
        raise TimeoutError

    def catch_up(self):
        """Apply the late requests whose last moment has come."""
        for request in sorted(self.on_the_wire, key=lambda one: one.lands_by):
            if request.lands_by <= self.clock.now:
                self.on_the_wire.remove(request)
                self.reached.add("a call landed late")
                self._apply(request, request.lands_by)

    def refunds_under(self, key):
        return [refund for refund in self.refunds if refund.request.key == str(key)]

    def refunds_of(self, operation):
        return [refund for refund in self.refunds if refund.request.operation_id == operation.id]

    def honours_the_key_of(self, request):
        return self.honours_keys

    def _apply(self, request, at):
        for earlier in self.refunds_under(request.key):
            if self.honours_the_key_of(request) and at < earlier.applied_at + RETENTION:
                self.reached.add("the provider de-duplicated a repeat")
                return earlier
        self.refunds.append(Refund(f"refund-{len(self.refunds) + 1}", request, at))
        return self.refunds[-1]
