"""One thread in each process watches every followed run, and hands new entries to the followers.

A tick takes one query, and a second if any feed has grown. Past 500 runs, it takes as many again
for each further 500. The number of viewers of a run makes no difference.
"""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple
from uuid import UUID

from django.db.models import OuterRef, Q, Subquery

from durable_agent import db
from durable_agent.feed import threads
from durable_agent.models import Approval, FeedEntry, Run
from durable_agent.rules.states import ENDED, Reason
from durable_agent.store import connections

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
PAGE = 200  # The most entries of one run that a query reads.

# All that a viewer learns of why a run waits. The first that applies to any branch counts.
_SHOWN_REASONS = (Reason.APPROVAL, Reason.EVENT, Reason.TIMER)


class Status(NamedTuple):
    ended: str  # The run's state, once it has ended.
    waiting: str
    is_erased: bool
    waits_for_children: bool
    #: None if the run has no pending approval. It changes when one opens or closes.
    approvals_mark: tuple[int, int] | None

    @property
    def may_have_approvals(self) -> bool:
        return not self.ended and (self.waits_for_children or self.approvals_mark is not None)


class Head(NamedTuple):
    """How far a run's feed goes, and how the run stands.

    Both come from one query, so a run that has ended has no entry after this sequence.
    """

    sequence: int
    status: Status


class Entry(NamedTuple):
    sequence: int
    kind: str
    position: int
    text: str
    data_json: str | None


class Update(NamedTuple):
    """`entries` are all that the feed has after the sequence `since`, up to the head."""

    head: Head | None  # None if the run is deleted.
    since: int
    entries: Sequence[Entry]


def heads(run_ids: Sequence[UUID]) -> dict[UUID, Head]:
    pending = Approval.objects.pending().filter(run=OuterRef("pk")).order_by("-id")
    rows = Run.objects.annotate(newest=Subquery(pending.values("id")[:1])).values_list(
        *("pk", "feed__last_sequence", "state", "reason", "other_reasons"),
        *("erased_at", "pruned_at", "newest", "change_count"),
    )
    found = {}
    for ids in db.chunks(run_ids):
        for pk, last, state, reason, others, erased, pruned, *mark in rows.filter(pk__in=ids):
            reasons = [reason, *others.split()]
            status = Status(
                ended=state if state in ENDED else "",
                waiting=reason and next((str(r) for r in _SHOWN_REASONS if r in reasons), "other"),
                is_erased=bool(erased or pruned),
                waits_for_children=Reason.CHILDREN in reasons,
                approvals_mark=mark[0] and tuple(mark),
            )
            found[pk] = Head(last or 0, status)
    return found


def entries(
    spans: Mapping[UUID, tuple[int, int]], limit: int | None = None
) -> dict[UUID, list[Entry]]:
    """Each run's entries after the first sequence of its span, up to and including the second."""
    found: dict[UUID, list[Entry]] = {pk: [] for pk in spans}
    rows = FeedEntry.objects.order_by("run_id", "sequence").values_list("run_id", *Entry._fields)
    for ids in db.chunks([pk for pk, (since, last) in spans.items() if since < last]):
        each = (Q(run=pk, sequence__range=(spans[pk][0] + 1, spans[pk][1])) for pk in ids)
        for pk, *columns in rows.filter(Q(*each, _connector=Q.OR))[:limit]:
            found[pk].append(Entry(*columns))
    return found


@contextmanager
def next_update(run_id: UUID, known: Head) -> Iterator[Future[Update]]:
    """A future for what the poller finds once the run's head differs from `known`.

    The poller knows of a follower only while it waits in this block. So nothing piles up for a slow
    follower, and an abandoned one costs nothing.
    """
    poller, waiter = _poller(os.getpid()), _Waiter(run_id, known, Future())
    poller.add(waiter)
    try:
        yield waiter.update
    finally:
        poller.waiters.discard(waiter)


class _Waiter(NamedTuple):
    run_id: UUID
    known: Head
    update: Future[Update]


class _Poller:
    def __init__(self) -> None:
        self.waiters: set[_Waiter] = set()
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, waiter: _Waiter) -> None:
        with self._lock:
            self.waiters.add(waiter)
            if not self._is_running:
                threading.Thread(target=self._poll, name="durable-poller", daemon=True).start()
                self._is_running = True

    def _poll(self) -> None:
        log_at, needed_at = 0.0, time.monotonic()
        with threads.own_connections():
            while self._goes_on(needed_at):
                began = time.monotonic()
                try:
                    if waiters := self.waiters.copy():
                        needed_at = began
                        threads.query(partial(_tick, waiters))
                except Exception as error:
                    if began >= log_at:
                        log.warning("Feeds wait: the database %s.", connections.describe(error))
                        log_at = began + 30
                    time.sleep(1.0)
                # If ticks are slow, the process still gets time for other work between them.
                took = time.monotonic() - began
                time.sleep(max(TICK_SECONDS - took, min(took, TICK_SECONDS)))

    def _goes_on(self, needed_at: float) -> bool:
        with self._lock:
            is_recent = time.monotonic() < needed_at + threads.IDLE_SECONDS
            self._is_running = is_recent or bool(self.waiters)
            return self._is_running


def _tick(waiters: set[_Waiter]) -> None:
    now = heads(list({one.run_id for one in waiters}))
    behind: dict[UUID, list[_Waiter]] = defaultdict(list)
    for one in waiters:
        if one.known != now.get(one.run_id):
            behind[one.run_id].append(one)
    spans = {}
    for pk, followers in behind.items():
        last = now[pk].sequence if pk in now else 0
        spans[pk] = (max(min(one.known.sequence for one in followers), last - PAGE), last)
    for pk, new in entries(spans).items():
        for one in behind[pk]:
            with suppress(InvalidStateError):  # It has stopped waiting, or has its update already.
                one.update.set_result(Update(now.get(pk), spans[pk][0], new))


@cache
def _poller(process_id: int) -> _Poller:
    """Threads do not survive a fork, so each process starts its own."""
    return _Poller()
