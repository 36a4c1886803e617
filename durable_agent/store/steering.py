"""Cancelling, resuming and adopting a run."""

from collections.abc import Callable
from uuid import UUID

from django.db.models import Q

from durable_agent.errors import Conflict
from durable_agent.evidence import keys
from durable_agent.models import Run
from durable_agent.rules.states import (
    FINAL,
    IN_LEDGER,
    PARKED,
    Kind,
    OperationState,
    Presumed,
    Reason,
    RunState,
    StepState,
)
from durable_agent.store import activity, attempts, children, db, endings, operations, runs
from durable_agent.store.receipts import Person

_UNSENT = (OperationState.PENDING, OperationState.REFUSED)

# A run that has ended for good may still start its errbacks, until its end has been reported.
MAY_GO_ON = ~Q(state__in=FINAL) | Q(due_at__isnull=False)


def cancel(run_id: UUID, detail: str, by: Person | None) -> Run:
    """Takes the lease away, so its worker stores nothing more but evidence."""
    with db.transaction():
        run = runs.lock(run_id)
        if run.state == RunState.CANCELLED:
            return run
        if run.has_ended:
            raise Conflict(f"The run {run.id} is already {run.state}: nothing is left to cancel.")
        endings.cancel(run, detail)
        activity.record("cancel", by, run.id)
    return run


def resume(run_id: UUID, by: Person | None) -> Run:
    """Go on at the step that failed or was interrupted, with a fresh count of retries."""
    with db.transaction():
        run = runs.lock(run_id)
        if run.state in (RunState.QUEUED, RunState.RUNNING):
            return run
        if run.state not in (*PARKED, RunState.FAILED):
            raise Conflict(f"The run {run.id} is {run.state}. To do it again, start a new run.")
        if run.plan.links[0].options.get("unrunnable"):
            raise Conflict(f"The run {run.id} cannot go on: its message could not be run at all.")
        children.check_not_disowned(run)
        if run.deadline_at and run.deadline_at <= run.now:
            raise Conflict(f"The run {run.id} is past its deadline. To go on anyway, revise it.")
        if run.state == RunState.WAITING:
            run.steps.filter(kind=Kind.TIMER, state=StepState.PENDING).update(wake_at=run.now)
        else:
            _reopen(run)
        counts = {"signals": run.signals + 1, "restarts": run.restarts + run.has_ended}
        runs.queue(run, crashes=0, error_json=None, failed_step="", **counts)
        activity.record("resume", by, run.id)
    return run


def adopt(
    run_id: UUID, by: Person | None, *, restored: bool, settle_of: Callable[[str], float]
) -> Run:
    """Put an unfinished run under this site's key.

    After a restore it may have got further than the database knows, so its next call is in doubt.
    """
    with db.transaction():
        run = runs.lock(run_id)
        if run.state not in FINAL or (restored and run.due_at):
            # A doubt that the run inherited from an earlier restore is the wider one, so it stays.
            is_new_doubt = restored and not operations.inherits_doubt(run)
            restored_at = run.now if is_new_doubt else run.restored_at
            runs.change(run, signing_key_id=keys.signer().id, restored_at=restored_at)
            # At once, or a rejection or a cancel would pass for proof that it never left.
            calls = run.operations.filter(kind__in=IN_LEDGER)
            is_open = restored and run.state not in FINAL
            unsent = calls.filter(state__in=[*_UNSENT, OperationState.UNKNOWN]) if is_open else []
            for operation in unsent:
                attempts.put_in_doubt(run, operation, Presumed.RESTORE, settle_of(operation.task))
            if unsent or run.reason == Reason.UNTRUSTED_KEY or run.state == RunState.RUNNING:
                runs.signal(run)
            activity.record("adopt", by, run.id, "after a restore" if restored else "")
    return run


def mark_caught_up(run_id: UUID, by: Person | None) -> bool:
    """A person vouches that a restored run got no further than this. False if it had no doubt.

    An operation that is unknown already stays so.
    """
    with db.transaction():
        run = runs.lock(run_id)
        if had_doubt := run.restored_at is not None:
            runs.change(run, restored_at=None)
            activity.record("adopt", by, run.id, "as caught up after a restore")
    return had_doubt


def _reopen(run: Run) -> None:
    """An error that a workflow caught is part of its history, and stays."""
    if disputed := run.operations.filter(dispute__gt="").first():
        raise Conflict(f"{disputed} is disputed ({disputed.dispute}). Resolve it instead.")
    unfinished = run.steps.filter(state__in=[StepState.PENDING, StepState.RUNNING])
    failed = [
        one.pk for one in run.steps.filter(state=StepState.FAILED) if one.name == run.failed_step
    ]
    steps = [*unfinished.values_list("pk", flat=True), *failed]
    run.steps.filter(pk__in=failed).update(wake_at=None)
    run.steps.filter(pk__in=steps).update(state=StepState.PENDING, failures=0, failing_since=None)
    for operation in run.operations.filter(steps__in=steps):
        if operation.state == OperationState.ABANDONED:
            raise Conflict(
                f"{operation} was abandoned, and it may have had an effect. "
                "To try it again, start a new run."
            )
        if operation.state == OperationState.UNKNOWN and run.reason == Reason.UNKNOWN_OUTCOME:
            raise Conflict(
                f"Nobody knows whether {operation} took effect, so resuming could repeat it. "
                "Resolve the operation instead."
            )
        if operation.state in _UNSENT:
            tried = operation.attempt_count
            operations.settle(run, operation, cleared_count=tried, restarted_count=tried)
