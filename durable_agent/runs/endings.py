"""Ending a run. Its `due_at` stays set until everyone who waits for its end has been told."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from durable_agent import conf, db
from durable_agent.errors import Stale
from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import Run, Slot, Step
from durable_agent.rules import causes, withdrawals
from durable_agent.rules.causes import Stop
from durable_agent.rules.states import OperationState, RunState, StepState
from durable_agent.sends import holds, ledger
from durable_agent.steps.call import StepFailed
from durable_agent.store import ancestry, notices, receipts, transitions
from durable_agent.store.loaded import LoadedRun, load_for_ending, locked_together


def complete(run: LoadedRun, result_json: str, *, report: bool) -> None:
    """With `report`, the run stays due until `reporting.py` has told Celery of its end."""
    _end(run, RunState.COMPLETED, None, report=report, result_json=result_json)


def fail(run: LoadedRun, failed: StepFailed, *, report: bool) -> None:
    """The error says whether the run ends as failed, rejected or cancelled."""
    failure, state = failed.failure, RunState(failed.failure.ends)
    if state == RunState.CANCELLED:
        cause = causes.STALE if failure.is_a(Stale) else causes.GIVEN_UP
    else:
        cause = causes.FAILED if state == RunState.FAILED else causes.REJECTED
    others = {"other_steps": failed.others} if failed.others else {}
    stop = failed.stop or cause(step=failed.step, error=str(failure), **others)
    _end(run, state, stop, report=report, error_json=failure.dumps(), failed_step=failed.step)


def cancel(run: LoadedRun, stop: Stop) -> None:
    """End the run and take its lease away, so that its worker can store only evidence."""
    _end(run, RunState.CANCELLED, stop, report=True)


def cancel_all(rows: QuerySet[Run], why: Callable[[Run], Stop]) -> None:
    """Cancel the unfinished `rows` and their descendants, in a few statements for each 500."""
    for ids in db.chunks(list(rows.unfinished().values_list("pk", flat=True))):  # type: ignore[attr-defined]
        with locked_together(Run.objects.locked().unfinished().filter(pk__in=ids)) as runs:
            load_for_ending(runs)
            for run in runs:
                _end_alone(run, RunState.CANCELLED, why(run.row), report=True)
        _tidy_up_after([run.row for run in runs])


def _end(
    run: LoadedRun, state: RunState, stop: Stop | None, *, report: bool, **fields: Any
) -> None:
    """End the run, and cancel whatever it leaves behind."""
    _end_alone(run, state, stop, report=report, **fields)
    if state == RunState.FAILED:
        return  # It may be resumed, so all that it has begun stays as it is.
    if state == RunState.CANCELLED or run.row.revision or run.has_unfinished_children:
        run.require_lock()
        # Lock all descendants: one below a child that has ended may have been resumed.
        if state == RunState.CANCELLED:
            ancestry.lock_with_descendants([run.id])
        _tidy_up_after([run.row])


def _end_alone(
    run: LoadedRun, state: RunState, stop: Stop | None, *, report: bool, **fields: Any
) -> None:
    """End this run, close its operations and sign its closing receipt. Children are left alone."""
    fields["due_at"] = run.now + timedelta(seconds=conf.LEASE_SECONDS()) if report else None
    fields["deadline_at"] = run.row.deadline_at if state == RunState.FAILED else None
    transitions.move(run, state, stop, finished_at=run.now, **fields)
    notices.note_end(run)
    _close_operations(run)
    if run.last_receipt[0]:
        receipts.append(run, ReceiptKind.CLOSING, state=state)


def _close_operations(run: LoadedRun) -> None:
    """Settle the open operations. An unsent one is given up, unless the run may be resumed."""
    for operation in run.open_operations():
        row = operation.row
        if row.state == OperationState.IN_FLIGHT:
            ledger.lose_attempt(run, operation, f"the run was {run.row.state}")
        elif row.state == OperationState.PENDING:
            if run.row.state == RunState.FAILED:
                notices.note_expiry(run, operation)
            else:
                ledger.void_approval(run, operation, withdrawals.run_ended(run.row.state))
            ledger.settle(run, operation)
        else:
            notices.note_operation(run, row)
            if row.state == OperationState.UNKNOWN and row.held_key:
                # Raising its revision wakes the runs that wait for its business key.
                ledger.change(run, operation)


def _tidy_up_after(ended: Sequence[Run]) -> None:
    """Cancel what these runs leave behind. They are locked, and none of them can be resumed."""
    if cancelled := [run.id for run in ended if run.state == RunState.CANCELLED]:
        running = Step.objects.filter(run__in=cancelled, state=StepState.RUNNING)
        running.update(state=StepState.PENDING)
        Slot.objects.filter(run_id__in=cancelled, lease_token=None).delete()  # Places in a line.
    states = {run.id: run.state for run in ended}
    cancel_all(
        Run.objects.filter(parent__in=states),
        lambda child: causes.PARENT_ENDED(run=child.parent_id, state=states[child.parent_id]),  # type: ignore[index]
    )
    for run in (run for run in ended if run.revision):
        disown_unreached(run)


def disown_unreached(run: Run) -> None:
    """A revised run has ended, so disown the runs of the steps that it did not reach again."""
    unreached = run.steps.filter(revision__lt=run.revision).values("position")
    children = Q(parent=run.id, parent_position__in=unreached)
    made = Run.objects.filter(children | Q(origin_id=run.id, origin_position__in=unreached))
    disown(list(made.values_list("pk", flat=True)), run.id)


def disown(run_ids: Sequence[UUID], revised: UUID) -> None:
    """Cancel runs that a revision has no use for, with their descendants.

    A failed run cannot be cancelled, but its open approvals are voided and its children are
    cancelled.
    """
    for ids in db.chunks(ancestry.lock_with_descendants(run_ids)):
        cancel_all(Run.objects.filter(pk__in=ids), lambda _: causes.STARTER_REVISED(run=revised))
    holds.update_families(run_ids)
