"""The overview's figures. Each reads a bounded number of rows, and only the viewer's own."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from django.db.models import Q
from django.utils.timesince import timesince

from durable_agent.models import Approval, Operation, Run, visibility
from durable_agent.reports import counting, matching, review_queue, sentences
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import (
    DISPUTES,
    ENDED,
    ApprovalState,
    OperationState,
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
    unexpired = Q(expires_at=None) | Q(expires_at__gt=now)
    pending = Q(state=ApprovalState.PENDING) & unexpired
    failed = Q(state=RunState.FAILED) & matching.created_since(now - timedelta(days=1))
    # fmt: off
    kinds: list[tuple[Any, Q, dict[str, object], str, str, str]] = [
        (Operation, Q(state=OperationState.UNKNOWN), {"state__exact": "unknown"},
         "unknown outcome,unknown outcomes", "Check with the provider", "bad"),
        (Operation, Q(dispute__in=DISPUTES), {"dispute": "any"},
         "disputed operation,disputed operations", "Reconcile the effects", "bad"),
        (Run, Q(state=RunState.BLOCKED), {"state__exact": "blocked"},
         "blocked run,blocked runs", "Each says why", "bad"),
        (Approval, pending & Q(careful=True), {"careful__exact": 1},
         "careful review,careful reviews", "Low or failed score", "wait"),
        (Approval, pending & Q(careful=False), {"careful__exact": 0},
         "review,reviews", "Approve, edit or reject", "wait"),
        (Run, failed, {"state__exact": "failed", "since": "24h"},
         "failed run,failed runs", "Of the past 24 hours", "plain"),
    ]
    # fmt: on
    found, cap = [], counting.cap_for(viewer.is_limited)
    visible, queue = visibility.condition(viewer.user), review_queue.span_of_queue(viewer.user)
    for model, which, query, words, advice, tone in kinds:
        name = str(model._meta.model_name)
        rows = model.objects.filter(which)
        is_spanned = model is Approval and queue
        rows = rows.filter(visibility.OfRun(visible & queue)) if is_spanned else viewer.limit(rows)
        if name in models and (count := counting.at_most(rows, cap)):
            noun = words.split(",")[count > 1]
            found.append(Need(name, urlencode(query), count, noun, advice, tone))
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
    runs = viewer.limit(parked).only("title", "key", "parked_at", *sentences.COLUMNS)
    return [
        Wait(run, sentences.sentence(run, viewer), timesince(run.parked_at or now, now, depth=1))
        for run in runs.order_by("parked_at")[:OLDEST]
    ]
