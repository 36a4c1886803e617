"""The hashes that stand in for content in the ledger and in receipts."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence

from durable_agent.codec import ZONE_KEYS, Tree, bare, canonical, has_notes, keeping, opened
from durable_agent.codec.trees import noted

#: Among a model call's input hashes, the key of that which covers only its conversation.
CONVERSATION = "+conversation"

_CONVERSATION = re.compile(rf'"{re.escape(CONVERSATION)}":"([0-9a-f]+)",?')
_SECOND_PART = re.compile(rf"\+[0-9a-f]{{16}}\b|{_CONVERSATION.pattern}")


def sha256(data: str | bytes) -> str:
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()


def salted(salt: str, tree: Tree) -> str:
    """Hash the tree with its operation's salt, so that nobody can test guesses at its content."""
    return sha256(opened(salt) + canonical(tree))


def payload_hash(salt: str, payload: Mapping[str, Tree], volatile: Collection[str]) -> str:
    return salted(salt, {name: tree for name, tree in payload.items() if name not in volatile})


def approval_digest(salt: str, task: str, payload: Tree, preview: Tree) -> str:
    return salted(salt, {"task": task, "arguments": payload, "preview": preview})


def input_hashes(
    args: Sequence[Tree], kwargs: Mapping[str, Tree], conversation: str | None = None
) -> str:
    """One hash for each argument, by position or keyword, so that a replay can name a change."""
    named = [*enumerate(args), *((canonical(key)[1:-1], kwargs[key]) for key in sorted(kwargs))]
    entries = [f'"{CONVERSATION}":"{conversation}"'] if conversation else []
    return "{" + ",".join(entries + [f'"{key}":"{input_hash(tree)}"' for key, tree in named]) + "}"


def conversation_hash(tree: Tree) -> str:
    return sha256(canonical(tree))[:32]


def conversation_of(hashes: str) -> str | None:
    found = _CONVERSATION.search(hashes)
    return found[1] if found else None


def input_hash(tree: Tree, length: int = 32) -> str:
    """The hash of the bare tree and, after a plus, one that covers set fields and zones too.

    Neither covers the names of classes, so a deploy may move a model while runs are in flight.
    """
    plain = state = sha256(text := canonical(tree))
    if has_notes(text):
        plain = sha256(canonical(bare(tree)))
        state = sha256(canonical(keeping(tree, (*ZONE_KEYS, "unset", "second_part"))))
    return f"{plain[:length]}+{state[:16]}"


def is_same_input(stored: str | None, now: str | None) -> bool:
    """Compare input hashes. One that version 0.1.0 stored has no second part."""
    return stored == now or (now is not None and stored == without_notes(now))


def without_notes(hashes: str) -> str:
    """Return input hashes as version 0.1.0 stored them.

    Text that is in that form already comes back as the same object, so a `Locked` stays one.
    """
    return _SECOND_PART.sub("", hashes) if _SECOND_PART.search(hashes) else hashes


def as_tree(hashed: str) -> Tree:
    """Return an input hash as a tree, to be hashed as part of another input.

    Its second part goes into a note, so that only the second part of the outer hash covers it.
    """
    first, _, second = hashed.partition("+")
    return noted(first, {"second_part": second})
