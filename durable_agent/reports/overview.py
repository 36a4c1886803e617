"""The overview's figures. Each reads a bounded number of rows, and only the viewer's own."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from django.db.models import QuerySet
from django.utils.timesince import timesince

from durable_agent.models import Approval, Operation, Run, visibility
from durable_agent.reports import counting, review_queue, sentences, times
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import (
    ENDED,
    Reason,
    RunState,
)

OLDEST = 6


@dataclass(frozen=True)
class Need:
    """Rows that wait for a person, and the query string that lists them."""

    model: str
    query: str
    count: int
    words: str
    advice: str
    tone: str = "bad"


@dataclass(frozen=True)
class Wait:
    run: Run
    sentence: str
    age: str


def needs(viewer: Viewer, models: set[str], now: datetime) -> list[Need]:
    """Of these models, the gravest first."""
    calls, runs, reviews = Operation.objects, Run.objects, Approval.objects.decidable()
    if span := review_queue.span_of_queue(viewer.user):
        reviews = reviews.filter(visibility.OfRun(visibility.condition(viewer.user) & span))
    failed = runs.filter(times.created_since(now - timedelta(days=1)), state=RunState.FAILED)
    # fmt: off
    kinds: list[tuple[QuerySet[Any], dict[str, object], str, str, str]] = [
        (calls.left_unknown(), {"state__exact": "unknown", "needs": "person"},
         "unknown outcome", "Check with the provider", "bad"),
        (calls.disputed(), {"dispute": "any"},
         "disputed operation", "Reconcile the effects", "bad"),
        (runs.filter(state=RunState.BLOCKED), {"state__exact": "blocked"},
         "blocked run", "Each says why", "bad"),
        (reviews.filter(careful=True), {"careful__exact": 1},
         "careful review", "Low or failed score", "wait"),
        (reviews.filter(careful=False), {"careful__exact": 0},
         "review", "Approve, edit or reject", "wait"),
        (failed, {"state__exact": "failed", "since": "24h"},
         "failed run", "Of the past 24 hours", "plain"),
    ]
    # fmt: on
    found, cap = [], counting.cap_for(viewer.is_limited)
    for rows, query, noun, advice, tone in kinds:
        name = str(rows.model._meta.model_name)
        visible = rows if span and rows.model is Approval else viewer.limit(rows)
        if name in models and (count := counting.at_most(visible, cap)):
            words = f"{noun}s" if count > 1 else noun
            found.append(Need(name, urlencode(query), count, words, advice, tone))
    return found


def states(viewer: Viewer) -> dict[str, str]:
    """Past the cap, ended runs are estimated, since their number changes slowly."""
    counts = {}
    for state in RunState:
        runs = viewer.limit(Run.objects.filter(state=state))
        count = counting.at_most(runs, counting.cap_for(viewer.is_limited))
        may_guess = count.is_capped and state in ENDED and not viewer.is_limited
        guess = (counting.estimate(runs) or 0) if may_guess else 0
        counts[str(state)] = f"~{guess:,}" if guess > count else str(count)
    return counts


def oldest_waits(viewer: Viewer, now: datetime) -> list[Wait]:
    """A timer is left out, since it waits on purpose."""
    parked = Run.objects.filter(parked_at__isnull=False).exclude(reason=Reason.TIMER)
    runs = viewer.limit(parked).only("chain", "key", "parked_at", *sentences.COLUMNS)
    return [
        Wait(run, sentences.sentence(run, viewer), timesince(run.parked_at or now, now, depth=1))
        for run in runs.order_by("parked_at")[:OLDEST]
    ]
