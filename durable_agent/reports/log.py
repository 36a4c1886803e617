"""One log of who did what, newest first, from the actions and the decisions."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import MAXYEAR, MINYEAR, datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull

from durable_agent import db
from durable_agent.models import Activity, Decision, Run
from durable_agent.reports import counting, times
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import Action
from durable_agent.text import short_name

#: What `Activity` records. The rest of `ACTIONS` are decisions.
_OF_ACTIVITY = "adopt budget cancel erase erase_about error notify pause resume revise unpause"
ACTIONS = sorted([*_OF_ACTIVITY.split(), *map(str, Action)])

_FEW_RUNS = 5_000
_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class Entry:
    """A line of the log, without its note. With no `run`, `subject` is a channel or empty."""

    at: datetime
    action: str
    user: str
    run: UUID | None
    subject: str
    approval: int | None = None
    operation: UUID | None = None  # Of a resolution.
    title: str = ""  # The run's, as the viewer may see it. Empty if the run is gone.


@dataclass(frozen=True)
class Wanted:
    """Conditions that an entry must all meet."""

    run: UUID | None = None
    by: str | None = None
    action: str | None = None
    since: datetime | None = None
    until: datetime | None = None


@dataclass(frozen=True)
class Page:
    entries: list[Entry]
    #: The `after` of the next page, if there is one.
    older: str | None


class _Place(NamedTuple):
    """Where an entry stands in the log, which is sorted by these."""

    at: datetime
    table: int
    pk: int


def page(viewer: Viewer, size: int, wanted: Wanted, after: str = "") -> Page:
    """Each table is read down an index that ends in its time, from where the last page left it."""
    visible, last = _visible(viewer), _parse_place(after)
    streams = []
    for table, (rows, time, columns) in enumerate(_tables()):
        rows = rows.alias(at=F(time)).filter(visible, _meets(wanted), _is_older(table, last))
        newest = rows.order_by(f"-{time}", "-pk").values_list("pk", time, *columns)[: size + 1]
        streams.append([(_Place(at, table, pk), Entry(at, *rest)) for pk, at, *rest in newest])
    found = list(islice(heapq.merge(*streams, key=lambda one: one[0], reverse=True), size))
    entries = [_of_decision(entry) if place.table else entry for place, entry in found]
    is_cut = sum(map(len, streams)) > size
    return Page(_with_titles(entries, viewer), _spell(found[-1][0]) if is_cut else None)


def _tables() -> list[tuple[QuerySet[Any], str, Sequence[str]]]:
    """Each with its time, and the columns of an `Entry` after that."""
    common = ("action", "username", "run_id")
    of_decision = (*common, "operation__step_name", "approval_id", "operation_id")
    return [
        (Activity.objects.all(), "created_at", (*common, "subject")),
        (Decision.objects.all(), "decided_at", of_decision),
    ]


def _meets(wanted: Wanted) -> Q:
    exact = {"run_id": wanted.run, "username": wanted.by, "action": wanted.action}
    lookups = {**exact, "at__gte": wanted.since, "at__lte": wanted.until}
    return Q(**{name: value for name, value in lookups.items() if value})


def _is_older(table: int, last: _Place | None) -> Q:
    if last is None:
        return Q()
    # Never "equal to": SQLite compares times as text, and its clock writes fewer digits.
    is_earlier, is_no_later = Q(at__lte=last.at - _TICK), Q(at__lt=last.at + _TICK)
    if table == last.table:
        return is_no_later & (is_earlier | Q(pk__lt=last.pk))
    return is_no_later if table < last.table else is_earlier


def _spell(place: _Place) -> str:
    return f"{db.aware(place.at).isoformat()}_{place.table}_{place.pk}"


def _parse_place(text: str) -> _Place | None:
    """Read a page's `after`. Anything invalid gives None, and so the newest page."""
    try:
        at, table, pk = text.split("_")
        place = _Place(times.parse_moment(at), int(table[:1]), int(pk[:18]))
    except ValueError:
        return None
    return place if MINYEAR < place.at.year < MAXYEAR else None


def _of_decision(entry: Entry) -> Entry:
    operation = None if entry.approval else entry.operation
    return replace(entry, subject=short_name(entry.subject), operation=operation)


def _with_titles(entries: list[Entry], viewer: Viewer) -> list[Entry]:
    titles = {
        run.pk: viewer.title_of(run)
        for ids in db.chunks(list({one.run for one in entries if one.run}))
        for run in Run.objects.filter(pk__in=ids).only("chain", "given_title")
    }
    return [replace(one, title=titles.get(one.run, "")) if one.run else one for one in entries]


def _visible(viewer: Viewer) -> Q:
    """A condition for the entries of runs that the viewer may see, in the form that is faster."""
    if not viewer.is_limited:
        return Q()
    runs = viewer.limit(Run.objects.all())
    own = runs.filter(pk=OuterRef("run_id")).values("pk")
    return Q(Exists(own) if counting.seems_few(runs, _FEW_RUNS) else IsNull(Subquery(own), False))
