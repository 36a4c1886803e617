"""What the verbs that act on many share: choosing, saying so first, asking, and the report."""

from abc import abstractmethod
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from django.core.management.base import CommandError
from django.db.models import QuerySet
from rich.console import RenderableType

from durable_agent import conf
from durable_agent.bulk.acts import Act, Batch, Fate, Outcome
from durable_agent.management import filters, lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import RUN_HELP, Verb
from durable_agent.models import Operation, Run
from durable_agent.reports import concerning
from durable_agent.reports.viewers import Viewer
from durable_agent.text import count, short_name, storable


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("many at once").add_argument
    add("--dry-run", action="store_true", help="Say what would be done, and change nothing.")
    add("--yes", action="store_true", help="Go ahead without asking.")
    add("--limit", type=filters.limit, help="The most to act on. Default: the BULK_LIMIT setting.")
    filters.add_arguments(parser)


def check_one_or_many(options: Namespace, one: str | None, name: str) -> None:
    if (one is not None) == bool(filters.given(options)):
        raise CommandError(
            f"Name one {name}, or choose many with filters such as --task, but not both."
        )


def run(
    act: Act, rows: QuerySet[Any], options: Namespace, output: Output, *, quoted: bool = False
) -> Report:
    """Apply `act` to the rows, after a confirmation, or only preview it for --dry-run.

    With `quoted`, --yes also needs the --digest that --dry-run printed for the same list.
    """
    act.check(user := lookup.acting(options))
    batch = act.batch(rows, options.limit or conf.BULK_LIMIT())
    concerning.attach(batch.rows, Viewer(user))
    what = f"{act.verb} {count(len(batch.rows), act.noun)}"
    if options.dry_run or not batch.rows:
        return _preview(act, batch, options, quoted=quoted)
    if quoted and (options.yes or options.digest):
        _check_digest(batch, options.digest)
    if options.yes:
        output.warn(f"About to {what}.")
    else:
        fitting, refusals = act.sorted_out(batch)
        output.confirm(what, [*map(_foreseen, refusals), *map(_described, fitting.rows)])
    outcomes = []
    with output.progress(act.verb.capitalize(), len(batch.rows)) as advance:
        for outcome in act.carry_out(batch.shown, user, getattr(options, "note", "")):
            outcomes.append(outcome)
            advance(1)
    report = _document(batch, outcomes, options)
    alarm = f"Could not {act.verb} {count(report['refused'], act.noun)}."
    return Report(report, _view(act, batch, outcomes), alarm if report["refused"] else None)


class OnRuns(Verb):
    """A verb that does `act` to the runs that the filters choose, or `one` to the run named."""

    act: ClassVar[Act]

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run", nargs="?", metavar="RUN", help=RUN_HELP)
        add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        check_one_or_many(options, options.run, "RUN")
        if options.run is None:
            return run(self.act, filters.runs(options), options, output)
        user = lookup.acting(options)
        named = lookup.run(options.run, user)
        if options.dry_run:
            return run(self.act, Run.objects.filter(pk=named.pk), options, output)
        return self.one(named, user, output)

    @abstractmethod
    def one(self, run: Run, user: Any, output: Output) -> Report:
        """Act on the one run that was named, with no confirmation. A refusal raises."""


def _check_digest(batch: Batch, digest: str | None) -> None:
    if digest is None:
        raise CommandError(
            "Nothing was changed: a resolution quotes the attempts that you checked. List them "
            "with --dry-run, check them with the provider, and add the --digest that it prints."
        )
    if digest != batch.digest:
        raise CommandError(
            "Nothing was changed: these are not the operations and attempts that the digest "
            "stands for. Look again with --dry-run. --until leaves out those that came since."
        )


def _preview(act: Act, batch: Batch, options: Namespace, *, quoted: bool) -> Report:
    fitting, refusals = act.sorted_out(batch)
    fit = fitting.rows
    view: list[RenderableType] = [line(_described(row)) for row in fit]
    view += [line(_foreseen(one), "yellow") for one in refusals]
    if batch.rows:
        go = f"--yes --digest {batch.digest}" if quoted else "--yes"
        would = f"Would {act.verb} {count(len(fit), act.noun)}."
        how = f" To do so, write {go} for --dry-run." if fit else ""
        view += [line(would + how), *_beyond(batch)]
    else:
        view.append(line(f"No {act.noun} that matches is {act.condition}."))
    return Report(_document(batch, refusals, options), view)


def _document(batch: Batch, outcomes: list[Outcome], options: Namespace) -> dict[str, Any]:
    fates = Counter(one.fate for one in outcomes)
    ends = {one.id: {"outcome": one.fate, "because": one.because} for one in outcomes}
    return {
        "dry_run": options.dry_run,
        "digest": batch.digest,
        **{fate.value: fates[fate] for fate in Fate},
        "beyond_limit": batch.beyond,
        "rows": [
            {"id": one.id, "attempt": one.attempt, **ends.get(one.id, {})} for one in batch.shown
        ],
    }


def _view(act: Act, batch: Batch, outcomes: list[Outcome]) -> Iterator[RenderableType]:
    for one in outcomes:
        if one.because:
            yield line(f"{one.id}  {one.fate}: {one.because}", "yellow")
    done = sum(one.fate == Fate.DONE for one in outcomes)
    yield line(f"{act.past} {count(done, act.noun)}.")
    yield from _beyond(batch)


def _beyond(batch: Batch) -> Iterator[RenderableType]:
    if batch.beyond:
        advice = "Run it again for those, or raise --limit."
        yield line(f"The limit left out {batch.beyond:,} more. {advice}", "bold yellow")


def _foreseen(refusal: Outcome) -> str:
    return f"{refusal.id}  would be refused: {refusal.because}"


def _described(row: Any) -> str:
    if isinstance(row, Run):
        about = [row.reason or row.state, row.chain, row.key]
    elif isinstance(row, Operation):
        about = [f"attempt {row.attempt_count}", short_name(row.step_name), row.channel]
    else:
        about = [f"of the run {row.run_id}"]
    if whom := str(concerning.attached(row)):
        about.append(whom)
    return f"{row.pk}  " + storable("  ".join(about), 300).replace("\n", "\\n")
