"""What a provider's evidence says about one operation."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import UUID

from durable_agent import registry
from durable_agent.bulk.records import cells, spellings
from durable_agent.bulk.records.cells import TEXT_OR_JSON
from durable_agent.bulk.records.keys import RESPELLED
from durable_agent.bulk.records.record import Record
from durable_agent.bulk.records.shape import Field, Shape, fold
from durable_agent.bulk.records.spellings import Notation, Unclear
from durable_agent.errors import InvalidValue
from durable_agent.rules.states import Action
from durable_agent.text import storable

_TEXT = frozenset({"string"})

# Not `id`, `key` or `status`: in a provider's export, those mean something of the provider's.
SHAPE = Shape(
    "resolve",
    {
        "operation": Field(_TEXT, required=True),
        "attempt": Field(_TEXT, required=False),
        "resolution": Field(_TEXT, required=False),
        "ref": Field(_TEXT, required=False),
        "result": Field(TEXT_OR_JSON, required=False),
        "resend": Field(_TEXT, required=False),
        "abandon": Field(_TEXT, required=False),
    },
    key_fields=["about"],  # The admin adds this column for the person who fills in the ids.
    aliases={
        **dict.fromkeys(["operation_id", "idempotency_key"], "operation"),
        **dict.fromkeys(["happened", "reference", "effect", "effect_ref", "provider_ref"], "ref"),
        "attempt_number": "attempt",
        "action": "resolution",
    },
)

_WAYS = (Action.HAPPENED, Action.RESEND, Action.ABANDON)
_CELL_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_GROUPED = re.compile(r"\d{1,3}([,.'\s]\d{3})+")
_NOT_IDS = re.compile("happened|resend|abandon|true|yes|false|no|nan?|none|null|notfound|unknown")


@dataclass(frozen=True)
class Resolution:
    operation: UUID
    attempt: int
    action: Action
    ref: str | None
    result: Any
    separator: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, record: Record, attempt: int | None = None) -> Self:
        """Read a record. `attempt` is used if the record names none, as in a provider's export."""
        if record.problem:
            raise InvalidValue(record.problem)
        if not isinstance(fields := record.value, dict):
            raise InvalidValue(
                'The record is not an object. Write {"operation": "…", "attempt": 1, "ref": "…"}.'
            )
        operation, attempt, ref = _operation(fields), _attempt(fields, attempt), _ref(fields)
        action = _action(fields, has_ref=bool(ref))
        if action == Action.HAPPENED and not ref:
            raise InvalidValue("It happened, but 'ref' is empty. Give the provider's id for it.")
        if action != Action.HAPPENED and fields.get("result") is not None:
            raise InvalidValue(f"The record says {action}, but has a result. Remove one of them.")
        return cls(operation, attempt, action, ref or None, fields.get("result"), record.separator)

    def result_for(self, task: str) -> Any:
        """Return the result. A table's cell is read by the task's return annotation."""
        if not (self.separator and self.result and isinstance(self.result, str)):
            return self.result
        shape = Shape.of_one(task, "result", registry.types_of(task).adapter("return"))
        notations = {"result": Notation(self.separator)}
        return cells.record({"result": self.result}, shape, notations)["result"]


def _text(fields: Mapping[str, Any], name: str) -> str:
    value = fields.get(name)
    if isinstance(value, dict | list):
        raise InvalidValue(f"{name!r} is a {type(value).__name__}. Give one value, as text.")
    return "" if value is None else str(value).strip()


def _misfit(name: str, text: str, advice: str) -> InvalidValue:
    return InvalidValue(f"{name!r} is {repr(storable(text, 60)) if text else 'empty'}. {advice}")


def _operation(fields: Mapping[str, Any]) -> UUID:
    text = _text(fields, "operation")
    try:
        return UUID(text)
    except ValueError:
        raise _misfit("operation", text, "Give its id or idempotency key, a UUID.") from None


def _attempt(fields: Mapping[str, Any], default: int | None) -> int:
    if not (text := _text(fields, "attempt")) and default is not None:
        return default
    with suppress(Unclear):  # A spreadsheet may write 1 as 1.0 or 1,0.
        if (number := float(spellings.number(text, Notation()))).is_integer():
            return int(number)
    raise _misfit("attempt", text, "Give the number of the attempt that you checked.")


def _ref(fields: Mapping[str, Any]) -> str:
    text = _text(fields, "ref")
    if RESPELLED.fullmatch(text) or _GROUPED.fullmatch(text):
        advice = "That looks like an id that was saved as a number. Save the column as text."
        raise _misfit("ref", text, advice)
    if not text.isprintable():
        raise _misfit("ref", text, "That holds a character that does not show. Remove it.")
    is_placeholder = _NOT_IDS.fullmatch(fold(text)) or _CELL_ERROR.fullmatch(text)
    if is_placeholder or (text and not any(map(str.isalnum, text))):
        advice = "Give the provider's id, or leave it empty and say resend or abandon."
        raise _misfit("ref", text, f"{advice} Those go under 'resolution'.")
    return text


def _action(fields: Mapping[str, Any], *, has_ref: bool) -> Action:
    """A missing ref never means a resend: the record has to say so."""
    said = {Action.HAPPENED} if has_ref else set()
    if word := _text(fields, "resolution"):
        with cells.naming("resolution", word):
            said.add(Action(spellings.choice(word, [way.value for way in _WAYS])))
    for way in (Action.RESEND, Action.ABANDON):
        with cells.naming(way.value, flag := _text(fields, way)):
            if flag and spellings.boolean(flag):
                said.add(way)
    if len(said) != 1:
        found = f"says {' and '.join(sorted(said))} at once" if said else "has no resolution"
        raise InvalidValue(
            f"The record {found}. Give either the provider's id under 'ref', "
            "or resend or abandon under 'resolution'."
        )
    return said.pop()
