"""`show`."""

from argparse import ArgumentParser, Namespace

from durable_agent.management import filters, lookup, run_page
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import RUN_HELP, Verb
from durable_agent.reports import run_document
from durable_agent.reports.viewers import Viewer


class Show(Verb):
    """Show a run: its steps and errors, children, approvals with their digests, and operations.

    It also prints the command that would move the run. `-v 2` adds tracebacks. An input or a result
    is cut after 50 values, except in JSON. An approval's content is never cut.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run", metavar="RUN", help=RUN_HELP)
        parser.add_argument(
            "--limit",
            type=filters.limit,
            default=20,
            help="How many steps, children, operations and so on. Default: %(default)s of each.",
        )

    def run(self, options: Namespace, output: Output) -> Report:
        user = lookup.acting(options)
        shown = run_document.of(lookup.run(options.run, user), options.limit, Viewer(user))
        return Report(shown, run_page.draw(shown, tracebacks=options.verbosity > 1))
