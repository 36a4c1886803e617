"""An example of a task's result, for the person who has to supply one."""

import json
from collections.abc import Mapping
from typing import Any

from durable_agent.codec import wrappers
from durable_agent.codec.types import Types

_TEXT = "abc-123"
_BY_TYPE = {"string": _TEXT, "integer": 1, "number": 1.5, "boolean": True, "null": None}
_BY_FORMAT = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT1H",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "email": "ada@example.com",
    "uri": "https://example.com/",
}
_MAX_DEPTH = 10


def of_result(types: Types) -> str | None:
    """JSON that the task accepts as its result, or None if none could be made up.

    It is made from the annotation's JSON schema, and then checked as a person's would be, since
    a schema does not show what validators demand.
    """
    try:
        schema = _schema(types)
        value = _from_schema(schema, schema.get("$defs", {}), 0)
        types.conform(value)
        return json.dumps(value, ensure_ascii=False)
    except Exception:  # Such as a class with no schema, or a user's validator.
        return None


def returns_nothing(types: Types) -> bool:
    return types.adapter(wrappers.RESULT) is not None and of_result(types) == "null"


def returns_text(types: Types) -> bool:
    """Whether its annotation says that the result is stored as one string."""
    return types.adapter(wrappers.RESULT) is not None and (of_result(types) or "").startswith('"')


def _schema(types: Types) -> Mapping[str, Any]:
    adapter = types.adapter(wrappers.RESULT)
    return adapter.json_schema() if adapter else {}


def _from_schema(schema: Mapping[str, Any], named: Mapping[str, Any], depth: int) -> Any:
    def inner(part: Mapping[str, Any]) -> Any:
        return _from_schema(part, named, depth + 1)

    if depth > _MAX_DEPTH:
        return None
    if "const" in schema:
        return schema["const"]
    if given := schema.get("examples") or schema.get("enum"):
        return given[0]
    if "$ref" in schema:
        return inner(named[schema["$ref"].rpartition("/")[2]])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return inner(min(options, key=lambda one: one.get("type") == "null"))
    kind = schema.get("type", "string")
    if kind == "object":
        return {name: inner(schema["properties"][name]) for name in schema.get("required", ())}
    if kind == "array":
        items = [schema.get("items", {})] * schema.get("minItems", 1)
        return [inner(one) for one in schema.get("prefixItems", items)]
    return _BY_FORMAT.get(schema.get("format", ""), schema.get("minimum", _BY_TYPE[kind]))
