"""The top of a run's page: why the run stands where it does, and what would move it."""

from durable_agent.admin.base import PageContext
from durable_agent.models import Operation, Run
from durable_agent.reports import family, run_rows, stopped_at
from durable_agent.reports.sentences import other_branches, sentence, unless_halted
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import Reason, RunState
from durable_agent.sends import resolutions

MAX_TO_RESOLVE = 3

# By reason or state, where resuming helps: what its button says.
RESUMING: dict[str, str] = {
    RunState.FAILED: "Resume",
    Reason.TIMER: "Go on now",
    Reason.RETRY: "Try again now",
    Reason.UNKNOWN_TASK: "Try again now",
    Reason.HELD: "Check again now",
    Reason.UNUSABLE_RESULT: "Resume",
    Reason.CRASH_LOOP: "Resume",
    Reason.INTERRUPTED: "Resume",
    Reason.INPUT_CHANGED: "Resume",
    Reason.OPERATION_SKIPPED: "Resume",
    Reason.UNTRUSTED_KEY: "Check again now",
    Reason.BUDGET: "Check again now",
}
_CHANGES = (Reason.INPUT_CHANGED, Reason.OPERATION_SKIPPED)


def of(run: Run, viewer: Viewer) -> PageContext:
    key_holder, sent = _key_holder(run, viewer), stopped_at.sent_with_other_input(run)
    event = stopped_at.awaited_event(run)
    below = family.needing_a_person([run.pk] if run.waits_for(Reason.CHILDREN) else [], viewer)
    in_review = run.approvals.pending().only("run")
    is_stuck = sent or run.erased_at
    return {
        "sentence": _sentence(run, viewer),
        "is_halted": viewer.fleet.obstacle(run) is not None,
        "resuming": None if is_stuck else RESUMING.get(run.reason or run.state),
        "revising_helps": run.state == RunState.REJECTED or run.reason in _CHANGES,
        "key_holder": key_holder,
        "to_review": in_review.order_by("id").first(),
        "has_more_to_review": bool(run.other_reasons) and in_review[1:].exists(),
        "to_resolve": _to_resolve(run, viewer, key_holder),
        "sent_step": sent,
        "changed_step": stopped_at.changed(run),
        "skipped_step": stopped_at.skipped(run),
        "event": event,
        "needy_count": len(below),
        "needy_child": Run(pk=next(iter(below))) if below else None,
    }


def _sentence(run: Run, viewer: Viewer) -> str:
    if run.reason != Reason.CHILDREN:
        return sentence(run, viewer)
    # The cause counts the children as they were when the run stopped, so count them now.
    left = viewer.limit(run.children.unfinished()).count()
    count = f": {left:,} {'has' if left == 1 else 'have'} not ended" if left else ""
    return unless_halted(f"It waits for its child runs{count}.{other_branches(run)}", run, viewer)


def _to_resolve(run: Run, viewer: Viewer, key_holder: Operation | None) -> list[Operation]:
    if "operation" in viewer.barred:
        return []
    return [
        one
        for one in run_rows.operations(run, MAX_TO_RESOLVE, viewer=viewer).rows
        if resolutions.allowed(one) and (one != key_holder or _waits_on(run, one))
    ]


def _key_holder(run: Run, viewer: Viewer) -> Operation | None:
    """The operation that holds a business key which the run has stopped at."""
    if run.reason not in (Reason.SAME_KEY, Reason.KEY_CONFLICT) or not run.awaited_id:
        return None
    return viewer.limit(Operation.objects.exclude(run=run)).filter(pk=run.awaited_id).first()


def _waits_on(run: Run, holder: Operation) -> bool:
    """A run in conflict with the key's holder gains only from a resolution that frees the key."""
    return run.reason == Reason.SAME_KEY or resolutions.holds_orphaned_key(holder)
