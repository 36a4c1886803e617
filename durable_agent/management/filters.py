"""The options of `reports.filters`, shared by every verb that takes many rows."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time, timedelta
from functools import partial
from typing import TypeVar, cast

from django.core.management.base import CommandError
from django.db.models import QuerySet

from durable_agent.management import lookup
from durable_agent.management.output import Output
from durable_agent.models import Approval, Operation, Run, paging, visibility
from durable_agent.models.querysets import RunQuerySet
from durable_agent.reports import channels, times
from durable_agent.reports.filters import Filters, parse_label
from durable_agent.reports.joins import Rows
from durable_agent.reports.viewers import Viewer
from durable_agent.retention import reindexing
from durable_agent.rules.states import ApprovalState, OperationState, Reason, RunState
from durable_agent.text import storable

BATCH = 500
MAX_LIMIT = 1_000_000

T = TypeVar("T")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("filters").add_argument
    add("--state", help="In this state, such as failed for a run or unknown for an operation.")
    add("--task", type=storable, help="Of this task. A run has it in its chain, or as a step.")
    add("--first-task", type=storable, metavar="TASK", help="Whose run begins with this task.")
    add("--channel", type=storable, help="With a paid call or a send on this channel.")
    add("--label", type=label, action="append", metavar="K=V", help="Whose run has this label.")
    add(
        "--about",
        action="append",
        metavar="WHOM",
        help="That concerns this address or other identifier. Repeat it for any of several.",
    )
    add(
        "--reason",
        choices=[reason.value for reason in Reason],
        metavar="REASON",
        help="Whose run waits or is blocked for this reason: %(choices)s.",
    )
    add("--since", type=since, metavar="WHEN", help="Started from: 2030-01-31, or an age like 2h.")
    add("--until", type=until, metavar="WHEN", help="Started up to. A date includes its day.")


def given(options: Namespace) -> Filters:
    return Filters(
        state=options.state,
        task=options.task,
        first_task=options.first_task,
        channel=options.channel,
        labels=tuple(options.label or ()),
        about=tuple(options.about or ()),
        reason=options.reason,
        since=options.since,
        until=options.until,
        may_scan=True,
    )


def warn_of_a_mistyped_channel(options: Namespace, output: Output) -> None:
    """Warn of an unknown --channel, whose empty report would suggest that nothing is wrong."""
    name = options.channel if "first_task" in options else None  # `pause` has a channel too.
    if name and (doubt := channels.doubt_about(name, Viewer(lookup.acting(options)))):
        output.warn(doubt)


def warn_of_unindexed_runs(options: Namespace, output: Output) -> None:
    """Warn that --about may miss runs that are not indexed yet.

    `start` needs no warning, since its --about is not a filter, and `erase` raises an error
    instead.
    """
    is_filter = getattr(options, "about", None) and options.verb not in ("start", "erase")
    if is_filter and (reason := reindexing.why_incomplete(lookup.acting(options))):
        output.warn(reason)


def runs(options: Namespace) -> RunQuerySet:
    return cast(RunQuerySet, _choose(Run.objects.all(), "a run", RunState, options))


def operations(options: Namespace) -> QuerySet[Operation]:
    return _choose(Operation.objects.calls(), "an operation", OperationState, options)


def approvals(options: Namespace) -> QuerySet[Approval]:
    return _choose(Approval.objects.all(), "an approval", ApprovalState, options)


def _choose(rows: Rows, noun: str, states: Iterable[str], options: Namespace) -> Rows:
    """The rows that the options choose, less those that --user may not see."""
    if options.state not in (None, *states):
        raise CommandError(
            f"{options.state!r} is not a state of {noun}. Choose from {', '.join(states)}."
        )
    user = lookup.acting(options)
    return given(options).apply(visibility.limit(rows, user), user)


def one_by_one(runs: QuerySet[Run]) -> Iterator[Run]:
    """Yield the runs with only their ids loaded, in batches and without an open cursor.

    Runs that are created meanwhile are left out, so the loop ends on a busy site too.
    """
    runs = runs.only("pk").order_by("pk")
    if (newest := runs.last()) is None:
        return
    yield from paging.each(runs.filter(pk__lte=newest.pk), BATCH)


def limit(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= MAX_LIMIT):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_LIMIT:,}.")
    return int(text)


def label(text: str) -> tuple[str, str]:
    return _parsed(parse_label, text)


def age(text: str) -> timedelta:
    return _parsed(times.parse_age, text)


def since(text: str) -> datetime:
    return _parsed(times.parse_moment, text)


def until(text: str) -> datetime:
    return _parsed(partial(times.parse_moment, time_of_day=time.max), text)


def _parsed(parse: Callable[[str], T], text: str) -> T:
    """argparse would replace the message of a `ValueError` with one of its own."""
    try:
        return parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
