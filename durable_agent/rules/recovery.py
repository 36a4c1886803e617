"""An operation's state, and the table of what may be done when its outcome is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Protocol
from uuid import UUID

from durable_agent.rules.policies import Backoff, ProviderKey, seconds
from durable_agent.rules.states import IN_DOUBT, OperationState, Outcome, Presumed

# How many idempotency keys one operation can have. It must be a power of two, and never shrink.
MAX_KEYS = 16


class Tried(Protocol):
    """What the rules need to know of an attempt."""

    started_at: datetime
    settles_at: datetime
    presumed: str
    key_number: int
    key_scope: str
    key_expires_at: datetime | None

    @property
    def result(self) -> str: ...


def state_after(outcomes: Sequence[str], *, has_effect: bool, abandoned: bool) -> OperationState:
    """The state that the evidence supports. `outcomes` leaves out attempts that were cleared."""
    if Outcome.IN_FLIGHT in outcomes:
        return OperationState.IN_FLIGHT
    if has_effect:
        return OperationState.DONE
    if abandoned:
        return OperationState.ABANDONED
    if any(outcome in IN_DOUBT for outcome in outcomes):  # Whatever came of later attempts.
        return OperationState.UNKNOWN
    if outcomes and outcomes[-1] == Outcome.REFUSED:
        return OperationState.REFUSED
    return OperationState.PENDING


def is_duplicate(effects: int, accepted: int, paid_again: int) -> bool:
    """Whether it took effect more often than was allowed for.

    A lost answer that `repeat_unknown` has paid for again may still arrive, which is no duplicate.
    """
    return effects > max(accepted, 1 + paid_again)


class Move(Enum):
    CALL = auto()
    CALL_UNDER_KEY = auto()  # Safe only while the provider's key covers the attempt.
    REUSE = auto()
    STOP = auto()


@dataclass(frozen=True)
class Facts:
    """What `next_move` needs to know of an operation and its attempts."""

    state: str
    # The outcomes of the attempts that no person or lookup has shown to have had no effect.
    outcomes: Sequence[str]
    tries: int  # How many attempts were made since a person last resumed or resent it.
    outages: int  # How many of those tries found the provider away.
    unknown_outages: int  # How many of those `outages` are also unknown `outcomes`.
    elapsed: float  # Seconds from the first of the tries until now.
    # Seconds from the first try to the last. Patience is measured by this, so however long a wait
    # was, one more try follows it.
    tried_for: float
    key_covers: bool  # The provider would still recognise another attempt as a repeat.

    @property
    def unknowns(self) -> int:
        return self.outcomes.count(Outcome.UNKNOWN)

    def tries_left(self, retries: Backoff) -> int:
        """How many more are allowed. Unknown attempts do not count: other limits cover those."""
        outages = self.outages - self.unknown_outages
        return retries.tries_left(
            self.tries - self.unknowns, outages=outages, elapsed=self.tried_for
        )

    def tries_left_under_key(self, retries: Backoff) -> int:
        left = retries.tries_left(self.tries, outages=self.outages, elapsed=self.tried_for)
        return left if self.key_covers else 0


def next_move(facts: Facts, retries: Backoff, repeat_unknown: int) -> Move:
    """Whether to call again, reuse a result or stop.

    A lookup is asked before this, so what it finds, or proves absent, is in the state by now.
    """
    if facts.state == OperationState.DONE:
        return Move.REUSE
    too_late = retries.deadline is not None and facts.elapsed > seconds(retries.deadline)
    if too_late or facts.tries_left(retries) <= 0:
        return Move.STOP
    if facts.state == OperationState.PENDING:
        return Move.CALL
    if facts.state != OperationState.UNKNOWN or facts.outcomes[-1] not in _WORTH_REPEATING:
        return Move.STOP
    if facts.tries_left_under_key(retries) > 0:
        return Move.CALL_UNDER_KEY
    return Move.CALL if facts.unknowns <= repeat_unknown else Move.STOP


_WORTH_REPEATING = (Outcome.UNKNOWN, Outcome.NOT_SENT)


class Stake(Enum):
    """What it would cost if the next attempt failed. A probe is chosen in this order."""

    NOTHING = auto()
    DOUBT = auto()  # If its answer is lost, a person may be needed. A lookup may be unable to tell.
    LAST_TRY = auto()


def stake_of(facts: Facts, retries: Backoff, repeat_unknown: int) -> Stake:
    if facts.tries and facts.tries_left(retries) <= 1:
        return Stake.LAST_TRY
    has_another_under_key = facts.tries_left_under_key(retries) > (0 if retries.patience else 1)
    return (
        Stake.NOTHING if has_another_under_key or facts.unknowns < repeat_unknown else Stake.DOUBT
    )


def idempotency_key(operation_id: UUID, number: int) -> UUID:
    """An operation's first key is its id. Later keys differ from that in the last digit alone.

    So each key leads back to its operation, even if a restore has lost the attempt that used it.
    """
    return UUID(int=operation_id.int ^ number)


def next_key_number(attempts: Sequence[Tried]) -> int:
    """Which of the operation's idempotency keys its next attempt carries.

    A provider that de-duplicates may answer a key with the refusal that it stored, even after the
    cause is mended. So a refusal moves on to a fresh key, but only if no attempt was ever in doubt:
    such an attempt may still take effect, and then only its own key prevents a second effect.
    """
    if not attempts:
        return 0
    last = attempts[-1]
    is_spent = last.result == Outcome.REFUSED and last.key_expires_at is not None
    if is_spent and not any(attempt.result in IN_DOUBT for attempt in attempts):
        return min(last.key_number + 1, MAX_KEYS - 1)
    return last.key_number


def key_expiry(key: ProviderKey, earlier: Sequence[Tried], now: datetime) -> datetime:
    """When the provider forgets the key, counted from its first use. No deploy can extend that."""
    retention = timedelta(seconds=seconds(key.retention))
    number = next_key_number(earlier)
    used = [one for one in earlier if (one.key_scope, one.key_number) == (key.scope, number)]
    declared = [attempt.key_expires_at for attempt in used if attempt.key_expires_at]
    return min([(used[0].started_at if used else now) + retention, *declared])


def key_covers(
    key: ProviderKey | None, attempts: Sequence[Tried], cleared: int, now: datetime, needs: float
) -> bool:
    """Whether an attempt that may land within `needs` seconds would meet the same key there.

    Every attempt in doubt must have been made under that key, in the same scope.
    """
    if key is None:
        return False
    doubtful = [attempt for attempt in attempts[cleared:] if attempt.result in IN_DOUBT]
    in_time = now + timedelta(seconds=needs) <= key_expiry(key, attempts, now)
    return in_time and all(attempt.key_scope == key.scope for attempt in doubtful)


def absence_counts_from(attempts: Sequence[Tried]) -> datetime | None:
    """From when a lookup that finds nothing proves that these attempts had no effect.

    Never for a try made before this app, or by a run that a restore has lost: the lookup may
    search by an idempotency key that such a try did not carry.
    """
    doubtful = [attempt for attempt in attempts if attempt.result in IN_DOUBT]
    if any(attempt.presumed in (Presumed.RETRY, Presumed.REMAKE) for attempt in doubtful):
        return None
    return max((attempt.settles_at for attempt in doubtful), default=None)


def ask_again_in(attempts: Sequence[Tried], now: datetime) -> float:
    """Seconds until the next lookup. They grow, but one is made as soon as an absence counts."""
    age = (now - attempts[-1].started_at).total_seconds()
    wait = min(max(age / 2, 2.0), 3600.0)
    counts_from = absence_counts_from(attempts)
    if counts_from and counts_from > now:
        return min(wait, (counts_from - now).total_seconds())
    return wait
