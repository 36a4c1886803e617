"""Acting only on the state that a person saw.

Whatever offers an action, a page or a command's list, takes a *quote* of the row that it shows. The
action hands that quote back, and runs inside `unchanged()`. Without this, the second half of a
double click on Resume would also end the workflow's next sleep.

A quote holds counts, such as of the steps begun, so it tells a later wait from an earlier one of
the same kind. It holds no times, since a run that merely checks its cause again renews those.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

from django.db.models import Exists, Func, IntegerField, Model, OuterRef, QuerySet, Subquery

from durable_agent import db
from durable_agent.errors import Conflict
from durable_agent.models import (
    Activity,
    Approval,
    BudgetUsage,
    Channel,
    Decision,
    Event,
    Observation,
    Operation,
    Run,
    Step,
)
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.rules.people import Person
from durable_agent.rules.states import NEEDS_A_PERSON, Reason, RunState, StepState
from durable_agent.store import activity, pauses
from durable_agent.text import storable

Rows = TypeVar("Rows", bound=QuerySet[Any])
Facts = Mapping[str, str]

# These actions end the wait that the run is in, so they must meet the very wait that was shown.
_ENDS_A_WAIT = ("resume", "notify")
# Any other action must meet it only if it was a wait for somebody's answer. The remaining waits
# end by themselves, which is mere progress: a loop that sleeps between polls can be cancelled.
_AWAITS_AN_ANSWER = {Reason.APPROVAL, Reason.EVENT, *NEEDS_A_PERSON}

_PAST_TENSE = {
    "adopt": "adopted",
    "budget": "changed the budget of",
    "cancel": "cancelled",
    "erase": "erased",
    "pause": "paused",
    "resume": "resumed",
    "revise": "revised",
    "unpause": "unpaused",
}


def _count(rows: QuerySet[Any]) -> Subquery:
    total = Func("pk", function="COUNT", output_field=IntegerField())
    return Subquery(rows.order_by().values(total=total))


def _steering(run: Any) -> QuerySet[Activity]:
    """What people and programs did to the run, without events and logged errors."""
    return Activity.objects.filter(run_id=run).exclude(action__in=["notify", "error"])


_COLUMNS: dict[type[Model], tuple[str, ...]] = {
    Run: ("reason", "restarts"),
    Operation: ("state", "dispute", "attempt_count"),
    BudgetUsage: ("max_nano_usd", "max_tokens", "max_calls"),
}
_ROW = OuterRef("pk")
_STEPS = Step.objects.filter(run=_ROW)
_ANNOTATIONS: dict[type[Model], dict[str, Any]] = {
    Run: {
        "times_steered": _count(_steering(_ROW)),
        "times_decided": _count(Decision.objects.filter(operation__run=_ROW)),
        "events_sent": _count(Event.objects.filter(run=_ROW)),
        "steps_begun": _count(_STEPS),
        "steps_open": _count(_STEPS.filter(state__in=[StepState.PENDING, StepState.RUNNING])),
    },
    Operation: {
        "times_decided": _count(Decision.objects.filter(operation=_ROW)),
        "effects_seen": _count(Observation.objects.filter(operation=_ROW, kind=Observation.EFFECT)),
        "run_is_open": Exists(Run.objects.unfinished().filter(pk=OuterRef("run_id"))),
    },
}


def quotable(rows: Rows) -> Rows:
    """Load what `of()` needs in the same query as the rows, so that it is no newer than they."""
    return rows.annotate(**_ANNOTATIONS.get(rows.model, {}))


def of(row: Model) -> str:
    """The quote of a budget, or of a run or an operation that came from `quotable()`."""
    return urlencode(_facts(row))


def of_channels() -> str:
    """The quote of every channel, named or not. Take it before reading which are paused."""
    return urlencode({"switch": _switches().values_list("pk", flat=True).last() or 0})


@contextmanager
def unchanged(row: Model, action: str, quote: str) -> Iterator[None]:
    """A transaction for `action`. Raises `Conflict` if the state that `quote` is of has passed.

    The check holds the lock that every change to the row takes, so of two requests with one quote
    the second waits for the first, and is then refused.
    """
    if isinstance(row, Approval):  # Its content never changes: an edit opens another approval.
        yield
        return
    with db.transaction():
        if change := _lock_and_compare(row, action, dict(parse_qsl(quote, keep_blank_values=True))):
            raise Conflict(
                f"This request changed nothing, because {change}. "
                "Look at it as it is now, and ask again if that is still needed."
            )
        yield


def done_by(
    user: Any, row: Model, action: str, quote: str, note: str = ""
) -> Activity | Decision | None:
    """The record of `action`, if this user's doing it is all that was done since the quote.

    It tells the second half of a double click from a request that a colleague has overtaken.
    Ask it after a refusal, when the first half has committed.
    """
    if user is None:
        return None
    since = _records_since(row, action, dict(parse_qsl(quote)))
    if len(since) != 1 or (isinstance(since[0], Decision) and since[0].note != storable(note)):
        return None
    record, person = since[0], Person.of(user)
    is_own = (record.user_id, record.username, record.action) == (person.id, person.name, action)
    return record if is_own else None


def _records_since(row: Model, action: str, seen: Facts) -> list[Any]:
    """The first two records of actions since the quote. For a budget, it is the latest change."""

    def after(fact: str, records: QuerySet[Any]) -> list[Any]:
        count = _number(seen.get(fact, ""))
        return [] if count is None else list(records[count : count + 2])

    if isinstance(row, Channel):
        name = storable(row.name, activity.MAX_SUBJECT)
        own = _switches().filter(subject__in=[name, EVERY_CHANNEL])
        switches = _switches() if row.name == EVERY_CHANNEL else own
        last_seen = _number(seen.get("switch", ""))
        found = [] if last_seen is None else list(switches.filter(pk__gt=last_seen)[:2])
        return found if all(one.subject == name for one in found) else []
    if isinstance(row, Operation):
        return after("times_decided", row.decisions.all())
    if not isinstance(row, Run):
        return []
    if action == "budget":
        return list(_steering(row.pk).filter(action=action).reverse()[:1])
    if action == "notify":
        return after("events_sent", Activity.objects.filter(run_id=row.pk, action=action))
    return after("times_steered", _steering(row.pk))


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 18 else None


def _facts(row: Model) -> Facts:
    names = [*_COLUMNS.get(type(row), ()), *_ANNOTATIONS.get(type(row), ())]
    facts = {name: str(getattr(row, name)) for name in names}
    return {**facts, "has_ended": str(row.has_ended)} if isinstance(row, Run) else facts


def _lock_and_compare(row: Model, action: str, seen: Facts) -> str | None:
    """Lock the row, and say in words what has changed since it was `seen`. None if nothing has."""
    unquoted = "its form does not say what was shown"
    if isinstance(row, Channel):
        if (switch := _number(seen.get("switch", ""))) is None:
            return unquoted
        pauses.lock()
        return _channel_change(row.name, action, switch)
    if isinstance(row, BudgetUsage):
        now: Any = BudgetUsage.objects.select_for_update().filter(pk=row.pk).first() or row
    else:
        # The rows are read by a later statement, which sees what the lock's last holder wrote.
        Run.objects.locked().get(pk=row.run_id if isinstance(row, Operation) else row.pk)
        rows = type(row)._default_manager.only("state", *_COLUMNS[type(row)])
        now = quotable(rows).get(pk=row.pk)
    facts = _facts(now)
    if seen.keys() != facts.keys():
        return unquoted
    changed = {name for name in facts if facts[name] != seen[name]}
    if isinstance(now, Run):
        return _run_change(now, action, seen["reason"], changed)
    if isinstance(now, Operation):
        return _operation_change(now, changed)
    return "the budget's limits were changed after it was shown" if changed else None


def _run_change(run: Run, action: str, reason_seen: str, changed: set[str]) -> str | None:
    if "times_steered" in changed and (last := _steering(run.pk).last()):
        return f"{_did(last)} the run after it was shown"
    if "times_decided" in changed:
        return "somebody decided on one of the run's approvals or operations after it was shown"
    if "has_ended" in changed:
        return f"the run became {run.state} after it was shown"
    if action not in _ENDS_A_WAIT and reason_seen not in _AWAITS_AN_ANSWER:
        return None
    if "events_sent" in changed and reason_seen == Reason.EVENT:
        return "the run was sent an event after it was shown"
    # While a worker checks the cause of a wait again, the run has no reason for a moment.
    has_other_reason = "reason" in changed and run.state not in (RunState.QUEUED, RunState.RUNNING)
    if has_other_reason or changed & {"restarts", "steps_begun", "steps_open"}:
        return "the run has gone on from where it stood when it was shown"
    return None


def _operation_change(operation: Operation, changed: set[str]) -> str | None:
    if "attempt_count" in changed:
        return f"attempt {operation.attempt_count} was made after the operation was shown"
    if "times_decided" in changed:
        return "somebody resolved the operation, or undid an effect of it, after it was shown"
    if changed - {"run_is_open"}:
        return "new evidence about the operation came after it was shown"
    # Whether a resend makes the call again or frees the business key depends on this.
    return "the operation's run ended or went on after it was shown" if changed else None


def _channel_change(name: str, action: str, last_seen: int) -> str | None:
    subject = storable(name, activity.MAX_SUBJECT)
    for one in _switches().filter(pk__gt=last_seen).reverse():
        if action == "pause":
            # A refused pause lets calls leave, so only a person's word on this channel refuses it.
            matters = one.subject == subject and bool(one.user_id)
        else:
            matters = one.subject == subject or EVERY_CHANNEL in (one.subject, name)
        if matters:
            which = "every channel" if one.subject == EVERY_CHANNEL else one.subject
            return f"{_did(one)} {which} after the channels were shown"
    return None


def _switches() -> QuerySet[Activity]:
    """Each pause and unpause. One lock is held for all of them, so their ids are in order."""
    return Activity.objects.filter(run_id=None, action__in=["pause", "unpause"])


def _did(entry: Activity) -> str:
    return f"{entry.username or 'a program'} {_PAST_TENSE.get(entry.action, 'acted on')}"
