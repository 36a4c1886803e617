"""Saying whom the rows of a list concern. It is a payload, and takes one query for all the rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Min, Q, Window
from django.db.models.functions import RowNumber

from durable_agent import db
from durable_agent.codec.columns import Locked
from durable_agent.models import Identifier, Operation, Run
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.identifiers import MAX_FOR_A_RUN, IdentifierKind
from durable_agent.text import storable

_IN_A_LINE, _LENGTH_IN_A_LINE = 3, 100
_SHOWN = (IdentifierKind.TITLE, IdentifierKind.ABOUT, IdentifierKind.RECIPIENT)


class Whom(NamedTuple):
    title: str = ""  # Of the row's run, if it was given one.
    about: Sequence[str] = ()  # A call's own recipients come before those of its run.
    has_more: bool = False

    @property
    def in_brief(self) -> str:
        shown = ", ".join(storable(one, _LENGTH_IN_A_LINE) for one in self.about[:_IN_A_LINE])
        return f"{shown} and more" if self.has_more or self.about[_IN_A_LINE:] else shown

    def __str__(self) -> str:
        return " · ".join(filter(None, [self.in_brief, storable(self.title, _LENGTH_IN_A_LINE)]))


def attach(rows: Iterable[Any], viewer: Viewer, most: int = 10) -> None:
    """Set `whom` on each of these runs, operations or approvals, which are all of one model.

    A run gets the recipients of all its calls, and the others only those of their own.
    """
    rows = list(rows)
    for row in rows:
        row.whom = Whom()
    for batch in db.chunks(rows if viewer.sees_payloads else []):
        places = [_place(row) for row in batch]
        found = _load(places, most)
        for row, (run_id, operation_id) in zip(batch, places, strict=True):
            own = found[run_id, operation_id, IdentifierKind.RECIPIENT]
            of_run = found[run_id, None, IdentifierKind.ABOUT]
            about = list(dict.fromkeys(own + of_run if operation_id else of_run + own))
            title = "".join(found[run_id, None, IdentifierKind.TITLE])
            row.whom = Whom(title, about[:most], max(map(len, (own, of_run, about))) > most)


def attached(row: Any) -> Whom:
    return getattr(row, "whom", Whom())


def of(row: Any, viewer: Viewer) -> Whom:
    """Whom one row concerns, with more identifiers than a line of a list has room for."""
    attach([row], viewer, MAX_FOR_A_RUN)
    return attached(row)


def _place(row: Any) -> tuple[UUID, UUID | None]:
    if isinstance(row, Run):
        return row.pk, None
    return row.run_id, row.pk if isinstance(row, Operation) else row.operation_id


def _load(places: Sequence[tuple[UUID, UUID | None]], most: int) -> dict[Any, list[str]]:
    """By place and kind, up to one more than `most`. A run may have made thousands of sends."""
    rows = Identifier.objects.filter(run__in={run_id for run_id, _ in places})
    within = ["run", "kind"]
    if calls := {operation_id for _, operation_id in places if operation_id}:
        rows = rows.filter(Q(operation_id=None) | Q(operation_id__in=calls))
        within.append("operation_id")
    distinct = rows.filter(kind__in=_SHOWN).values(*within, "digest")
    firsts = distinct.annotate(first=Min("pk")).values("first")
    rows = Identifier.objects.filter(pk__in=firsts).order_by("pk")
    rows = rows.alias(number=Window(RowNumber(), partition_by=within, order_by="pk"))
    found = defaultdict(list)
    for one in rows.filter(number__lte=most + 1):
        text = "(unreadable)" if isinstance(one.text, Locked) else one.text
        found[one.run_id, one.operation_id if calls else None, one.kind].append(text)
    return found
