"""A reviewer's changes to a payload, by field path such as `reply.body` or `to.0`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue

Schema = dict[str, Any]


class InvalidEdit(InvalidValue):
    """`findings` says what is wrong by edited path, and under "" what belongs to no one path."""

    def __init__(self, message: str, findings: Mapping[str, list[str]] | None = None) -> None:
        super().__init__(message)
        self.findings = findings or {}


def apply_edits(
    payload: Mapping[str, Tree], edits: Mapping[str, Any], editable: Iterable[str]
) -> dict[str, Tree]:
    """The payload with `edits` made. An editable path covers everything below it."""
    values = {name: codec.decode(tree) for name, tree in payload.items()}
    allowed = [_split(path, values) for path in editable]
    for path, value in edits.items():
        parts = _split(path, values)
        if not any(parts[: len(prefix)] == prefix for prefix in allowed):
            names = ", ".join(".".join(prefix) for prefix in allowed) or "nothing"
            raise InvalidValue(f"{path!r} may not be edited. This review lets you edit {names}.")
        holder: Any = values
        for part in parts[:-1]:
            holder = holder[_key(holder, part, path)]
        holder[_key(holder, parts[-1], path)] = value
    return {name: codec.encode(value, f"The edited {name!r}") for name, value in values.items()}


def editable_values(values: Mapping[str, Any], editable: Iterable[str]) -> dict[str, Any]:
    """By full path, what may be edited: not what the content lacks, or another path covers."""
    paths = [_split(path, values) for path in editable]
    found = {}
    for parts in paths:
        if not any(parts[:length] in paths for length in range(1, len(parts))):
            value: Any = values
            with suppress(InvalidValue):
                for part in parts:
                    value = value[_key(value, part, "")]
                found[".".join(parts)] = value
    return found


def misfits(
    types: codec.Types, payload: Mapping[str, Tree], edited: Iterable[str]
) -> dict[str, list[str]]:
    """Why an edited payload does not fit its annotations, as `InvalidEdit.findings`."""
    paths = {path: _split(path, payload) for path in edited}
    findings: dict[str, list[str]] = {}
    for name in {parts[0] for parts in paths.values()}:
        for where, finding in _errors(types, name, payload[name]):
            # pydantic puts the members of unions among the names, so `where` may hold more.
            blamed = next((p for p, parts in paths.items() if _in_order(parts, where)), "")
            below = where[where.index(paths[blamed][-1]) + 1 :] if blamed else where[1:]
            said = f"{'.'.join(below)}: {finding}" if below else finding
            findings.setdefault(blamed, []).append(said)
    return findings


def edit_behind(where: list[str], edited: Iterable[str], payload: Mapping[str, Any]) -> str:
    """The edited path that covers the value at `where`, or "" if none does."""
    paths = {path: _split(path, payload) for path in edited}
    return next((path for path, parts in paths.items() if where[: len(parts)] == parts), "")


def schema_of(types: codec.Types, name: str) -> Schema:
    """The JSON schema of one argument. It is empty if the annotation has none."""
    try:
        adapter = types.adapter(name)
        return adapter.json_schema(by_alias=False) if adapter else {}
    except Exception:
        return {}


def schemas_at(root: Schema, path: list[str]) -> list[Schema]:
    """The schemas that a value at this path may have."""

    def spread(schema: Any) -> list[Schema]:
        if not isinstance(schema, dict):
            return []
        if "$ref" in schema:
            schema = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
        members = schema.get("anyOf") or schema.get("oneOf")
        return [one for member in members for one in spread(member)] if members else [schema]

    options = spread(root)
    for part in path:
        inner = (
            one.get("properties", {}).get(part, one.get("items", one.get("additionalProperties")))
            for one in options
        )
        options = [one for schema in inner for one in spread(schema)]
    return options


def _errors(types: codec.Types, name: str, tree: Tree) -> Iterator[tuple[list[str], str]]:
    if name not in types.signature.parameters or not (adapter := types.adapter(name)):
        return
    try:
        adapter.validate_python(codec.decode(tree), strict=False, by_name=True)
    except ValidationError as error:
        for found in error.errors()[:20]:
            yield [name, *map(str, found["loc"])], found["msg"].removeprefix("Value error, ")
    except Exception as error:  # pydantic passes on whatever else a validator raises.
        # Unlike a ValueError's, its message was not written for the reader, who may be a customer.
        yield [name], f"Its validator raised {type(error).__name__}."


def _in_order(parts: list[str], among: list[str]) -> bool:
    rest = iter(among)
    return all(part in rest for part in parts)


def _split(path: str, values: Mapping[str, Any]) -> list[str]:
    """A task with one argument may leave that argument's name out of its paths."""
    parts = path.split(".")
    return [*values, *parts] if len(values) == 1 and parts[0] not in values else parts


def _key(holder: Any, part: str, path: str) -> str | int:
    if isinstance(holder, dict) and part in holder:
        return part
    if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
        return int(part)
    raise InvalidValue(f"The content has no field {path!r}. Check the path against the content.")
