"""Finding the runs whose message the broker may have lost, so that the sweep repeats it."""

from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from uuid import UUID

from django.db.models import BooleanField, ExpressionWrapper, Q, QuerySet

from durable_agent import conf, db
from durable_agent.celery import wakeups
from durable_agent.models import Run
from durable_agent.rules.plan import Route
from durable_agent.rules.states import ENDED, RunState
from durable_agent.store import claims, transitions
from durable_agent.store.transitions import FIRST_REMINDER_SECONDS

# A worker that is woken takes queued runs from its lane until none is left, so reminding the head
# of each lane is enough, however long the backlog.
LANE_HEAD = 16


def remind_queued() -> list[Run]:
    """Runs at the head of their lane whose wake-up may have been lost.

    If the broker's queue is short, the wake-up is lost, or a busy worker has prefetched it. If the
    queue is long, it is probably still in there, and reminders would pile up behind it for as long
    as workers are busy or away. Then only the first run of the lane gets one, whenever its wait has
    doubled: about a dozen in a day.
    """
    is_long = cache(lambda queue: wakeups.queue_length(queue) >= LANE_HEAD)
    in_short: list[UUID] = []
    in_long: list[UUID] = []
    for head in _heads():
        if due := [pk for pk, _, is_due in head if is_due]:
            first, route_json, _ = head[0]
            if is_long(Route.loads(route_json).queue):
                in_long.append(first)
            else:
                in_short += due
    queued, first_wait = Q(state=RunState.QUEUED), 2 * FIRST_REMINDER_SECONDS
    # Turns in a short queue must not count towards the doubling, or after an hour with the broker
    # away, a run that then finds a long queue could wait another hour.
    reminded = _remind(queued & Q(pk__in=in_short), first_wait, longest=20, count_to=3)
    looked_at = _remind(queued & Q(pk__in=in_long), first_wait, longest=20)
    return reminded + [run for run in looked_at if _is_power_of_two(run.reminders)]


def _is_power_of_two(number: int) -> bool:
    return number > 1 and number.bit_count() == 1


def _heads() -> Iterator[list[tuple[UUID, str, bool]]]:
    """For each lane, the id and the route of its first runs, and whether a reminder is due."""
    lane = ""
    while following := db.column(_lane_after, lane, limit=1):
        [lane] = following
        in_order = Run.objects.filter(state=RunState.QUEUED, lane=lane).order_by(*claims.ORDER)
        is_due = ExpressionWrapper(Q(due_at__lte=db.Now()), BooleanField())
        yield list(in_order.values_list("pk", "route_json", is_due)[:LANE_HEAD])


def _lane_after(lane: str) -> QuerySet[Run, str]:
    later = Run.objects.filter(state=RunState.QUEUED, lane__gt=lane)
    return later.order_by("lane").values_list("lane", flat=True)


def remind_unreported() -> list[Run]:
    """Ended runs whose outcome has not reached their parent, or Celery's result backend."""
    return _remind(Q(state__in=ENDED, reason=""), conf.LEASE_SECONDS(), longest=3600)


def _remind(which: Q, first: float, *, longest: float, count_to: int = 2**30) -> list[Run]:
    with transitions.batch(which & Q(due_at__lte=db.Now())) as runs:
        for run in runs:
            wait = timedelta(seconds=min(first * 2 ** min(run.row.reminders, 16), longest))
            reminders = min(run.row.reminders + 1, count_to)
            run.change(run.row, reminders=reminders, due_at=run.now + wait)
    return [run.row for run in runs]
