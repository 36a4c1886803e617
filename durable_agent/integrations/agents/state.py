"""What a tool did to the run's `deps` or `context`, and to its usage, for a replay to do again."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, Protocol, get_type_hints

from django.apps import apps
from django.db.models import Model
from pydantic import ValidationError

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.codec.annotations import adapter_for
from durable_agent.errors import InvalidValue

_ENVELOPE = ("tool_output", "context_set", "context_added", "context_rows", "context_removed")
_USAGE = "usage_added"  # In an envelope only if there is any.
_ON_ERROR = "durable_agent_changes"  # The attribute in which an error's envelope is stored with it.


class Meter(Protocol):
    """A framework's count of what the agent has used, to which a tool may add."""

    def added(self) -> Any:
        """What was added since this meter was made, as plain data. None if nothing was."""

    def add(self, added: Any) -> None: ...


async def with_changes_replayed(
    take_step: Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]],
    tool: Callable[[], Awaitable[Any]],
    state: Any,
    meter: Meter,
) -> Any:
    """Run the tool as a step, and leave `state` and the usage as it did, even if it raised.

    Without this a replay, which skips the tool, would go on with other values than the first pass:
    an agent that its usage limit had stopped would make another request.
    """
    before = None  # It stays so on a replay.

    async def body() -> Any:
        nonlocal before
        before = _snapshot(state) if before is None else before
        try:
            output = await tool()
        except Exception as error:
            if changes := _with_changes(None, state, before, meter):
                vars(error)[_ON_ERROR] = changes
            raise
        return _with_changes(output, state, before, meter)

    try:
        stored = await take_step(body)
    except Exception as error:
        if (changes := vars(error).pop(_ON_ERROR, None)) and before is None:
            await _redo(changes, state, meter)
        raise
    if not _is_envelope(stored):
        return stored
    if before is None:
        await _redo(stored, state, meter)
    return stored["tool_output"]


def _snapshot(state: Any) -> dict[str, Tree]:
    """The fields that are data or saved rows. Clients and secrets are neither."""
    found = {}
    for name, value in _fields(state).items():
        with suppress(InvalidValue):
            found[name] = codec.encode(_key_of(value) or value)
    return found


def _with_changes(output: Any, state: Any, before: dict[str, Tree], meter: Meter) -> Any:
    """The output itself if nothing changed. Of a list that only grew, the new items are stored."""
    held, changed, added, rows = _fields(state), {}, {}, {}
    for name, now in _snapshot(state).items():
        old = before.get(name)
        if name in before and now == old:
            continue
        if key := _key_of(held[name]):
            rows[name] = key
        elif old and isinstance(old, list) and type(held[name]) is list and now[: len(old)] == old:
            added[name] = held[name][len(old) :]
        else:
            changed[name] = held[name]
    removed = [name for name in before if name not in held]
    usage = {_USAGE: used} if (used := meter.added()) else {}
    if changed or added or rows or removed or usage or _is_envelope(output):
        return dict(zip(_ENVELOPE, (output, changed, added, rows, removed), strict=True)) | usage
    return output


async def _redo(envelope: dict[str, Any], state: Any, meter: Meter) -> None:
    _, changed, added, rows, removed = (envelope[key] for key in _ENVELOPE)
    for name, value in changed.items():
        _set(state, name, typed(value, type(state), name))
    for name, items in added.items():
        _fields(state)[name].extend(typed(items, type(state), name))
    for name, (label, pk) in rows.items():
        _set(state, name, await apps.get_model(label)._base_manager.filter(pk=pk).afirst())
    for name in removed:
        state.pop(name) if isinstance(state, dict) else delattr(state, name)
    if _USAGE in envelope:
        meter.add(envelope[_USAGE])


def typed(value: Any, owner: Any, name: str) -> Any:
    """As the annotation of that name has it, if there is one that fits."""
    with suppress(NameError, TypeError, ValidationError):
        if adapter := adapter_for(get_type_hints(owner).get(name, Any)):
            return adapter.validate_python(value, strict=False, by_name=True)
    return value


def _key_of(value: Any) -> tuple[str, Any] | None:
    is_row = isinstance(value, Model) and value.pk is not None
    return (value._meta.label, value.pk) if is_row else None


def _is_envelope(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() - {_USAGE} == {*_ENVELOPE}


def _set(state: Any, name: str, value: Any) -> None:
    # In place, as the tool may have done: others may hold it, or its owner be frozen.
    held = _fields(state).get(name)
    if isinstance(held, list) and isinstance(value, list):
        held[:] = value
    elif isinstance(state, dict):
        state[name] = value
    else:
        object.__setattr__(state, name, value)


def _fields(state: Any) -> dict[str, Any]:
    if isinstance(state, list):
        return {"items": state}
    if isinstance(state, dict):
        return {name: value for name, value in state.items() if isinstance(name, str)}
    if is_dataclass(state):  # It may have slots.
        return {field.name: getattr(state, field.name, None) for field in fields(state)}
    return getattr(state, "__dict__", {})
