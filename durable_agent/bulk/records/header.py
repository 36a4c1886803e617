"""Finding a table's header and its separator."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from durable_agent.bulk.records.record import BadFile
from durable_agent.bulk.records.shape import Shape, fold
from durable_agent.text import storable

LINES_SEARCHED = 30
CHARACTERS_SEARCHED = 100_000
# A table with one column is split at this, since its cells may hold any real separator.
NO_SEPARATOR = "\x1f"

_SEPARATORS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=([^"\n ])"?[,;\t]*\s*', re.IGNORECASE)


class Row(NamedTuple):
    """The lines from `start` up to `end`, split into cells at one candidate separator."""

    start: int
    end: int
    separator: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find(head: Sequence[str], first_line: int, shape: Shape) -> tuple[Row, list[Row]]:
    """Return the header among a file's first lines, and the title rows above it."""
    head = head[: sum(size <= CHARACTERS_SEARCHED for size in accumulate(map(len, head)))]
    if not head:
        raise BadFile(
            first_line,
            f"The header is longer than the limit of {CHARACTERS_SEARCHED:,} characters. "
            "Begin the file with a line that names the columns.",
        )
    declared = _DECLARATION.fullmatch(head[0])
    separators = declared[1] if declared else _SEPARATORS
    rows = [row for one in separators for row in _rows(head, one, skip=bool(declared))]
    named = [row for row in rows if _names_the_fields(row, shape)]
    if not rows or (shape.required and not named):
        raise BadFile(first_line, _not_found(rows, shape))
    start = min(row.start for row in named or rows)
    readings = [row for row in named or rows if row.start == start]
    header = max(readings, key=lambda row: _fit(row, shape))
    if len(header.cells) > 1 and [_fit(r, shape) for r in readings].count(_fit(header, shape)) > 1:
        raise BadFile(
            first_line + start,
            "The header can be split at more than one separator. "
            "Name the right one in a first line such as sep=;",
        )
    if head[0].startswith("```"):
        raise BadFile(first_line, "The table is inside a Markdown fence. Remove both ``` lines.")
    above = [row for row in rows if row.separator == header.separator and row.start < start]
    if _recognised(header, shape) < 2 and any(row.filled >= max(header.filled, 2) for row in above):
        raise BadFile(
            first_line + start,
            "This looks like the header, but rows as wide stand above it. Make the header line 1.",
        )
    if len(header.cells) == 1:
        if not named and _heads_a_wider_table(header, rows):
            raise BadFile(
                first_line + start,
                "This could be a title or the name of the only column. Remove a title; "
                "in a single column, put double quotes around the cells.",
            )
        header = header._replace(separator=NO_SEPARATOR)
    return header, above


def _rows(head: Sequence[str], separator: str, *, skip: int) -> Iterator[Row]:
    reader = csv.reader(head[skip:], delimiter=separator, skipinitialspace=True)
    start = int(skip)
    with suppress(csv.Error):  # Reading the records reports it.
        for cells in reader:
            row = Row(start, skip + reader.line_num, separator, [one.strip() for one in cells])
            if "".join(row.cells).strip(_SEPARATORS):
                yield row
            start = row.end


def _recognised(row: Row, shape: Shape) -> int:
    return len({shape.identify(cell) for cell in row.cells} & shape.known)


def _fit(row: Row, shape: Shape) -> tuple[int, int, int]:
    """Score a row as a header. The highest score decides which separator the table uses."""
    return _recognised(row, shape), row.filled, len(row.cells)


def _names_the_fields(row: Row, shape: Shape) -> bool:
    names = {shape.identify(cell) for cell in row.cells}
    return bool(names & shape.known) and all(fold(name) in names for name in shape.required)


def _heads_a_wider_table(header: Row, rows: Sequence[Row]) -> bool:
    """Whether most of the rows below split into the same number of cells."""
    for separator in _SEPARATORS:
        below = [len(r.cells) for r in rows if r.separator == separator and r.start > header.start]
        width = max(below, key=below.count, default=0)
        if width > 1 and below.count(width) > max(len(below) / 2, 1):
            return True
    return False


def _not_found(rows: Sequence[Row], shape: Shape) -> str:
    if not rows:
        return "The file has no header. Begin it with a line that names the columns."
    best = max(rows, key=lambda row: (_recognised(row, shape), -row.start, row.filled))
    has = {shape.identify(cell) for cell in best.cells}
    missing = ", ".join(repr(name) for name in shape.required if fold(name) not in has)
    return (
        f"No header has {missing}, which {shape.task} needs. The nearest has "
        f"{storable(', '.join(map(repr, best.cells[:20])), 200)}. Rename a column, or add a header."
    )
