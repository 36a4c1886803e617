"""What the readers yield and raise."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from durable_agent import conf
from durable_agent.bulk.findings import Findings
from durable_agent.errors import InvalidValue

NO_INPUT = object()


class Record(NamedTuple):
    """A value, or why there is none. `line` is the line of the file that it begins on."""

    line: int
    value: Any = None
    problem: str | None = None
    separator: str | None = None  # Of its table, if it comes from one.


class BadFile(InvalidValue):
    """Nothing from `line` on can be read."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def until_unreadable(records: Iterable[Record], findings: Findings) -> Iterator[Record]:
    """Yield the records. If the rest of the file cannot be read, note why in `findings` and end."""
    try:
        yield from records
    except BadFile as error:
        findings.note(error.line, error)


def too_large(line: int, fix: str = "Shorten it") -> BadFile:
    return BadFile(
        line,
        f"The record is larger than the limit of {conf.MAX_VALUE_BYTES():,} bytes. "
        f"{fix}, or raise DURABLE_AGENT['MAX_VALUE_BYTES'].",
    )
