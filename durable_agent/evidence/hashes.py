"""The hashes that stand in for content in the ledger and in receipts."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence

from durable_agent.codec import ZONE_KEYS, Tree, bare, canonical, has_notes, keeping, opened

_SECOND_PART = re.compile(r"\+[0-9a-f]{16}\b")


def sha256(data: str | bytes) -> str:
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()


def salted(salt: str, tree: Tree) -> str:
    """With a salt for each operation, a guess at an address cannot be checked against the hash."""
    return sha256(opened(salt) + canonical(tree))


def payload_hash(salt: str, payload: Mapping[str, Tree], volatile: Collection[str]) -> str:
    return salted(salt, {name: tree for name, tree in payload.items() if name not in volatile})


def approval_digest(salt: str, task: str, payload: Tree, preview: Tree) -> str:
    return salted(salt, {"task": task, "arguments": payload, "preview": preview})


def input_hashes(args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> str:
    """One hash for each argument, by position or keyword, so that a replay can name a change."""
    named = [*enumerate(args), *((canonical(key)[1:-1], kwargs[key]) for key in sorted(kwargs))]
    return "{" + ",".join(f'"{key}":"{_input_hash(tree)}"' for key, tree in named) + "}"


def is_same_input(stored: str | None, now: str | None) -> bool:
    """Compare one argument's hashes. A step that version 0.1.0 stored has no second part."""
    return stored == now or (now is not None and stored == without_notes(now))


def without_notes(hashes: str) -> str:
    """Text that has no second part comes back as the same object, which may be `Locked`."""
    return _SECOND_PART.sub("", hashes) if _SECOND_PART.search(hashes) else hashes


def _input_hash(tree: Tree) -> str:
    """The hash of the bare tree and, after a plus, one that covers set fields and zones too.

    Neither covers the names of classes, so a deploy may move a model while runs are in flight.
    """
    if not has_notes(text := canonical(tree)):
        return sha256(text)[:32]
    state = canonical(keeping(tree, (*ZONE_KEYS, "unset")))
    return f"{sha256(canonical(bare(tree)))[:32]}+{sha256(state)[:16]}"
