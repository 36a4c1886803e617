"""`health`."""

from argparse import ArgumentParser, Namespace

from django.core.management import CommandError

from durable_agent.management.drawing import facts, line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import Verb
from durable_agent.reports import health


class Health(Verb):
    """Check the database, migrations, writes, workers, sweeper and backlog. Exits 1 if unwell.

    It fails once all workers are silent for 30 seconds, or a timer or lease is a minute overdue. A
    queued run may wait for BACKLOG_SECONDS, or a minute if its workers are idle.
    """

    takes_user = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "checks", nargs="*", metavar="CHECK", help=f"Only these: {', '.join(health.CHECKS)}."
        )

    def run(self, options: Namespace, output: Output) -> Report:
        if mistake := health.mistake_in(options.checks):
            raise CommandError(mistake)
        found = health.examine(options.checks or health.CHECKS)
        unwell = [name for name, problem in found.items() if problem]
        rows = [
            (name, line(problem, "bold red") if problem else line("ok", "green"))
            for name, problem in found.items()
        ]
        alarm = f"Unwell: {', '.join(unwell)}." if unwell else None
        return Report(health.document(found), [facts(rows)], alarm)
