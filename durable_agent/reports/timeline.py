"""Everything that happened to a run, in time order, a page at a time and at a fixed cost.

Each kind of entry is a `Source`. To add a kind, add its source here, and its template as
`run/entries/KIND.html`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import (
    Case,
    DateTimeField,
    Exists,
    F,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    Value,
    When,
)
from django.db.models.functions import Cast, Coalesce

from durable_agent.models import Activity, Attempt, Decision, Observation, Run
from durable_agent.reports import family, redos, run_rows
from durable_agent.reports.family import MadeRuns
from durable_agent.reports.viewers import Viewer
from durable_agent.reports.windows import Window, window
from durable_agent.rules.states import Kind, Outcome, StepState

RUNS_UNDER_A_STEP = 5

_WAITS = (Kind.TIMER, Kind.EVENT, Kind.CHILDREN)

Rows = QuerySet[Any]


@dataclass(frozen=True)
class Span:
    start: datetime
    end: datetime

    @property
    def seconds(self) -> float:
        return max((self.end - self.start).total_seconds(), 0)


@dataclass(frozen=True)
class Entry:
    kind: str
    row: Any
    at: datetime
    span: Span | None = None
    made: MadeRuns | None = None


@dataclass(frozen=True)
class Source:
    #: The run's rows, each with its moment as `at`. Their primary key is an integer.
    rows: Callable[[Run], Rows]
    #: The entries for those of the rows that are on the page.
    entries: Callable[[Rows, Run, Viewer], Iterable[Entry]]
    #: The model whose pages the viewer must be able to open.
    part_of: str = "run"


def page_of(run: Run, viewer: Viewer, size: int, page: int = 1) -> Window[Entry]:
    """The first page holds the latest entries. `run.now` must be set."""
    sources = [source for source in SOURCES if source.part_of not in viewer.barred]
    first, *rest = (
        source.rows(run).annotate(turn=Value(turn)).order_by().values_list("id", "at", "turn")
        for turn, source in enumerate(sources)
    )
    newest_first = first.union(*rest, all=True).order_by("-at", "-turn", "-id")
    keys: Window[Any] = window(newest_first, size, page)
    wanted: dict[int, list[int]] = defaultdict(list)
    for pk, _, turn in keys.rows:
        wanted[turn].append(pk)
    found = {
        (entry.row.pk, turn): entry
        for turn, pks in wanted.items()
        for entry in sources[turn].entries(sources[turn].rows(run).filter(pk__in=pks), run, viewer)
    }
    entries = [found[pk, turn] for pk, _, turn in reversed(keys.rows) if (pk, turn) in found]
    return Window(entries, keys.total, keys.page, keys.pages)


def present(run: Run) -> datetime:
    """Where the spans that are still open end."""
    return run.finished_at or run.now


def _literal(moment: datetime) -> Cast:
    """A time as an SQL expression. Without the cast, MariaDB would take it for text."""
    return Cast(Value(moment), DateTimeField())


def _steps(run: Run) -> Rows:
    """The steps, each at the time it was last stored. An open one stands last, at the present."""
    at = Case(When(state__in=run_rows.OPEN, then=_literal(present(run))), default=F("updated_at"))
    return run.steps.annotate(at=at)


def _step_entries(rows: Rows, run: Run, viewer: Viewer) -> Iterator[Entry]:
    before = run.steps.filter(position__lt=OuterRef("position")).order_by("-position")
    steps: list[Any] = list(
        run_rows.without_large_values(rows)
        .annotate(
            since=Coalesce(Subquery(before.values("updated_at")[:1]), _literal(run.created_at)),
            shows_operation=Exists(viewer.limit(Run.objects.filter(pk=OuterRef("operation__run")))),
        )
        .prefetch_related("operation__attempts", "operation__observations")
    )
    made = family.made_by(run, [step.position for step in steps], RUNS_UNDER_A_STEP, viewer)
    unchanged = redos.with_the_same_result(run, steps)
    for step in steps:
        step.came_out_the_same = step.position in unchanged
        yield Entry("step", step, step.at, _span_of(step), made.get(step.position))


def _span_of(step: Any) -> Span | None:
    """When the step ran. A wait's start is not stored, so the end of the step before it is used."""
    if step.kind in _WAITS:
        may_be_reused = step.revision and step.state not in run_rows.OPEN
        is_known = step.since <= step.at and not may_be_reused
        return Span(step.since, step.at) if is_known else None
    if step.seconds is None or step.state == StepState.RUNNING:
        return None
    return Span(step.updated_at - timedelta(seconds=step.seconds), step.updated_at)


def _approvals(run: Run) -> Rows:
    return run.approvals.annotate(at=F("created_at"))


def _approval_entries(rows: Rows, run: Run, viewer: Viewer) -> Iterator[Entry]:
    for row in rows.select_related("operation").defer("content_json", "preview_json"):
        yield Entry("approval", row, row.at, Span(row.at, row.closed_at or present(run)))


def _attempts(run: Run) -> Rows:
    """The attempts, but for a paid call's successful first one, which its step's entry covers."""
    plain = Q(operation__kind=Kind.PAID, number=1, reported=Outcome.SUCCESS, lost_at=None)
    return Attempt.objects.filter(~plain, operation__run=run).annotate(at=F("started_at"))


def _attempt_entries(rows: Rows, run: Run, viewer: Viewer) -> Iterator[Entry]:
    for row in rows.select_related("operation"):
        span = Span(row.at, row.reported_at or row.lost_at or run.now)
        yield Entry("attempt", row, row.at, None if row.presumed else span)


def _decisions(run: Run) -> Rows:
    rows = Decision.objects.filter(operation__run=run, approval__isnull=False)
    return rows.annotate(at=F("decided_at"))


def _resolutions(run: Run) -> Rows:
    return Decision.objects.filter(operation__run=run, approval=None).annotate(at=F("decided_at"))


def _observations(run: Run) -> Rows:
    """Evidence from lookups and providers. A worker's or a person's has its own entry already."""
    asked = [Observation.LOOKUP, Observation.OUTSIDE]
    rows = Observation.objects.filter(operation__run=run, source__in=asked)
    return rows.annotate(at=F("observed_at"))


def _activity(run: Run) -> Rows:
    """The run's log, but for events from programs, which have their own entries."""
    rows = Activity.objects.filter(run_id=run.pk).exclude(action="notify", user_id="")
    return rows.annotate(at=F("created_at"))


def _events(run: Run) -> Rows:
    return run.events.annotate(at=F("created_at"))


def _event_entries(rows: Rows, run: Run, viewer: Viewer) -> Iterator[Entry]:
    for row in rows.defer("data_json").annotate(inline_data=run_rows.if_small("data_json")):
        yield Entry("event", row, row.at)


def _moments(kind: str, *related: str) -> Callable[[Rows, Run, Viewer], Iterable[Entry]]:
    return lambda rows, *_: (Entry(kind, row, row.at) for row in rows.prefetch_related(*related))


# Entries of one moment stand in this order.
SOURCES = [
    Source(_activity, _moments("activity")),
    Source(_events, _event_entries),
    Source(_approvals, _approval_entries, "approval"),
    Source(_decisions, _moments("decision", "operation"), "approval"),
    Source(_attempts, _attempt_entries, "operation"),
    Source(_observations, _moments("observation", "operation"), "operation"),
    Source(_resolutions, _moments("decision", "operation"), "operation"),
    Source(_steps, _step_entries),
]
