"""`revise`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management.base import CommandError

from durable_agent import api
from durable_agent.bulk.records import json_text
from durable_agent.management import lookup
from durable_agent.management.drawing import command, line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import RUN_HELP, Verb
from durable_agent.reports import documents
from durable_agent.reports.viewers import Viewer


class Revise(Verb):
    """Take a run through its steps again. Those whose input is unchanged are reused."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME", "default": []}
        add("run", metavar="RUN", help=RUN_HELP)
        add("--input", metavar="JSON", help="A new first argument for the first task.")
        add("--redo", **names, help="Steps to run again, even with the same input.")
        add("--keep", **names, help="Steps whose result stands for other input, or all-paid.")
        add("--resend", **names, help="Steps that have sent, to send again as new operations.")
        add("--note", default="", help="For --resend: why it is to be sent again.")

    def run(self, options: Namespace, output: Output) -> Report:
        if options.resend and not (options.user and options.note.strip()):
            raise CommandError("--resend sends a second time, so add --user USER and --note TEXT.")
        given, user = options.input is not None, lookup.acting(options)
        run = api.revise(
            lookup.run(options.run, user),
            **({"input": json_text.parse(options.input, "--input")} if given else {}),
            redo=options.redo,
            keep=options.keep,
            resend=options.resend,
            user=user,
            note=options.note,
        )
        run.refresh_from_db()
        done = line(f"{run} is {run.state}, in revision {run.revision}.")
        return Report(documents.run(run, Viewer(user)), [done, command(f"show {run.id}")])
