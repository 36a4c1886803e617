"""What can be done to many rows. A person is shown a `Batch`, and exactly that is carried out.

Each row has a transaction of its own, so a refusal stops only that row and no lock is held long.
A row whose state has passed since it was shown is refused, unless this very action passed it: the
second half of a double click gives the same report as the first.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.core.exceptions import PermissionDenied
from django.db.models import Model, Prefetch, Q, QuerySet

from durable_agent import access, api, db
from durable_agent.errors import Conflict, InvalidValue, Unreadable
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Approval, Operation, Run, visibility
from durable_agent.models.querysets import IS_PENDING_APPROVAL, IS_UNKNOWN, OUTCOME_COLUMNS
from durable_agent.reports import quotes, times
from durable_agent.rules import permissions
from durable_agent.rules.states import ENDED, Action, RunState
from durable_agent.runs import refusals
from durable_agent.sends import resolutions

#: These errors refuse one row, and the action goes on with the next.
REFUSALS = (Conflict, InvalidValue, PermissionDenied, Unreadable)

_COLUMNS: dict[type[Model], tuple[str, ...]] = {
    Run: ("chain", "key", "state", "reason", "restarts", "created_at", "parent"),
    Operation: ("run_id", "step_name", "channel", "state", "dispute", "attempt_count"),
    Approval: ("run_id", "state", "created_at"),
}


class Shown(NamedTuple):
    """A row as a person saw it.

    `quote` stands for its state at that time (see `reports.quotes`). Only an operation has an
    `attempt`.
    """

    id: str
    attempt: int | None = None
    quote: str = ""


class Order(NamedTuple):
    """Who asked for the action on one row, with which note, and what they saw of the row."""

    user: Any
    note: str
    shown: Shown


class Fate(StrEnum):
    DONE = "done"
    SKIPPED = "skipped"
    REFUSED = "refused"


class Outcome(NamedTuple):
    id: str
    fate: Fate
    because: str | None = None


@dataclass(frozen=True)
class Batch:
    """The rows that a person is asked to confirm an action on."""

    rows: list[Any]
    #: How many more there are than the limit admits.
    beyond: int

    @property
    def shown(self) -> list[Shown]:
        return [
            Shown(str(row.pk), getattr(row, "attempt_count", None), quotes.of(row))
            for row in self.rows
        ]

    @property
    def digest(self) -> str:
        return sha256(" ".join(f"{one.id}:{one.quote}" for one in self.shown))[:16]


@dataclass(frozen=True)
class Act:
    """An action that can be applied to many rows, such as resuming runs."""

    verb: str
    past: str
    model: type[Run | Operation | Approval]
    #: It is None for approvals, since each one's review says who may decide it.
    permission: str | None
    #: `fits` selects the rows that it applies to. `condition` says the same in words.
    fits: Q
    condition: str
    perform: Callable[[Any, Order], object]
    #: Predicts the refusals that `fits` cannot express. It returns the reasons by row id.
    foresee: Callable[[list[Any]], Mapping[Any, object]] = lambda rows: {}
    #: The state into which it also brings a run's children.
    children_become: RunState | None = None

    @property
    def noun(self) -> str:
        return str(self.model._meta.verbose_name)

    def check(self, user: Any) -> None:
        if self.permission:
            access.require(user, self.permission)

    def batch(self, rows: QuerySet[Any], limit: int) -> Batch:
        """Return the oldest of `rows` that it applies to, so a parent comes before its children."""
        fitting = rows.filter(self.fits).select_related(None).prefetch_related(None).defer(None)
        found = list(quotes.quotable(fitting).only(*_COLUMNS[self.model]).order_by("pk")[:limit])
        return Batch(found, max(fitting.count() - limit, 0) if len(found) == limit else 0)

    def refusals(self, batch: Batch) -> Iterator[Outcome]:
        for rows in db.chunks(batch.rows):
            found = self.foresee(rows)
            yield from (
                Outcome(str(row.pk), Fate.REFUSED, str(found[row.pk]))
                for row in rows
                if found.get(row.pk)
            )

    def sorted_out(self, batch: Batch) -> tuple[Batch, list[Outcome]]:
        """Split a batch into the rows that it would work for, and the others' refusals."""
        refused = {one.id: one for one in self.refusals(batch)}
        fit = [row for row in batch.rows if str(row.pk) not in refused]
        return Batch(fit, batch.beyond), list(refused.values())

    def carry_out(self, shown: Iterable[Shown], user: Any, note: str = "") -> Iterator[Outcome]:
        """Apply the action to each row that was shown, and yield what became of it."""
        self.check(user)
        rows: QuerySet[Any] = visibility.limit(self.model.objects.all(), user)
        done: set[str] = set()
        for one in shown:
            order = Order(user, note, one)
            try:
                outcome = self._attempt(rows.filter(self.fits), one.id, order)
            except REFUSALS as refusal:
                outcome = Outcome(one.id, Fate.REFUSED, str(refusal))
            if outcome.fate == Fate.DONE or self._was_done(rows, order, done):
                outcome = Outcome(one.id, Fate.DONE)
                done.add(one.id)
            yield outcome

    def _was_done(self, rows: QuerySet[Any], order: Order, done: set[str]) -> bool:
        """Whether a row that was skipped or refused has had the action done to it after all.

        The same request may have done it a moment ago, as in a double click. Or it was done
        together with the row's parent, whose id is in `done`.
        """
        if (row := rows.only(*_COLUMNS[self.model]).filter(pk=order.shown.id).first()) is None:
            return False
        if row.state == self.children_become and str(row.parent_id) in done:
            return True
        return bool(quotes.done_by(order.user, row, self.verb, order.shown.quote, order.note))

    def _attempt(self, rows: QuerySet[Any], pk: str, order: Order) -> Outcome:
        if (row := rows.filter(pk=pk).first()) is None:
            return Outcome(pk, Fate.SKIPPED, f"It is no longer {self.condition}.")
        with quotes.unchanged(row, self.verb, order.shown.quote):
            self.perform(row, order)
        return Outcome(pk, Fate.DONE)


def one_by_one(check: Callable[[Any], None]) -> Callable[[list[Any]], dict[Any, Conflict]]:
    """Make an `Act.foresee` from a function that checks one row and raises `Conflict`."""

    def foresee(rows: list[Any]) -> dict[Any, Conflict]:
        found = {}
        for row in rows:
            try:
                check(row)
            except Conflict as refusal:
                found[row.pk] = refusal
        return found

    return foresee


def _foresee_resuming(shown: list[Run]) -> dict[UUID, str]:
    runs = list(Run.objects.filter(pk__in=[run.pk for run in shown]).defer(*OUTCOME_COLUMNS))
    found = refusals.of_resuming_with_children(runs, times.now())
    return {pk: refusal.told_of(pk) for pk, refusal in found.items()}


def _foresee_resolving(action: Action, shown: list[Operation]) -> dict[UUID, str | None]:
    calls = Operation.objects.unknown().filter(pk__in=[one.pk for one in shown])
    runs = Prefetch("run", Run.objects.only("state", "erased_at"))
    return {
        one.pk: resolutions.why_not(one, action, one.run, list(one.attempts.all()), one.now)
        for one in calls.annotate(now=db.Now()).prefetch_related(runs, "attempts")
    }


def _resolution(verb: str, past: str) -> Act:
    def resolve(operation: Operation, order: Order) -> None:
        way: dict[str, Any] = {verb: True}
        api.resolve(
            operation, attempt=order.shown.attempt or 0, user=order.user, note=order.note, **way
        )

    foresee = partial(_foresee_resolving, Action(verb))
    return Act(verb, past, Operation, permissions.RESOLVE, IS_UNKNOWN, "unknown", resolve, foresee)


RESEND = _resolution("resend", "Ordered a resend of")
ABANDON = _resolution("abandon", "Abandoned")
RESUME = Act(
    "resume",
    "Resumed",
    Run,
    permissions.RESUME,
    Q(state__in=[RunState.FAILED, RunState.BLOCKED], erased_at=None),
    "failed or blocked",
    lambda run, order: api.resume(run, user=order.user),
    _foresee_resuming,
)
CANCEL = Act(
    "cancel",
    "Cancelled",
    Run,
    permissions.CANCEL,
    Q(state__in=[state for state in RunState if state not in ENDED]),
    "unfinished",
    lambda run, order: api.cancel(run, user=order.user),
    children_become=RunState.CANCELLED,
)
REJECT = Act(
    "reject",
    "Rejected",
    Approval,
    None,
    IS_PENDING_APPROVAL,
    "pending",
    lambda approval, order: api.reject(approval, user=order.user, note=order.note),
)
