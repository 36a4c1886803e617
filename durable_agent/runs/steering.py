"""Cancelling, resuming and adopting a run. Each is followed by the wake-ups that it calls for."""

from collections.abc import Iterable
from contextlib import suppress
from uuid import UUID

from django.db.models import Q

from durable_agent.celery import results, wakeups
from durable_agent.errors import Conflict
from durable_agent.evidence import keys
from durable_agent.models import Run
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.people import Person
from durable_agent.rules.policies import DEFAULT_SETTLE
from durable_agent.rules.states import (
    FINAL,
    IN_LEDGER,
    Kind,
    OperationState,
    Presumed,
    Reason,
    RunState,
    StepState,
)
from durable_agent.runs import endings, refusals
from durable_agent.sends import ledger
from durable_agent.steps.spec import find_spec
from durable_agent.store import activity, transitions
from durable_agent.store.loaded import LoadedRun, locked

_UNSENT = (OperationState.PENDING, OperationState.REFUSED)
# A run that has ended for good may still start its errbacks, until its end has been reported.
MAY_GO_ON = ~Q(state__in=FINAL) | Q(due_at__isnull=False)


def cancel(run_id: UUID, by: Person | None, stop: Stop | None = None) -> Run:
    stop = stop or (causes.CANCELLED_BY(name=by.name) if by else causes.CANCELLED())
    with locked(run_id) as run:
        if run.row.state != RunState.CANCELLED:
            refusals.enforce(refusals.of_cancelling(run.row))
            endings.cancel(run, stop)
            activity.record("cancel", by, run.id)
    wakeups.announce(run.row)
    return run.row


def revoke(result_ids: Iterable[str]) -> bool:
    """Cancel the runs behind these Celery ids. False if there are none."""
    found = list(Run.objects.filter(result_id__in=result_ids).values_list("pk", flat=True))
    for run_id in found:
        with suppress(Conflict):  # As in Celery, revoking what has ended does nothing.
            cancel(run_id, None, causes.REVOKED())
    return bool(found)


def resume(run_id: UUID, by: Person | None) -> Run:
    """Go on at the step that failed or was interrupted, with a fresh count of retries."""
    with locked(run_id) as run:
        row, has_failed = run.row, run.row.state == RunState.FAILED
        if row.state not in (RunState.QUEUED, RunState.RUNNING):
            _resume(run)
            activity.record("resume", by, run.id)
        if has_failed:
            # Forget the old result before the commit. Afterwards, this could erase the new one.
            results.forget(row)
            # A fan-out goes on by resuming the children that failed it.
            for step in row.steps.filter(kind=Kind.CHILDREN, state=StepState.PENDING):
                failed = Run.objects.children_of(step).filter(state=RunState.FAILED)
                for child_id in failed.values_list("pk", flat=True):
                    resume(child_id, by)
    wakeups.announce(row)
    return row


def adopt(run_id: UUID, by: Person | None, *, restored: bool) -> Run:
    """Put an unfinished run under this site's key.

    After a restore it may have got further than the database knows, so its next call is in doubt.
    """
    with locked(run_id) as run:
        row = run.row
        if row.state not in FINAL or (restored and row.needs_report):
            # A doubt that the run inherited from an earlier restore is the wider one, so it stays.
            restored_at = run.now if restored and not row.inherits_doubt else row.restored_at
            run.change(row, signing_key_id=keys.signer().id, restored_at=restored_at)
            has_doubts = restored and row.state not in FINAL and _doubt_unsent_calls(run)
            if has_doubts or row.reason == Reason.UNTRUSTED_KEY:
                transitions.wake(run)
            activity.record("adopt", by, run.id, "after a restore" if restored else "")
    wakeups.announce(row)
    return row


def mark_caught_up(run_id: UUID, by: Person | None) -> bool:
    """A person vouches that a restored run got no further than this. False if it had no doubt.

    An operation that is unknown already stays so.
    """
    with locked(run_id) as run:
        if had_doubt := run.row.restored_at is not None:
            run.change(run.row, restored_at=None)
            activity.record("adopt", by, run.id, "as caught up after a restore")
    return had_doubt


def _resume(run: LoadedRun) -> None:
    row = run.row
    refusals.enforce(refusals.of_resuming([row], run.now).get(run.id))
    pending = row.steps.filter(state=StepState.PENDING)
    pending.exclude(kind__in=[Kind.TIMER, Kind.EVENT]).update(wake_at=None)  # A retry is due now.
    if row.reason == Reason.TIMER:
        pending.filter(kind=Kind.TIMER).update(wake_at=run.now)
    elif row.state != RunState.WAITING:
        _reopen_steps(run)
    counts = {"change_count": row.change_count + 1, "restarts": row.restarts + row.has_ended}
    transitions.reopen(run, **counts)


def _reopen_steps(run: LoadedRun) -> None:
    row, reopened = run.row, refusals.steps_to_reopen([run.row])
    steps = [step.pk for step in reopened]
    row.steps.filter(pk__in=steps, state=StepState.FAILED).update(wake_at=None)
    afresh = {"failures": 0, "outages": 0, "failing_since": None}
    row.steps.filter(pk__in=steps).update(state=StepState.PENDING, **afresh)
    for call in row.operations.filter(steps__in=steps, state__in=_UNSENT):
        tried = call.attempt_count
        ledger.settle(run, run.operation(call.id), cleared_count=tried, restarted_count=tried)


def _doubt_unsent_calls(run: LoadedRun) -> bool:
    """After a restore, make each unsent call unknown. Returns whether there was any.

    This cannot wait for the replay: a rejection or a cancel before then would pass for proof that
    the call never left.
    """
    calls = run.row.operations.filter(kind__in=IN_LEDGER)
    unsent = list(calls.filter(state__in=[*_UNSENT, OperationState.UNKNOWN]))
    for call in unsent:
        settle = spec.settle if (spec := find_spec(call.task)) else DEFAULT_SETTLE
        ledger.presume_attempt(run, run.operation(call.id), Presumed.RESTORE, settle)
    return bool(unsent)
