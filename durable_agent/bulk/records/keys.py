"""`--key`, `--title` and `--about`: text that is made from a record's fields."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

from durable_agent.bulk.records.shape import fold
from durable_agent.errors import InvalidValue
from durable_agent.runs.starting import MAX_KEY

# Matches an id that a spreadsheet saved as a number, such as 1001.0 or 1.23E+17.
RESPELLED = re.compile(r"\d+\.0+|\d([.,]\d+)?[Ee]\+\d+")


class FieldTemplate:
    """Text with plain `{field}` names. It is never given to `str.format`."""

    def __init__(self, text: str, option: str = "key") -> None:
        self._option = option
        try:
            parts = list(Formatter().parse(text))
        except ValueError:
            parts = []
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = [name for _, name in self._parts if name is not None]
        if (
            not parts
            or any(spec or conversion for _, _, spec, conversion in parts)
            or any(not name.strip() or "." in name or "[" in name for name in self.fields)
        ):
            raise InvalidValue(
                f"--{option} {text!r} is not a template. "
                'Write text with plain field names in braces, such as "ticket:{id}".'
            )

    def fill(self, record: Mapping[str, Any]) -> str:
        """Return the text with the record's fields filled in.

        An empty field is an error in a key. A title or an identifier whose fields are all empty
        comes back as empty text.
        """
        values = {name: _field(record, name, self._option) for name in self.fields}
        if values and not any(values.values()):
            return ""
        filled = "".join(text + values.get(name or "", "") for text, name in self._parts)
        if len(filled) > MAX_KEY:
            raise InvalidValue(
                f"The {self._option} is longer than the limit of {MAX_KEY:,} characters. "
                "Make it of shorter fields."
            )
        return filled


def _field(record: Mapping[str, Any], name: str, option: str) -> str:
    alike = [value for other, value in record.items() if fold(other) == fold(name)]
    value = record[name] if name in record else next(iter(alike), None)
    if value is not None and type(value) not in (str, int):
        raise InvalidValue(
            f"--{option} needs the field {name!r} as text or a whole number, "
            f"and it is a {type(value).__name__}. Choose another field."
        )
    if value is None or not str(value).strip():
        if alike and option != "key":
            return ""
        raise InvalidValue(
            f"--{option} needs the field {name!r}, which is missing or empty. "
            "Fill it in, or choose another field."
        )
    if RESPELLED.fullmatch(text := str(value).strip()) and option != "title":
        raise InvalidValue(
            f"--{option} needs the field {name!r}, and {text[:30]} looks like an id that was "
            "saved as a decimal number, which makes it another. Save that column as text."
        )
    return text
