"""A channel's circuit breaker: when its provider counts as away, and which calls may still go.

    open ──five calls fail in a row──► away ──the provider answers──► recovering ──10 s──► open

While the provider is away, calls are held and now and then one goes as a probe. While it recovers,
ever more go, and five more failures in a row make it away again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from durable_agent.rules.recovery import Stake
from durable_agent.rules.states import IN_DOUBT, Outcome

STREAK = 5
RECOVERY_SECONDS = 10
# Between probes. With a sweep and a free worker, the longest safe gap is still under 30 seconds.
_SHORTEST_GAP, _LONGEST_SAFE_GAP = 2.0, 25.0
_FIRST_RISKY_GAP, _LONGEST_RISKY_GAP = 15.0, 3600.0

#: The provider is there, whatever it thought of the call.
ANSWERS = (Outcome.SUCCESS, Outcome.REFUSED, Outcome.KEY_CONFLICT)


class Made(Protocol):
    """What the breaker needs to know of an attempt."""

    number: int
    reported: str
    is_outage: bool
    is_risky_probe: bool
    key_scope: str

    @property
    def result(self) -> str: ...


def counts_against_provider(attempt: Made) -> bool:
    """Only what a worker has reported counts, so a deploy's kill or a slow answer does not.

    Nor does the repeat of a call that has failed before, since that one call may be at fault: a
    provider may replay its 500 for as long as it keeps the key. But each new doubt counts, whatever
    was raised, because that is the harm which the breaker prevents.
    """
    if attempt.reported == Outcome.UNKNOWN:
        return attempt.number == 1 or not attempt.key_scope
    return attempt.is_outage and attempt.reported == Outcome.NOT_SENT and attempt.number == 1


def is_away(newest_first: Iterable[Made]) -> bool:
    failures = 0
    for attempt in newest_first:
        if attempt.reported in ANSWERS:
            return False
        failures += counts_against_provider(attempt)
        if failures == STREAK:
            return True
    return False


def may_need_a_person(probe: Made) -> bool:
    return probe.is_risky_probe and probe.result in (*IN_DOUBT, Outcome.IN_FLIGHT)


def is_news(probe: Made) -> bool:
    """Whether its failure says more than that one call keeps failing."""
    return probe.number == 1 or probe.is_risky_probe


@dataclass(frozen=True)
class Away:
    """A channel whose provider is away. Its calls are held, and now and then one probes."""

    seconds: float  # Since the breaker tripped.
    idle_seconds: float  # Since then or, if that is later, since the last probe began.
    seconds_without_news: float  # The same, for the last probe that `is_news`.
    probes: int
    doubts: int  # Of those probes, how many `may_need_a_person`.
    is_turning_calls_away: bool  # The last attempt that has ended provably did not arrive.
    is_probing: bool  # A later one is in flight.

    is_over = False

    def room(self, stake: Stake) -> int:
        """How many calls may start now."""
        return int(self.seconds_to_wait(stake) == 0)

    def seconds_to_wait(self, stake: Stake) -> float:
        """How long until a call with this stake may probe.

        The gap before a risky probe is counted from the last news, so that the repeats of calls
        which always fail do not keep it waiting for ever.
        """
        age_at_last_probe = self.seconds - self.idle_seconds
        gap = min(max(age_at_last_probe / 4, _SHORTEST_GAP), _LONGEST_SAFE_GAP)
        if stake == Stake.NOTHING or (self.is_turning_calls_away and not self.is_probing):
            return max(gap - self.idle_seconds, 0)
        gap = min(_FIRST_RISKY_GAP * 2 ** min(self.doubts, 16), _LONGEST_RISKY_GAP)
        return max(gap - self.seconds_without_news, 0)


@dataclass(frozen=True)
class Recovering:
    """A channel whose provider is back. The number of calls that may start doubles each second."""

    seconds: float  # Since the provider answered.
    calls: int  # Started since then.

    is_turning_calls_away = False

    @property
    def is_over(self) -> bool:
        return self.seconds >= RECOVERY_SECONDS

    def room(self, stake: Stake) -> int:
        allowed = int(2 ** (min(self.seconds, RECOVERY_SECONDS) + 1))
        return allowed if self.is_over else max(allowed - self.calls, 0)

    def seconds_to_wait(self, stake: Stake) -> float:
        return 0 if self.room(stake) else 1
