"""What a column holds: JSON text, a reference into `STORAGE`, sealed text, or the mark of erasure.

`dumps` and `loads` go between a tree and a column's text as the code sees it. `write` and `read`
go between that text and the database, and the models' fields call them.
"""

import json
from typing import Self
from uuid import UUID

from durable_agent import conf
from durable_agent.codec import cipher, storage
from durable_agent.codec.trees import Tree, check_size
from durable_agent.errors import Unreadable

ERASED = "@erased"
NOT_JSON = "@"  # A column that begins with this is not plain JSON, so SQL cannot search or cut it.
NEVER_SEALED = ("null", ERASED)  # Queries compare columns with these, so they stay in the clear.


class Locked(str):
    """Sealed text that this process cannot open. It reads as the reason, and is saved unchanged."""

    stored: str

    @classmethod
    def of(cls, stored: str, error: Unreadable) -> Self:
        locked = cls(error)
        locked.stored = stored
        return locked


def dumps(tree: Tree, what: str = "The value", *, run: UUID | None = None) -> str:
    """Return the tree's JSON text or, for a large value of a run, a reference into `STORAGE`."""
    return place(check_size(tree, what), run)


def place(text: str, run: UUID | None) -> str:
    if len(text) > storage.ABOVE_BYTES and run and (alias := conf.STORAGE()):
        return storage.put(text, alias, run)
    return text


def loads(text: str) -> Tree:
    return json.loads(json_of(text))


def json_of(text: str) -> str:
    if not opened(text).startswith(NOT_JSON):
        return text
    if text == ERASED:
        raise Unreadable("This value was erased.")
    return storage.get(text).decode() if text.startswith(storage.PREFIX) else cipher.unseal(text)


def opened(text: str) -> str:
    """Return the text, or raise `Unreadable` if it is `Locked`.

    Use it before hashing or comparing, where the error message of a `Locked` would pass for the
    value.
    """
    if isinstance(text, Locked):
        raise Unreadable(str(text))
    return text


def write(text: str, *, is_json: bool) -> str:
    if isinstance(text, Locked):
        return text.stored
    if is_json and text.startswith(storage.PREFIX):
        return storage.resealed(text)
    return text if not text or (is_json and text in NEVER_SEALED) else cipher.seal(text)


def read(stored: str) -> str:
    """Decrypt a column's text, or return a `Locked` if that fails.

    It never raises, so that a row can be listed, held and cancelled without its key.
    """
    try:
        return cipher.unseal(stored)
    except Unreadable as error:
        return Locked.of(stored, error)
