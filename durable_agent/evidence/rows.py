"""One row of the ledger's NDJSON form. Whatever could pass for a safer verdict is refused."""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from durable_agent.errors import InvalidValue
from durable_agent.evidence.lines import quoted
from durable_agent.evidence.verdicts import AttemptFacts

Row: TypeAlias = dict[str, Any]

# An attempt with no time counts as the latest, so that no search for effects can clear it.
UNDATED = datetime.max.replace(tzinfo=UTC)
_BLANK = (None, "")


class Effect(NamedTuple):
    ref: str


class Absence(NamedTuple):
    at: datetime


Evidence: TypeAlias = AttemptFacts | Effect | Absence


def read(row: Row) -> tuple[str, Evidence]:
    """The id of the row's operation, and what the row says of it."""
    kind = row.get("type")
    evidence: Evidence
    if kind == "attempt":
        evidence = _attempt(row)
    elif kind == "effect":
        evidence = Effect(_text(row, "effectRef"))
    elif kind == "absence":
        evidence = Absence(_instant(row, "observedAt"))
    else:
        raise _unfit(row, "type", '"attempt", "effect" or "absence"')
    return _identifier(row, "operationId"), evidence


def whole_number(row: Row, name: str) -> int:
    """Read a whole number. It accepts 4.0, which a data frame writes in a column with gaps."""
    with suppress(ArithmeticError, TypeError, ValueError):
        if (number := float(row[name])).is_integer() and number >= 0:
            return int(number)
    raise _unfit(row, name, "a whole number")


def _attempt(row: Row) -> AttemptFacts:
    get = row.get
    if "idempotencyKey" not in row and (misspelt := next(filter(_means_the_key, row), None)):
        raise InvalidValue(f'It has {quoted(misspelt)}. Spell it "idempotencyKey".')
    scope = "" if get("keyScope") in _BLANK else _text(row, "keyScope").strip()
    return AttemptFacts(
        _text(row, "payloadHash"),
        sys.intern(_text(row, "result")),
        UNDATED if get("observedAt") is None else _instant(row, "observedAt"),
        None if get("attemptId") in _BLANK else _text(row, "attemptId"),
        None if get("idempotencyKey") in _BLANK else _identifier(row, "idempotencyKey"),
        sys.intern(scope) or None,
        None if get("keyExpiresAt") in _BLANK else _instant(row, "keyExpiresAt"),
    )


@lru_cache(maxsize=256)
def _means_the_key(name: str) -> bool:
    """Whether this is `idempotencyKey` in another spelling.

    If it were ignored like any unknown field, a key conflict between operations would go unseen.
    """
    return "".join(filter(str.isalpha, name)).lower() == "idempotencykey"


def _text(row: Row, name: str) -> str:
    value = row.get(name)
    if type(value) is str and value:
        return value
    if type(value) is int:
        return str(value)
    raise _unfit(row, name, "text that is not empty")


def _identifier(row: Row, name: str) -> str:
    """Read an id that rows are matched by. A stray space would split one history into two."""
    text = _text(row, name)
    if text != text.strip():
        raise _unfit(row, name, "it without the space around it")
    return text


def _instant(row: Row, name: str) -> datetime:
    try:
        moment = datetime.fromisoformat(row[name].upper())
        if moment.tzinfo is not None:
            return moment.astimezone(UTC)
    except (AttributeError, KeyError, OverflowError, ValueError):
        pass
    raise _unfit(row, name, 'a time with its offset, such as "2030-01-31T09:00:00Z"')


def _unfit(row: Row, name: str, wanted: str) -> InvalidValue:
    finding = f"is {quoted(row[name])}" if name in row else "is missing"
    return InvalidValue(f'"{name}" {finding}. Write {wanted}.')
