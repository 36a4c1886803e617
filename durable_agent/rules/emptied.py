"""Refusing an edit that empties text which the send needs.

One stray key empties a selected field, and an empty text is still a valid `str`. Without this check
the reviewer's approval would send a message that has no subject, or no words at all.
"""

from collections.abc import Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.rules import mail
from durable_agent.rules.edits import InvalidEdit, edit_behind, schema_of, schemas_at

_PARTS = (*mail.TEXT, *mail.HTML)


def check_nothing_emptied(
    types: codec.Types, before: Mapping[str, Tree], after: Mapping[str, Tree], edited: Iterable[str]
) -> None:
    """Raises `InvalidEdit`, with a finding at each edited path that lost text it must have."""
    was, now = ({name: codec.decode(one[name]) for name in one} for one in (before, after))
    findings: dict[str, list[str]] = {}
    for where in _emptied(types, was, now, []):
        # An e-mail's other part is dropped because of the edit, and the reviewer cannot mend that.
        if path := edit_behind(where, edited, now):
            name = ".".join(where[1:] if len(now) == 1 and where[1:] else where)
            findings.setdefault(path, []).append(
                f"The edit leaves {name} empty, and it is not optional. Give it text again or, "
                "to send nothing, reject this."
            )
    if findings:
        said = " ".join(finding for some in findings.values() for finding in some)
        raise InvalidEdit(f"{said} Nothing changed.", findings)


def _emptied(types: codec.Types, was: Any, now: Any, where: list[str]) -> Iterator[list[str]]:
    """The paths below `where`. Taking an item out of a list or a key out of a dict is no slip."""
    pairs: dict[Any, tuple[Any, Any]] = {}
    if isinstance(was, dict) and isinstance(now, dict):
        pairs = {key: (value, now.get(key, value)) for key, value in was.items()}
    elif isinstance(was, list | tuple) and isinstance(now, list | tuple) and len(was) == len(now):
        pairs = dict(enumerate(zip(was, now, strict=True)))
    for key, (old, new) in pairs.items():
        path = [*where, str(key)]
        if not _has_words(old):
            yield from _emptied(types, old, new, path)
        elif mail.is_addressed(was) and key in ("subject", *_PARTS):
            # Whatever its annotations allow, an e-mail keeps its subject and one of its two parts.
            if not any(_has_words(now.get(name)) for name in (_PARTS if key in _PARTS else [key])):
                yield path
        elif _is_blank(new) and key not in mail.COPIES and not _is_optional(types, path):
            yield path


def _has_words(value: Any) -> bool:
    return isinstance(value, str) and not _is_blank(value)


def _is_blank(value: Any) -> bool:
    """None, or text with nothing to see: spaces, line breaks and characters of no width."""
    if isinstance(value, str):
        return not any(one.isprintable() and not one.isspace() for one in value)
    return value is None


def _is_optional(types: codec.Types, path: list[str]) -> bool:
    """Whether its annotation allows None, or it has a default."""
    name, *below = path
    schema = schema_of(types, name)
    if any(one.get("type") == "null" for one in schemas_at(schema, below)):
        return True
    if not below:
        parameter = types.signature.parameters.get(name)
        return parameter is not None and parameter.default is not Parameter.empty
    return any(
        below[-1] in holder.get("properties", ()) and below[-1] not in holder.get("required", ())
        for holder in schemas_at(schema, below[:-1])
    )
