"""Turning a row's cells into a record.

The task's annotation converts most text by itself. Text that it would misread is refused here.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from durable_agent.bulk.records import json_text, spellings
from durable_agent.bulk.records.keys import RESPELLED
from durable_agent.bulk.records.shape import Field, Shape
from durable_agent.bulk.records.spellings import Notation, Unclear
from durable_agent.errors import InvalidValue
from durable_agent.text import storable

# The kinds of a field whose cell is JSON if it opens as JSON does, and text otherwise.
TEXT_OR_JSON = frozenset({"text or JSON"})

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_DAY_NUMBER = re.compile(r"\d{1,8}(\.\d+)?")  # Would be read as seconds since 1970.
_ID = re.compile(r"(.*_)?id|.*Id")


def record(
    cells: Mapping[str, str], shape: Shape, notations: Mapping[str, Notation]
) -> dict[str, Any]:
    """Return the cells as a record. An empty cell leaves an optional field to its default."""
    values: dict[str, Any] = {}
    for name, text in cells.items():
        field = shape.fields.get(name)
        if field is None:
            values[name] = text
        elif text:
            with naming(name, text):
                values[name] = _value(name, text, field, notations[name])
        elif field.required:
            values[name] = None if "null" in field.kinds else text
    return respell(values, shape, notations)


def respell(
    values: dict[str, Any], shape: Shape, notations: Mapping[str, Notation]
) -> dict[str, Any]:
    """Rewrite in standard notation each text that the annotation refuses, such as 24,90 or USD.

    Text that it accepts stays as it is: a validator of the user's may read that notation itself,
    and the same file must keep giving the same input hash.
    """
    plain: dict[str, Any] = {}
    for name, text in values.items():
        if name in shape.fields and isinstance(text, str) and len(text) <= spellings.MAX_LENGTH:
            plain[name] = _plain(text, shape.fields[name], notations.get(name, Notation()))
    differing = [name for name in plain if plain[name] != values[name]]
    for name in shape.refused(values, among=differing) if differing else ():
        with naming(name, values[name]):
            if isinstance(plain[name], Unclear):
                raise plain[name]
        values = {**values, name: plain[name]}
    return values


@contextmanager
def naming(name: str, text: str) -> Iterator[None]:
    """Turn `Unclear` into an `InvalidValue` that names the field and quotes its text."""
    try:
        yield
    except Unclear as unclear:
        shown = repr(storable(text, 60)) if text else "empty"
        raise InvalidValue(f"{name!r} is {shown}, {unclear}") from None


def _plain(text: str, field: Field, notation: Notation) -> Any:
    """Return the text in standard notation, by the first reader for the field that can read it.

    If none can, the first one's `Unclear` is returned and not raised, because it matters only if
    the annotation refuses the text too.
    """
    readers: list[tuple[object, Callable[[str], Any]]] = [
        (field.choices, partial(spellings.choice, choices=field.choices)),
        (field.kinds & {"number", "integer"}, partial(spellings.number, notation=notation)),
        (field.kinds & {"date", "date-time"}, partial(spellings.moment, notation=notation)),
        ("time" in field.kinds, spellings.time_of_day),
        ("boolean" in field.kinds, lambda text: str(spellings.boolean(text)).lower()),
    ]
    findings = []
    for applies, read in readers:
        try:
            if applies:
                return read(text)
        except Unclear as unclear:
            findings.append(unclear)
    return findings[0] if findings else text


def _value(name: str, text: str, field: Field, notation: Notation) -> Any:
    """Return a cell's value. Raises `Unclear` where the annotation would accept a wrong one."""
    kinds = field.kinds
    opens_as_json = kinds == TEXT_OR_JSON and (text[0] in '{["' or text == "null")
    if opens_as_json or (kinds & {"array", "object"} and "string" not in kinds):
        return json_text.parse(text, f"The cell under {name!r}")
    if len(text) > spellings.MAX_LENGTH:
        return text
    if "number" in kinds and _is_not_finite(text):
        raise Unclear("which is not a finite number. Leave it empty.")
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    may_group_by_dots = notation.separator == ";" or "," in notation.decimal_marks
    in_doubt = may_group_by_dots if "number" in kinds else kinds - {"null"} == {"integer"}
    if in_doubt and _THOUSANDS.fullmatch(text):
        return spellings.number(text, notation)
    if kinds & {"date", "date-time"} and _DAY_NUMBER.fullmatch(text):
        raise Unclear("which is not a date. Write it as 2030-01-31.")
    if kinds - {"null"} == {"string"} and _ID.fullmatch(name) and RESPELLED.fullmatch(text):
        raise Unclear("which looks like an id that was saved as a number. Save the column as text.")
    return text


def _is_not_finite(text: str) -> bool:
    try:
        return not math.isfinite(float(text))
    except ValueError:
        return False
