"""Strict parsing of the JSON that users give.

Python's parser would accept repeated fields, NaN and infinities, and raises unhelpful errors for
huge integers and deep nesting.
"""

import json
import math
from collections import Counter
from typing import Any

from durable_agent import codec
from durable_agent.errors import InvalidValue
from durable_agent.text import storable

MAX_DIGITS = 4_000


def parse(text: str, what: str) -> Any:
    """Parse the text, or raise `InvalidValue`. `what` names the text in that error."""
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        raise InvalidValue(
            f"{what} is not JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}. "
            'Write a value such as {"text": "Hello"} or "Hello", with its double quotes.'
        ) from None
    except RecursionError:
        raise InvalidValue(
            f"{what} is nested deeper than the limit of {codec.MAX_DEPTH} levels. Flatten it."
        ) from None
    except InvalidValue as error:
        raise InvalidValue(f"{what} holds {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidValue(f"the field {storable(name, 60)!r} twice. Keep one.")
    return fields


def _integer(text: str) -> int:
    if len(text.lstrip("-")) > MAX_DIGITS:
        raise InvalidValue(f"a number over the limit of {MAX_DIGITS:,} digits. Quote it as text.")
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise InvalidValue(f"{storable(text, 60)}, which is not a finite number. Use null or text.")
    return number


_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=_integer, parse_float=_finite, parse_constant=_finite
).decode
