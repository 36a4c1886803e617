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
        add("--limit", type=filters.limit, default=50, help="Default: %(default)s.")

    def run(self, options: Namespace, output: Output) -> Report:
        user = lookup.acting(options)
        run = None if options.run is None else lookup.run(options.run, user).pk
        found = log.page(Viewer(user), options.limit, run=run, by=options.by)
        listing = {"entries": list(map(_document, found.entries)), "truncated": bool(found.older)}
        return Report(listing, _view(listing))


def _document(entry: log.Entry) -> Document:
    return {
        "at": timestamp(entry.at),
        "action": entry.action,
        "user": entry.user or None,
        "run": entry.run and str(entry.run),
        "subject": entry.subject or None,
    }


def _view(listing: Document) -> Iterator[RenderableType]:
    for one in listing["entries"]:
        said = pages.activity(one).replace("\n", "\\n")
        yield drawing.line(f"{drawing.moment(one['at'])}  {one['run'] or 'channel':36}  {said}")
    if not listing["entries"]:
        yield drawing.line("Nothing is logged.")
    if listing["truncated"]:
        yield drawing.line("\nThere are older entries. Raise --limit.")
