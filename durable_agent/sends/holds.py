"""Holding undecided approvals while a revision may still replace them.

Without the hold, a reviewer would be told "approved" of content that is about to be dropped.
Voiding the approval at once would lose its votes and edits even where the content stays the same.
"""

from collections.abc import Sequence
from uuid import UUID

from durable_agent import db
from durable_agent.models import Approval, Run
from durable_agent.rules import withdrawals
from durable_agent.rules.states import UNDECIDED, ApprovalState, OperationState
from durable_agent.sends import ledger
from durable_agent.store import ancestry, notices
from durable_agent.store.loaded import LoadedRun, load_for_ending, locked_together
from durable_agent.store.loaded_operation import LoadedOperation


def update(run: LoadedRun) -> None:
    """Hold the approvals that are in question, release the others, and void a disowned run's."""
    run.require_lock()
    in_review = [
        (operation, approval)
        for operation in run.open_operations()
        if (approval := operation.approval) and approval.state in UNDECIDED
    ]
    held = in_question(run, [operation for operation, _ in in_review])
    for operation, approval in in_review:
        state = ApprovalState.HELD if operation.id in held else ApprovalState.PENDING
        if run.ancestry.is_disowned:
            ledger.void_approval(run, operation, withdrawals.REVISED)
        elif state != approval.state:
            run.change(approval, state=state)
            notices.note_changed(run, approval)


def update_families(run_ids: Sequence[UUID]) -> None:
    """`update` these runs and their descendants, in a few statements for each 500."""
    # The children of one fan-out share an ancestry, which is loaded once.
    above: dict[object, ancestry.Ancestry] = {}
    for ids in db.chunks(ancestry.lock_with_descendants(run_ids)):
        in_review = Approval.objects.undecided().filter(run__in=ids).values_list("run", flat=True)
        with locked_together(Run.objects.locked().filter(pk__in=set(in_review))) as loaded:
            load_for_ending(loaded)
            for one in loaded:
                row = one.row
                source = row.parent_id, row.parent_position, row.origin_id, row.origin_position
                one.ancestry = above[source] = above.get(source) or one.ancestry
                update(one)


def free_key(run: LoadedRun, holder: LoadedOperation) -> bool:
    """Take a business key from an untried call that the run's revision has not asked for.

    The revision wants it for another step, which would otherwise wait for its own run for ever.
    """
    row = holder.row
    is_untried = row.state == OperationState.PENDING and not row.attempt_count
    if not (run.row.revision and holder.is_own and is_untried):
        return False
    run.require_lock()
    if run.row.steps.filter(name=row.step_name, revision=run.row.revision).exists():
        return False
    ledger.void_approval(run, holder, withdrawals.REVISED)
    ledger.change(run, holder, held_key=None)
    return True


def in_question(run: LoadedRun, operations: Sequence[LoadedOperation]) -> set[UUID]:
    """The ids of those operations that a revision may still replace.

    Their run, or one above it, was revised, and its replay has not yet asked for them again.
    """
    ids = {operation.id for operation in operations}
    if not ids or run.ancestry.is_in_question:
        return ids
    if not run.row.revision:
        return set()
    passed = run.row.steps.filter(revision=run.row.revision)
    for some in db.chunks(list(ids)):
        ids -= set(passed.filter(operation__in=some).values_list("operation", flat=True))
    return ids
