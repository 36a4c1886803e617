"""Moving a run from state to state. `rules.states.RUN_MOVES` says which moves there are."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery

from durable_agent import db
from durable_agent.errors import Conflict
from durable_agent.models import BudgetUsage, Channel, Operation, Run
from durable_agent.rules.causes import Stop
from durable_agent.rules.plan import Route
from durable_agent.rules.states import DISPUTES, PARKED, RUN_MOVES, Reason, RunState
from durable_agent.rules.waiting import is_same_wait
from durable_agent.store import notices, pauses
from durable_agent.store.loaded import LoadedRun, locked_together

# A queued run that nobody claims in this time has its wake-up repeated.
FIRST_REMINDER_SECONDS = 3.0
BATCH = 100

_CLEARED = {
    **dict.fromkeys(["lease_token", "lease_until", "due_at", "parked_at", "finished_at"]),
    **dict.fromkeys(["reason", "other_reasons", "cause", "cause_params", "detail"], ""),
    "woken_from": "",
}


def move(run: LoadedRun, state: RunState, stop: Stop | None = None, **fields: Any) -> None:
    check_not_erased(run.row)
    if (run.row.state, state) not in RUN_MOVES:
        raise Conflict(f"The run {run.id} is {run.row.state}, so it cannot become {state}.")
    run.change(run.row, **{**_CLEARED, **(stop.columns if stop else {}), "state": state, **fields})


def queue(run: LoadedRun, **fields: Any) -> None:
    """Queue the run. It remembers its wait, in case it only checks that and waits again."""
    row, due_at = run.row, run.now + timedelta(seconds=FIRST_REMINDER_SECONDS)
    fields = {"parked_at": row.parked_at, "woken_from": row.reason or row.woken_from, **fields}
    move(run, RunState.QUEUED, due_at=due_at, queued_at=run.now, reminders=0, **fields)


def reopen(run: LoadedRun, **fields: Any) -> None:
    """Queue a run that a person has resumed or revised. What ended it becomes its earlier error."""
    if run.row.has_ended and run.row.error_json:
        fields["earlier_error_json"] = run.row.error_json
    queue(run, crashes=0, error_json=None, failed_step="", **fields)


def park(run: LoadedRun, stop: Stop, **fields: Any) -> None:
    """Let the run wait, or block it until a person comes. It then holds no worker."""
    if stop.reason == Reason.RETRY and not stop.seconds:
        queue(run, **fields)
        return
    if stop.reason == Reason.RETRY:
        fields["restarts"] = run.row.restarts + 1
    due_at = None if stop.seconds is None else run.now + timedelta(seconds=stop.seconds)
    fields["awaited_id"], fields["awaited_revision"] = stop.awaits or (None, None)
    since = run.row.parked_at if is_same_wait(run.row.woken_from, stop.reason) else None
    move(run, stop.state, stop, due_at=due_at, parked_at=since or run.now, **fields)
    notices.note_parked(run)


def wake(run: LoadedRun) -> None:
    """Queue a parked run, or make a running one look again, since its wait may be over."""
    if run.row.state in PARKED:
        queue(run, change_count=run.row.change_count + 1, crashes=0)
    elif not run.row.has_ended:
        run.change(run.row, change_count=run.row.change_count + 1)


def wake_awaiting() -> list[Run]:
    """Queue a batch of the runs whose awaited operation, budget, pause or children have changed.

    Whoever made that change could not wake them in the same transaction, since locking other runs
    there could deadlock.
    """
    in_outage = tuple(Channel(name_hash=one).id for one in db.column(_channels_in_outage))
    return queue_batch(_awaits_no_more(in_outage))


def _channels_in_outage() -> QuerySet[Channel, str]:
    return Channel.objects.filter(by_outage=True).values_list("name_hash", flat=True)


@lru_cache(maxsize=1)
def _awaits_no_more(in_outage: tuple[UUID, ...]) -> Q:
    newer = Q(pk=OuterRef("awaited_id"), revision__gt=OuterRef("awaited_revision"))
    changed = Exists(Operation.objects.filter(newer)) | Exists(BudgetUsage.objects.filter(newer))
    reasons = [Reason.SAME_KEY, Reason.UNUSABLE_RESULT, Reason.BUDGET, *DISPUTES]
    switch = Subquery(Channel.objects.filter(pk=pauses.SWITCH).values("revision"))
    switched = Q(awaited_revision=None) | Q(awaited_revision__lt=switch)
    # A run that an outage holds awaits its channel, and until that ends `sends.outages` frees it.
    is_released = ~Q(awaited_id__in=in_outage)
    has_children = Exists(Run.objects.awaited().filter(parent=OuterRef("pk")))
    return (
        Q(changed, reason__in=reasons)
        | Q(switched, is_released, reason=Reason.PAUSED)
        | Q(~has_children, reason=Reason.CHILDREN)
    )


def queue_batch(which: Q) -> list[Run]:
    with batch(which & Q(state__in=PARKED)) as runs:
        for run in runs:
            queue(run)
    return [run.row for run in runs]


@contextmanager
def batch(which: Q) -> Iterator[list[LoadedRun]]:
    """Lock a bounded number of runs, skipping those that somebody else has locked.

    It looks without a lock first, so that finding nothing writes nothing.
    """
    if ids := db.column(ids_of, which, limit=BATCH):
        with locked_together(
            Run.objects.locked(skip_locked=True).filter(which, pk__in=ids)
        ) as runs:
            yield runs
    else:
        yield []


def ids_of(which: Q) -> QuerySet[Run, UUID]:
    return Run.objects.filter(which).values_list("pk", flat=True)


def route_columns(step: str, route: Route) -> dict[str, Any]:
    return {
        "routed_step": step,
        "route_json": route.dumps(),
        "lane": route.lane,
        "rank": route.rank,
    }


def check_not_erased(run: Run) -> None:
    if run.erased_at:
        raise Conflict(
            f"The payloads of the run {run.id} are erased, so it cannot go on. Start a new run."
        )
