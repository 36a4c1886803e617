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
    """`outcomes` are those of the attempts that no person or lookup has cleared."""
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


class Move(Enum):
    CALL = auto()
    CALL_UNDER_KEY = auto()  # Safe only while the provider's key covers the attempt.
    REUSE = auto()
    STOP = auto()


@dataclass(frozen=True)
class Facts:
    state: str
    outcomes: Sequence[str]  # Of the attempts that are not cleared.
    tries: int  # Since a person last stepped in.
    elapsed: float  # Since the first of those tries.
    key_covers: bool


def next_move(facts: Facts, retries: Backoff, repeat_unknown: int) -> Move:
    """A lookup is asked before this: what it finds, or proves absent, is in the state by now."""
    if facts.state == OperationState.DONE:
        return Move.REUSE
    unknowns = facts.outcomes.count(Outcome.UNKNOWN)
    too_late = retries.deadline is not None and facts.elapsed > seconds(retries.deadline)
    if too_late or facts.tries - unknowns >= retries.attempts:
        return Move.STOP
    if facts.state == OperationState.PENDING:
        return Move.CALL
    if facts.state != OperationState.UNKNOWN or facts.outcomes[-1] not in _WORTH_REPEATING:
        return Move.STOP
    if facts.key_covers and facts.tries < retries.attempts:
        return Move.CALL_UNDER_KEY
    return Move.CALL if unknowns <= repeat_unknown else Move.STOP


_WORTH_REPEATING = (Outcome.UNKNOWN, Outcome.NOT_SENT)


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
    """Counted from the key's first use, and never later than was declared then."""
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
    """At the moment that an absence starts to count, and ever more rarely after it."""
    age = (now - attempts[-1].started_at).total_seconds()
    wait = min(max(age / 2, 2.0), 3600.0)
    counts_from = absence_counts_from(attempts)
    if counts_from and counts_from > now:
        return min(wait, (counts_from - now).total_seconds())
    return wait
