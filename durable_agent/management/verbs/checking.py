"""`check`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from rich.console import RenderableType

from durable_agent.management import drawing, filters, lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import Verb
from durable_agent.models import Run
from durable_agent.reports import documents
from durable_agent.reports.documents import Document
from durable_agent.reports.viewers import Viewer
from durable_agent.runs import dry_replay
from durable_agent.text import count, storable

_WITHHELD = "This code would stop it. Why may quote a payload, which this user may not see."


class Check(Verb):
    """Replay unfinished and failed runs against this code, executing no step. Use before a deploy.

    It lists the runs that the code would block or fail, or that wait for a later version, and exits
    1 if there is any. It cannot see past a run's first unfinished step.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--limit",
            type=filters.limit,
            default=50,
            help="How many to list. All are checked and counted. Default: %(default)s.",
        )
        filters.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        unfinished = filters.runs(options).unfinished_or_failed()
        checked, stopped, viewer = 0, 0, Viewer(lookup.acting(options))
        listed: list[Document] = []
        with output.progress("Replaying", unfinished.count()) as advance:
            for stub in filters.one_by_one(unfinished):
                advance(1)
                if (run := Run.objects.unfinished_or_failed().filter(pk=stub.pk).first()) is None:
                    continue
                checked += 1
                if obstacle := _obstacle(run):
                    stopped += 1
                    if len(listed) < options.limit:
                        said = obstacle if viewer.sees_payloads else _WITHHELD
                        listed.append({**documents.run(run, viewer), "obstacle": said})
        report = {"ok": not stopped, "checked": checked, "stopped": stopped, "runs": listed}
        alarm = f"This code would block or fail {count(stopped, 'run')}." if stopped else None
        return Report(report, _view(report), alarm)


def _obstacle(run: Run) -> str | None:
    try:
        return dry_replay.obstacle(run)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A workflow may even call sys.exit().
        return storable(f"Replaying it raised {error!r}: fix the workflow.", 1_000)


def _view(report: Document) -> Iterator[RenderableType]:
    for run in report["runs"]:
        yield line(f"{run['id']}  ") + drawing.state(run["state"], run["reason"])
        yield drawing.about(run)
        yield line(f"  {run['obstacle']}\n")
    checked, stopped = count(report["checked"], "run"), report["stopped"]
    if not stopped:
        yield line(f"Replayed {checked}: this code would block none.", "green")
        return
    yield line(f"Replayed {checked}: this code would block or fail {stopped:,}.", "bold red")
    if stopped > len(report["runs"]):
        yield line(f"These are the first {len(report['runs']):,}. Raise --limit, or add a filter.")
