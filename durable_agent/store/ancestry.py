"""Whether the runs above a run still want it.

Those are its parents, and the run whose step started it. If one is cancelled or revised, the gate
holds this run's calls.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.db.models import F, Q, QuerySet

from durable_agent import db
from durable_agent.models import Run, Step
from durable_agent.rules.states import RunState, StepState


class Ancestry(NamedTuple):
    #: A parent was cancelled, or a revision has replaced or left out the step that made this run.
    is_disowned: bool = False
    #: A run above it was revised, and that replay has not reached the step that made it yet.
    is_in_question: bool = False
    #: The earliest of its parents' deadlines.
    deadline_at: datetime | None = None


NONE = Ancestry()

# A step, by its run's id and its position.
_Place = tuple[UUID | None, int | None]


def of(run: Run) -> Ancestry:
    return of_each([run])[run.pk]


def of_each(runs: Sequence[Run]) -> dict[UUID, Ancestry]:
    steps = _load(runs)
    return {run.pk: _judge(run, steps) for run in runs}


def steps_above(run: Run) -> list[Step]:
    """The fan-outs of its parents, and the step that started the topmost of them or it."""
    return list(_load([run]).values())


def _load(runs: Sequence[Run]) -> dict[_Place | None, Step]:
    """The steps above these runs, in one query for each generation."""
    steps: dict[_Place | None, Step] = {}
    generation = list(runs)
    while places := {_parent(run) or _origin(run) for run in generation} - {None}:
        for batch in db.chunks(list(filter(None, places))):
            steps |= {(step.run_id, step.position): step for step in _steps_at(batch)}
        generation = [steps[one].run for one in set(map(_parent, generation)) if one in steps]
    return steps


def _judge(run: Run, steps: Mapping[_Place | None, Step]) -> Ancestry:
    is_in_question, deadlines = False, []
    while step := steps.get(_parent(run)):
        run = step.run
        if run.state == RunState.CANCELLED or _is_dropped(step):
            return Ancestry(is_disowned=True)
        is_in_question |= step.revision < run.revision
        deadlines += [run.deadline_at] if run.deadline_at else []
    # By now `run` is the topmost parent, the only one of them that a step can have started.
    if starting := steps.get(_origin(run)):
        if _is_dropped(starting):
            return Ancestry(is_disowned=True)
        is_in_question |= starting.revision < starting.run.revision
    return Ancestry(False, is_in_question, min(deadlines, default=None))


def _is_dropped(step: Step) -> bool:
    """Whether a revision has replaced it, or has ended without it and cannot be resumed."""
    run = step.run
    is_over = run.has_ended and (run.state != RunState.FAILED or run.erased_at is not None)
    return step.state == StepState.SUPERSEDED or (is_over and step.revision < run.revision)


def _origin(run: Run) -> _Place | None:
    is_started = run.origin_id and run.origin_position is not None
    return (run.origin_id, run.origin_position) if is_started else None


def _parent(run: Run) -> _Place | None:
    is_a_child = run.parent_id and run.parent_position is not None
    return (run.parent_id, run.parent_position) if is_a_child else None


def _steps_at(places: Sequence[_Place]) -> QuerySet[Step]:
    at = Q(*(Q(run_id=run_id, position=position) for run_id, position in places), _connector=Q.OR)
    return Step.objects.filter(at).select_related("run").only(*_OF_A_PARENT).order_by()


def lock_with_descendants(run_ids: Sequence[UUID]) -> list[UUID]:
    """Lock these runs and their descendants, so that none commits an attempt meanwhile.

    Returns all their ids. A worker reads its run's ancestry only once, so this raises the
    `change_count` of those that are running, which makes their workers load them again.
    """
    for ids in db.chunks(run_ids):
        list(Run.objects.locked().unfinished().filter(pk__in=ids).values_list("pk"))
    members = list(Run.objects.locked().family(run_ids))
    for ids in db.chunks(members):
        running = Run.objects.filter(pk__in=ids, state=RunState.RUNNING)
        running.update(change_count=F("change_count") + 1)
    return members


_OF_A_PARENT = (
    *("position", "state", "revision", "is_kept", "run__state", "run__revision", "run__erased_at"),
    *("run__deadline_at", "run__parent", "run__parent_position"),
    *("run__origin_id", "run__origin_position"),
)
