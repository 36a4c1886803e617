"""The figures, read from the database. Of the runs that have ended, only the latest are read."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from math import ceil
from typing import Any, NamedTuple

from django.db.models import Count, Min, QuerySet
from django.utils import timezone

from durable_agent import db
from durable_agent.models import Approval, Operation, Run
from durable_agent.reports import needs, recent_spend, times
from durable_agent.reports.liveness import liveness
from durable_agent.reports.viewers import ANYONE
from durable_agent.rules.gate import OPEN
from durable_agent.rules.money import dollars
from durable_agent.rules.states import (
    DISPUTES,
    ENDED,
    PARKED,
    Reason,
    RunState,
    state_for,
)
from durable_agent.store import pauses

WINDOW_SECONDS = 300
MAX_NAMES = 50  # Of tasks or channels in one gauge. The rest count as OTHER.
OTHER = "(other)"

_TIMED = 2_000
_QUANTILES = (0.5, 0.95, 0.99)


class Gauge(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...]
    values: Mapping[Any, float]  # By the tuple of those labels' values.


def gauges() -> Iterator[Gauge]:
    for part in (_unfinished, _for_people, _gate, _workers, _recent, _spend):
        yield from part()


def _unfinished() -> Iterator[Gauge]:
    """Count unfinished runs. Every series is always there, so an alert sees a zero and no gap."""
    waits = [(state_for(reason), reason) for reason in Reason]
    counts: dict[tuple[str, ...], float] = dict.fromkeys(waits, 0)
    ages = dict(counts)
    for state in (RunState.QUEUED, RunState.RUNNING):
        counts[state, ""] = Run.objects.filter(state=state).count()
    parked = Run.objects.filter(state__in=PARKED)
    for group, count, age in _groups(parked, "parked_at", "state", "reason"):
        counts[group], ages[group] = count, age
    labels = ("state", "reason")
    yield Gauge("runs", "Runs that have not ended.", labels, counts)
    yield Gauge("oldest_wait_seconds", "The longest wait of a parked run.", labels, ages)


def _for_people() -> Iterator[Gauge]:
    pending = Approval.objects.decidable()
    counts: dict[tuple[str, ...], float] = {("false",): 0, ("true",): 0}
    ages = dict(counts)
    for (careful,), count, age in _groups(pending, "created_at", "careful"):
        counts[careful.lower(),], ages[careful.lower(),] = count, age
    yield Gauge("pending_approvals", "Approvals that wait for a decision.", ("careful",), counts)
    yield Gauge("oldest_approval_seconds", "The longest wait for a decision.", ("careful",), ages)

    unknown = Operation.objects.left_unknown().count()
    yield Gauge("unknown_operations", "Operations whose outcome is unknown.", (), {(): unknown})
    disputed = Operation.objects.disputed().values_list("dispute")
    found = _count(disputed)
    disputes = {(one.value,): found.get((one,), 0) for one in DISPUTES}
    yield Gauge("disputed_operations", "Operations in dispute.", ("dispute",), disputes)


def _gate() -> Iterator[Gauge]:
    stuck = needs.STUCK_SENDS.rows(ANYONE)
    since = needs.ready_since(stuck)
    age = max((times.now() - since).total_seconds(), 0) if since else 0
    yield Gauge("stuck_sends", "Sends that are ready and do not go out.", (), {(): stuck.count()})
    yield Gauge("oldest_stuck_send_seconds", "Since the oldest was ready.", (), {(): age})
    paused = {(name, "outage" if by else "person"): 1 for name, by in pauses.paused().items()}
    yield Gauge(
        "paused_channels",
        "Paused channels; * is all.",
        ("channel", "by"),
        _with_rare_names_merged(paused),
    )


def _workers() -> Iterator[Gauge]:
    alive = liveness()
    fleet = alive.fleet
    yield Gauge("workers", "Live workers that consume a queue.", (), {(): len(fleet.consumers)})
    yield Gauge("sweepers", "Live sweepers.", (), {(): len(fleet.sweepers)})
    is_open = fleet.flag.lets_sends_go
    yield Gauge("sending_enabled", "1 if SEND_ENABLED is True on a worker.", (), {(): is_open})
    closed = sum(worker.send_enabled not in (OPEN, None) for worker in fleet.consumers)
    yield Gauge("closed_workers", "Workers whose SEND_ENABLED is not True.", (), {(): closed})
    is_stalled = alive.has_stalled_runs
    yield Gauge("stalled", "1 if runs that could move do not.", (), {(): is_stalled})
    consumers = Counter((name,) for worker in fleet.workers for name in worker.queues)
    waited = {(queue.name,): queue.waited for queue in alive.queues}
    unread = {(queue.name,): 1 for queue in alive.queues if queue.is_unread}
    ages = {**dict.fromkeys(sorted(consumers)[:MAX_NAMES], 0.0), **waited}
    yield Gauge("oldest_queued_seconds", "The wait of the run that is next.", ("queue",), ages)
    yield Gauge("unread_queues", "Queues with runs and no live consumer.", ("queue",), unread)


def _recent() -> Iterator[Gauge]:
    ended = Run.objects.filter(finished_at__gte=db.after(-WINDOW_SECONDS))
    counts = _with_rare_names_merged(_count(ended.values_list("task", "state")))
    counts = {**{(OTHER, state): 0 for state in ENDED}, **counts}
    yield Gauge("recent_runs", "Runs that ended in the last 5 minutes.", ("task", "state"), counts)
    latest = ended.order_by("-finished_at").values_list("state", "created_at", "finished_at")
    seconds = sorted(
        (end - start).total_seconds()
        for state, start, end in latest[:_TIMED]
        if end and state == RunState.COMPLETED
    )
    spans = {(str(q),): seconds[ceil(q * len(seconds)) - 1] for q in _QUANTILES if seconds}
    yield Gauge("recent_run_seconds", "From start to completion, waits too.", ("quantile",), spans)


def _spend() -> Iterator[Gauge]:
    found = recent_spend.by_task(timezone.now() - timedelta(seconds=WINDOW_SECONDS))
    nano_usd, tokens, unpriced = (
        {
            (OTHER,): 0,
            **_with_rare_names_merged({(task,): getattr(one, name) for task, one in found.items()}),
        }
        for name in ("nano_usd", "tokens", "unpriced")
    )
    usd = {task: float(dollars(int(amount))) for task, amount in nano_usd.items()}
    yield Gauge("recent_spend_usd", "Dollars reported in the last 5 minutes.", ("task",), usd)
    yield Gauge("recent_tokens", "Tokens reported in the last 5 minutes.", ("task",), tokens)
    yield Gauge("recent_unpriced_calls", "Those calls that had no price.", ("task",), unpriced)


def _count(rows: QuerySet[Any, Any]) -> dict[tuple[str, ...], float]:
    return {tuple(group): count for *group, count in rows.annotate(n=Count("*")).order_by()}


def _groups(rows: QuerySet[Any], since: str, *by: str) -> Iterator[tuple[Any, int, float]]:
    """Each group, its size and the age of its oldest row."""
    grouped = rows.values_list(*by).annotate(n=Count("*"), first=Min(since), now=Min(db.Now()))
    for *group, count, first, now in grouped.order_by():
        yield tuple(map(str, group)), count, max((now - (first or now)).total_seconds(), 0)


def _with_rare_names_merged(counts: Mapping[Any, float]) -> dict[tuple[str, ...], float]:
    """Keep the `MAX_NAMES` commonest values of the first label, and sum the rest as `OTHER`."""
    totals: Counter[str] = Counter()
    for (name, *_), count in sorted(counts.items()):
        totals[name] += int(count)
    kept = dict(totals.most_common(MAX_NAMES))
    folded: dict[tuple[str, ...], float] = {}
    for (name, *rest), count in counts.items():
        labels = (name if name in kept else OTHER, *rest)
        folded[labels] = folded.get(labels, 0) + count
    return folded
