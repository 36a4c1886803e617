"""An ASCII text as new pieces and copies from earlier texts, each known by its position."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from durable_agent.errors import Unreadable

# New text, or a copy: the position of an earlier text, and a start and an end in it.
Part: TypeAlias = str | Sequence[int]
# A start, an end, and how far from there that text belongs in the result.
_Move: TypeAlias = tuple[int, int, int]

SHORTEST_COPY = 64
FRAGMENTS, FRAGMENT_BYTES = 64, 64_000_000  # The most that is kept to copy from.
_REACH = 32  # A text is sought in at most this many times its own length.
_GRAIN = 16  # Nothing is sought that is this many times shorter than all that is still new.

_Text = TypeVar("_Text", str, range)


class Fragment(NamedTuple, Generic[_Text]):
    """A stretch of an earlier text. Until that is read, a `range` as long stands in for it."""

    position: int
    start: int
    text: _Text


def split(text: str, fragments: Sequence[Fragment[str]]) -> list[Part]:
    """Seek the longest unexplained stretch. If it is found, widen it, and if not, halve it."""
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
    """A stretch of a text. Each earlier text is visited once, newest first, and none is built."""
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
    """What to copy from next, newest first. What `new` has mostly taken over is not kept twice."""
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
    """What is wanted twice is fetched once. The second list then repeats it within the result."""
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
    """The parts that these stretches cover, cut to fit, each after its place in the result."""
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
    """A copy that covers `start` to `end`, as wide as it can be between `low` and `high`."""
    sought = text[start:end]
    for position, offset, source in sources:
        if (at := source.find(sought)) >= 0:
            shift = at - start
            start -= _common_prefix_length(text[low:start][::-1], source[:at][::-1])
            end += _common_prefix_length(text[end:high], source[end + shift :])
            return start, end, (position, offset + start + shift, offset + end + shift)
    return None


def _common_prefix_length(one: str, other: str) -> int:
    """The length of their common beginning, by halving, so that C does the comparing."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[low:middle], low) else (low, middle - 1)
    return low
