"""CSV, as spreadsheets save it and as people type it."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

from durable_agent import conf
from durable_agent.bulk.records import cells, header
from durable_agent.bulk.records.record import BadFile, Record, too_large
from durable_agent.bulk.records.shape import Shape
from durable_agent.bulk.records.spellings import Notation
from durable_agent.errors import InvalidValue
from durable_agent.text import count, storable

MAX_COLUMNS = 16_384  # As in Excel, which may save that many empty ones.

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totaal|totale):?", re.IGNORECASE)
_FIGURE = re.compile(r"\W*\d[\W\d]*")


def read(
    lines: Iterator[str], first_line: int, shape: Shape, warn: Callable[[str], None]
) -> Iterator[Record]:
    head = list(islice(lines, header.LINES_SEARCHED))
    with _wide_cells():
        top, titles = header.find(head, first_line, shape)
        columns = _columns(top.cells, first_line + top.start, shape)
        rows = list(_rows(chain(head[top.end :], lines), first_line + top.end, top.separator))
    for title in titles:
        text = storable(" ".join(filter(None, title.cells)), 60)
        warn(f"Skipped line {first_line + title.start}, above the header: {text!r}.")
    # A row with extra empty cells has a stray separator, unless every row has as many.
    widths = {len(row) for _, row in rows}
    allowed = {len(top.cells), max(columns) + 1}
    if len(widths) == 1 < len(rows) and min(widths) > max(columns):
        allowed |= widths
    notations = {
        name: Notation.of(
            (row[index] for _, row in rows if len(row) in allowed), field.kinds, top.separator
        )
        for index, name in columns.items()
        if (field := shape.fields.get(name))
    }
    for line, row in rows:
        try:
            _check(row, top, columns, allowed)
            if line == rows[-1][0] != rows[0][0]:
                _check_not_a_total(row)
            named = {name: row[index] for index, name in columns.items()}
            yield Record(line, cells.record(named, shape, notations), separator=top.separator)
        except InvalidValue as error:
            yield Record(line, problem=str(error))


def listed(names: Iterable[str]) -> str:
    return storable(", ".join(map(repr, names)), 200)


@contextmanager
def _wide_cells() -> Iterator[None]:
    """Lift the csv module's process-wide limit of 128 KiB on a cell, inside this block."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _columns(names: Sequence[str], line: int, shape: Shape) -> dict[int, str]:
    """The columns that have a name, by position."""
    _check_width(names, line)
    named = {index: name for index, name in enumerate(names) if name}
    try:
        return dict(zip(named, shape.spell(named.values()), strict=True))
    except InvalidValue as error:
        raise BadFile(line, f"The columns {error}") from None


def _rows(lines: Iterable[str], line: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line that it begins on."""
    taken: list[str] = []

    def taking() -> Iterator[str]:
        limit, size = conf.MAX_VALUE_BYTES(), 0
        for text in lines:
            size = len(text) + (size if taken else 0)
            if size > limit:
                raise too_large(line, "Close a double quote that is left open, shorten it")
            taken.append(text)
            yield text

    reader = csv.reader(taking(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            _check_width(row, line)
            if any(cell.strip() for cell in row):
                yield line, list(_trimmed(row, "".join(taken)))
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        finding = (
            "is never closed"
            if "end of data" in str(error)
            else f"closes on line {line + len(taken) - 1} with more text after it"
        )
        raise BadFile(
            line,
            f"A double quote opens a cell and {finding}. "
            'Put quotes around the whole cell, and write each quote inside it as "".',
        ) from None


def _check_width(row: Sequence[str], line: int) -> None:
    if len(row) > MAX_COLUMNS:
        raise BadFile(
            line,
            f"The row is over the limit of {MAX_COLUMNS:,} columns. "
            "Remove some, or put double quotes around a cell that holds separators.",
        )


def _trimmed(row: list[str], source: str) -> Iterator[str]:
    """Strip the spaces around each cell, unless they are inside its quotes in `source`."""
    at = 0
    for cell in row:
        while source.startswith(" ", at):
            at += 1
        is_quoted = source.startswith('"', at)
        yield cell if is_quoted and not cell.isspace() else cell.strip()
        at += len(cell) + (cell.count('"') + 2 if is_quoted else 0) + 1


def _check_not_a_total(row: list[str]) -> None:
    label, *figures = filter(None, row)
    if figures and _TOTAL.fullmatch(label) and all(map(_FIGURE.fullmatch, figures)):
        raise InvalidValue(
            f"The last row, {label!r}, looks like the sum of the others. "
            "Remove it or, if it is a record, move it up."
        )


def _check(row: list[str], top: header.Row, columns: dict[int, str], widths: set[int]) -> None:
    if len(row) not in widths:
        fix = (
            f"Put double quotes around a cell that holds {top.separator!r}."
            if len(row) > len(top.cells)
            else "Give it a cell for each column, or remove it if it is not a record."
        )
        has = count(len(row), "cell")
        raise InvalidValue(f"The row has {has}, and the header has {len(top.cells):,}. {fix}")
    for index, cell in enumerate(row):
        if cell and index not in columns:
            raise InvalidValue(
                f"Column {index + 1} has a value, but no name in the header. "
                "Name the column, or remove a title that was taken for the header."
            )
    if all(row[index].lstrip("\ufeff") == top.cells[index] for index in columns):
        raise InvalidValue("The row repeats the header. Remove it.")
