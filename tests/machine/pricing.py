"""The provider of the paid call that comes before an unreviewed refund."""

from dataclasses import dataclass
from uuid import UUID

from durable_agent import NotSent

PRICING_FATES = ["answered", "answered", "reply lost", "not sent"]


@dataclass(frozen=True)
class Purchase:
    run_id: UUID
    objections: tuple[str, ...]  # Why it should not have begun.


class Pricing:
    """It charges for every call that reaches it."""

    def __init__(self):
        self.purchases = []

    def call(self, purchase, fate):
        if fate == "not sent":
            raise NotSent("Connection refused.")
        self.purchases.append(purchase)
        if fate == "reply lost":
            raise TimeoutError

    def count(self, run_id):
        return sum(purchase.run_id == run_id for purchase in self.purchases)
