"""An operation in memory, with the attempts, evidence and approval that the rules ask about."""

from collections.abc import Callable
from datetime import datetime
from typing import Protocol, Self, TypeVar
from uuid import UUID

from django.utils.functional import cached_property

from durable_agent.errors import NotSent
from durable_agent.models import Approval, Attempt, Decision, Observation, Operation, Payload, Run
from durable_agent.models.ledger import effect_names, is_absent_by_lookup
from durable_agent.rules import recovery
from durable_agent.rules.failures import Failure
from durable_agent.rules.people import Person
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.states import IN_DOUBT, OPEN_OPERATIONS, Action, OperationState, Outcome

T = TypeVar("T")


class Reader(Protocol):
    """The `LoadedRun` that looks at the operation. It shares it, if it does not own it."""

    id: UUID
    row: Run
    now: datetime

    def read(self, query: Callable[[], T], /) -> T: ...


class LoadedOperation:
    def __init__(self, row: Operation, run: Reader) -> None:
        self.row, self.id, self.run = row, row.id, run
        self.is_new = False  # This pass has made it.

    @classmethod
    def new(cls, row: Operation, run: Reader) -> Self:
        """An operation that is known to have no attempts, evidence or approval to load."""
        operation = cls(row, run)
        operation.attempts, operation.observations, operation.approval = [], [], None
        operation.is_new = True
        return operation

    @cached_property
    def attempts(self) -> list[Attempt]:
        rows = Attempt.objects.filter(operation=self.id)
        return list(self.run.read(lambda: list(rows.all()))) if self.row.attempt_count else []

    @cached_property
    def observations(self) -> list[Observation]:
        if self.row.state == OperationState.PENDING and not self.row.attempt_count:
            return []
        return list(self.run.read(lambda: list(Observation.objects.filter(operation=self.id))))

    @cached_property
    def approval(self) -> Approval | None:
        """The newest, which is the one that counts."""
        return self.run.read(Approval.objects.filter(operation=self.id).order_by("id").last)

    @cached_property
    def approvers(self) -> list[Person]:
        if self.approval is None:
            return []
        votes = Decision.objects.filter(approval=self.approval, action=Action.APPROVE)
        names = self.run.read(lambda: list(votes.values_list("user_id", "username")))
        return [Person(*one) for one in names]

    @property
    def payload(self) -> Payload:
        return self.row.payload

    @property
    def is_own(self) -> bool:
        return self.row.run_id == self.run.id

    @property
    def is_open(self) -> bool:
        return self.row.state in OPEN_OPERATIONS or bool(self.row.dispute)

    @property
    def effects(self) -> list[str]:
        """The provider's distinct ids for what happened."""
        return list(dict.fromkeys(effect_names(self.observations).values()))

    @property
    def is_absent_by_lookup(self) -> bool:
        return is_absent_by_lookup(self.observations)

    def load_observations(self) -> None:
        """Fill the cache now. Before the first attempt it is known to be empty, with no query."""
        self.observations = self.observations

    def refs_from(self, source: str) -> list[str]:
        effects = (one for one in self.observations if one.kind == Observation.EFFECT)
        return [one.ref for one in effects if one.source == source]

    @property
    def open_attempts(self) -> list[Attempt]:
        """The attempts that no person or lookup has shown to have had no effect."""
        return self.attempts[self.row.cleared_count :]

    @property
    def unknowns(self) -> int:
        return sum(attempt.result == Outcome.UNKNOWN for attempt in self.open_attempts)

    @property
    def tries(self) -> list[Attempt]:
        """The attempts that count against `retries`."""
        return [one for one in self.attempts[self.row.restarted_count :] if not one.presumed]

    @property
    def elapsed(self) -> float:
        """Seconds since the first of those tries."""
        return (self.run.now - tries[0].started_at).total_seconds() if (tries := self.tries) else 0

    @property
    def was_in_doubt(self) -> bool:
        return any(attempt.result in IN_DOUBT for attempt in self.attempts)

    @property
    def failure(self) -> Failure:
        return self.payload.error or Failure.of(NotSent("None of its attempts had an effect."))

    @property
    def standing(self) -> object:
        """All that its run's next move depends on. When this changes, that run is woken."""
        return self.row.state, self.row.dispute, self.payload.result_json

    def facts(self, key: ProviderKey | None, seconds_to_land: float) -> recovery.Facts:
        """What `rules.recovery` needs to decide whether another attempt may start now."""
        row = self.row
        tries = self.tries
        outages = [attempt for attempt in tries if attempt.is_outage]
        return recovery.Facts(
            row.state,
            [attempt.result for attempt in self.open_attempts],
            len(tries),
            len(outages),
            sum(
                one.result == Outcome.UNKNOWN and one.number > row.cleared_count for one in outages
            ),
            self.elapsed,
            (tries[-1].started_at - tries[0].started_at).total_seconds() if tries else 0,
            recovery.key_covers(
                key, self.attempts, row.cleared_count, self.run.now, seconds_to_land
            ),
        )
