"""`list`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, QuerySet
from rich.console import RenderableType

from durable_agent import db
from durable_agent.management import drawing, filters, lookup
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import Verb
from durable_agent.models import Approval, Event, Operation, Run, Step
from durable_agent.reports import concerning, documents, family
from durable_agent.reports.documents import Document
from durable_agent.reports.search import search
from durable_agent.reports.viewers import Viewer
from durable_agent.store.receipts import timestamp
from durable_agent.text import count, short_name


class List(Verb):
    """List runs, operations or approvals, newest first."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("what", nargs="?", choices=list(_KINDS), default="runs", help="Default: %(default)s.")
        add("--parent", metavar="RUN", help="Only the children of this run, or what is theirs.")
        add("--search", metavar="TERM", help="What the admin's search box finds for this term.")
        add("--limit", type=filters.limit, default=50, help="Default: %(default)s.")
        filters.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        kind, user = _KINDS[options.what], lookup.acting(options)
        rows = kind.choose(options).defer(*kind.large)
        if options.parent is not None:
            rows = rows.filter(**{kind.parent: lookup.run(options.parent, user)})
        if options.search is not None:
            rows = search(rows, options.search.strip(), user, output.warn)
        found = list(rows.order_by("-pk")[: options.limit + 1])  # Ids sort by time.
        is_cut = len(found) > options.limit
        shown, viewer = found[: options.limit], Viewer(user)
        concerning.attach(shown, viewer)
        described = zip(shown, kind.describe(shown, viewer), strict=True)
        listing = {
            options.what: [one | documents.about(row.whom) for row, one in described],
            "total": rows.count() if is_cut else len(found),
            "truncated": is_cut,
        }
        return Report(listing, _view(listing, options.what))


def _runs(runs: list[Run], viewer: Viewer) -> list[Document]:
    children = family.count_by_state((run.pk for run in runs), viewer)
    revised = [run for run in runs if run.revision]
    superseded = _counts(Step.objects.superseded(), revised)
    events = _counts(Event.objects.filter(is_taken=False), runs)
    return [
        {
            **documents.run(run, viewer),
            "children_by_state": children[run.pk],
            "totals": {"superseded": superseded.get(run.pk, 0), "events": events.get(run.pk, 0)},
        }
        for run in runs
    ]


def _counts(rows: QuerySet[Any], runs: list[Run]) -> dict[UUID, int]:
    counted = rows.order_by().values_list("run").annotate(Count("pk"))
    batches = db.chunks(runs)
    return {run: number for batch in batches for run, number in counted.filter(run__in=batch)}


def _notes(run: Document) -> Iterator[str]:
    if run["parent"]:
        yield f"child of {run['parent']}"
    if run["children_by_state"]:
        yield f"children: {drawing.tally(run['children_by_state'])}"
    if run["revision"]:
        superseded = count(run["totals"]["superseded"], "step")
        yield f"revision {run['revision']}, {superseded} superseded"
    if run["deadline_at"]:
        yield f"deadline {drawing.moment(run['deadline_at'], '%Y-%m-%d %H:%M')}"
    if run["totals"]["events"]:
        yield f"{count(run['totals']['events'], 'event')} not taken"


def _draw_run(run: Document) -> Iterator[RenderableType]:
    started = drawing.moment(run["created_at"], "%Y-%m-%d %H:%M")
    yield drawing.line(f"{run['id']}  {started}  ") + drawing.state(run["state"], run["reason"])
    yield drawing.about(run)
    if notes := "; ".join(_notes(run)):
        yield drawing.line(f"  {notes}", "dim")
    if run["halted"]:
        yield drawing.line(f"  {run['halted']}", "yellow")


def _operations(operations: list[Operation], viewer: Viewer) -> list[Document]:
    return [
        {
            "id": str(one.id),
            "run": str(one.run_id),
            "step": one.step_name,
            "kind": one.kind,
            "channel": one.channel,
            "state": one.state,
            "dispute": one.dispute or None,
            "attempt": one.attempt_count,
            "created_at": timestamp(one.created_at),
        }
        for one in operations
    ]


def _draw_operation(one: Document) -> Iterator[RenderableType]:
    state = drawing.state(one["state"], one["dispute"])
    yield drawing.line(f"{one['id']}  attempt {one['attempt']}  ") + state
    yield drawing.line(f"  {short_name(one['step'])}  {one['channel']}  run {one['run']}", "dim")


def _approvals(approvals: list[Approval], viewer: Viewer) -> list[Document]:
    pairs = zip(approvals, documents.sends(approvals, viewer), strict=True)
    return [documents.approval_in_brief(one, viewer) | send for one, send in pairs]


def _draw_approval(one: Document) -> Iterator[RenderableType]:
    state = drawing.state(one["state"], "careful" if one["careful"] else None)
    yield drawing.line(f"{one['id']}  run {one['run']}  ") + state
    yield drawing.line(f"  {one['title']}", "dim")
    if one["send"]:
        yield drawing.line("  ") + drawing.send(one["send"])


class _Kind(NamedTuple):
    choose: Callable[[Namespace], QuerySet[Any]]
    large: Sequence[str]
    parent: str
    describe: Callable[[list[Any], Viewer], list[Document]]
    draw: Callable[[Document], Iterator[RenderableType]]


_CONTENT = ("content_json", "preview_json")
_KINDS = {
    "runs": _Kind(filters.runs, family.LARGE_COLUMNS, "parent", _runs, _draw_run),
    "operations": _Kind(filters.operations, (), "run__parent", _operations, _draw_operation),
    "approvals": _Kind(filters.approvals, _CONTENT, "run__parent", _approvals, _draw_approval),
}


def _view(listing: Document, what: str) -> Iterator[RenderableType]:
    if not (rows := listing[what]):
        yield drawing.line(f"No {what.removesuffix('s')} matches.")
    for row in rows:
        yield from _KINDS[what].draw(row)
        if whom := drawing.whom(row):
            yield drawing.line(f"  about {whom}", "dim")
    if listing["truncated"]:
        yield drawing.line(
            f"\nThese are the newest {len(rows):,} of {listing['total']:,}. "
            "Raise --limit, or add a filter."
        )
