"""Counts that cost the same however large the table is."""

import json
from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet

from durable_agent import db

CAP = 1_000
LIMITED_CAP = 100  # Under `VISIBLE`, each row that counts may cost a hundred that do not.


class Count(int):
    """A count that stopped just past its cap. It reads as `1,000+` then."""

    is_capped: bool

    def __new__(cls, found: int, cap: int = CAP) -> "Count":
        count = super().__new__(cls, found)
        count.is_capped = found > cap
        return count

    def __str__(self) -> str:
        return f"{self - 1:,}+" if self.is_capped else f"{int(self):,}"

    def __format__(self, spec: str) -> str:
        return str(self)


def at_most(rows: QuerySet[Any], cap: int = CAP, order: Sequence[str] = ("-pk",)) -> Count:
    """Count up to the cap. Without an order, PostgreSQL may scan from the table's oldest row."""
    return Count(rows.order_by(*order).values("pk")[: cap + 1].count(), cap)


def cap_for(is_limited: bool) -> int:
    return LIMITED_CAP if is_limited else CAP


def seems_few(rows: QuerySet[Any], most: int = CAP) -> bool:
    """False only if PostgreSQL expects more than that."""
    return (estimate(rows) or 0) <= most


def estimate(rows: QuerySet[Any]) -> int | None:
    """PostgreSQL's estimate of the count, to two digits. It lags, so use it only to save time."""
    if not db.is_postgresql():
        return None
    if not (plan := rows.order_by().values("pk").explain(format="json")):
        return 0  # Django knew that nothing matches.
    [found] = json.loads(plan)
    return int(float(f"{found['Plan']['Plan Rows']:.2g}"))
