"""What calls cost, and when a budget allows no more."""

from dataclasses import dataclass
from typing import NamedTuple

from durable_agent.errors import InvalidValue
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.money import Dollars, money, nanos
from durable_agent.rules.policies import count

_MAX_COUNT = 10**12
# A few calls that report nothing, such as searches, may come before the first that does.
MAX_UNMETERED_CALLS = 10


def _amount(value: int, what: str) -> int:
    if count(value, what, least=0) > _MAX_COUNT:
        raise InvalidValue(f"{what} is {value:,}. Give at most {_MAX_COUNT:,}.")
    return value


class BudgetLimits(NamedTuple):
    """A `Budget` as it is stored."""

    nano_usd: int | None = None
    tokens: int | None = None
    calls: int | None = None

    @property
    def columns(self) -> dict[str, int]:
        """The limits that are given, by the names of their columns in `BudgetUsage`."""
        return {f"max_{name}": limit for name, limit in self._asdict().items() if limit is not None}

    def __str__(self) -> str:
        parts = [
            self.nano_usd is not None and money(self.nano_usd),
            self.tokens is not None and f"{self.tokens:,} tokens",
            self.calls is not None and f"{self.calls:,} paid calls",
        ]
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Budget:
    """No paid call starts once a run and its children have used this much.

    Give it to `start` or `set_budget`, with at least one limit.

    Attributes:
        usd: Dollars, up to 1,000,000, as a `Decimal`, a number or text. They are counted to a
            billionth.
        tokens: Input and output tokens together.
        calls: Paid calls. By default, the setting `MAX_PAID_CALLS` applies.
    """

    usd: Dollars | None = None
    tokens: int | None = None
    calls: int | None = None

    def __post_init__(self) -> None:
        if self.limits == BudgetLimits():
            raise InvalidValue("This Budget limits nothing. Give it usd=, tokens= or calls=.")

    @property
    def limits(self) -> BudgetLimits:
        return BudgetLimits(
            None if self.usd is None else nanos(self.usd, "Budget's usd"),
            None if self.tokens is None else _amount(self.tokens, "Budget's tokens"),
            None if self.calls is None else _amount(self.calls, "Budget's calls"),
        )


def limits_of(budget: Budget) -> BudgetLimits:
    if not isinstance(budget, Budget):
        raise InvalidValue(f"The budget is {budget!r}. Give one such as Budget(usd=5).")
    return budget.limits


@dataclass
class Cost:
    """What one execution of a body has reported."""

    nano_usd: int = 0
    tokens: int = 0
    is_unpriced: bool = False  # It used tokens, and could not say what they cost.

    def add(self, usd: Dollars | None, tokens: int) -> None:
        price = 0 if usd is None else nanos(usd, "The usd of spend()")
        self.tokens += _amount(tokens, "The tokens of spend()")
        self.nano_usd += price
        self.is_unpriced |= usd is None and tokens > 0


@dataclass(frozen=True)
class Totals:
    """What has been counted against a budget."""

    calls: int
    nano_usd: int
    tokens: int
    # Calls in flight or of unknown outcome. Each counts as much as the largest call so far.
    open_calls: int
    largest_call_nano_usd: int
    largest_call_tokens: int
    unpriced_calls: int
    # How many calls have ended, as long as none has reported an amount that the `Budget` limits.
    unmetered_calls: int

    @property
    def counted_nano_usd(self) -> int:
        return self.nano_usd + self.open_calls * self.largest_call_nano_usd

    @property
    def counted_tokens(self) -> int:
        return self.tokens + self.open_calls * self.largest_call_tokens


def why_over_budget(step: str, limits: BudgetLimits, totals: Totals) -> Stop | None:
    """The budget rule: why the next paid call may not start, or None if it may."""
    usd, tokens = totals.counted_nano_usd, totals.counted_tokens
    about = {"step": step, "open_calls": totals.open_calls}
    if limits.calls is not None and totals.calls >= limits.calls:
        return causes.OUT_OF_CALLS(used=totals.calls, most=limits.calls, **about)
    if limits.nano_usd is not None and usd >= limits.nano_usd:
        return causes.OUT_OF_DOLLARS(used_nano_usd=usd, max_nano_usd=limits.nano_usd, **about)
    if limits.tokens is not None and tokens >= limits.tokens:
        return causes.OUT_OF_TOKENS(used=tokens, most=limits.tokens, **about)
    if limits.nano_usd is not None and limits.tokens is None and totals.unpriced_calls:
        return causes.UNPRICED(**about)
    if totals.unmetered_calls >= MAX_UNMETERED_CALLS:
        return causes.UNMETERED(used=totals.unmetered_calls, **about)
    return None


def lacks_a_cost(limits: BudgetLimits, totals: Totals) -> bool:
    """Whether calls in flight would count as nothing, so that any number of them could start."""
    lacks_usd = limits.nano_usd is not None and not totals.largest_call_nano_usd
    lacks_tokens = limits.tokens is not None and not totals.largest_call_tokens
    return (lacks_usd or lacks_tokens) and not (totals.nano_usd or totals.tokens)
