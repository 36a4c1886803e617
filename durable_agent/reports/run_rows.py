"""A run's steps, operations, approvals, events and activity, a bounded page of each at a time.

A long run may have thousands of each. The first page holds those that are still open, and then the
latest, so that what needs attention is never cut off.
"""

from django.db.models import Case, F, Q, QuerySet, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThanOrEqual

from durable_agent.codec import storage
from durable_agent.models import Activity, Approval, Event, Operation, Run, Step
from durable_agent.models.fields import PrivateJSON
from durable_agent.models.querysets import IS_PENDING_APPROVAL, IS_SUPERSEDED, NEEDS_RESOLVING
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.reports.windows import Window, first, window
from durable_agent.rules.plan import PlanNode
from durable_agent.rules.states import (
    OperationState,
    RunState,
    StepState,
)

MAX_INLINE_RESULT = 100_000

OPEN = (StepState.PENDING, StepState.RUNNING)


def steps(run: Run, size: int) -> Window[Step]:
    """In the plan's order. Within a workflow, as they were stored, with the open one last."""
    is_open = Q(state__in=OPEN) | Q(name=run.failed_step)
    rows = run.steps.select_related("operation").current()
    found = window(rows.order_by(first(is_open), "-node_index", "-position"), size)
    found.rows.sort(key=lambda step: (step.node_index, step.state in OPEN, step.position))
    return found


def superseded(run: Run, size: int) -> Window[Step]:
    rows = run.steps.select_related("operation").superseded()
    found = window(rows.order_by("-position"), size)
    found.rows.reverse()
    return found


def steps_before(step: Step) -> QuerySet[Step]:
    """Those that the run passed on its way to this one, in order."""
    earlier = Q(position__lt=step.position)
    if step.state in OPEN:  # A step that was redone on the way is stored after it.
        earlier |= Q(state=StepState.COMPLETED)
    if step.state != StepState.SUPERSEDED:
        earlier = Q(node_index__lt=step.node_index) | (Q(node_index=step.node_index) & earlier)
        earlier &= Q(revision__gte=step.revision) & ~IS_SUPERSEDED
    return (
        without_large_values(step.run.steps.all())
        .filter(earlier)
        .order_by("node_index", "position")
    )


def to_come(run: Run, nodes: list[PlanNode]) -> list[PlanNode]:
    """The nodes of its plan that have no stored step yet."""
    if run.state == RunState.COMPLETED:
        return []
    reached = run.steps.current().order_by().values_list("node_index", flat=True)
    places = set(reached.distinct())
    return [node for place, node in enumerate(nodes) if place not in places]


def operations(run: Run, size: int, page: int = 1, viewer: Viewer = ANYONE) -> Window[Operation]:
    """The run's own, and those of other runs that its steps reached by a business key."""
    shared = run.steps.exclude(operation=None).exclude(operation__run=run)
    reached = list(shared.values_list("operation_id", flat=True))
    rows = Operation.objects.calls().filter(Q(run=run) | Q(pk__in=reached))
    keeps_a_key = Q(held_key__isnull=False) & ~Q(state=OperationState.DONE)
    rows = viewer.limit(rows).order_by(first(NEEDS_RESOLVING, keeps_a_key), "-created_at", "-pk")
    found = window(rows.prefetch_related("attempts", "observations"), size, page)
    found.rows.sort(key=lambda operation: (operation.created_at, operation.pk))
    return found


def approvals(run: Run, size: int) -> Window[Approval]:
    rows = run.approvals.select_related("operation").prefetch_related("decisions")
    found = window(rows.order_by(first(IS_PENDING_APPROVAL), "-pk"), size)
    found.rows.sort(key=lambda approval: approval.pk)
    return found


def untaken_events(run: Run, size: int) -> Window[Event]:
    """Oldest first, as `wait_for` takes them."""
    return window(run.events.filter(is_taken=False).order_by("pk"), size)


def activity(run: Run, size: int) -> Window[Activity]:
    found = window(Activity.objects.filter(run_id=run.pk).order_by("-pk"), size)
    found.rows.reverse()
    return found


def without_large_values(steps: QuerySet[Step]) -> QuerySet[Step]:
    """`inline_result` is None where the result is too long to show among others."""
    rows = steps.select_related("operation").defer("result_json", "retry_call_json")
    annotated: QuerySet[Step] = rows.annotate(
        has_result=Q(result_json__isnull=False), inline_result=if_small("result_json")
    )
    return annotated


def if_small(column: str) -> Case:
    """The column's text, or NULL if it is long or refers to a file in `STORAGE`."""
    return Case(
        When(Q(**{f"{column}__startswith": storage.PREFIX}), then=None),
        When(LessThanOrEqual(Length(column), MAX_INLINE_RESULT), then=F(column)),
        output_field=PrivateJSON(),
    )
