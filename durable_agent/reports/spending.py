"""What a run has spent, and how much of its budget is used. An unknown cost never reads as $0."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

from django.db.models import Q

from durable_agent.models import Attempt, BudgetUsage, Run
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import budgets
from durable_agent.rules.money import money
from durable_agent.rules.states import WITHOUT_EFFECT, Kind, StepState
from durable_agent.text import count


@dataclass(frozen=True)
class Spend:
    nano_usd: int = 0
    tokens: int = 0
    priced: int = 0  # These three count calls.
    unpriced: int = 0
    unknown: int = 0  # In flight, lost, or ended with no word of its cost.

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(*(amount + vars(other)[name] for name, amount in vars(self).items()))

    def __bool__(self) -> bool:
        return bool(self.priced or self.unpriced or self.unknown)

    def __str__(self) -> str:
        is_one = self.priced + self.unpriced + self.unknown == 1
        least = "at least " if self.is_partial else ""
        unpriced, unknown = count(self.unpriced, "call"), count(self.unknown, "call")
        parts = [
            self.has_dollars and least + money(self.nano_usd),
            self.tokens and count(self.tokens, "token"),
            self.unpriced and ("no price" if is_one else f"{unpriced} with no price"),
            self.unknown and ("unknown cost" if is_one else f"{unknown} of unknown cost"),
        ]
        return ", ".join(part for part in parts if part)

    @property
    def is_partial(self) -> bool:
        return bool(self.unpriced or self.unknown)

    @property
    def has_dollars(self) -> bool:
        return bool(self.nano_usd or (self.priced and not self.is_partial))


@dataclass
class Bill:
    """One run's own spend, without its children's."""

    total: Spend = field(default_factory=Spend)
    #: What starting from the top at each restart would have paid again.
    saved: Spend = field(default_factory=Spend)
    #: By the step's position, and then the attempt's number.
    attempts: dict[int, dict[int, Spend]] = field(default_factory=dict)
    positions: dict[UUID, int] = field(default_factory=dict)  # Of each operation's step.

    def of_step(self, position: int) -> Spend:
        return sum(self.attempts.get(position, {}).values(), Spend())

    def of_attempt(self, attempt: Attempt) -> Spend:
        position = self.positions.get(attempt.operation_id, -1)
        return self.attempts.get(position, {}).get(attempt.number, Spend())


def bill(run: Run) -> Bill:
    """What the run has spent, in three queries. Pruning removes the charges, and so empties it."""
    if run.pruned_at:
        return Bill()
    found = Bill(attempts=defaultdict(dict))
    may_cost = Q(operation__run=run) | Q(position__in=run.charges.values("position"))
    steps = run.steps.filter(may_cost).order_by("-position")
    reused = set()
    rows = steps.values_list("position", "operation", "state", "attempts")
    for position, operation, state, last in rows:
        found.positions[operation] = position
        if state == StepState.COMPLETED:
            reused.add((position, last))  # Its earlier attempts were paid again all the same.
    made = Attempt.objects.filter(operation__run=run, operation__kind=Kind.PAID)
    made = made.exclude(reported__in=WITHOUT_EFFECT).order_by()
    for operation, number in made.values_list("operation", "number"):
        found.attempts[found.positions.get(operation, -1)][number] = Spend(unknown=1)
    for one in run.charges.all():
        spend = Spend(one.nano_usd, one.tokens, int(not one.is_unpriced), int(one.is_unpriced))
        found.attempts[one.position][one.attempt] = spend
        if (one.position, one.attempt) in reused:
            times = max(run.restarts - one.restarts, 0)
            found.saved += Spend(*(amount * times for amount in vars(spend).values()))
    found.total = sum(map(found.of_step, found.attempts), Spend())
    return found


class Meter(NamedTuple):
    key: str  # As the budget's form names its field.
    name: str
    used: str
    limit: str | None
    share: str  # From 0 to 1, as text so that no locale puts a comma in it.


def usage_of(run: Run, viewer: Viewer) -> BudgetUsage | None:
    """The run's budget. None if it has no row yet, or is that of a run hidden from the viewer."""
    if run.pruned_at or (run.shared_budget_id and not viewer.sees(run.budget_id)):
        return None
    return BudgetUsage.objects.filter(pk=run.budget_id).first()


def meters(usage: BudgetUsage) -> list[Meter]:
    """How much of each limit is used. A free call cannot be told from one that reported nothing."""
    limits, totals = usage.limits, usage.totals
    rows = [
        ("usd", "Dollars", totals.counted_nano_usd, limits.nano_usd, money),
        ("tokens", "Tokens", totals.counted_tokens, limits.tokens, "{:,}".format),
        ("calls", "Paid calls", totals.calls, limits.calls, "{:,}".format),
    ]
    return [
        Meter(
            key,
            name,
            show(used) if used or not (totals.calls or totals.tokens) else "none reported",
            None if limit is None else show(limit),
            f"{min(used / limit, 1) if limit else 1:.3f}",
        )
        for key, name, used, limit, show in rows
        if used or limit is not None
    ]


def caveats(usage: BudgetUsage) -> list[str]:
    found = [
        (usage.open_calls, "in flight or lost, counted as the most expensive call so far"),
        (usage.unpriced_calls, "with no price, counted in tokens but not in dollars"),
    ]
    return [f"{count(calls, 'call')} {caveat}." for calls, caveat in found if calls]


def is_used_up(usage: BudgetUsage) -> bool:
    return budgets.why_over_budget("", usage.limits, usage.totals) is not None
