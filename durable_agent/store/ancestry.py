"""What the runs above a run make of it: its parents, and the run whose step started it."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.db.models import F

from durable_agent import db
from durable_agent.models import Run, Step
from durable_agent.rules.states import RunState, StepState


class Ancestry(NamedTuple):
    #: One of them was cancelled, or a revision has replaced the step that this run stems from.
    is_disowned: bool = False
    #: One of them was revised, and its replay has not reached that step yet.
    is_in_question: bool = False
    #: The earliest of its parents' deadlines.
    deadline_at: datetime | None = None


NONE = Ancestry()


def of(run: Run) -> Ancestry:
    is_in_question, deadlines = False, []
    while run.parent_id and run.parent_position is not None:
        steps = Step.objects.select_related("run").only(*_OF_A_PARENT)
        run = (step := steps.get(run_id=run.parent_id, position=run.parent_position)).run
        if run.state == RunState.CANCELLED or step.state == StepState.SUPERSEDED:
            return Ancestry(is_disowned=True)
        is_in_question |= step.revision < run.revision
        deadlines += [run.deadline_at] if run.deadline_at else []
    # By now `run` is the topmost parent, the only one of them that a step can have started.
    if run.origin_id and run.origin_position is not None:
        starting = Step.objects.filter(run_id=run.origin_id, position=run.origin_position)
        for state, revision, latest in starting.values_list(
            "state", "revision", F("run__revision")
        ):
            if state == StepState.SUPERSEDED:
                return Ancestry(is_disowned=True)
            is_in_question |= revision < latest
    return Ancestry(False, is_in_question, min(deadlines, default=None))


def stop_calls_of(run_ids: Sequence[UUID]) -> list[UUID]:
    """Lock these runs and their descendants, so that none commits an attempt meanwhile.

    Their workers read their ancestry once, so this counts as a change that they must see.
    """
    for ids in db.chunks(run_ids):
        list(Run.objects.locked().unfinished().filter(pk__in=ids).values_list("pk"))
    members = list(Run.objects.locked().family(run_ids))
    for ids in db.chunks(members):
        running = Run.objects.filter(pk__in=ids, state=RunState.RUNNING)
        running.update(change_count=F("change_count") + 1)
    return members


_OF_A_PARENT = (
    *("state", "revision", "run__state", "run__revision"),
    *("run__deadline_at", "run__parent", "run__parent_position"),
    *("run__origin_id", "run__origin_position"),
)
