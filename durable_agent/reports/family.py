"""A run's children, the runs that it started, and those below it that keep it waiting."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from uuid import UUID

from django.db.models import Count, Exists, OuterRef, Q, expressions
from django.db.models.functions import RowNumber

from durable_agent import db
from durable_agent.models import Operation, Run
from durable_agent.models.querysets import OUTCOME_COLUMNS
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.reports.windows import Window, first, window
from durable_agent.rules.states import Reason, RunState

LARGE_COLUMNS = ("plan_json", *OUTCOME_COLUMNS)

_OF_A_GENERATION = 100
_IN_TROUBLE = Q(state__in=[RunState.BLOCKED, RunState.FAILED])
_URGENCY = first(_IN_TROUBLE, Q(reason=Reason.APPROVAL), Q(finished_at=None))
_IN_BRIEF = (
    *("chain", "given_title", "state", "reason", "created_at", "finished_at"),
    *("place", "parent_position", "origin_position"),
)


@dataclass
class MadeRuns:
    """The runs that one step made."""

    runs: list[Run] = field(default_factory=list)
    count_by_state: dict[str, int] = field(default_factory=dict)

    @property
    def left_out(self) -> int:
        return sum(self.count_by_state.values()) - len(self.runs)


def children(run: Run, size: int, page: int = 1, viewer: Viewer = ANYONE) -> Window[Run]:
    """Those that need a person come first, then the other unfinished ones."""
    rows = viewer.limit(run.children.defer(*LARGE_COLUMNS))
    return window(rows.order_by(_URGENCY, "-parent_position", "place"), size, page)


def made_by(run: Run, positions: list[int], size: int, viewer: Viewer) -> dict[int, MadeRuns]:
    """For each of these steps that fanned out or started runs, the most urgent of those."""
    found: dict[int, MadeRuns] = defaultdict(MadeRuns)
    for owner, step in (("parent_id", "parent_position"), ("origin_id", "origin_position")):
        rows = viewer.limit(Run.objects.filter(**{owner: run.pk, f"{step}__in": positions}))
        groups = rows.values_list(step, "state").annotate(Count("pk")).order_by("state")
        for position, state, number in groups:
            found[position].count_by_state[state] = number
        turn = expressions.Window(RowNumber(), step, [_URGENCY, "place", "created_at"])
        ranked = rows.annotate(turn=turn).filter(turn__lte=size).order_by("turn")
        for made in ranked.only(*_IN_BRIEF):
            found[getattr(made, step)].runs.append(made)
    return dict(found)


def count_by_state(run_ids: Iterable[UUID], viewer: Viewer = ANYONE) -> dict[UUID, dict[str, int]]:
    """For each run, how many of its children are in each state."""
    found: dict[UUID, dict[str, int]] = defaultdict(dict)
    for batch in db.chunks(list(run_ids)):
        groups = viewer.limit(Run.objects.filter(parent__in=batch)).values_list("parent", "state")
        for parent, state, number in groups.annotate(Count("pk")).order_by("state"):
            found[parent][state] = number
    return found


def most_troubled(run: Run) -> list[UUID]:
    """The run, and of each generation below it those most likely to hold up an action on it."""
    is_unsettled = Q(Exists(Operation.objects.unsettled().filter(run=OuterRef("pk"))))
    urgency = first(is_unsettled, Q(finished_at=None), ~Q(state=RunState.COMPLETED))
    found, generation = [run.pk], [run.pk]
    while generation:
        below = Run.objects.filter(parent__in=generation).order_by(urgency)
        found += (generation := list(below.values_list("pk", flat=True)[:_OF_A_GENERATION]))
    return found


def needing_a_person(run_ids: Iterable[UUID], viewer: Viewer = ANYONE) -> dict[UUID, str]:
    """The state of each run below these, at any depth, that is blocked or waits for approval."""
    tops = set(run_ids)
    needs_one = Q(state=RunState.BLOCKED) | Q(reason=Reason.APPROVAL)
    on_the_way = viewer.limit(Run.objects.filter(needs_one | Q(reason=Reason.CHILDREN)))
    below = [pk for pk in on_the_way.order_by("pk").family(tops) if pk not in tops]
    states = {
        pk: state
        for batch in db.chunks(below)
        for pk, state in Run.objects.filter(needs_one, pk__in=batch).values_list("pk", "state")
    }
    return {pk: states[pk] for pk in below if pk in states}  # The nearest first.
