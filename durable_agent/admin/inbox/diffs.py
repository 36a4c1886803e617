"""What differs between two values, field by field and word by word, in bounded time and space."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import Match, SequenceMatcher
from itertools import islice
from typing import Any

from durable_agent import codec
from durable_agent.codec.files import File, with_files

MAX_FIELDS, MAX_PIECES = 30, 200
_CONTEXT, _CHANGED = 90, 2_000
_BY_WORD_UP_TO, _BY_LINE_UP_TO = 30_000, 500_000
_COMPARISONS = 1_000_000
_WORD = re.compile(r"\w+|\s+|.")
_ABSENT = object()

#: "same", "del", "ins" or "gap", and its text.
Piece = tuple[str, str]


@dataclass(frozen=True)
class Diff:
    fields: list[tuple[str, list[Piece]]]
    has_more: bool


def diff(before: Any, after: Any) -> Diff:
    before, after = (with_files(value, File.with_hash) for value in (before, after))
    found = list(islice(_differing(before, after, []), MAX_FIELDS + 1))
    matcher = _Matcher(autojunk=False)
    fields = [(path, _pieces(old, new, matcher)) for path, old, new in found[:MAX_FIELDS]]
    return Diff(fields, len(found) > MAX_FIELDS)


class _Matcher(SequenceMatcher[str]):
    """difflib takes cubic time at worst. Past its allowance, this one calls the rest replaced."""

    allowance = _COMPARISONS
    a: list[str]
    b2j: dict[str, list[int]]

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        if self.allowance > 0:
            self.allowance -= sum(1 + len(self.b2j.get(one, ())) for one in self.a[alo:ahi])
        if self.allowance <= 0:
            return Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _differing(old: Any, new: Any, path: list[Any]) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differing(old.get(key, _ABSENT), new.get(key, _ABSENT), [*path, key])
    elif type(old) is not type(new) or _text(old) != _text(new):
        yield ".".join(map(str, path)), old, new


def _pieces(old: Any, new: Any, matcher: _Matcher) -> list[Piece]:
    if isinstance(old, str) and isinstance(new, str):
        pieces = list(_edits(old, new, matcher))
    else:
        show = repr if _text(old) == _text(new) else _text
        pieces = [(kind, show(v)) for kind, v in (("del", old), ("ins", new)) if v is not _ABSENT]
    pieces = [piece for piece in pieces if piece[1]]
    shown = [short for piece in pieces[:MAX_PIECES] for short in _shortened(*piece)]
    return shown + [("gap", "more changes follow")] * (len(pieces) > MAX_PIECES)


def _edits(old: str, new: str, matcher: _Matcher) -> Iterator[Piece]:
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    yield "same", old[:start]
    was, now = old[start : len(old) - end], new[start : len(new) - end]
    if (size := len(was) + len(now)) > _BY_LINE_UP_TO:
        yield from [("del", was), ("ins", now)]
    else:
        a, b = (
            _WORD.findall(text) if size <= _BY_WORD_UP_TO else text.splitlines(keepends=True)
            for text in (was, now)
        )
        matcher.set_seqs(a, b)
        i = j = 0
        for at, to, length in matcher.get_matching_blocks():
            same = "".join(a[at : at + length])
            if same != " ":  # A lone space would cut a rewritten phrase into confetti.
                yield from [("del", "".join(a[i:at])), ("ins", "".join(b[j:to])), ("same", same)]
                i, j = at + length, to + length
    yield "same", old[len(old) - end :]


def _shared(one: str, other: str) -> int:
    """The length of their common beginning, without a word that it would cut in two."""
    length = 0
    while (block := one[length : length + 4096]) and block == other[length : length + 4096]:
        length += len(block)
    while (character := one[length : length + 1]) and character == other[length : length + 1]:
        length += 1
    tail = one[max(length - 40, 0) : length]
    return length - next((n for n, c in enumerate(reversed(tail)) if not c.isalnum()), len(tail))


def _shortened(kind: str, text: str) -> list[Piece]:
    keep = _CONTEXT if kind == "same" else _CHANGED
    if len(text) <= 3 * keep:
        return [(kind, text)]
    gap = f"{len(text) - 2 * keep:,} characters"
    return [(kind, text[:keep]), ("gap", gap), (kind, text[-keep:])]


def _text(value: Any) -> str:
    if isinstance(value, set):
        return codec.canonical(codec.encode(value)["$set"])
    return "" if value is _ABSENT else str(value)
