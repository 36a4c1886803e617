"""Delta compression: storing an ASCII text as new pieces and copies from earlier texts.

Each call in a conversation repeats most of the one before, so storing every payload whole would
take quadratic space. An earlier text is known by its position in the run. `split` makes the parts,
`join` puts them together again, and `keep` chooses what later texts may copy from.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from durable_agent.errors import Unreadable

# New text, or a copy: the position of an earlier text, and a start and an end in it.
Part: TypeAlias = str | Sequence[int]
# A stretch's start and end, and what to add to those to get its place in the result.
_Move: TypeAlias = tuple[int, int, int]

SHORTEST_COPY = 64
FRAGMENTS, FRAGMENT_BYTES = 64, 64_000_000  # The most that is kept to copy from.
_REACH = 32  # The fragments that are searched are at most this many times as long as the text.
# A stretch is not searched for if it is this many times shorter than all the uncopied text.
_GRAIN = 16

_Text = TypeVar("_Text", str, range)


class Fragment(NamedTuple, Generic[_Text]):
    """A stretch of an earlier text. Until that is loaded, `text` is a `range` of its length."""

    position: int
    start: int
    text: _Text


def split(text: str, fragments: Sequence[Fragment[str]]) -> list[Part]:
    """Return the text as parts, copying from `fragments` wherever that is worthwhile.

    It searches them for the longest stretch that no copy covers yet. A match is widened as far as
    it goes. A stretch with no match is halved, and each half is tried in its turn.
    """
    sources = list(_within(fragments, _REACH * len(text)))
    copies: list[tuple[int, int, Part]] = []
    stretches, unexplained = [(-len(text), 0, len(text))], len(text)
    while stretches and -stretches[0][0] >= max(SHORTEST_COPY, unexplained // _GRAIN):
        _, start, end = heapq.heappop(stretches)
        low = max((stop for _, stop, _ in copies if stop < end), default=0)
        high = min((begin for begin, stop, _ in copies if stop >= end), default=len(text))
        if start < low or end > high:  # A copy has since been widened into it.
            rest = [(max(start, low), min(end, high))]
        elif copy := _find(text, start, end, low, high, sources):
            copies.append(copy)
            unexplained -= copy[1] - copy[0]
            rest = []
        else:
            rest = [(start, middle := (start + end) // 2), (middle, end)]
        for start, end in rest:
            heapq.heappush(stretches, (start - end, start, end))
    parts: list[Part] = []
    done = 0
    for start, end, part in sorted(copies):
        parts += [text[done:start], part]
        done = end
    return [part for part in [*parts, text[done:]] if part]


def join(parts_of: Callable[[int], Sequence[Part]], position: int, start: int, end: int) -> str:
    """Rebuild the text at `position`, from `start` to `end`.

    Each earlier text is visited once, newest first, and only its wanted stretches are read.
    """
    result = bytearray(end - start)
    wanted = {position: [(start, end, -start)]}
    newest = [-position]
    repeats: list[_Move] = []
    while newest:
        position = -heapq.heappop(newest)
        stretches, twice = _without_overlaps(wanted.pop(position))
        repeats += reversed(twice)
        for to, part in _cut(parts_of(position), stretches):
            if isinstance(part, str):
                result[to : to + len(part)] = part.encode("ascii")
                continue
            source, start, end = part
            if source >= position:
                raise broken()
            if source not in wanted:
                heapq.heappush(newest, -source)
            wanted.setdefault(source, []).append((start, end, to - start))
    for start, end, shift in reversed(repeats):
        result[start + shift : end + shift] = result[start:end]
    return result.decode("ascii")


def length(parts: Sequence[Part]) -> int:
    return sum(map(_length, parts))


def keep(
    fragments: Sequence[Fragment[_Text]], new: Fragment[_Text], parts: Sequence[Part]
) -> list[Fragment[_Text]]:
    """Return the fragments that the next text may copy from, newest first.

    Where `new` has copied at least half of a fragment, only the uncopied parts of that one are
    kept.
    """
    copies = [part for part in parts if not isinstance(part, str)]
    spans = sorted((part[0], part[1], part[2]) for part in copies)
    rests: list[Fragment[_Text]] = [
        rest for fragment in fragments for rest in _uncopied_parts(fragment, spans)
    ]
    return [new, *_within(rests[: FRAGMENTS - 1], FRAGMENT_BYTES)]


def _uncopied_parts(
    fragment: Fragment[_Text], spans: list[tuple[int, int, int]]
) -> Iterator[Fragment[_Text]]:
    position, start, text = fragment
    end = start + len(text)
    taken: list[tuple[int, int]] = [
        (a, b) for at, a, b in spans if at == position and start <= a and b <= end
    ]
    if 2 * sum(b - a for a, b in taken) < len(text):
        yield fragment
        return
    done = start
    for a, b in [*taken, (end, end)]:
        if a - done >= SHORTEST_COPY:
            yield Fragment(position, done, text[done - start : a - start])
        done = max(done, b)


def broken() -> Unreadable:
    return Unreadable(
        "This payload repeats part of an earlier one of its run, which is missing or was changed. "
        "Restore the run's rows from a backup."
    )


def _length(part: Part) -> int:
    return len(part) if isinstance(part, str) else part[2] - part[1]


def _without_overlaps(moves: list[_Move]) -> tuple[list[_Move], list[_Move]]:
    """Split moves into those to fetch, and overlaps to copy afterwards within the result."""
    once, twice = [], []
    reach = reach_shift = 0
    for start, end, shift in sorted(moves):
        if start < reach:
            twice.append((start + reach_shift, min(end, reach) + reach_shift, shift - reach_shift))
        if end > reach:
            once.append((max(start, reach), end, shift))
            reach, reach_shift = end, shift
    return once, twice


def _cut(parts: Sequence[Part], moves: list[_Move]) -> Iterator[tuple[int, Part]]:
    """Yield the parts that these moves cover, trimmed to fit, with their offsets in the result."""
    edges = [0, *accumulate(map(_length, parts))]
    for start, end, shift in moves:
        if end > edges[-1]:
            raise broken()
        for index in range(bisect_right(edges, start) - 1, bisect_left(edges, end)):
            part, edge = parts[index], edges[index]
            low, high = max(start, edge) - edge, min(end, edges[index + 1]) - edge
            if isinstance(part, str):
                yield edge + low + shift, part[low:high]
            else:
                yield edge + low + shift, (part[0], part[1] + low, part[1] + high)


def _within(fragments: Sequence[Fragment[Any]], room: int) -> Iterator[Fragment[Any]]:
    for fragment in fragments:
        if len(fragment.text) <= room:
            room -= len(fragment.text)
            yield fragment


def _find(
    text: str, start: int, end: int, low: int, high: int, sources: Sequence[Fragment[str]]
) -> tuple[int, int, Part] | None:
    """Find a copy of `text[start:end]`, and widen it as far as `low` and `high` allow."""
    sought = text[start:end]
    for position, offset, source in sources:
        if (at := source.find(sought)) >= 0:
            shift = at - start
            start -= _common_prefix_length(text[low:start][::-1], source[:at][::-1])
            end += _common_prefix_length(text[end:high], source[end + shift :])
            return start, end, (position, offset + start + shift, offset + end + shift)
    return None


def _common_prefix_length(one: str, other: str) -> int:
    """Find it by a binary search with `startswith`, which is faster than a loop in Python."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[low:middle], low) else (low, middle - 1)
    return low
