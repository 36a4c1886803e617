"""From a tree back to the very classes that its notes name, as far as an annotation allows them."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Self

from pydantic import BaseModel, RootModel, TypeAdapter

from durable_agent.codec import classes
from durable_agent.codec.annotations import adapter_for
from durable_agent.codec.trees import Note, Tree, decode, fields_of, in_zone, split

CONTAINERS = (tuple, frozenset, deque, OrderedDict, Counter, defaultdict)
FACTORIES = {
    classes.name_of(one): one
    for one in (*CONTAINERS, list, dict, set, bool, int, float, str, bytes, Decimal, timedelta)
}


class NotKept(Exception):
    """The value would not come back as it left. The message says which part, and what to do."""


def restore(tree: Tree, named: frozenset[type], validate: Callable[[Any], Any] | None) -> Any:
    """The value for an annotation that names these classes and has this validator.

    pydantic lets an instance of a subclass through, and picks the member of a union that an
    instance belongs to. So the validator is given instances, where plain data would leave it to
    guess. A value of any other class is plain data, which the annotation may convert.
    """
    builder = _Builder(named)
    data = decode(tree, builder.build)
    if validate is None:
        return data
    if not builder.has_met_classes:
        return validate(data)
    return _first_that_works(
        lambda: _apply_notes(validate(data), tree),
        lambda: _apply_notes(validate(_plain(tree)), tree),
    )


def restore_loaded(tree: Tree) -> Any:
    """Restore a value that has no annotation, such as an error's attribute.

    It gets the classes whose modules are already imported. If that fails, it is plain data.
    """
    try:
        return decode(tree, _Builder(frozenset(), is_inside_record=True).build)
    except Exception:
        return decode(tree)


def rebuild(kind: type, tree: Tree, note: Note) -> Any:
    """Build an instance of exactly this class. Its validators run, as they do for plain data."""
    builder = _Builder.inside(kind)
    if classes.is_record(kind):
        return _record(kind, tree, note, builder)
    return _other(kind, decode(tree, builder.build), note)


class _Builder:
    def __init__(self, named: frozenset[type], *, is_inside_record: bool = False) -> None:
        self.named, self.is_inside_record = named, is_inside_record
        self.has_met_classes = False
        self._found: dict[str, type | None] = {}

    @classmethod
    def inside(cls, kind: type) -> Self:
        return cls(classes.named_in_fields(kind), is_inside_record=True)

    def build(self, tree: Tree, note: Note) -> Any:
        if "class" not in note:
            self.has_met_classes |= "unset" in note
            return self._unclassed(decode(tree, self.build), note)
        self.has_met_classes = True
        if (kind := self._find(note["class"])) is None:
            return decode(tree, self.build)
        if classes.is_record(kind):
            value = rebuild(kind, tree, note)
        else:
            value = _other(kind, decode(tree, self.build), note)
        if "lost" in note:
            raise NotKept(note["lost"])
        return value

    def _find(self, name: str) -> type | None:
        if name not in self._found:
            kind = classes.among(name, self.named)
            # A model is equal to itself only if even its `Any` fields hold what they held.
            self._found[name] = kind or (classes.loaded(name) if self.is_inside_record else None)
        return self._found[name]

    def _unclassed(self, value: Any, note: Note) -> Any:
        if "lost" in note:
            raise NotKept(note["lost"])
        try:
            return in_zone(value, note) if isinstance(value, datetime | time) else value
        except KeyError:
            raise NotKept(
                f"this process does not know the time zone {note['zone']}. Install tzdata"
            ) from None


def _record(kind: type, tree: Tree, note: Note, builder: _Builder) -> Any:
    adapter = _adapter(kind)

    def validate(data: Any) -> Any:
        if adapter is None:  # A dataclass with a field that pydantic has no schema for.
            return kind(**data)
        return adapter.validate_python(data, strict=False, by_name=True)

    def without_defaults() -> Any:
        """pydantic does not validate defaults, so they need not be valid input."""
        given = {name: item for name, item in tree.items() if name not in note["unset"]}
        return validate(decode(given, builder.build))

    record = _first_that_works(
        lambda: validate(decode(tree, builder.build)),
        without_defaults,
        lambda: _apply_notes(validate(_plain(tree)), tree),  # A validator may take plain data only.
    )
    _set_state(record, note)
    _leave_unset(record, note)
    return record


def _other(kind: Any, data: Any, note: Note) -> Any:
    """Build a value that is not a model or a dataclass.

    A note is stored data, so it must not be able to call any constructor. Only containers, enums
    and what pydantic can validate are built.
    """
    state = note.get("state", {})
    if kind is deque:
        return deque(data, state.get("maxlen"))
    if kind is defaultdict:
        return defaultdict(FACTORIES.get(state.get("default_factory")), data)
    if kind in CONTAINERS:
        return kind(data)
    if issubclass(kind, tuple):
        is_whole = len(data) == len(getattr(kind, "_fields", ()))
        return tuple.__new__(kind, data) if is_whole else data
    if issubclass(kind, Enum):
        return kind(data)
    if kind is bytearray:
        return bytearray(data.encode())
    try:
        return _leaf_adapter(kind).validate_python(data, strict=False)
    except Exception:  # The annotation around it may still know how.
        return data


def _apply_notes(value: Any, tree: Tree) -> Any:
    """Carry the notes over to models that an annotation has made from plain data."""
    inner, note = split(tree)
    fields = fields_of(inner)
    if classes.is_record(kind := classes.of(value)):
        if note.get("class") == classes.name_of(kind):
            _set_state(value, note)
        else:
            _refuse_narrowing(value, fields or {}, note)
        _leave_unset(value, note)
        if isinstance(value, RootModel):
            _apply_notes(value.root, inner)
        elif fields:
            for name in classes.field_names(kind):
                if isinstance(fields.get(name), list | dict):
                    _apply_notes(getattr(value, name, None), fields[name])
        elif isinstance(inner, list):  # A validator has made it from a tuple, as for an Attachment.
            for name, item in zip(classes.field_names(kind), inner, strict=False):
                _refuse_path_as_bytes(getattr(value, name, None), item)
    elif isinstance(value, Mapping) and isinstance(inner, dict):
        items = inner.values() if fields else [item for _, item in inner.get("$dict", ())]
        if fields and value.keys() <= fields.keys():
            items = [fields[key] for key in value]
        for one, item in zip(value.values(), items, strict=False):
            _apply_notes(one, item)
    elif isinstance(value, list | tuple | deque) and isinstance(inner, list):
        for one, item in zip(value, inner, strict=False):
            _apply_notes(one, item)
    elif isinstance(value, bytes):
        _refuse_path_as_bytes(value, tree)
    return value


def _refuse_path_as_bytes(value: Any, tree: Tree) -> None:
    """Refuse a path that was validated as `bytes`: its name would pass for the file's content."""
    name, note = split(tree)
    if isinstance(value, bytes) and isinstance(name, str) and "class" in note:
        stored = classes.loaded(note["class"])
        if stored and issubclass(stored, PurePath) and value == name.encode():
            raise NotKept(
                "a path would arrive as the bytes of its name. Read the file first, as with "
                "path.read_bytes()"
            )


def _refuse_narrowing(value: Any, fields: Mapping[str, Tree], note: Note) -> None:
    """Refuse a value that has lost fields by being validated as its base class.

    A partial refund that arrived without its amount would refund everything.
    """
    if "class" not in note:
        return
    kind, stored = type(value), classes.loaded(note["class"])
    kept = {*classes.field_names(kind), *(getattr(value, "model_extra", None) or ())}
    dropped = [*(name for name in fields if name not in kept), *note.get("state", ())]
    if dropped and (stored is None or issubclass(stored, kind)):
        raise NotKept(
            f"a {note['class']} would arrive as a {kind.__name__}, without {', '.join(dropped)}. "
            "Name its class in the annotation"
        )


def _set_state(record: Any, note: Note) -> None:
    for name, item in note.get("state", {}).items():
        value = decode(item, _Builder.inside(type(record)).build)
        private = getattr(record, "__pydantic_private__", None)
        if private is not None and name.startswith("_"):
            private[name] = value
        else:
            object.__setattr__(record, name, value)


def _leave_unset(record: Any, note: Note) -> None:
    if isinstance(record, BaseModel) and "unset" in note:
        kind, unset = classes.of(record), set(note["unset"])
        if note.get("class") != classes.name_of(kind):  # Another model may require some of them.
            unset -= {name for name, field in kind.model_fields.items() if field.is_required()}
        record.__pydantic_fields_set__.difference_update(unset)


def _first_that_works(first: Callable[[], Any], *others: Callable[[], Any]) -> Any:
    """Return the result of the first function that succeeds, or raise the first one's error."""
    try:
        return first()
    except Exception:
        for other in others:
            try:
                return other()
            except Exception:
                continue
        raise


def _plain(tree: Tree) -> Any:
    return decode(tree, _Builder(frozenset()).build)


@lru_cache(maxsize=1024)
def _adapter(kind: type) -> TypeAdapter[Any] | None:
    return adapter_for(kind)


@lru_cache(maxsize=256)
def _leaf_adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
