"""Child runs. A parent is locked before its children, so a child's end tells it afterwards."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from enum import Enum, auto
from uuid import UUID

from django.db.models import F, QuerySet

from durable_agent.errors import Conflict
from durable_agent.evidence.hashes import without_notes
from durable_agent.models import Run, Step
from durable_agent.rules.plan import Plan
from durable_agent.rules.states import Reason, RunState, StepState
from durable_agent.store import db, leases, runs, starts
from durable_agent.store.leases import Lease


def spawn(
    lease: Lease, step: Step, drafts: Sequence[starts.Draft], replacing: int | None
) -> list[Run]:
    """Insert the children together with their step. Safe to repeat.

    A completed child of the step at `replacing` is taken over if its work is asked for again.
    """
    with db.transaction():
        parent = leases.lock(lease)
        if parent.steps.filter(position=step.position).exists():
            return []
        kept = to_take_over(parent.id, replacing, [draft.plan for draft in drafts])
        children = []
        for place, draft in enumerate(drafts):
            where = {"parent_id": parent.id, "parent_position": step.position, "place": place}
            if child_id := kept[place]:
                Run.objects.filter(pk=child_id).update(**where)
                continue
            children.append(child := starts.build(draft, parent))
            vars(child).update(where, purse_id=parent.purse)
            for name, seconds in {**draft.moments, "created_at": place / 1e6}.items():
                if seconds is not None:
                    setattr(child, name, parent.now + timedelta(seconds=seconds))
        for batch in db.by_size(children, lambda child: len(child.plan_json)):
            Run.objects.bulk_create(batch)
        leases.checkpoint(lease, step)
    return children


def to_take_over(parent_id: UUID, position: int | None, plans: Sequence[Plan]) -> list[UUID | None]:
    """For each plan, a completed child of the fan-out at `position` that did the same work."""
    if position is None:
        return [None] * len(plans)
    done: defaultdict[str, list[UUID]] = defaultdict(list)
    completed = Run.objects.filter(
        parent_id=parent_id, parent_position=position, state=RunState.COMPLETED
    )
    for work, pk in completed.order_by("-place").values_list("input_hash", "pk"):
        done[work].append(pk)
    wanted = (plan.input_hash for plan in plans)
    alike = (done[work] or done[without_notes(work)] for work in wanted)
    return [same.pop() if same else None for same in alike]


def of(step: Step) -> QuerySet[Run]:
    return Run.objects.filter(parent_id=step.run_id, parent_position=step.position)


def unfinished(parent_id: UUID, position: int | None) -> QuerySet[Run]:
    return Run.objects.filter(parent_id=parent_id, parent_position=position, finished_at=None)


def family(run_ids: Sequence[UUID], *, with_started: bool = False) -> list[UUID]:
    """These runs and all their descendants: their children and, if asked, the runs they started."""
    found = generation = list(run_ids)
    while generation := [
        child
        for batch in db.chunks(generation)
        for tie in (["parent_id", "origin_id"] if with_started else ["parent_id"])
        for child in Run.objects.filter(**{f"{tie}__in": batch}).values_list("pk", flat=True)
    ]:
        found = found + generation
    return found


def lock_family(run_ids: Sequence[UUID]) -> list[UUID]:
    """Parents first. Until the transaction ends, none of them commits an attempt."""
    members = family(run_ids)
    for batch in db.chunks(members):
        list(runs.locking().filter(pk__in=batch, finished_at=None).values_list("pk"))
    return members


class Standing(Enum):
    """What a run's ancestors make of it."""

    WANTED = auto()
    IN_QUESTION = auto()  # One was revised, and its replay has not reached this run's step yet.
    OVERDUE = auto()
    DISOWNED = auto()


def standing(run: Run) -> Standing:
    found, now = Standing.WANTED, run.now
    if run.origin_id and run.origin_position is not None:
        starting = Step.objects.filter(run_id=run.origin_id, position=run.origin_position)
        if starting.filter(state=StepState.SUPERSEDED).exists():
            return Standing.DISOWNED
        if starting.filter(revision__lt=F("run__revision")).exists():
            found = Standing.IN_QUESTION
    parent_id, position = run.parent_id, run.parent_position
    while parent_id and position is not None:
        step = Step.objects.select_related("run").only(*_OF_AN_ANCESTOR)
        spawning = step.get(run_id=parent_id, position=position)
        parent = spawning.run
        if parent.state == RunState.CANCELLED or spawning.state == StepState.SUPERSEDED:
            return Standing.DISOWNED
        if parent.deadline_at and parent.deadline_at <= now:
            found = Standing.OVERDUE
        elif spawning.revision < parent.revision:
            found = Standing.IN_QUESTION
        parent_id, position = parent.parent_id, parent.parent_position
    return found


_OF_AN_ANCESTOR = (
    *("state", "revision", "run__state", "run__revision"),
    *("run__deadline_at", "run__parent", "run__parent_position"),
)


def check_not_disowned(run: Run) -> None:
    runs.check_not_erased(run)
    if standing(run) == Standing.DISOWNED:
        raise Conflict(
            f"The run {run.id} stems from one that has cancelled or replaced it. "
            "To do its work anyway, start a new run."
        )


def tell_parent(child: Run) -> Run | None:
    """Called after the child's end has committed, so of the last two, one sees both."""
    if child.parent_id is None or unfinished(child.parent_id, child.parent_position).exists():
        return None
    with db.transaction():
        parent = runs.lock(child.parent_id)
        if parent.state != RunState.RUNNING and parent.reason != Reason.CHILDREN:
            return None
        runs.signal(parent)
    return parent
