"""NDJSON: one JSON value on each line."""

from collections.abc import Iterable, Iterator
from typing import Any

from durable_agent.bulk.records import cells, json_text
from durable_agent.bulk.records.record import BadFile, Record
from durable_agent.bulk.records.shape import Shape
from durable_agent.errors import InvalidValue

_ONE_DOCUMENT = (
    "The file is JSON, but NDJSON has one whole record on each line. "
    "Convert it: `jq -c '.[]'` for a list of records, `jq -c .` for records over several lines."
)


def read(lines: Iterable[str], first_line: int, shape: Shape) -> Iterator[Record]:
    for number, line in enumerate(lines, first_line):
        if not line.strip():
            continue
        if number == first_line and line.strip() in ("[", "{", "[{"):
            raise BadFile(number, _ONE_DOCUMENT)
        try:
            value = json_text.parse(line, "The record")
            if isinstance(value, dict):
                value = dict(zip(shape.spell(value), value.values(), strict=True))
                value = cells.respell(value, shape, {})
        except InvalidValue as error:
            yield Record(number, problem=str(error))
            continue
        if number == first_line and _is_many(value) and shape.parameter is None:
            raise BadFile(number, _ONE_DOCUMENT)
        yield Record(number, value)


def _is_many(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
