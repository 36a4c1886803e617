"""The banner that says what keeps calls from leaving, and how many wait."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db.models import Exists, OuterRef, Q, Subquery
from django.db.models.lookups import Exact, IsNull
from django.template import Context, Library
from django.template.defaultfilters import pluralize

from durable_agent.models import Approval, Operation, Run
from durable_agent.models.indexes import MOVING
from durable_agent.reports import counting
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import causes, gate
from durable_agent.rules.states import (
    PARKED,
    UNDECIDED,
    ApprovalState,
    Kind,
    OperationState,
    Reason,
)
from durable_agent.sends import channel_names
from durable_agent.store import pauses

register = Library()

MAX_CHANNELS = 5
MAX_CALLS = 100  # Every page pays for these.

_LIFTS_ITSELF = "Nobody needs to act: it lets one call through now and then, and reopens by itself."


@dataclass(frozen=True)
class Stoppage:
    why: str
    waiting: str
    advice: str = ""


class Call(NamedTuple):
    kind: str
    channel: str
    review: str | None


@register.inclusion_tag("admin/durable_agent/parts/banner.html", takes_context=True)
def banner(context: Context) -> dict[str, Any]:
    viewer, stoppages = Viewer(context["request"].user), []
    why_closed, paused = viewer.fleet.flag.warning, pauses.paused()
    if not (why_closed or paused):
        return {}
    calls = _waiting(viewer, MAX_CALLS + 1)
    say = _at_least if len(calls) > MAX_CALLS else _exactly
    del calls[MAX_CALLS:]
    if why_closed:
        stoppages.append(Stoppage(why_closed, say([one for one in calls if one.kind == Kind.SEND])))
    # A pause that holds none of a limited viewer's calls may be another tenant's.
    theirs = {gate.EVERY_CHANNEL, *(one.channel for one in calls)}
    names = sorted(name for name in paused if name in theirs or not viewer.is_limited)
    doubts = channel_names.doubts([name for name in names[:MAX_CHANNELS] if name not in theirs])
    for name in names[:MAX_CHANNELS]:
        hold = gate.pause_hold(name, {name: paused[name]}) or causes.PROVIDER_AWAY(channel=name)
        held = [one for one in calls if name in (one.channel, gate.EVERY_CHANNEL)]
        advice = (viewer.fleet.why_no_wait_ends or _LIFTS_ITSELF) if paused[name] else ""
        stoppages.append(Stoppage(hold.detail, say(held), advice or doubts.get(name, "")))
    return {"stoppages": stoppages, "more": len(names[MAX_CHANNELS:])}


def _waiting(viewer: Viewer, limit: int) -> list[Call]:
    unfinished = viewer.limit(Run.objects.filter(state__in=[*MOVING, *PARKED]))
    is_held = Q(Exact(OuterRef("state"), OperationState.PENDING.value)) | Q(reason=Reason.PAUSED)
    own = unfinished.filter(is_held, pk=OuterRef("run_id")).values("pk")
    calls = Operation.objects.calls().filter(
        # A join begins at the runs and reads them all, where a subquery stops at the limit.
        Exists(own) if counting.seems_few(unfinished) else IsNull(Subquery(own), False),
        state__in=[OperationState.PENDING, OperationState.UNKNOWN],
    )
    reviews = Approval.objects.filter(operation=OuterRef("pk")).order_by("-id").values("state")
    rows = calls.order_by("state", "run_id").values_list("kind", "channel", Subquery(reviews[:1]))
    return [Call(*row) for row in rows[:limit]]


def _at_least(calls: list[Call]) -> str:
    noun = "send" if all(one.kind == Kind.SEND for one in calls) else "call"
    return f"{len(calls):,}+ {noun}s wait." if calls else ""


def _exactly(calls: list[Call]) -> str:
    reviews = Counter(one.review for one in calls if one.kind == Kind.SEND)
    approved, in_review = reviews[ApprovalState.APPROVED], sum(reviews[one] for one in UNDECIDED)
    sentence = "No send waits"
    if sends := reviews.total():
        sentence = (
            f"{sends:,} {pluralize(sends, 'send waits,sends wait')}: "
            f"{approved:,} approved and held, {in_review:,} awaiting review"
        )
    if unreviewed := sends - approved - in_review:
        sentence += f", {unreviewed:,} held with no review"
    if paid := len(calls) - sends:
        sentence += f". {paid:,} paid {pluralize(paid, 'call waits,calls wait')}"
    return sentence + "."
