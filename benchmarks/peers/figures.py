"""A measured figure, and how it is written."""

import statistics
from dataclasses import dataclass, field

from benchmarks.peers.seat import Settings


@dataclass
class Figure:
    measure: str
    condition: str
    system: str
    unit: str
    settings: Settings
    samples: list[float] = field(default_factory=list)
    is_floor: bool = False  # The wait was given up, so the truth is more than this.
    failure: str = ""  # Why the system did not finish the work.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        if self.failure:
            return f"failed: {self.failure}"
        text = f"{'over ' * self.is_floor}{number(self.median)} {self.unit}"
        if len(self.samples) == 1:
            return text
        return f"{text} ({number(min(self.samples))} to {number(max(self.samples))})"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"
