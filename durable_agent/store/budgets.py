"""A budget that several runs share, as the children of a fan-out do.

Its totals change with each of their calls, so a fence on them would nearly always fail. Instead,
what a decision did with the budget is done again at the end of its commit, under the row's lock.
That lock is then held for two round trips, and not for a whole decision.
"""

from collections.abc import Sequence
from uuid import UUID

from durable_agent.models import BudgetUsage
from durable_agent.store.changes import BudgetUse, FenceFailed


def repeat(uses: Sequence[BudgetUse]) -> None:
    """Apply the uses to the locked budget. Raises `FenceFailed` if any result differs."""
    usage = lock(uses[0].budget_id)
    before = columns_of(usage)
    if any(one.use(usage) != one.result for one in uses):
        raise FenceFailed
    if changed := changed_since(before, usage):
        BudgetUsage.objects.filter(pk=usage.pk).update(**changed)


def columns_of(usage: BudgetUsage) -> dict[str, object]:
    return {name: getattr(usage, name) for name in BudgetUsage.COLUMNS}


def changed_since(before: dict[str, object], usage: BudgetUsage) -> dict[str, object]:
    return {name: now for name, now in columns_of(usage).items() if now != before[name]}


def lock(budget_id: UUID) -> BudgetUsage:
    row = BudgetUsage.objects.select_for_update().filter(pk=budget_id)
    if budget := row.first():
        return budget
    BudgetUsage.objects.bulk_create([BudgetUsage(id=budget_id)], ignore_conflicts=True)
    return row.get()
