"""Finding the order in which a run has gone through its sets, where that was not the sorted one.

Version 0.1.0 gave a workflow plain sets, so the stored steps of its runs follow the hashes of a
process that is gone. When a replay that has read a set strays from the stored steps, the function
is tried with other orders. A trial only reads stored results, and ends at the first call that has
none. The order that follows the stored steps furthest is kept in the run's plan.

The real pass then meets the journal's guards as any other does. So no order can make a stored step
run again or give a call another's result, and if none fits, the run blocks.
"""

import math
import re
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, permutations
from typing import Any, TypeAlias

from django.utils.functional import cached_property

from durable_agent import codec
from durable_agent.celery import time_limits
from durable_agent.codec import Tree
from durable_agent.codec.sets import SetOrder, text_of
from durable_agent.errors import InvalidValue
from durable_agent.evidence.hashes import sha256, without_notes
from durable_agent.models import Payload, Run, Step
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.states import MAKES_RUNS
from durable_agent.runs.journal import has_ended
from durable_agent.runs.replay import Replay, StepRequest
from durable_agent.steps.call import StepFailed, Suspend
from durable_agent.store.leases import StartOver

# An order of a set, as indexes into its sorted members.
Places: TypeAlias = Sequence[int]
# Gives an order from the sorted members, the members by hash, and the count of steps so far.
Guess: TypeAlias = Callable[[list[Any], list[Any], int], Places]

_OPTION = "set_orders"
_SEARCH_SECONDS = 10.0
_MAX_PERMUTED = 6  # Of so few members, every order is tried.


class Strayed(BaseException):
    """The replay does not match the stored steps, perhaps because of the order of a set."""


class Order(SetOrder):
    """The order of the sets in one real pass. The function's steps go through it."""

    is_trial = False

    def __init__(
        self, replay: Replay, known: Mapping[str, Places] | None, *, is_searched: bool
    ) -> None:
        """`known` has the stored order of each set, and is None if there was never a search.

        `is_searched` says that this pass has just made the search.
        """
        self.replay, self.known, self.is_searched = replay, known, is_searched
        self.has_read_a_set = False
        self._occurrences: Counter[str] = Counter()

    @classmethod
    def stored_in(cls, node: PlanNode, replay: Replay) -> "Order":
        return cls(replay, node.options.get(_OPTION), is_searched=False)

    def arrange(self, members: list[Any]) -> list[Any]:
        in_order = super().arrange(members)
        if len(members) < 2:
            return in_order
        self.has_read_a_set = True
        if not (self.known or self.is_trial):
            return in_order
        digest = sha256("\n".join(map(text_of, in_order)))[:16]
        self._occurrences[digest] += 1  # Two equal sets need not have had one order.
        key = f"{digest}#{self._occurrences[digest]}"
        return [in_order[place] for place in self.places_of(key, in_order, members)]

    def places_of(self, key: str, in_order: list[Any], by_hash: list[Any]) -> Places:
        return (self.known or {}).get(key) or range(len(in_order))

    def step(self, request: StepRequest) -> Tree:
        journal = self.replay.journal
        if self._may_stray and not (self.is_searched and journal.is_up_to_date):
            stored, is_changed = request.stored, False
            if request.name is None:
                stored, is_changed = journal.peek(request.title, request.hashes, request.spec)
            if is_changed and stored and stored.revision == self.replay.lease.revision:
                self._stray()
            if is_changed or not (stored and has_ended(stored)):
                self.expect_nothing_left(but=None if is_changed else stored)
        return self.replay.step(request)

    def expect_nothing_left(self, but: Step | None = None) -> None:
        """Start a search if stored steps were skipped.

        A deploy or a revision may rightly skip steps too, so a run is searched for this only once.
        """
        if self._may_stray and self.known is None:
            unpassed = list(self.replay.journal.unpassed(self.replay.position))
            if any(step is not but for step in unpassed):
                self._stray()

    @property
    def _may_stray(self) -> bool:
        """Whether a set could explain a mismatch. A run with branches is past its 0.1.0 steps."""
        return self.has_read_a_set and not self.replay.journal.has_branched

    def _stray(self) -> None:
        # The journal does not learn what a pass stores, so a search would need a new pass.
        raise Strayed if self.replay.journal.is_up_to_date else StartOver


class _Trial(Order):
    """A pass that runs nothing, and notes how far it follows the stored steps."""

    is_trial = True

    def __init__(self, search: "Search", given: Mapping[str, Places], guess: Guess | None) -> None:
        super().__init__(search.replay, {}, is_searched=True)
        self.search, self.given, self.guess = search, given, guess
        self.members: dict[str, list[Any]] = {}  # The sorted members of each set that it has read.
        self.places: dict[str, Places] = {}
        self.followed: list[int] = []  # The positions of the stored steps, as it met them.
        # The position of a stored step with the input of the call at which it ended, if any.
        self.missed = math.inf

    @property
    def rank(self) -> list[float]:
        """A sort key for trials. The lower it is, the closer they came to the stored order."""
        return [*self.followed, self.missed]

    def places_of(self, key: str, in_order: list[Any], by_hash: list[Any]) -> Places:
        self.members[key] = in_order
        if self.guess:
            self.places[key] = self.guess(in_order, by_hash, len(self.followed))
        elif key in self.given:
            self.places[key] = self.given[key]
        else:  # An inner loop may make its set anew each time, and that had the same order.
            digest, _, count = key.partition("#")
            self.places[key] = self.places.get(f"{digest}#{int(count) - 1}", range(len(in_order)))
        return self.places[key]

    def step(self, request: StepRequest) -> Tree:
        journal, label, hashes = self.replay.journal, request.title, request.hashes
        stored, is_changed = journal.peek(label, hashes, request.spec)
        if is_changed or stored is None:
            alike = set(self.search.positions.get((label, without_notes(hashes)), ()))
            self.missed = min(alike.difference(self.followed), default=math.inf)
            raise Suspend(None)
        journal.name_next(label)
        self.followed.append(stored.position)
        if not has_ended(stored):
            raise Suspend(None)
        if stored.error and stored.result_json is None:
            raise StepFailed(stored.name, stored.error)
        return codec.loads(stored.result_json or "")


class Search:
    """The search for an order. Create it before the pass, since each trial rewinds to there."""

    def __init__(self, replay: Replay, run_function: Callable[[Order], Any]) -> None:
        self.replay, self.run_function = replay, run_function
        self.rewind = replay.journal.bookmark()

    def find_order(self, strayed: Order) -> Order:
        self.rewind()
        self.steps = list(self.replay.journal.unpassed(self.replay.position))
        self.give_up_at = time.monotonic() + _SEARCH_SECONDS
        best = self._try(strayed.known or {})
        with suppress(TimeoutError):
            for guess in (_sorted, self._as_mentioned, _as_hashed):
                if not self._fits(best):
                    best = min(best, self._try({}, guess), key=lambda trial: trial.rank)
            while not self._fits(best):
                if not (better := next((t for t in self._near(best) if t.rank < best.rank), None)):
                    break
                best = better
        found = {key: list(one) for key, one in best.places.items()}
        if all(one == sorted(one) for one in found.values()):
            found = {}
        if self.replay.is_real and found != strayed.known:
            self._keep(found)
        return Order(self.replay, found, is_searched=True)

    @cached_property
    def positions(self) -> dict[tuple[str, str], list[int]]:
        """The positions of the stored steps, by their label and input."""
        found = defaultdict(list)
        for step in self.steps:
            label = step.name.partition("#")[0]
            found[label, without_notes(step.input_hashes)].append(step.position)
        return found

    def _fits(self, trial: _Trial) -> bool:
        # Steps that a person has kept are not among them.
        stored = dict.fromkeys(step.position for step in self.steps)
        return [position for position in trial.followed if position in stored] == [*stored]

    def _try(self, known: Mapping[str, Places], guess: Guess | None = None) -> _Trial:
        if self.replay.should_yield:
            time_limits.restart()
        with suppress(Suspend, StepFailed):
            self.run_function(trial := _Trial(self, known, guess))
        self.rewind()
        return trial

    def _near(self, best: _Trial) -> Iterator[_Trial]:
        """Trials that change the order of one set, beginning with the one that was read last."""
        for key in reversed(best.places):
            yield from self._reordering(best, key)

    def _reordering(self, best: _Trial, key: str) -> Iterator[_Trial]:
        places, count = list(best.places[key]), len(best.followed)

        def ending(kept: int, rest: Places) -> _Trial:
            if time.monotonic() > self.give_up_at:
                raise TimeoutError
            return self._try({**best.places, key: [*places[:kept], *rest]})

        def is_free_from(kept: int) -> bool:
            return ending(kept, places[kept:][::-1]).followed[:count] == best.followed

        def rank_if_next(kept: int, place: int) -> list[float]:
            return ending(kept, [place, *(one for one in places[kept:] if one != place)]).rank

        # The steps that it has followed depend on the first members. Those are most likely right.
        for kept in dict.fromkeys([bisect_left(range(len(places)), True, key=is_free_from), 0]):
            rest = places[kept:]
            mentioned = self._as_mentioned([best.members[key][one] for one in rest], [], count)
            yield ending(kept, [rest[index] for index in mentioned])
            yield ending(kept, sorted(rest, key=partial(rank_if_next, kept)))
            if len(rest) <= _MAX_PERMUTED:
                yield from (ending(kept, order) for order in permutations(rest))

    def _as_mentioned(self, members: list[Any], _: list[Any], steps_so_far: int) -> Places:
        """Guess the order in which the next stored steps mention the members in their values."""
        text, starts = self._record
        start = starts[min(steps_so_far, len(self.steps))]

        def first_mention(index: int) -> float:
            written = text_of(members[index])
            word = re.escape(written.strip('"'))
            found = re.compile(rf"{word}(?!\w)(?<!\w{word})").search(text, start)
            end = found.start() if found else len(text)
            as_argument = text.find(sha256(written)[:32], start, end)
            return end if as_argument < 0 else as_argument

        return sorted(range(len(members)), key=first_mention)

    @cached_property
    def _record(self) -> tuple[str, list[int]]:
        """All that the stored steps hold as one text, and where each of them begins in it."""
        texts = self.replay.lease.read(partial(_texts_of, self.steps))
        return "".join(texts), [0, *accumulate(map(len, texts))]

    def _keep(self, found: dict[str, list[int]]) -> None:
        lease = self.replay.lease
        plan = Plan.loads(lease.plan_json)
        plan.nodes[self.replay.position].options[_OPTION] = found
        with suppress(InvalidValue):  # The plan has no room for it, so each pass will search.
            plan_json = plan.dumps(lease.run_id)
            lease.commit(lambda run: run.change(run.row, plan_json=plan_json))
            lease.plan_json = plan_json


def _sorted(in_order: list[Any], *_: Any) -> Places:
    return range(len(in_order))


def _as_hashed(in_order: list[Any], by_hash: list[Any], _: int) -> Places:
    """Guess this process's own order, which is right if the site sets PYTHONHASHSEED."""
    places = {member: place for place, member in enumerate(in_order)}
    return [places[member] for member in by_hash]


def _texts_of(steps: list[Step]) -> list[str]:
    payloads = Payload.objects.in_bulk([step.operation_id for step in steps if step.operation_id])
    Payload.read_together(payloads.values())
    texts = []
    for step in steps:
        parts = [step.input_hashes]
        if payload := payloads.get(step.operation_id):
            parts.append(payload.arguments_text)
        if step.kind in MAKES_RUNS:
            runs = Run.objects.children_of(step) | Run.objects.started_by_step(step)
            nodes = (node for run in runs.order_by("place") for node in run.plan.nodes)
            parts += [codec.bare_text([node.args, node.kwargs]) for node in nodes]
        if step.result_json is not None:
            parts.append(codec.bare_text(codec.loads(step.result_json)))
        # A line break is written as \n, whose letter would join the word after it.
        texts.append(" ".join([*parts, ""]).replace("\\n", " "))
    return texts
