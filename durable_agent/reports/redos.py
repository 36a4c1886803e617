"""Whether a revision came out the same, so that nobody looks for a change that is not there."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.db.models import Max

from durable_agent import codec
from durable_agent.errors import Unreadable
from durable_agent.models import Activity, Approval, Run, Step
from durable_agent.reports import run_rows
from durable_agent.rules.states import ApprovalState, StepState
from durable_agent.store import ancestry

_STANDING = (ApprovalState.PENDING, ApprovalState.APPROVED)


def outlasted_revision(approval: Approval) -> datetime | None:
    """When its run or one above it was last revised, if that led to this content again."""
    run = approval.run
    if approval.state not in _STANDING:
        return None
    steps = [step for step in ancestry.steps_above(run) if step.run.revision]
    if run.revision:
        own = run.steps.filter(operation=approval.operation_id).order_by("position")
        steps += own.only("run", "state", "revision", "is_kept").reverse()[:1]
    if not (steps and all(map(_was_asked_for_again, steps))):
        return None
    revisions = Activity.objects.filter(action="revise", run_id__in=[one.run_id for one in steps])
    since = revisions.filter(created_at__gt=approval.created_at)
    return since.order_by("pk").values_list("created_at", flat=True).last()


def _was_asked_for_again(step: Step) -> bool:
    """Whether the latest revision passed it with the same input. A kept step proves nothing."""
    is_passed = step.state != StepState.SUPERSEDED and step.revision == step.run.revision
    return is_passed and not step.is_kept


def with_the_same_result(run: Run, steps: Sequence[Any]) -> set[int]:
    """The positions of those that ran again, and gave what the step before them gave.

    The steps are from `run_rows.without_large_values`, and large results are not compared.
    """
    done = [one for one in steps if one.state == StepState.COMPLETED and one.inline_result]
    if not (run.revision and done) or run.erased_at:
        return set()
    replaced = run.steps.superseded().filter(name__in=[one.name for one in done])
    latest = replaced.order_by().values("name").annotate(last=Max("position")).values("last")
    rows = run.steps.filter(position__in=latest)
    before = dict(rows.values_list("name", run_rows.if_small("result_json")))
    return {one.position for one in done if _are_equal(before.get(one.name), one.inline_result)}


def _are_equal(old: str | None, new: str) -> bool:
    try:
        return old is not None and codec.loads(old) == codec.loads(new)
    except Unreadable:
        return False
