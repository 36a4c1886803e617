"""One log of who did what, newest first, from the actions and the decisions."""

import heapq
import re
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull

from durable_agent.models import Activity, Decision, Run
from durable_agent.reports import counting
from durable_agent.reports.viewers import Viewer
from durable_agent.text import short_name

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")
_NEWEST = 10**18 - 1
_FEW_RUNS = 5_000


class Entry(NamedTuple):
    """It holds no payload and no note. With no `run`, its `subject` is a channel."""

    at: datetime
    action: str
    user: str
    run: UUID | None
    subject: str


@dataclass(frozen=True)
class Page:
    entries: list[Entry]
    #: The `after` of the next page, if there is one.
    older: str | None


def page(
    viewer: Viewer, size: int, *, after: str = "", run: UUID | None = None, by: str | None = None
) -> Page:
    """Each table is read down its primary key, from where the page before this one left it."""
    cursor = _CURSOR.fullmatch(after)
    below = [int(pk) for pk in cursor.groups()] if cursor else [_NEWEST, _NEWEST]
    tables: list[tuple[QuerySet[Any], str, str]] = [
        (Activity.objects.all(), "created_at", "subject"),
        (Decision.objects.all(), "decided_at", "operation__step_name"),
    ]
    wanted = {name: value for name, value in {"run_id": run, "username": by}.items() if value}
    streams, visible = [], _visible(viewer)
    for table, (rows, time, subject) in enumerate(tables):
        rows = rows.filter(visible, pk__lt=below[table], **wanted).order_by("-pk")
        columns = rows.values_list("pk", time, "action", "username", "run_id", subject)
        streams.append([(table, pk, Entry(*rest)) for pk, *rest in columns[: size + 1]])
    entries = []
    newest_first = heapq.merge(*streams, key=lambda found: found[2].at, reverse=True)
    for table, pk, entry in islice(newest_first, size):
        below[table] = pk
        entries.append(entry._replace(subject=short_name(entry.subject)) if table else entry)
    is_cut = sum(map(len, streams)) > size
    return Page(entries, "-".join(map(str, below)) if is_cut else None)


def _visible(viewer: Viewer) -> Q:
    """A large tenant soon fills a page. For a join, PostgreSQL would start workers first."""
    if not viewer.is_limited:
        return Q()
    runs = viewer.limit(Run.objects.all())
    own = runs.filter(pk=OuterRef("run_id")).values("pk")
    return Q(Exists(own) if counting.seems_few(runs, _FEW_RUNS) else IsNull(Subquery(own), False))
