"""From a file's name to its lines, and on to the reader of its format."""

import re
import sys
from collections.abc import Callable, Iterator
from io import BytesIO, TextIOWrapper
from itertools import chain, count
from pathlib import Path
from typing import TextIO

from durable_agent import conf
from durable_agent.bulk.records import ndjson, table
from durable_agent.bulk.records.record import BadFile, Record, too_large
from durable_agent.bulk.records.shape import Shape
from durable_agent.errors import InvalidValue

_JSON_SUFFIXES = (".ndjson", ".jsonl", ".json")
_JSON_OPENING = re.compile(r'\s*(\{|\[\s*([{\["]|$))')
_NOT_UTF8 = 'The file is not UTF-8 text. Save it as UTF-8: in a spreadsheet, as "CSV UTF-8".'


def read(name: str, shape: Shape, warn: Callable[[str], None]) -> Iterator[Record]:
    """Yield every record of the file, or of standard input for `-`.

    `warn` is called with a sentence about anything that is skipped.
    """
    try:
        with open(
            sys.stdin.fileno() if name == "-" else name, encoding="utf-8-sig", closefd=name != "-"
        ) as file:
            yield from _read(name, file, shape, warn)
    except OSError as error:
        raise InvalidValue(f"{name} cannot be read: {error.strerror}. Check the path.") from error


def read_bytes(
    name: str, content: bytes, shape: Shape, warn: Callable[[str], None]
) -> Iterator[Record]:
    """As `read`, for an upload. Its `name` gives only the format and words for errors."""
    return _read(name, TextIOWrapper(BytesIO(content), encoding="utf-8-sig"), shape, warn)


def _read(name: str, file: TextIO, shape: Shape, warn: Callable[[str], None]) -> Iterator[Record]:
    found = 0
    unused: dict[str, None] = {}
    for record in _records(name, _lines(file), shape, warn):
        found += 1
        unused |= dict.fromkeys(shape.unused(record.value))
        yield record
    if not found:
        raise InvalidValue(f"{name} holds no records. Check that it is the file you meant.")
    if unused:
        warn(f"{shape.task} has no field for {table.listed(unused)}, and may ignore that.")


def _records(
    name: str, lines: Iterator[str], shape: Shape, warn: Callable[[str], None]
) -> Iterator[Record]:
    for number, first in enumerate(lines, 1):
        if not first.strip():
            continue
        if "\0" in first:
            raise BadFile(number, _NOT_UTF8)
        if Path(name).suffix.lower() in _JSON_SUFFIXES or _JSON_OPENING.match(first):
            return ndjson.read(chain([first], lines), number, shape)
        return table.read(chain([first], lines), number, shape, warn)
    return iter(())


def _lines(file: TextIO) -> Iterator[str]:
    """Yield the file's lines. One over `MAX_VALUE_BYTES` is refused before it is read whole."""
    limit = conf.MAX_VALUE_BYTES()
    for number in count(1):
        try:
            line = file.readline(limit + 1)
        except UnicodeDecodeError as error:  # Decoding runs a block ahead of the lines.
            raise BadFile(number + error.object.count(b"\n", 0, error.start), _NOT_UTF8) from None
        if len(line) > limit:
            raise too_large(number)
        if not line:
            return
        yield line
