"""`notify`."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from durable_agent import api
from durable_agent.bulk.records import json_text
from durable_agent.management import lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import RUN_HELP, Verb
from durable_agent.reports import documents, stopped_at
from durable_agent.reports.viewers import Viewer


class Notify(Verb):
    """Deliver an event to a run's wait_for. One that comes early is kept."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run", metavar="RUN", help=RUN_HELP)
        parser.add_argument("name", metavar="NAME", help="The event's name.")
        parser.add_argument("--data", metavar="JSON", help="What wait_for returns. Default: null.")

    def run(self, options: Namespace, output: Output) -> Report:
        user = lookup.acting(options)
        run, name = lookup.run(options.run, user), options.name
        data = None if options.data is None else json_text.parse(options.data, "--data")
        awaited = stopped_at.awaited_event(run)
        is_delivered = api.notify(run, name, data, user=user)
        run.refresh_from_db()
        if not is_delivered:
            raise CommandError(
                f"The event {name!r} was not delivered: the run {run.id} has ended as {run.state}. "
                "Only an unfinished run takes events."
            )
        if awaited not in (None, name):
            output.warn(f"The run waits for {awaited!r}, so {name!r} is kept for later.")
        view = [line(f"Delivered {name!r} to {run}.")]
        return Report({**documents.run(run, Viewer(user)), "event": name}, view)
