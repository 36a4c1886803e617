"""What runs have spent, and what they may."""

from dataclasses import fields
from decimal import Decimal

from django.db import models

from durable_agent import conf
from durable_agent.models.base import Table
from durable_agent.models.runs import Run
from durable_agent.rules.budgets import BudgetLimits, Totals
from durable_agent.rules.money import dollars


class BudgetUsage(Table):
    """The budget of a run and its children, with their totals. It is locked after a run."""

    id = models.UUIDField(primary_key=True, help_text="Of the run whose budget it is.")
    is_set = models.BooleanField(default=False, help_text="Somebody gave it a Budget.")
    max_nano_usd = models.BigIntegerField(null=True)
    max_tokens = models.BigIntegerField(null=True)
    max_calls = models.BigIntegerField(null=True)
    revision = models.BigIntegerField(default=0, help_text="Counts changes that may make room.")

    calls = models.BigIntegerField(default=0)
    nano_usd = models.BigIntegerField(default=0)
    tokens = models.BigIntegerField(default=0)
    open_calls = models.BigIntegerField(default=0, help_text="Whose cost is not known.")
    largest_call_nano_usd = models.BigIntegerField(default=0, db_column="dearest_nano_usd")
    largest_call_tokens = models.BigIntegerField(default=0, db_column="dearest_tokens")
    unpriced_calls = models.BigIntegerField(default=0)

    #: All that the budget rule reads.
    COLUMNS = (
        *("is_set", "max_nano_usd", "max_tokens", "max_calls", "revision", "calls", "nano_usd"),
        *("tokens", "open_calls", "largest_call_nano_usd", "largest_call_tokens", "unpriced_calls"),
    )

    class Meta:
        db_table = "durable_agent_purse"  # As in 0.1.0, like the `db_column`s above.
        default_permissions = ()
        permissions = [("set_budget", "Can change a run's budget")]

    def __str__(self) -> str:
        return f"budget of {self.id}"

    @property
    def limits(self) -> BudgetLimits:
        calls = conf.MAX_PAID_CALLS() if self.max_calls is None else self.max_calls
        return BudgetLimits(self.max_nano_usd, self.max_tokens, calls)

    @property
    def unmetered_calls(self) -> int:
        is_metered = self.tokens or (self.nano_usd and self.max_nano_usd is not None)
        if is_metered or not self.is_set or self.max_calls is not None:
            return 0
        return self.calls - self.open_calls

    @property
    def totals(self) -> Totals:
        return Totals(*(getattr(self, field.name) for field in fields(Totals)))

    @property
    def usd(self) -> Decimal:
        return dollars(self.nano_usd)


class Charge(Table):
    """What one attempt of a step has cost. It never changes.

    Attributes:
        run (Run): The run that paid.
        position (int): The position of the step.
        attempt (int): The number of the attempt.
        nano_usd (int): The cost in billionths of a dollar, for sums in the database.
        tokens (int): The tokens that it used.
        is_unpriced (bool): Whether it used tokens whose price is not known.
        created_at (datetime): When it was recorded.
    """

    run = models.ForeignKey(Run, models.CASCADE, related_name="charges", db_index=False)
    position = models.PositiveIntegerField(help_text="Of the step.")
    attempt = models.PositiveIntegerField()
    nano_usd = models.BigIntegerField()
    tokens = models.BigIntegerField()
    is_unpriced = models.BooleanField()
    restarts = models.PositiveIntegerField(help_text="The run's, when this was paid.")
    created_at = models.DateTimeField(auto_now_add=True, help_text="By its worker's clock.")

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["created_at"], name="durable_charge_created")]
        constraints = [
            models.UniqueConstraint(
                fields=["run", "position", "attempt"], name="durable_charge_once"
            )
        ]

    def __str__(self) -> str:
        return f"charge for step {self.position + 1} of {self.run_id}"

    @property
    def usd(self) -> Decimal:
        """The cost in dollars."""
        return dollars(self.nano_usd)
