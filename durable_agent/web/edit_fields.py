"""The form field that fits a value. Each gives back a value of the same kind."""

import json
import re
from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, ClassVar
from uuid import UUID

from durable_agent import codec
from durable_agent.errors import InvalidValue
from durable_agent.rules.edits import Schema

# What a browser would not send back as it was given.
_ALTERED = re.compile(r"[\0\ud800-\udfff]|\r(?!\n)")
_KINDS = {"string": str, "integer": int, "number": float}
_LONGEST_LINE = 80


class Editor:
    """Holds text as it is. Subclasses `write` and `read` other values."""

    hint = ""
    label = ""
    errors: Sequence[str] = ()

    def __init__(self, value: Any, *, is_optional: bool = False) -> None:
        self.value, self.is_optional = value, is_optional
        self.text = self.initial = "" if value is None and is_optional else self.write(value)

    @property
    def in_textarea(self) -> str:
        """The text for a `<textarea>`. Browsers drop a leading line break, so that is doubled."""
        return "\n" * self.text.startswith("\n") + self.text

    @property
    def rows(self) -> int:
        return min(self.text.count("\n") + len(self.text) // _LONGEST_LINE + 2, 20)

    @property
    def control(self) -> str:
        is_line = "\n" not in self.initial and len(self.initial) <= _LONGEST_LINE
        return "text" if is_line else "textarea"

    def write(self, value: Any) -> str:
        return str(value).replace("\r\n", "\n")

    def read(self, text: str) -> Any:
        had_crlf = self.value and 0 < self.value.count("\r\n") == self.value.count("\n")
        return text.replace("\n", "\r\n") if had_crlf else text

    def clean(self) -> Any:
        if self.is_optional and not self.text:
            return None
        try:
            return self.read(self.text)
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            where = f" {error}." if isinstance(error, json.JSONDecodeError) else ""
            raise InvalidValue(f"Enter {self.hint or 'one of the options'}.{where}") from None


class Prose(Editor):
    control = "textarea"


class Scalar(Editor):
    READERS: ClassVar[dict[type, tuple[Any, str]]] = {
        int: (int, "a whole number"),
        float: (float, "a number"),
        Decimal: (Decimal, "a number"),
        UUID: (UUID, "a UUID"),
        date: (date.fromisoformat, "a date"),
        time: (time.fromisoformat, "a time, such as 14:30"),
        datetime: (datetime.fromisoformat, "a date and time, such as 2030-01-31 14:30+00:00"),
    }

    def __init__(self, value: Any, kind: type, *, is_optional: bool) -> None:
        self.kind, (self.reader, self.hint) = kind, self.READERS[kind]
        super().__init__(value, is_optional=is_optional)

    @property
    def control(self) -> str:
        return "date" if self.kind is date else "text"

    def read(self, text: str) -> Any:
        value = self.reader(text.strip())
        if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
            raise ValueError
        return value


class Lines(Prose):
    hint = "one on each line"

    def write(self, value: Any) -> str:
        return "\n".join(value)

    def read(self, text: str) -> Any:
        return [line.strip() for line in text.split("\n") if line.strip()]


class Choice(Editor):
    control = "select"

    def __init__(self, value: Any, choices: list[Any]) -> None:
        self.options = {self.write(one): one for one in [*choices, value]}
        super().__init__(value)

    def write(self, value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    def read(self, text: str) -> Any:
        return self.options[text]


class Json(Prose):
    hint = "valid JSON"
    is_code = True

    def write(self, value: Any) -> str:
        text = json.dumps(codec.encode(value), indent=2, ensure_ascii=False)
        return text.encode(errors="backslashreplace").decode()

    def read(self, text: str) -> Any:
        # `int` raises for NaN and Infinity.
        return codec.decode(json.loads(text, parse_constant=int))


def editor_for(name: str, value: Any, options: list[Schema]) -> Editor:
    """`options` are the JSON schemas that the value's annotation allows, if it has one."""
    real = [one for one in options if one.get("type") != "null"]
    is_optional = len(real) < len(options)
    if real and all("enum" in one or "const" in one for one in real):
        choices = [choice for one in real for choice in one.get("enum") or [one["const"]]]
        return Choice(value, choices + [None] * is_optional)
    declared = real[0].get("type") if len(real) == 1 else None
    if isinstance(value, bool) or declared == "boolean":
        return Choice(value, [True, False] + [None] * is_optional)
    kind: Any = type(value)
    if value is None or kind is int:
        kind = _KINDS.get(str(declared), kind)
    is_optional = is_optional or value is None
    if kind is str and not _ALTERED.search(value or ""):
        is_prose = re.search("body|text|html|message|content|note|description", name)
        return (Prose if is_prose else Editor)(value, is_optional=is_optional)
    if kind in Scalar.READERS:
        return Scalar(value, kind, is_optional=is_optional)
    holds_text = declared == "array" and real[0].get("items", {}).get("type") == "string"
    if kind is list and (value or holds_text) and all(map(_is_a_line, value)):
        return Lines(value)
    return Json(value)


def _is_a_line(item: Any) -> bool:
    return isinstance(item, str) and item.isprintable() and item == item.strip() != ""
