"""From a value to its tree, with a note wherever plain data would not give the same value back.

A model, a dataclass or a value of a rarer class is built again from its tree and compared with
itself. If they differ, the note says so, and `Types` refuses the value when a task is about to get
it. Refusing it here would fail the replay of a step that has already run with it, and would drop
the result of a call that has been paid for.
"""

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo

import pydantic
import pydantic_core
from django.utils import functional
from django.utils.datastructures import MultiValueDict
from django.utils.functional import cached_property

from durable_agent import conf
from durable_agent.codec import classes, trees
from durable_agent.codec.restoring import CONTAINERS, FACTORIES, rebuild
from durable_agent.codec.trees import LEAVES, MAX_DEPTH, Note, Tree, canonical, noted
from durable_agent.errors import InvalidValue

_MAX_INTEGER_BITS = 14_000  # Python refuses to print or parse more than 4,300 digits.
_SECRETS = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)
_SEQUENCES = (list, tuple, deque)
# `to_jsonable_python` knows no pure paths, and in pydantic 2.12 none of the others either.
_WRITTEN_AS_TEXT = (PurePath, Fraction, IPv4Address, IPv4Network, IPv6Address, IPv6Network)
_ABSENT = object()


def encode(value: Any, what: str = "The value", *, checks: bool = True) -> Tree:
    """Return the tree of `value`. `what` names it in errors.

    With `checks=False` it is not tested for coming back equal, which is enough for comparing trees.
    """
    if value is None or (type(value) is int and value.bit_length() < 64):
        return value
    return Encoder(what, checks=checks).walk(value, 0)


class Encoder:
    """Counts bytes as it walks, so that a huge or self-containing value is refused early."""

    keeps_state = False
    has_losses = False  # Whether even as plain data the value would be refused.

    def __init__(self, what: str, *, checks: bool = True) -> None:
        self.what, self.checks = what, checks
        self.room = conf.max_value_bytes()

    def walk(self, value: Any, depth: int) -> Tree:
        kind = type(value)
        self.room -= len(value) + 2 if kind is str or isinstance(value, str | bytes) else 2
        if self.room < 0:
            raise trees.too_large(self.what)
        if kind is str or value is None:  # The commonest types come first, for speed.
            return value
        if kind is dict or kind is list:
            return self.container(value, depth + 1)
        if isinstance(value, Enum):
            return self.instance(value, self.walk(value.value, depth))
        if isinstance(value, bool):
            return value
        if isinstance(value, str):
            return str.__str__(value)  # Drops subclasses, SafeString above all.
        if isinstance(value, int):
            if value.bit_length() > _MAX_INTEGER_BITS:
                raise self.cannot_store(f"an integer of over {_MAX_INTEGER_BITS:,} bits")
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if isinstance(value, Mapping | list | tuple | deque | set | frozenset):
            self.has_losses |= "lost" in (note := _container_note(value))
            return noted(self.container(value, depth + 1), note)
        for tag, (leaf, write, _) in LEAVES.items():
            if isinstance(value, leaf):
                note = _zone_note(value) if leaf in (datetime, time) else {}
                self.has_losses |= "lost" in note
                return noted({tag: write(value)}, note)
        if isinstance(value, functional.Promise):
            return self.walk(str(value), depth)  # In the language that is active now.
        if isinstance(value, _SECRETS):
            raise self.cannot_store("a secret")
        if classes.is_record(kind):
            return self.checked_record(value, depth)
        if kind.__name__ == "ValidatorIterator":  # What `Iterable[...]` validates to.
            return self.walk(list(value), depth)
        return self.instance(value, self.walk(self.simplify(value), depth))

    def container(self, value: Any, depth: int) -> Tree:
        self.check_depth(depth)
        if type(value) is not dict and not isinstance(value, Mapping):
            items = [self.walk(item, depth) for item in value]
            if isinstance(value, set | frozenset):
                return self.readable({"$set": sorted(items, key=canonical)})
            return items
        pairs = [[self.walk(key, depth), self.walk(item, depth)] for key, item in value.items()]
        tree = trees.of_pairs(pairs)
        if "$dict" in tree:
            self.readable({"$set": [key for key, _ in pairs]})
        return tree

    def readable(self, members: Tree) -> Tree:
        """Refuse set members or dict keys that could not be decoded.

        As plain data a model is a dict, which is not hashable.
        """
        try:
            trees.decode(members)
        except TypeError:
            raise self.cannot_store("a model or a dataclass in a set or as a key") from None
        return members

    def checked_record(self, value: Any, depth: int) -> Tree:
        """Encode an outermost model or dataclass, and check that it comes back equal.

        That check covers all that it holds, so nested ones are not checked again. If it differs, it
        is encoded once more with its `state`, and whatever still differs is noted as lost.
        """
        data, room = self.dump(value), self.room
        if not self.checks:
            return self.record(value, data, depth)
        self.checks = False
        try:
            tree = self.record(value, data, depth)
            if _loss(value, tree):
                self.room, self.keeps_state = room, True
                tree = _with_loss(value, self.record(value, data, depth))
        finally:
            self.checks, self.keeps_state = True, False
        return tree

    def record(self, value: Any, data: Any, depth: int) -> Tree:
        """Encode a model or a dataclass from its dump, which a serializer may have shaped."""
        kind = classes.of(value)
        note: dict[str, Any] = {"class": classes.name_of(kind)}
        if isinstance(value, pydantic.RootModel):
            tree = self.dumped(data, value.root, depth)
        elif isinstance(data, dict) and all(type(name) is str for name in data):
            if not data.keys() >= {*classes.field_names(kind)}:
                added = {k: v for k, v in self.own_fields(value).items() if k not in data}
                data, note["added"] = data | added, list(added)
            self.check_depth(depth + 1)
            held = _attributes(value)
            tree = trees.of_pairs(
                [[k, self.dumped(item, held.get(k, item), depth + 1)] for k, item in data.items()]
            )
        else:
            tree = self.walk(data, depth)
        if isinstance(value, pydantic.BaseModel):
            note["unset"] = _unset(value)
        if self.keeps_state:
            note["state"] = self.state(value, tree, note, depth)
        return noted(tree, {key: item for key, item in note.items() if item})

    def dumped(self, data: Any, original: Any, depth: int) -> Tree:
        """The tree of dumped data, with notes on the models that its dicts once were."""
        if data is original:
            return self.walk(data, depth)
        if classes.is_record(type(original)):
            return self.record(original, data, depth)
        if isinstance(original, Fraction) and data == str(original):  # It is dumped as text.
            return self.walk(original, depth)
        if _both(data, original, Mapping):
            self.check_depth(depth + 1)
            both = zip(data.items(), original.values(), strict=True)
            tree = trees.of_pairs(
                [[self.walk(k, depth + 1), self.dumped(v, was, depth + 1)] for (k, v), was in both]
            )
        elif _both(data, original, _SEQUENCES):
            self.check_depth(depth + 1)
            tree = [self.dumped(*pair, depth + 1) for pair in zip(data, original, strict=True)]
        else:
            return self.walk(data, depth)
        return noted(tree, _container_note(original))

    def state(self, value: Any, tree: Tree, note: Note, depth: int) -> dict[str, Tree]:
        """Return, as trees by name, the attributes that rebuilding the value would not give back.

        An attribute that was input is kept only if the rebuilt one at least compares equal, as a
        time does whose serializer drops its zone. Otherwise this would store what a serializer is
        there to hide.
        """
        try:
            made = _attributes(rebuild(classes.of(value), tree, note))
        except Exception:
            return {}
        if isinstance(value, pydantic.BaseModel):
            given = value.model_fields_set
        else:
            given = {field.name for field in dataclasses.fields(value) if field.init}
        state = {}
        for name, item in _attributes(value).items():
            again = made.get(name, _ABSENT)
            if _difference(item, again, name) and (name not in given or _are_equal(item, again)):
                with suppress(InvalidValue):  # It is then reported as lost.
                    state[name] = self.walk(item, depth + 1)
        return state

    def instance(self, value: Any, tree: Tree) -> Tree:
        """Note the class on the tree of an enum's member, a path, an IP address or the like."""
        tree = noted(tree, {"class": classes.name_of(type(value))})
        return _with_loss(value, tree) if self.checks else tree

    def own_fields(self, value: Any) -> dict[str, Any]:
        fields = self.dump(value)
        return fields if isinstance(fields, dict) else {}

    def dump(self, value: Any) -> Any:
        if not isinstance(value, pydantic.BaseModel):
            return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        try:
            fields = value.model_dump(round_trip=True, by_alias=False)
        except (ValueError, TypeError) as error:
            raise self.cannot_store(f"a {type(value).__name__}") from error
        if lost := next(_excluded_fields(value), None):
            raise self.cannot_store(f"a value in the excluded field {lost}")
        return fields

    def simplify(self, value: Any) -> Any:
        if hasattr(value, "__next__"):  # It may never end.
            raise self.cannot_store("an iterator")
        if isinstance(value, _WRITTEN_AS_TEXT):
            return str(value)
        if isinstance(value, ZoneInfo) and value.key:
            return value.key
        try:
            return pydantic_core.to_jsonable_python(value)
        except ValueError as error:
            raise self.cannot_store(f"a {type(value).__name__}") from error

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InvalidValue(
                f"{self.what} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
            )

    def cannot_store(self, found: str) -> InvalidValue:
        return InvalidValue(
            f"{self.what} holds {found}, which cannot be stored. Use plain data, "
            "a dataclass or a pydantic model, and pass rows and secrets by reference."
        )


def _both(data: Any, original: Any, kind: Any) -> bool:
    return isinstance(data, kind) and isinstance(original, kind) and len(data) == len(original)


def _container_note(value: Any) -> Note:
    kind = classes.of(value)
    if isinstance(value, MultiValueDict) and any(len(items) > 1 for _, items in value.lists()):
        return {"lost": f"a {kind.__name__} has several values for a key. Pass dict(it.lists())"}
    if kind not in CONTAINERS and not hasattr(kind, "_fields"):
        return {}
    note: dict[str, Any] = {"class": classes.name_of(kind)}
    if kind is deque and value.maxlen is not None:
        note["state"] = {"maxlen": value.maxlen}
    elif kind is defaultdict and value.default_factory in FACTORIES.values():
        note["state"] = {"default_factory": classes.name_of(value.default_factory)}
    elif kind is defaultdict and value.default_factory:
        note["lost"] = "its default_factory cannot be stored. Use one such as list, or a plain dict"
    return note


def _zone_note(moment: Any) -> Note:
    note: dict[str, Any] = {"fold": 1} if moment.fold else {}
    if (zone := moment.tzinfo) is None:
        return note
    if isinstance(zone, timezone):
        is_named = zone.tzname(None) != timezone(zone.utcoffset(None)).tzname(None)
        return note | {"tzname": zone.tzname(None)} if is_named else note
    # These are where zoneinfo, pytz and dateutil keep a zone's name.
    _, _, file = str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")
    if key := getattr(zone, "key", None) or getattr(zone, "zone", None) or file:
        with suppress(KeyError, ValueError, TypeError, OSError):
            return note | {"zone": ZoneInfo(key).key}
    with suppress(Exception):
        if zone.utcoffset(None) is not None:  # A fixed offset, which the text holds.
            return note
    return {"lost": f"its time zone, a {type(zone).__name__}, has no name. Use a ZoneInfo"}


def _with_loss(value: Any, tree: Tree) -> Tree:
    """Return the tree, with a `lost` note if the value would not come back from it equal."""
    inner, note = trees.split(tree)
    if not (path := _loss(value, tree)):
        return tree
    advice = "Keep it in a field that its serializer and validators leave unchanged"
    return noted(inner, {**note, "lost": f"{path} would not come back as it is. {advice}"})


def _loss(value: Any, tree: Tree) -> str | None:
    """Rebuild the value from its tree, and return the path of the first difference, if any."""
    try:
        again = rebuild(classes.of(value), *trees.split(tree))
    # Its own class refuses the value. That is reported when a task asks for that class.
    except Exception:
        return None
    return _difference(value, again, type(value).__name__)


def _difference(old: Any, new: Any, path: str) -> str | None:
    """The path of the first part of `old` that `new` does not have as it was."""
    if old is new:
        return None
    if (kind := classes.of(old)) is not classes.of(new):
        if kind.__module__ == "builtins" and new is not _ABSENT:
            return None  # Plain data that the field's annotation converts, as for an argument.
        if classes.is_record(kind):
            return path
    elif classes.is_record(kind):
        if isinstance(old, pydantic.BaseModel) and _unset(old) != _unset(new):
            return f"{path}.model_fields_set"
        old, new = _attributes(old), _attributes(new)
        parts = ((old[name], new.get(name, _ABSENT), f"{path}.{name}") for name in old)
        return next(filter(None, (_difference(*part) for part in parts)), None)
    if _both(old, new, defaultdict) and old.default_factory is not new.default_factory:
        return f"{path}.default_factory"
    if _both(old, new, Mapping):
        old, new = list(old.items()), list(new.items())
    if _both(old, new, _SEQUENCES):
        pairs = zip(old, new, strict=True)
        return next(filter(None, (_difference(*pair, path) for pair in pairs)), None)
    if isinstance(old, datetime | time) and isinstance(new, datetime | time):
        old, new = (old.isoformat(), _zone_note(old)), (new.isoformat(), _zone_note(new))
    elif isinstance(old, float | Decimal) and repr(old) == repr(new):  # NaN equals nothing.
        return None
    return None if _are_equal(old, new) else path


def _are_equal(old: Any, new: Any) -> bool:
    with suppress(Exception):
        return bool(old == new)
    return False


def _unset(model: pydantic.BaseModel) -> list[str]:
    """Return the unset fields. That includes extra ones, which the model SDKs may leave unset."""
    names = (*type(model).model_fields, *(model.__pydantic_extra__ or ()))
    return [name for name in names if name not in model.model_fields_set]


def _attributes(record: Any) -> dict[str, Any]:
    """All that an instance holds, but for what it has cached."""
    kind = type(record)
    fields = {n: getattr(record, n) for n in classes.field_names(kind) if hasattr(record, n)}
    if isinstance(record, pydantic.BaseModel):
        return fields | (record.__pydantic_extra__ or {}) | (record.__pydantic_private__ or {})
    caches = (cached_property, functional.cached_property)
    return fields | {
        name: item
        for name, item in getattr(record, "__dict__", {}).items()
        if not name.startswith("__") and not isinstance(getattr(kind, name, None), caches)
    }


def _excluded_fields(value: Any) -> Iterator[str]:
    """Fields with `exclude=True` that are set, and so would come back as their defaults."""
    if isinstance(value, pydantic.BaseModel):
        for name, field in type(value).model_fields.items():
            item = getattr(value, name, None)
            if field.exclude and item != field.get_default() and name in value.model_fields_set:
                yield f"{type(value).__name__}.{name}"
            elif not field.exclude:
                yield from _excluded_fields(item)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _excluded_fields(item)
