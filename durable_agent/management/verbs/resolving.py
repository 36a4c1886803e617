"""`resolve` and `compensate`: a named person's word on an unknown outcome or a dispute."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

from django.core.management.base import CommandError
from rich.console import RenderableType

from durable_agent import api
from durable_agent.bulk import acts, records
from durable_agent.bulk.records import json_text
from durable_agent.bulk.records.resolution import SHAPE
from durable_agent.bulk.settlement import Fate, Settlement, rolled_back
from durable_agent.management import drawing, filters, lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs import many
from durable_agent.management.verbs.base import Verb
from durable_agent.reports import documents, operation_record
from durable_agent.reports.documents import Document
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import OperationState
from durable_agent.text import count

_OPERATION_HELP = "Its id, from `status` or `show RUN`."


class Resolve(Verb):
    """Settle an unknown outcome or a dispute, once you have checked with the provider.

    With filters, it resends or abandons all the unknown operations that they choose. `--yes` then
    needs the digest that `--dry-run` printed, and nothing changes if the list differs from that
    one.
    """

    needs_user = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("operation", nargs="?", metavar="OPERATION", help=_OPERATION_HELP)
        add(
            "--attempt",
            type=int,
            metavar="N",
            help="The attempt that you checked. With --each: for the records that name none.",
        )
        add("--note", required=True, help="What you found, and where.")
        way = parser.add_mutually_exclusive_group(required=True).add_argument
        way("--happened", metavar="REF", help="It took effect, under this id of the provider's.")
        way("--resend", action="store_true", help="It had no effect: make the call again.")
        way("--abandon", action="store_true", help="Give it up. The step fails.")
        way(
            "--each",
            metavar="FILE",
            help="Many at once, from CSV or NDJSON with the fields operation, attempt, and either "
            "ref (and result) or resolution: resend or abandon. One bad record resolves nothing.",
        )
        add("--result", metavar="JSON", help="With --happened: what the call would have returned.")
        add("--digest", help="With filters and --yes: that of the list which --dry-run printed.")
        many.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        if not options.note.strip():
            raise CommandError("Resolving needs a note. Say what you found, and where, in --note.")
        if filters.given(options):
            return _chosen(options, output)
        return _one(options) if options.each is None else _each(options, output)


class Compensate(Verb):
    """Start the send that undoes one effect of an operation. It passes the gate like any other."""

    needs_user = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("operation", metavar="OPERATION", help=_OPERATION_HELP)
        add("--effect", required=True, metavar="REF", help="The provider's id for what to undo.")
        add("--note", required=True, help="Why.")

    def run(self, options: Namespace, output: Output) -> Report:
        user = lookup.acting(options)
        operation = lookup.operation(options.operation, user)
        earlier = [effect.undoing for effect in operation_record.effects(operation)]
        run = api.compensate(operation, effect=options.effect, user=user, note=options.note)
        if is_new := run not in earlier:
            said = f"Started {run} to undo {options.effect}. It passes the gate like any send."
        else:
            said = f"Started nothing: {run} is for {options.effect} already, and is {run.state}."
        view = [line(said), drawing.command(f"show {run.id}")]
        return Report({**documents.run(run, Viewer(user)), "new": is_new}, view)


def _one(options: Namespace) -> Report:
    if options.operation is None or options.attempt is None:
        raise CommandError(
            "Name the OPERATION and the --attempt that you checked: "
            "`manage.py durable status` shows both. For many at once, give --each FILE, "
            "or filters such as --channel."
        )
    result = None if options.result is None else json_text.parse(options.result, "--result")
    user = lookup.acting(options)
    with rolled_back() if options.dry_run else nullcontext():
        api.resolve(
            lookup.operation(options.operation, user),
            attempt=options.attempt,
            user=user,
            note=options.note,
            happened=options.happened,
            result=result,
            resend=options.resend,
            abandon=options.abandon,
        )
    operation = lookup.operation(options.operation)
    if options.dry_run:
        view = [line(f"{operation} can be resolved so. Nothing was changed.")]
    else:
        goes_again = operation.state == OperationState.PENDING and not operation.run.has_ended
        now = "to be tried again" if goes_again else operation.state
        view = [line(f"{operation} is {now}."), line(f"Its run is {operation.run.state}.")]
    return Report(documents.operation(operation, Viewer(user)), view)


def _chosen(options: Namespace, output: Output) -> Report:
    alone = (options.operation, options.attempt, options.result, options.happened, options.each)
    if any(given is not None for given in alone):
        raise CommandError(
            "Filters go only with --resend or --abandon, and with no OPERATION or --attempt. "
            "What happened needs the provider's id for each: give those with --each FILE."
        )
    act = acts.RESEND if options.resend else acts.ABANDON
    return many.run(act, filters.operations(options), options, output, quoted=True)


def _each(options: Namespace, output: Output) -> Report:
    if any(given is not None for given in (options.operation, options.result)):
        raise CommandError(
            "With --each, the file gives every operation and result. "
            "Leave out OPERATION and --result."
        )
    settlement = Settlement(options.each, lookup.acting(options), options.note, options.attempt)
    with output.progress("Checking", None) as advance:
        entries = settlement.check(records.read(options.each, SHAPE, output.warn), advance)
    if not options.dry_run:
        with output.progress("Resolving", len(entries)) as advance:
            entries = settlement.apply(advance)
    fates = Counter(entry["outcome"] for entry in entries)
    counts = {fate.value: fates[fate] for fate in Fate}
    report: Document = {"dry_run": options.dry_run, **counts, "records": entries}
    alarm = (
        f"{count(fates[Fate.CHANGED], 'operation')} changed after the file was checked, and so "
        "stayed unresolved. Check again with the provider."
    )
    return Report(report, _view(report), alarm if fates[Fate.CHANGED] else None)


def _view(report: Document) -> Iterator[RenderableType]:
    entries = report["records"]
    ways = Counter(one["resolution"] for one in entries if one["outcome"] == Fate.RESOLVED)
    did = "Would resolve" if report["dry_run"] else "Resolved"
    already = f"; {report['already']:,} resolved so already" if report["already"] else ""
    yield line(f"{did} {count(report['resolved'], 'operation')}{already}.")
    for way, number in sorted(ways.items()):
        yield line(f"  {number:>9,}  {way}")
    for one in entries:
        if one["because"]:
            yield line(f"line {one['line']} changed meanwhile: {one['because']}", "yellow")
