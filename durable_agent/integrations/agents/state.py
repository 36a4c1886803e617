"""What a tool did to the run's `deps` or `context`, and to its usage, for a replay to do again.

Calls that overlap share that state, as they would without a workflow. So each change is stored
once, with one of the calls that were running, and is numbered for a replay to keep the order.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Protocol, TypeAlias, get_type_hints
from weakref import WeakKeyDictionary

from django.apps import apps
from django.db.models import Model
from pydantic import ValidationError

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.codec.annotations import adapter_for
from durable_agent.errors import InvalidValue
from durable_agent.steps import context

# A tool that changed something has its output stored in an envelope with these keys.
_OUTPUT, _CHANGES = "tool_output", "context_changes"
_USAGE = "usage_added"  # Only if there is any.
# The parts of a change. Version 0.1.0 stored a single change, in the envelope itself.
_PARTS = ("context_set", "context_added", "context_rows", "context_removed")
_ON_ERROR = "durable_agent_changes"  # The attribute in which an error's envelope is stored with it.

Change: TypeAlias = dict[str, Any]


class Meter(Protocol):
    """A framework's count of what the agent has used. The tool is given a copy of its own."""

    def added(self) -> Any:
        """What the tool added to its copy, as plain data. None if it added nothing."""

    def add(self, added: Any) -> None:
        """Add that to the agent's count."""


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
    log = _logs.setdefault(context.flow(), _Log())
    changes: list[Change] = []
    has_run = False

    async def body() -> Any:
        nonlocal has_run
        has_run = True
        try:
            with log.watching(state, changes):
                output = await tool()
        except Exception as error:
            if envelope := _wrapped(None, changes, meter):
                vars(error)[_ON_ERROR] = envelope
            raise
        return _wrapped(output, changes, meter)

    async def catch_up(envelope: dict[str, Any]) -> None:
        if not has_run:
            for change in envelope.get(_CHANGES, [envelope]):
                await log.redo(change, state)
        if _USAGE in envelope:
            meter.add(envelope[_USAGE])

    try:
        stored = await take_step(body)
    except Exception as error:
        if envelope := vars(error).pop(_ON_ERROR, None):
            await catch_up(envelope)
        await log.until_unwatched(state)
        raise
    if _is_envelope(stored):
        await catch_up(stored)
        stored = stored[_OUTPUT]
    await log.until_unwatched(state)
    return stored


def note_changes() -> None:
    """For the thread of a plain `def` tool, as it returns. Another call might end before it."""
    if note := _note.get():
        note()


@dataclass
class _Watch:
    """One state, for as long as any of the tools that share it is running."""

    state: Any
    seen: dict[str, Tree]  # Its fields, as far as their changes have been noted.
    calls: list[list[Change]] = field(default_factory=list)
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


class _Log:
    """The changes of one pass, whether tools make them now or a replay makes them again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: dict[int, _Watch] = {}
        self._last = 0
        # The number of the change that last set each field, and of those that added to each list.
        self._set_by: dict[tuple[int, str], int] = {}
        self._added_by: dict[int, list[int]] = defaultdict(list)  # One number for each item.

    @contextmanager
    def watching(self, state: Any, changes: list[Change]) -> Iterator[None]:
        """Around a tool's body. `changes` gets those that are to be stored with it."""
        with self._lock:
            self._note_all()
            watch = self._watches.get(id(state)) or _Watch(state, _snapshot(state))
            self._watches[id(state)] = watch
            watch.calls.append(changes)

        def note() -> None:
            with self._lock:
                self._note(watch, changes)

        token = _note.set(note)
        try:
            yield
        finally:
            _note.reset(token)
            with self._lock:
                watch.calls[:] = [one for one in watch.calls if one is not changes]
                if not watch.calls:
                    del self._watches[id(state)]
                    watch.has_ended.set()
            note()

    async def until_unwatched(self, state: Any) -> None:
        """Keep the agent's hooks from running beside a tool that shares their state.

        What they changed would be stored as that tool's work, and a replay would do it twice.
        """
        if (watch := self._watches.get(id(state))) and watch.seen:
            await watch.has_ended.wait()

    async def redo(self, change: Change, state: Any) -> None:
        """Make a stored change again. Steps may be stored in another order than their changes."""
        changed, added, rows, removed = (change[part] for part in _PARTS)
        values = {name: typed(value, type(state), name) for name, value in changed.items()}
        for name, (label, pk) in rows.items():
            values[name] = await apps.get_model(label)._base_manager.filter(pk=pk).afirst()
        with self._lock:
            self._note_all()
            number = change.get("number", self._last + 1)
            self._last = max(self._last, number)
            for name in (*values, *added, *removed):
                if self._set_by.get((id(state), name), 0) > number:
                    continue
                if name in added:
                    self._add(state, name, typed(added[name], type(state), name), number)
                else:
                    self._replace(state, name, values, number)
            for watch in self._watches.values():
                watch.seen = _snapshot(watch.state)

    def _add(self, state: Any, name: str, items: list[Any], number: int) -> None:
        if not isinstance(_fields(state).get(name), list):  # The call that makes it is yet to come.
            _set(state, name, [])
        held = _fields(state)[name]
        place = len(held) - self._added_after(held, number)
        held[place:place] = items
        self._added_by[id(held)] += [number] * len(items)

    def _replace(self, state: Any, name: str, values: dict[str, Any], number: int) -> None:
        """A field that is not among `values` is removed."""
        self._set_by[id(state), name] = number
        held = _fields(state).get(name)
        if name not in values:
            with suppress(AttributeError, KeyError):
                state.pop(name) if isinstance(state, dict) else delattr(state, name)
        elif isinstance(held, list) and isinstance(values[name], list):
            # In place, as the tool may have done: others may hold it.
            held[: len(held) - self._added_after(held, number)] = values[name]
        else:
            _set(state, name, values[name])

    def _added_after(self, held: list[Any], number: int) -> int:
        return min(len(held), sum(one > number for one in self._added_by[id(held)]))

    def _note_all(self) -> None:
        """What running calls have changed so far is most likely the work of the latest."""
        for watch in self._watches.values():
            self._note(watch, watch.calls[-1])

    def _note(self, watch: _Watch, changes: list[Change]) -> None:
        """Of a list that only grew, the new items are stored."""
        state, before = watch.state, watch.seen
        watch.seen = _snapshot(state)
        held, number = _fields(state), self._last + 1
        changed, added, rows = {}, {}, {}
        for name, now in watch.seen.items():
            old, value = before.get(name), held.get(name, [])
            if name in before and now == old:
                continue
            is_list = type(value) is list and isinstance(now, list)
            if key := _key_of(value):
                rows[name] = key
            elif is_list and isinstance(old, list) and now[: len(old)] == old:
                added[name] = _steadily(deepcopy, value[len(old) : len(now)])
                self._added_by[id(value)] += [number] * len(added[name])
            else:
                changed[name] = _steadily(deepcopy, value[: len(now)] if is_list else value)
            if is_list:
                self._mark_as_seen(value, now)
        removed = [name for name in before if name not in held]
        for name in (*changed, *rows, *removed):
            self._set_by[id(state), name] = number
        if changed or added or rows or removed:
            self._last = number
            parts = dict(zip(_PARTS, (changed, added, rows, removed), strict=True))
            changes.append({"number": number, **parts})

    def _mark_as_seen(self, items: list[Any], now: Tree) -> None:
        """Agents with states of their own may still share a list."""
        for watch in self._watches.values():
            shared = [name for name, value in _fields(watch.state).items() if value is items]
            watch.seen = watch.seen | dict.fromkeys(shared, now)


_logs: WeakKeyDictionary[Any, _Log] = WeakKeyDictionary()  # By the pass of a workflow.
_note: ContextVar[Callable[[], None] | None] = ContextVar("durable_agent.agents.note", default=None)


def _wrapped(output: Any, changes: list[Change], meter: Meter) -> Any:
    """The output itself if nothing changed."""
    usage = {_USAGE: used} if (used := meter.added()) else {}
    if changes or usage or _is_envelope(output):
        return {_OUTPUT: output, _CHANGES: changes} | usage
    return output


def _snapshot(state: Any) -> dict[str, Tree]:
    """The fields that are data or saved rows. Clients and secrets are neither."""
    found = {}
    for name, value in _fields(state).items():
        with suppress(InvalidValue):
            found[name] = _steadily(codec.encode, _key_of(value) or value)
    return found


def _steadily(read: Callable[[Any], Any], value: Any) -> Any:
    """A tool on another thread may change the size of a dict or a set while it is read."""
    for _ in range(100):
        with suppress(RuntimeError):
            return read(value)
    return read(value)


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
    keys = value.keys() - {_USAGE} if isinstance(value, dict) else None
    return keys in ({_OUTPUT, _CHANGES}, {_OUTPUT, *_PARTS})


def _set(state: Any, name: str, value: Any) -> None:
    if isinstance(state, dict):
        state[name] = value
    else:
        object.__setattr__(state, name, value)  # It may be frozen.


def _fields(state: Any) -> dict[str, Any]:
    if isinstance(state, list):
        return {"items": state}
    if isinstance(state, dict):
        return {name: value for name, value in state.copy().items() if isinstance(name, str)}
    if is_dataclass(state):  # It may have slots.
        return {field.name: getattr(state, field.name, None) for field in fields(state)}
    return dict(getattr(state, "__dict__", {}))
