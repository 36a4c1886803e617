"""The options that choose rows, shared by every verb that takes many."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from django.conf import settings
from django.core.management.base import CommandError
from django.db.models import QuerySet
from django.utils import timezone

from durable_agent import db
from durable_agent.management import lookup
from durable_agent.models import Approval, Operation, Run, visibility
from durable_agent.reports.selection import Selection
from durable_agent.rules.states import ApprovalState, OperationState, Reason, RunState
from durable_agent.text import storable

BATCH = 500
MAX_LIMIT = 1_000_000

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("filters").add_argument
    add("--state", help="In this state, such as failed for a run or unknown for an operation.")
    add("--task", type=storable, help="Of this task. A run has it as a link, step or branch.")
    add("--first-task", type=storable, metavar="TASK", help="Whose run begins with this task.")
    add("--channel", type=storable, help="With a paid call or a send on this channel.")
    add("--label", type=label, action="append", metavar="K=V", help="Whose run has this label.")
    add(
        "--reason",
        choices=[reason.value for reason in Reason],
        metavar="REASON",
        help="Whose run waits or is blocked for this reason: %(choices)s.",
    )
    add("--since", type=_since, metavar="WHEN", help="Started from: 2030-01-31, or an age like 2h.")
    add("--until", type=_until, metavar="WHEN", help="Started up to. A date includes its day.")


def selection(options: Namespace) -> Selection:
    return Selection(
        state=options.state,
        task=options.task,
        first_task=options.first_task,
        channel=options.channel,
        labels=tuple(options.label or ()),
        reason=options.reason,
        since=options.since,
        until=options.until,
    )


def runs(options: Namespace) -> QuerySet[Run]:
    """Like `operations` and `approvals`, it leaves out what --user may not see."""
    return _for("a run", RunState, options).runs(visibility.runs(lookup.acting(options)))


def operations(options: Namespace) -> QuerySet[Operation]:
    rows = visibility.limit(Operation.objects.all(), lookup.acting(options))
    return _for("an operation", OperationState, options).operations(rows)


def approvals(options: Namespace) -> QuerySet[Approval]:
    rows = visibility.limit(Approval.objects.all(), lookup.acting(options))
    return _for("an approval", ApprovalState, options).approvals(rows)


def _for(thing: str, states: Iterable[str], options: Namespace) -> Selection:
    if options.state not in (None, *states):
        raise CommandError(
            f"{options.state!r} is not a state of {thing}. Choose from {', '.join(states)}."
        )
    return selection(options)


def one_by_one(runs: QuerySet[Run]) -> Iterator[Run]:
    """Only their ids, with no open cursor, and no further than the newest that there is now."""
    runs = runs.only("pk").order_by("pk")
    if (newest := runs.last()) is None:
        return
    rest = runs = runs.filter(pk__lte=newest.pk)
    while batch := list(rest[:BATCH]):
        yield from batch
        rest = runs.filter(pk__gt=batch[-1].pk)


def limit(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= MAX_LIMIT):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_LIMIT:,}.")
    return int(text)


def label(text: str) -> tuple[str, str]:
    name, equals, value = storable(text).partition("=")
    if not (equals and name.strip()) or name.strip().isdigit():
        raise ArgumentTypeError(f"{text!r} is not a label. Write a name and a value: team=cards.")
    return name.strip(), value.strip()


def _since(text: str) -> datetime:
    return _moment(text, time.min)


def _until(text: str) -> datetime:
    return _moment(text, time.max)


def _moment(text: str, time_of_day: time) -> datetime:
    try:
        moment = _parse(text, time_of_day)
        moment = (moment if moment.tzinfo else timezone.make_aware(moment)).astimezone(UTC)
    except (OverflowError, ValueError):
        raise ArgumentTypeError(
            f"{text!r} is not a time. Write 2030-01-31, 2030-01-31T09:00, or an age: 30m, 2h, 7d."
        ) from None
    if settings.USE_TZ:
        return moment
    # With USE_TZ off, only PostgreSQL's clock reads local time.
    return timezone.make_naive(moment, None if db.is_postgresql() else UTC)


def _parse(text: str, time_of_day: time) -> datetime:
    if age := re.fullmatch(r"(\d+)([smhdw])", text):
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text), time_of_day)
    return datetime.fromisoformat(text)
