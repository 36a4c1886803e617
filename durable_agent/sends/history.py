"""Storing a paid call's payload as references into earlier payloads of its run.

Each call to a model repeats the whole conversation, which this way is stored only once. Only paid
calls take part: nobody can edit their payloads, and those of a run are erased together.
"""

from contextlib import suppress
from functools import partial

from durable_agent.codec import columns, deltas, trees
from durable_agent.codec.deltas import Fragment
from durable_agent.errors import Unreadable
from durable_agent.models import Payload
from durable_agent.models.payloads import parts_by_position
from durable_agent.store.leases import Lease

SMALL = 1_000  # A shorter payload is stored as it is, and nothing is copied from it.


def write(lease: Lease, payload: Payload, position: int, text: str) -> None:
    """Give an unsaved payload its arguments. Later ones copy from it only after `remember`."""
    payload.position = position
    parts = deltas.split(text, [one for one in _fragments(lease) if one.position < position])
    if len(stored := trees.written(parts)) >= len(text):
        stored, parts = text, [text]
    payload.arguments_json = columns.place(stored, lease.run_id)
    payload.whole, payload.fresh_parts = (payload.arguments_json, text), parts


def remember(lease: Lease, payload: Payload) -> None:
    """Let later payloads copy from this new one. Call it once it is sure to be stored."""
    if (parts := payload.fresh_parts) and payload.position is not None:
        new = Fragment(payload.position, 0, payload.arguments_text)
        lease.fragments, payload.fresh_parts = deltas.keep(_fragments(lease), new, parts), ()


def _fragments(lease: Lease) -> list[Fragment[str]]:
    if lease.fragments is None:
        found = []
        with suppress(Unreadable):  # Then the next payload stands on its own.
            found = lease.read(partial(_recall, lease)) if lease.has_steps else []
        lease.fragments = found
    return lease.fragments


def _recall(lease: Lease) -> list[Fragment[str]]:
    """Rebuild the fragments that earlier passes had in memory, reading only those still kept."""
    positions, parts_of = parts_by_position(Payload.objects.filter(operation__run=lease.run_id))
    kept: list[Fragment[range]] = []
    for position in positions[-deltas.FRAGMENTS :]:
        parts = parts_of(position)
        kept = deltas.keep(kept, Fragment(position, 0, range(deltas.length(parts))), parts)
    return [
        Fragment(position, start, deltas.join(parts_of, position, start, start + len(text)))
        for position, start, text in kept
    ]
