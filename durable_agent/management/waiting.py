"""`--wait`: watching runs until none will move soon by itself."""

from collections.abc import Collection, Iterable, Iterator
from time import monotonic, sleep
from typing import NamedTuple
from uuid import UUID

from django.db.models import Case, Exists, OuterRef, Q, QuerySet, When

from durable_agent import db
from durable_agent.management.output import Output
from durable_agent.models import Bucket, Run, Slot, Step
from durable_agent.models.querysets import RunQuerySet
from durable_agent.rules.states import Reason, RunState, StepState

POLL_SECONDS = 0.2
PATIENCE_SECONDS = 10.0
SOON_SECONDS = 60.0

_OVER = (StepState.COMPLETED, StepState.FAILED)
_NO_WORKER = (
    "No worker is taking these runs. They are stored, and go on once one does. Start one with "
    "`celery -A PROJECT worker`, on the same database and broker, and with their queue. "
    "Ctrl-C ends only this wait."
)


class _Seen(NamedTuple):
    id: UUID
    parent: UUID
    state: str
    reason: str
    moves: bool


def until_at_rest(ids: Collection[str], output: Output) -> dict[str, tuple[str, str | None]]:
    """The state and reason of each run, once neither it nor a run below it will move soon."""
    rest: dict[str, tuple[str, str | None]] = {}
    watched, last_sign_of_life, has_warned = set(map(UUID, ids)), monotonic(), False
    with output.progress("Waiting", len(ids)) as advance:
        while True:
            began, before = monotonic(), len(rest)
            runs = _look(_in_batches(watched))
            movers = _movers(runs)
            watched = set(movers.values())
            rest |= {str(r.id): (r.state, r.reason or None) for r in runs if r.id not in watched}
            advance(len(rest) - before)
            if not watched:
                return rest
            if has_warned or len(rest) > before or not _is_unattended(movers):
                last_sign_of_life = monotonic()
            elif monotonic() - last_sign_of_life >= PATIENCE_SECONDS:
                output.warn(_NO_WORKER)
                has_warned = True
            # A long list is read less often, which leaves the database to the workers.
            sleep(max(POLL_SECONDS, 4 * (monotonic() - began)))


def _movers(runs: list[_Seen]) -> dict[UUID, UUID]:
    """Find the runs that will move soon, among these and their descendants.

    It maps each one's id to that of the run in `runs` which has to be waited for because of it.
    """
    parents = {run.id for run in runs if run.reason == Reason.CHILDREN}
    tops = {run.id: run.id for run in runs} | Run.objects.unfinished().family(parents)
    below = _look(some.unfinished() for some in _in_batches(tops.keys() - {run.id for run in runs}))
    has_open_child = {run.parent for run in below}
    return {
        run.id: tops[run.id]
        for run in [*runs, *below]
        # A parent whose last child has ended is about to be woken.
        if run.moves or (run.reason == Reason.CHILDREN and run.id not in has_open_child)
    }


def _look(batches: Iterable[QuerySet[Run]]) -> list[_Seen]:
    moves = Case(When(_moves_soon(), then=True), default=False)
    return [
        _Seen(*row)
        for runs in batches
        for row in runs.annotate(moves=moves).values_list("pk", "parent", *_Seen._fields[2:])
    ]


def _moves_soon() -> Q:
    """Select the runs that are worth waiting for.

    A run that has been sleeping again and again, as a polling loop does, may never end. So a short
    wait does not count if the run finished another more than `SOON_SECONDS` ago.
    """
    slept_long_ago = Step.objects.filter(run=OuterRef("pk"), wake_at__lt=db.after(-SOON_SECONDS))
    short_wait = Q(reason__in=[Reason.TIMER, Reason.EVENT], due_at__lte=db.after(SOON_SECONDS))
    slow_buckets = Bucket.objects.filter(per_second__lt=1 / SOON_SECONDS).values("pk")
    in_a_slow_line = Slot.objects.filter(run_id=OuterRef("pk"), bucket_id__in=slow_buckets)
    return (
        Q(state__in=[RunState.QUEUED, RunState.RUNNING])
        | Q(reason=Reason.RETRY)
        | (short_wait & ~Exists(slept_long_ago.filter(state__in=_OVER)))
        | (Q(reason=Reason.LIMIT) & ~Exists(in_a_slow_line))
    )


def _is_unattended(ids: Collection[UUID]) -> bool:
    """Whether some of these runs are due, and no worker is running anything in their lanes."""
    due = Q(state=RunState.QUEUED) | Q(due_at__lte=db.Now()) | Q(lease_until__lt=db.Now())
    lanes = {
        lane
        for runs in _in_batches(ids)
        for lane in runs.filter(due).values_list("lane", flat=True).distinct()
    }
    at_work = Run.objects.filter(state=RunState.RUNNING, lane__in=lanes, lease_until__gte=db.Now())
    return bool(lanes) and not at_work.exists()


def _in_batches(ids: Collection[UUID]) -> Iterator[RunQuerySet]:
    for batch in db.chunks(list(ids)):
        yield Run.objects.filter(pk__in=batch)
