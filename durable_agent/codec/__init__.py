"""Python values as JSON text and back, typed by a task's annotations."""

from durable_agent.codec.columns import ERASED, NOT_JSON, dumps, loads, opened
from durable_agent.codec.encoding import encode
from durable_agent.codec.trees import (
    MAX_DEPTH,
    ZONE_KEYS,
    Tree,
    bare,
    bare_text,
    canonical,
    check_size,
    decode,
    has_notes,
    keeping,
    remarks,
    with_notes_of,
)
from durable_agent.codec.types import Types

__all__ = [
    "ERASED",
    "MAX_DEPTH",
    "NOT_JSON",
    "ZONE_KEYS",
    "Tree",
    "Types",
    "bare",
    "bare_text",
    "canonical",
    "check_size",
    "decode",
    "dumps",
    "encode",
    "has_notes",
    "keeping",
    "loads",
    "opened",
    "remarks",
    "with_notes_of",
]
