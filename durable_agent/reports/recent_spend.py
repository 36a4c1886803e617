"""What steps have lately reported with `spend()`, across runs."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Count, Q, Sum
from django.utils import timezone

from durable_agent.models import Charge, Run
from durable_agent.reports.spending import Spend
from durable_agent.reports.viewers import ANYONE, Viewer

MAX_CHARGES = 1_000
MAX_TASKS = 5
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Recent:
    seconds: float | None  # How far back it goes, if that is less than a day.
    total: Spend
    costliest: list[tuple[str, Spend]]


def by_task(since: datetime, viewer: Viewer = ANYONE) -> dict[str, Spend]:
    """By the first task of each run. It reads the charges after that moment, and no others."""
    groups = viewer.limit(Run.objects.filter(charges__created_at__gt=since)).values_list("task")
    priced, unpriced = (Count("pk", filter=Q(charges__is_unpriced=one)) for one in (False, True))
    amounts = (Sum("charges__nano_usd"), Sum("charges__tokens"))
    sums = groups.annotate(*amounts, priced=priced, unpriced=unpriced)
    return {task: Spend(*map(int, found)) for task, *found in sums.order_by()}


def of(viewer: Viewer) -> Recent | None:
    """The past day or, on a busy site, the time of its latest charges."""
    now = timezone.now()
    latest = Charge.objects.filter(created_at__gt=now - _DAY).order_by("-created_at")
    cut = latest.values_list("created_at", flat=True)[MAX_CHARGES:].first()
    if not (found := by_task(cut or now - _DAY, viewer)):
        return None
    ranked = sorted(found.items(), key=lambda one: (-one[1].nano_usd, -one[1].tokens, one[0]))
    seconds = (now - cut).total_seconds() if cut else None
    return Recent(seconds, sum(found.values(), Spend()), ranked[:MAX_TASKS])
