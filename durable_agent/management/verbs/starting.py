"""`start`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from uuid import UUID

from rich.console import RenderableType

from durable_agent.bulk import records
from durable_agent.bulk.records import FieldTemplate, Record, Shape
from durable_agent.management import drawing, filters, lookup, pages, waiting
from durable_agent.management.batch import Batch, Templates
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs import budgeting
from durable_agent.management.verbs.base import Verb
from durable_agent.models import Run
from durable_agent.reports import documents, family
from durable_agent.reports.documents import Document
from durable_agent.rules.states import Reason, RunState
from durable_agent.text import count

MAX_DEADLINE = 100 * 365 * 86_400


class Start(Verb):
    """Start a chain of the named tasks: once, or for each record of a file.

    A file's runs start in one transaction. A record whose key has a run already starts nothing, so
    an import can be repeated. The same key with other content is an error.

    `--wait` waits through retries, and through sleeps and timeouts of up to a minute, but not for a
    person or a closed gate. It then exits 1 if a run has failed or is blocked.
    """

    takes_user = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("tasks", nargs="+", metavar="TASK", help="A task's name, or the last part of it.")
        source = parser.add_mutually_exclusive_group().add_argument
        source("--input", metavar="JSON", help="The first task's one argument.")
        source(
            "--each",
            metavar="FILE",
            help="CSV or NDJSON, or - for standard input. One bad record starts nothing.",
        )
        add(
            "--key",
            metavar="TEMPLATE",
            help='Such as "ticket:{id}". A key that has a run already starts nothing.',
        )
        add("--title", metavar="TEMPLATE", help='For lists, such as "Refund for {name}".')
        add(
            "--about",
            action="append",
            metavar="TEMPLATE",
            help='Whom or what the run concerns, such as "{email}". Repeat it for several.',
        )
        add("--label", type=filters.label, action="append", metavar="K=V", help="For every run.")
        add("--by", metavar="USER", help="Who starts them, by login name.")
        add("--deadline", type=_deadline, metavar="SECONDS", help="Cancel a run that takes longer.")
        budgeting.add_limits(parser, "budget-")
        add("--wait", action="store_true", help="Until each run ends, or will not move soon.")

    def run(self, options: Namespace, output: Output) -> Report:
        tasks = [lookup.task(name) for name in options.tasks]
        by = None if options.by is None else lookup.user(options.by)
        limits = {"deadline": options.deadline, "budget": budgeting.given(options)}
        templates = Templates(
            key=None if options.key is None else FieldTemplate(options.key),
            title=FieldTemplate(options.title, "title") if options.title else None,
            about=[FieldTemplate(one, "about") for one in options.about or ()],
        )
        shape = Shape.of(tasks[0], also=templates.fields)
        batch = Batch(tasks, shape, templates, source=options.each)
        with output.progress("Checking", None) as advance:
            batch.check(_records(options, shape, output), advance)
        with output.progress("Starting", len(batch)) as advance:
            labels = dict(options.label or [])
            started = batch.start(advance, labels=labels, by=by, **limits)
        new = sum(one["new"] for one in started)
        report: Document = {"new": new, "existing": len(started) - new, "runs": started}
        alarm = _wait(report, output) if options.wait else None
        return Report(report, _view(report), alarm)


def _deadline(text: str) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(text)) <= MAX_DEADLINE:
            return seconds
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and within 100 years.")


def _records(options: Namespace, shape: Shape, output: Output) -> Iterator[Record]:
    if options.each is not None:
        yield from records.read(options.each, shape, output.warn)
    elif options.input is not None:
        yield Record(1, records.json_text.parse(options.input, "--input"))
    else:
        yield Record(1, records.NO_INPUT)


def _wait(report: Document, output: Output) -> str | None:
    """Add to the report where each run came to rest. Returns the alarm, if there is cause."""
    rest = waiting.until_at_rest({one["id"] for one in report["runs"]}, output)
    for one in report["runs"]:
        one["state"], one["reason"] = rest[one["id"]]
    if len(report["runs"]) == 1:
        [only] = report["runs"]
        only.update(documents.outcome(Run.objects.get(pk=only["id"])))
    states = [state for state, _ in rest.values()]
    found = [
        f"{count(number, 'run')} {state}"
        for state in (RunState.FAILED, RunState.BLOCKED)
        if (number := states.count(state))
    ]
    parents = [UUID(pk) for pk, (_, reason) in rest.items() if reason == Reason.CHILDREN]
    if below := list(family.needing_a_person(parents).values()).count(RunState.BLOCKED):
        found.append(f"{count(below, 'child run')} blocked")
    return f"{' and '.join(found)}. `manage.py durable show RUN` says why." if found else None


def _view(report: Document) -> Iterator[RenderableType]:
    runs, first = report["runs"], report["runs"][0]
    if len(runs) > 1:
        existing = f"; {report['existing']:,} existed already" if report["existing"] else ""
        yield line(f"Started {count(report['new'], 'new run')}{existing}.")
        rests = Counter((one["state"], one["reason"]) for one in runs if "state" in one)
        for (state, reason), number in rests.most_common():
            yield line(f"  {number:>9,}  ") + drawing.state(state, reason)
    elif not first["new"]:
        yield line(f"Started nothing: the key has the run {first['id']} already.")
    elif "state" not in first:
        yield line(f"Started the run {first['id']}.")
    if "result" in first:
        yield from pages.summary(first)
        yield from pages.result(first)
        if first["reason"]:
            yield drawing.command(f"show {first['id']}")
