"""The database's time between two round trips.

Every stored time is the database's, so that workers need not agree on theirs. A worker signs a
receipt before it commits it, so it reckons that time from the last answer that it got. The commit
is refused unless the database confirms the reckoning.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

# How far the reckoning may be ahead of the database, whose clock may count only milliseconds.
MAX_LEAD = timedelta(milliseconds=2)
# How far it may be behind, which includes the time that a busy worker takes to commit.
MAX_LAG = timedelta(seconds=5)


@dataclass(frozen=True)
class Clock:
    """The database read `reading` between these two moments of the monotonic clock."""

    reading: datetime
    asked_at: float
    answered_at: float

    @classmethod
    def read(cls, ask: Callable[[], datetime]) -> Self:
        asked_at = monotonic()
        return cls(ask(), asked_at, monotonic())

    def now(self) -> datetime:
        """The database's time as we reckon it, which is late by at most one round trip."""
        return self.reading + timedelta(seconds=monotonic() - self.answered_at)

    def seconds_until(self, moment: datetime) -> float:
        """Never more than the database would say, so a call ends before its recorded deadline."""
        return (moment - self.reading).total_seconds() - (monotonic() - self.asked_at)


monotonic = time.monotonic
