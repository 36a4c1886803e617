"""Sets that give their members in the same order in every process, for a workflow's function.

Python orders a set by hashes, and those of text and dates differ from process to process. A replay
that loops over one would call its steps in another order. These subclasses equal the plain sets
that they stand for, and are stored as those.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from durable_agent.codec import classes, trees
from durable_agent.codec.encoding import encode
from durable_agent.errors import InvalidValue

# These types have the same hashes in every process, so sets of them need no ordering.
_HASHED_ALIKE = (int, float, bool, Decimal, UUID)

_DERIVING = (
    *("__and__", "__or__", "__sub__", "__xor__", "__rand__", "__ror__", "__rsub__", "__rxor__"),
    *("copy", "difference", "intersection", "symmetric_difference", "union"),
)
_CHANGING = (
    *("__iand__", "__ior__", "__isub__", "__ixor__", "add", "clear", "discard", "remove"),
    *("difference_update", "intersection_update", "symmetric_difference_update", "update"),
)


def text_of(member: Any) -> str:
    """The member as JSON, by which it is sorted."""
    try:
        return trees.bare_text(encode(member, checks=False))
    except InvalidValue:  # The function has added something that no step could have returned.
        return repr(member)


class SetOrder:
    """The order of all the sets in one pass of a workflow. This one sorts them."""

    def arrange(self, members: list[Any]) -> list[Any]:
        """Return a set's members, which are given in hash order, in the order to iterate in.

        A set calls this when it is first iterated, and again after each change.
        """
        is_text = all(type(member) is str for member in members)
        return sorted(members, key=None if is_text else text_of)

    def restore(self, load: Callable[[], Any]) -> Any:
        """Load a value, with every set in it following this order.

        They follow it while they are validated too, since an annotation may make a list of one.
        """
        token = trees.on_set.set(self.of)
        try:
            value = load()
        finally:
            trees.on_set.reset(token)
        return self._within(value, set())

    def of(self, plain: Any) -> Any:
        """A set that equals `plain`, and follows this order."""
        if plain and all(type(member) in _HASHED_ALIKE for member in plain):
            return plain
        ordered = (_Set if isinstance(plain, set) else _FrozenSet)(plain)
        ordered._order, ordered._plain = self, plain
        return ordered

    def _within(self, value: Any, seen: set[int]) -> Any:
        """The value with its sets replaced: in place, wherever it can be changed."""
        kind = type(value)
        if kind is str or value is None or id(value) in seen:
            return value
        if isinstance(value, tuple | set | frozenset):
            return self._rebuilt(value, seen)
        if isinstance(value, list | deque):
            seen.add(id(value))
            for index, item in enumerate(list(value)):
                if (ordered := self._within(item, seen)) is not item:
                    value[index] = ordered
        elif isinstance(value, dict):
            seen.add(id(value))
            pairs = [(self._within(k, seen), self._within(v, seen)) for k, v in value.items()]
            both = zip(pairs, value.items(), strict=True)
            if any(new[0] is not old[0] or new[1] is not old[1] for new, old in both):
                value.clear()
                value.update(dict(pairs))
        elif isinstance(value, BaseModel):
            for fields in (vars(value), value.__pydantic_extra__, value.__pydantic_private__):
                self._within(fields, seen)
        elif isinstance(value, Exception):
            seen.add(id(value))
            if (args := self._within(value.args, seen)) is not value.args:
                value.args = args
            self._within(vars(value), seen)
        elif classes.is_record(kind):
            seen.add(id(value))
            for field in dataclasses.fields(value):
                item = getattr(value, field.name, None)
                if (ordered := self._within(item, seen)) is not item:
                    object.__setattr__(value, field.name, ordered)
        return value

    def _rebuilt(self, value: Any, seen: set[int]) -> Any:
        plain = _plain(value)
        items = [self._within(item, seen) for item in plain]
        is_changed = any(new is not old for new, old in zip(items, plain, strict=True))
        if isinstance(value, tuple):
            return tuple.__new__(type(value), items) if is_changed else value
        if type(plain) not in (set, frozenset):
            return value
        return self.of(type(plain)(items) if is_changed else plain)


class _Ordered:
    __durable_class__: Any  # The class that it stands for. See `classes.of`.
    _order = SetOrder()
    # The set that it was made from, until it is changed. A run that version 0.1.0 began followed
    # the order of that one, which a copy need not have.
    _plain: Any = None
    _members: list[Any] | None = None

    def _arranged(self) -> list[Any]:
        if self._members is None:
            self._members = self._order.arrange(list(_plain(self)))
        return self._members

    def __iter__(self) -> Iterator[Any]:
        return iter(self._arranged())

    def __repr__(self) -> str:
        if not self:
            return repr(self.__durable_class__())
        listed = "{" + ", ".join(map(repr, self)) + "}"
        return listed if isinstance(self, set) else f"frozenset({listed})"

    def __copy__(self) -> Any:
        return self._order.of(_plain(self).copy())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._order.of(deepcopy(_plain(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__durable_class__, (list(self),)


class _FrozenSet(_Ordered, frozenset[Any]):
    __durable_class__ = frozenset


class _Set(_Ordered, set[Any]):
    __durable_class__ = set

    def pop(self) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        set.remove(self, member := self._arranged().pop(0))
        self._plain = None
        return member


def _plain(value: Any) -> Any:
    if not isinstance(value, _Ordered):
        return value
    return value.__durable_class__(value) if value._plain is None else value._plain


def _deriving(name: str) -> Callable[..., Any]:
    def derive(self: _Ordered, *others: Any) -> Any:
        derived = getattr(_plain(self), name)(*map(_plain, others))
        return derived if derived is NotImplemented else self._order.of(derived)

    return derive


def _changing(name: str) -> Callable[..., Any]:
    def change(self: _Set, *others: Any) -> Any:
        try:
            return getattr(set, name)(self, *others)
        finally:
            self._plain = self._members = None

    return change


for _name in _DERIVING:
    setattr(_Ordered, _name, _deriving(_name))
for _name in _CHANGING:
    setattr(_Set, _name, _changing(_name))
