"""The top of a run's page: why the run stands where it does, and what would move it."""

from durable_agent.admin.base import PageContext
from durable_agent.models import Approval, Operation, Run
from durable_agent.reports import family, run_rows, stopped_at
from durable_agent.reports.next_steps import NextSteps
from durable_agent.reports.sentences import other_branches, sentence, unless_halted
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.permissions import ADOPT, RESOLVE, RESUME, REVISE
from durable_agent.rules.states import Reason, RunState
from durable_agent.runs import deciding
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


def of(run: Run, viewer: Viewer, steps: NextSteps) -> PageContext:
    key_holder, sent = _key_holder(run, viewer), stopped_at.sent_with_other_input(run)
    event = stopped_at.awaited_event(run)
    below = family.needing_a_person([run.pk] if run.waits_for(Reason.CHILDREN) else [], viewer)
    in_review = run.approvals.decidable().defer("content_json", "preview_json")
    held = run.approvals.held()
    to_review = in_review.order_by("id").first()
    resuming = None if sent else RESUMING.get(run.reason or run.state)
    return {
        "sentence": _sentence(run, viewer),
        "is_halted": viewer.fleet.obstacle(run) is not None,
        "resuming": resuming if resuming and steps.can(RESUME) else None,
        "revising_helps": REVISE in steps.remedies,
        "advice": steps.advice,
        "child_in_the_way": steps.child_in_the_way,
        "may_resolve": viewer.may(RESOLVE),
        "may_adopt": viewer.may(ADOPT),
        "looks_again": resuming and run.state == RunState.WAITING and run.due_at,
        "key_holder": key_holder,
        "to_review": to_review,
        "is_held": run.reason == Reason.APPROVAL and not to_review and held.exists(),
        **(_review(to_review, viewer) if to_review else {}),
        "has_more_to_review": bool(run.other_reasons) and in_review[1:].exists(),
        "to_resolve": _to_resolve(run, viewer, key_holder),
        "sent_step": sent,
        "changed_step": stopped_at.changed(run),
        "skipped_step": stopped_at.skipped(run),
        "event": event,
        "needy_count": len(below),
        "needy_child": Run(pk=next(iter(below))) if below else None,
    }


def _review(approval: Approval, viewer: Viewer) -> PageContext:
    is_reviewer = deciding.may_decide(approval, viewer.user)
    has_voted = is_reviewer and approval.decisions_by(viewer.user).exists()
    return {"is_reviewer": is_reviewer, "may_review": is_reviewer and not has_voted}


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
    """Whether resolving the key's holder would help this run. A conflict needs the key freed."""
    return run.reason == Reason.SAME_KEY or resolutions.holds_orphaned_key(holder)
