"""One thread in each process watches every followed run, and hands new entries to the followers.

A tick takes one query, and a second if any feed has grown. Past 500 runs, it takes as many again
for each further 500. The number of viewers of a run makes no difference.
"""

import logging
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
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
    #: It changes when an approval of the run opens or closes.
    approvals_mark: tuple[int | None, int]


class Head(NamedTuple):
    """Both parts come from one query, so a run that has ended has no entry after this sequence."""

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
            waiting = reason and next((str(r) for r in _SHOWN_REASONS if r in reasons), "other")
            ended = state if state in ENDED else ""
            found[pk] = Head(last or 0, Status(ended, waiting, bool(erased or pruned), (*mark,)))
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


class Subscription:
    """One follower's mailbox. If it overflows, the follower sees a gap and reads for itself."""

    def __init__(self, run_id: UUID, wake: Callable[[], object]) -> None:
        self.run_id, self.wake = run_id, wake
        self.known: Head | None = None  # What the follower has, or will find in `updates`.
        self.updates: deque[Update] = deque(maxlen=40)

    def open(self) -> None:
        _poller(os.getpid()).add(self)

    def close(self) -> None:
        _poller(os.getpid()).discard(self)


class _Poller:
    def __init__(self) -> None:
        self._subscriptions: set[Subscription] = set()
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, subscription: Subscription) -> None:
        with self._lock:
            self._subscriptions.add(subscription)
            if not self._is_running:
                threading.Thread(target=self._poll, name="durable-poller", daemon=True).start()
                self._is_running = True

    def discard(self, subscription: Subscription) -> None:
        """It takes no lock, since the garbage collector may call it on any thread, at any time."""
        self._subscriptions.discard(subscription)

    def _poll(self) -> None:
        log_at = 0.0
        with threads.own_connections():
            while subscriptions := self._current():
                began = time.monotonic()
                try:
                    threads.query(partial(_tick, subscriptions))
                except Exception as error:
                    if began >= log_at:
                        log.warning("Feeds wait: the database %s.", connections.describe(error))
                        log_at = began + 30
                    time.sleep(1.0)
                # However long a tick takes, the process keeps half of its time for other work.
                took = time.monotonic() - began
                time.sleep(max(TICK_SECONDS - took, min(took, TICK_SECONDS)))

    def _current(self) -> set[Subscription]:
        with self._lock:
            subscriptions = self._subscriptions.copy()
            self._is_running = bool(subscriptions)
            return subscriptions


def _tick(subscriptions: set[Subscription]) -> None:
    now = heads(list({one.run_id for one in subscriptions}))
    behind: dict[UUID, list[Subscription]] = defaultdict(list)
    for one in subscriptions:
        if one.known != now.get(one.run_id):
            behind[one.run_id].append(one)
    spans = {}
    for pk, followers in behind.items():
        last = now[pk].sequence if pk in now else 0
        since = min(one.known.sequence if one.known else 0 for one in followers)
        spans[pk] = (max(since, last - PAGE), last)
    for pk, new in entries(spans).items():
        update = Update(now.get(pk), spans[pk][0], new)
        for one in behind[pk]:
            one.known = update.head
            one.updates.append(update)
            one.wake()


@cache
def _poller(process_id: int) -> _Poller:
    """Threads do not survive a fork, so each process starts its own."""
    return _Poller()
