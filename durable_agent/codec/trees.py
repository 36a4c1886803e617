"""A *tree* is a value reduced to what JSON holds.

What JSON lacks becomes a one-key object, such as `{"$decimal": "1.50"}`. A user's dict that looks
like one, or whose keys are not all text, becomes `{"$dict": [[key, value], ...]}`. The text is
ASCII, so NUL, lone surrogates and key order survive every database.

What plain data does not say about a value is in a *note*: `{"$noted": [tree, note]}`.

| Key of a note | Holds |
|---|---|
| `class` | The name of the value's class, such as a model, an enum or `tuple`. |
| `unset` | The fields of a model that hold their defaults because nobody set them. |
| `added` | The fields of a subclass that pydantic leaves out when it dumps the model around it. |
| `state` | Attributes that building the value anew would not give back, as trees by name. |
| `zone`, `tzname`, `fold` | A time's zone, the name of its fixed offset, and its `fold`. |
| `lost` | What could not be kept. The value is refused when a task is about to get it. |

Version 0.1.0 wrote no notes. `bare` gives the tree that it wrote, for comparing with its hashes.
"""

import base64
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import islice
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

from durable_agent import conf
from durable_agent.codec.files import with_files
from durable_agent.errors import InvalidValue

Tree: TypeAlias = Any
Note: TypeAlias = Mapping[str, Any]

MAX_DEPTH = 64
NOTED = "$noted"
ZONE_KEYS = ("zone", "tzname", "fold")
_MAX_TRIED = 100  # How many old items each changed item of an edited list is compared with.

LEAVES: dict[str, tuple[type, Callable[[Any], Tree], Callable[[Tree], Any]]] = {
    "$decimal": (Decimal, str, Decimal),
    "$uuid": (UUID, str, UUID),
    "$datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "$date": (date, date.isoformat, date.fromisoformat),
    "$time": (time, time.isoformat, time.fromisoformat),
    "$timedelta": (
        timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda t: timedelta(*t),
    ),
    "$bytes": (bytes, lambda v: base64.b64encode(v).decode(), base64.b64decode),
    "$float": (float, str, float),
}
_BARE_TAGS = frozenset([*LEAVES, "$dict", "$set"])
_TAGS = _BARE_TAGS | {NOTED}

#: What `decode` makes of each set, if not a plain one. See `sets.SetOrder.restore`.
on_set: ContextVar[Callable[[set[Any]], Any] | None] = ContextVar("durable_agent.set", default=None)

written = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_sorted = json.JSONEncoder(separators=(",", ":"), allow_nan=False, sort_keys=True).encode


def decode(tree: Tree, on_note: Callable[[Tree, Note], Any] | None = None) -> Any:
    """Return the tree as plain data: models are dicts and tuples lists. `Types` restores those."""
    if type(tree) is str:
        return tree
    if isinstance(tree, list):
        return [decode(item, on_note) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if len(tree) == 1:
        [(tag, content)] = tree.items()
        if tag == "$dict":
            return {_hashable(decode(key, on_note)): decode(item, on_note) for key, item in content}
        if tag == "$set":
            members = {_hashable(decode(item, on_note)) for item in content}
            return make(members) if (make := on_set.get()) else members
        if tag in LEAVES:
            return LEAVES[tag][2](content)
        if tag == NOTED and split(tree)[1]:
            return (on_note or _as_plain_data)(*content)
    return {key: decode(item, on_note) for key, item in tree.items()}


def check_size(tree: Tree, what: str) -> str:
    text = written(tree)
    if len(text) > conf.max_value_bytes():
        raise too_large(what)
    return text


def canonical(tree: Tree) -> str:
    """The text that is hashed: keys sorted, no spaces, ASCII."""
    return _sorted(tree)


def too_large(what: str) -> InvalidValue:
    return InvalidValue(
        f"{what} is larger than the limit of {conf.max_value_bytes():,} bytes as JSON. "
        "Pass a reference to it, or raise DURABLE_AGENT['MAX_VALUE_BYTES']."
    )


def of_pairs(pairs: list[list[Tree]], tags: Collection[str] = _TAGS) -> Tree:
    """The tree of a mapping, from those of its keys and values."""
    if all(isinstance(key, str) for key, _ in pairs) and not (
        len(pairs) == 1 and pairs[0][0] in tags
    ):
        return dict(pairs)
    return {"$dict": pairs}


def fields_of(tree: Tree) -> dict[str, Tree] | None:
    """The tree itself if it is an object of names and values, and not a tagged one."""
    is_record = isinstance(tree, dict) and not (len(tree) == 1 and next(iter(tree)) in _TAGS)
    return tree if is_record else None


def noted(tree: Tree, note: Note) -> Tree:
    return {NOTED: [tree, note]} if note else tree


def split(tree: Tree) -> tuple[Tree, Note]:
    """A tree without its outermost note, and that note, which is empty if there is none."""
    if type(tree) is dict and len(tree) == 1:
        match tree.get(NOTED):
            case [inner, dict(note)] if note:
                return inner, note
    return tree, {}


def has_notes(text: str) -> bool:
    """A quick test of a tree's JSON text, which spares plain values a walk."""
    return f'"{NOTED}"' in text


def bare(tree: Tree) -> Tree:
    """The tree that version 0.1.0 wrote for the same value."""
    return _rewritten(tree, None)


def bare_text(tree: Tree) -> str:
    text = canonical(tree)
    return canonical(bare(tree)) if has_notes(text) else text


def keeping(tree: Tree, keys: Collection[str] = ()) -> Tree:
    """The same data, with only these keys in its notes."""
    return _rewritten(tree, keys)


def _rewritten(tree: Tree, keys: Collection[str] | None) -> Tree:
    if isinstance(tree, list):
        return [_rewritten(item, keys) for item in tree]
    if not isinstance(tree, dict):
        return tree
    inner, note = split(tree)
    if note:
        if keys is None and "added" in note:
            inner = {name: item for name, item in inner.items() if name not in note["added"]}
        return noted(_rewritten(inner, keys), {k: v for k, v in note.items() if k in (keys or ())})
    if tree.keys() == {"$dict"}:
        return of_pairs(_rewritten(tree["$dict"], keys), _BARE_TAGS if keys is None else _TAGS)
    if tree.keys() == {"$set"}:
        return {"$set": sorted(_rewritten(tree["$set"], keys), key=canonical)}
    return {key: _rewritten(item, keys) for key, item in tree.items()}


def with_notes_of(before: Tree, after: Tree) -> Tree:
    """Give a tree that was edited as plain data the notes that still apply to it.

    Without this, correcting one field of a partial update would set all the others.
    """
    if _plain_text(before) == canonical(after):
        return before
    old, note = split(before)
    if split(after)[1]:
        return after
    if "zone" in note:
        return _in_same_zone(after, note["zone"])
    note = {key: item for key, item in note.items() if key not in ZONE_KEYS}
    if isinstance(old, list) and isinstance(after, list):
        return noted(list(map(with_notes_of, _matching_old_items(old, after), after)), note)
    if fields_of(old) is None or fields_of(after) is None:
        return after
    fields = {name: with_notes_of(old.get(name), item) for name, item in after.items()}
    changed = {name for name in old | fields if name not in old or fields.get(name) != old[name]}
    note["unset"] = [name for name in note.get("unset", ()) if name not in changed]
    note["state"] = {k: v for k, v in note.get("state", {}).items() if k not in changed}
    return noted(fields, {key: item for key, item in note.items() if item})


def _matching_old_items(old: list[Tree], new: list[Tree]) -> list[Tree]:
    """Return for each item of an edited list the old one that it stems from, or None.

    Position does not tell, since an edit may reorder, add and remove. An item that got its
    neighbour's notes could change its class, as from a partial refund to a full one.
    """
    unchanged = defaultdict(list)
    for index, item in reversed(list(enumerate(old))):
        unchanged[_plain_text(item)].append(index)
    found = [same.pop() if (same := unchanged[canonical(item)]) else None for item in new]
    plain, taken = keeping(old, ZONE_KEYS), set(found)
    left = dict.fromkeys(index for index in range(len(old)) if index not in taken)
    for place, item in enumerate(new):
        if found[place] is None and old:
            tried = [*islice(left, _MAX_TRIED), *range(min(len(old), _MAX_TRIED))]
            likeness = {index: _likeness(plain[index], item, index in left) for index in tried}
            if any(likeness[best := max(likeness, key=likeness.__getitem__)][:2]):
                found[place] = best
                left.pop(best, None)
    return [None if index is None else old[index] for index in found]


def _likeness(old: Tree, new: Tree, is_unclaimed: bool) -> tuple[bool, bool, int]:
    """Score an old item as the origin of a new one.

    Having the same fields counts most, so that an added item takes the class of one like it.
    """
    was, now = fields_of(old) or {}, fields_of(new) or {}
    same_values = sum(name in now and now[name] == item for name, item in was.items())
    return was.keys() == now.keys(), is_unclaimed, same_values


def remarks(tree: Tree, path: str = "") -> Iterator[tuple[str, str]]:
    """For a reviewer: by path, what a task will get that the plain data does not show."""
    inner, note = split(tree)
    if "class" in note:
        yield path, f"is of the class {note['class'].rpartition(':')[2]}"
    if "unset" in note:
        yield path, f"leaves unset: {', '.join(note['unset'])}"
    if zone := note.get("zone") or note.get("tzname"):
        yield path, f"is in the time zone {zone}"
    for name, item in note.get("state", {}).items():
        yield path, f"has {name} = {with_files(decode(item))!r}"
    if isinstance(inner, dict) and inner.keys() == {"$dict"}:
        inner = {str(with_files(decode(key))): item for key, item in inner["$dict"]}
    if isinstance(inner, list | dict):
        for key, item in enumerate(inner) if isinstance(inner, list) else inner.items():
            yield from remarks(item, f"{path}.{key}" if path else str(key))


def in_zone(moment: Any, note: Note) -> Any:
    """A datetime or a time as its note describes it. Raises KeyError for an unknown zone."""
    zone = ZoneInfo(note["zone"]) if "zone" in note else moment.tzinfo
    if "tzname" in note:
        zone = timezone(moment.utcoffset(), note["tzname"])
    local = moment.replace(tzinfo=zone, fold=note.get("fold", 0))
    # If the zone's rules have changed since, the instant is what is kept.
    is_moved = isinstance(moment, datetime) and local.utcoffset() != moment.utcoffset()
    return moment.astimezone(zone) if is_moved else local


def _as_plain_data(tree: Tree, note: Note) -> Any:
    value = decode(tree)
    if isinstance(value, datetime | time):
        with suppress(KeyError):  # A page can still show its offset.
            return in_zone(value, note)
    return value


def _in_same_zone(tree: Tree, zone: str) -> Tree:
    """Give an edited time its named zone back, which a form drops, if its offset agrees."""
    if isinstance(moment := decode(tree), datetime) and moment.tzinfo:
        local = moment.astimezone(ZoneInfo(zone))
        if local.utcoffset() == moment.utcoffset():
            return noted(tree, {"zone": zone} | ({"fold": 1} if local.fold else {}))
    return noted(tree, {"zone": zone}) if isinstance(moment, time) and not moment.tzinfo else tree


def _plain_text(tree: Tree) -> str:
    return canonical(keeping(tree, ZONE_KEYS))


def _hashable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return frozenset(value) if isinstance(value, set) else value
