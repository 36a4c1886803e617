"""`log`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from rich.console import RenderableType

from durable_agent.management import drawing, filters, lookup, pages
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import RUN_HELP, Verb
from durable_agent.reports import log
from durable_agent.reports.documents import Document
from durable_agent.reports.viewers import Viewer
from durable_agent.store.receipts import timestamp
from durable_agent.text import storable


class Log(Verb):
    """List who did what, newest first: every action and decision, on runs and on channels."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("run", nargs="?", metavar="RUN", help=RUN_HELP)
        add("--by", type=storable, metavar="USER", help="Only what this login name did.")
        add("--action", choices=log.ACTIONS, metavar="ACTION", help="One of %(choices)s.")
        add("--since", type=filters.since, metavar="WHEN", help="2030-01-31, or an age like 2h.")
        add("--until", type=filters.until, metavar="WHEN", help="A date includes its day.")
        add("--limit", type=filters.limit, default=50, help="Default: %(default)s.")

    def run(self, options: Namespace, output: Output) -> Report:
        user = lookup.acting(options)
        run = None if options.run is None else lookup.run(options.run, user).pk
        wanted = log.Wanted(run, options.by, options.action, options.since, options.until)
        found = log.page(Viewer(user), options.limit, wanted)
        listing = {"entries": list(map(_document, found.entries)), "truncated": bool(found.older)}
        return Report(listing, _view(listing))


def _document(entry: log.Entry) -> Document:
    return {
        "at": timestamp(entry.at),
        "action": entry.action,
        "user": entry.user or None,
        "run": entry.run and str(entry.run),
        "title": entry.title or None,
        "approval": entry.approval,
        "operation": entry.operation and str(entry.operation),
        "subject": entry.subject or None,
    }


def _view(listing: Document) -> Iterator[RenderableType]:
    for one in listing["entries"]:
        said = "".join([pages.activity(one), *_acted_on(one)]).replace("\n", "\\n")
        target = one["run"] or ("channel" if one["subject"] else "customer")
        yield drawing.line(f"{drawing.moment(one['at'])}  {target:36}  {said}")
    if not listing["entries"]:
        yield drawing.line("Nothing is logged.")
    if listing["truncated"]:
        yield drawing.line("\nThere are older entries. Raise --limit, or give --until.")


def _acted_on(entry: Document) -> Iterator[str]:
    yield from (f", {row} {entry[row]}" for row in ("approval", "operation") if entry[row])
    if entry["title"]:
        yield f" ({storable(entry['title'], drawing.MAX_TITLE)})"
