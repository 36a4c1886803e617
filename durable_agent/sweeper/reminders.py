"""Finding the runs whose message the broker may have lost, so that the sweep repeats it."""

from datetime import timedelta
from uuid import UUID

from django.db.models import Q

from durable_agent import conf, db
from durable_agent.models import Run
from durable_agent.rules.states import ENDED, RunState
from durable_agent.store import claims, transitions
from durable_agent.store.transitions import FIRST_REMINDER_SECONDS

# A worker that is woken takes queued runs from its lane until none is left, so reminding the head
# of each lane is enough, however long the backlog.
LANE_HEAD = 16


def remind_queued() -> list[Run]:
    """Runs at the head of their lane whose wake-up may have been lost."""
    queued = Run.objects.filter(state=RunState.QUEUED)
    lanes = queued.order_by("lane").values_list("lane", flat=True)
    heads: list[UUID] = []
    lane: str | None = ""
    while lane := lanes.filter(lane__gt=lane).first():
        in_order = queued.filter(lane=lane).order_by(*claims.ORDER)
        heads += in_order.values_list("pk", flat=True)[:LANE_HEAD]
    return _remind(Q(pk__in=heads, state=RunState.QUEUED), 2 * FIRST_REMINDER_SECONDS, longest=20)


def remind_unreported() -> list[Run]:
    """Ended runs whose outcome has not reached their parent, or Celery's result backend."""
    return _remind(Q(state__in=ENDED, reason=""), conf.LEASE_SECONDS(), longest=3600)


def _remind(which: Q, first: float, *, longest: float) -> list[Run]:
    with transitions.batch(which & Q(due_at__lte=db.Now())) as runs:
        for run in runs:
            wait = timedelta(seconds=min(first * 2 ** min(run.row.reminders, 16), longest))
            run.change(run.row, reminders=run.row.reminders + 1, due_at=run.now + wait)
    return [run.row for run in runs]
