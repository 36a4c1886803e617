"""What is wrong with a file's records, gathered so that one message names every line."""

from collections.abc import Sequence

from durable_agent.errors import DurableError, InvalidValue
from durable_agent.text import storable

MAX_FINDINGS = 10
MAX_LINES = 5


class BadRecords(InvalidValue):
    """`lines` has a heading, and then one line for each finding."""

    def __init__(self, lines: Sequence[str]) -> None:
        super().__init__("\n  ".join(lines))
        self.lines = list(lines)


class Findings:
    """The errors found so far. Lines with the same error share one entry."""

    def __init__(self) -> None:
        self._lines: dict[str, list[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def note(self, line: int, error: Exception) -> None:
        said = str(error) if isinstance(error, DurableError) else f"Checking it raised {error!r}."
        self._lines.setdefault(storable(said, 1_500), []).append(line)

    @property
    def first(self) -> str:
        return next(iter(self._lines))

    def error(self, outcome: str, source: str) -> BadRecords:
        findings = list(self._lines.items())
        said = [f"{_lines(lines)}: {finding}" for finding, lines in findings[:MAX_FINDINGS]]
        if rest := [line for _, lines in findings[MAX_FINDINGS:] for line in lines]:
            said.append(f"{_lines(sorted(rest))}: bad too.")
        name = "standard input" if source == "-" else source
        return BadRecords([f"{outcome} from {name}.", *said])


def _lines(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - MAX_LINES:,} more" if len(numbers) > MAX_LINES else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:MAX_LINES]))}{more}"
