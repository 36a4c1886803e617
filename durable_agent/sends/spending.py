"""Counting paid calls and their cost. The rule itself is `rules.budgets.why_over_budget`."""

from uuid import UUID

from durable_agent import db
from durable_agent.celery import wakeups
from durable_agent.errors import Conflict
from durable_agent.models import BudgetUsage, Charge, Run
from durable_agent.rules.budgets import BudgetLimits, Cost
from durable_agent.rules.people import Person
from durable_agent.rules.states import FINAL, WITHOUT_EFFECT, Outcome
from durable_agent.store import activity, budgets, transitions
from durable_agent.store.changes import Verb
from durable_agent.store.loaded import LoadedRun


def open_call(run: LoadedRun) -> None:
    def count(usage: BudgetUsage) -> None:
        usage.calls += 1
        usage.open_calls += 1

    run.use_budget(count)


def close_call(run: LoadedRun, outcome: Outcome, cost: Cost | None) -> None:
    """Count the end of a paid call in its budget.

    One that had no effect and no cost is taken off the count. One whose outcome and cost are both
    unknown stays open, and so counts as much as the most expensive call so far.
    """

    def count(usage: BudgetUsage) -> None:
        usage.calls -= cost is None and outcome in WITHOUT_EFFECT
        usage.open_calls -= 1
        usage.revision += 1

    if cost is not None or outcome != Outcome.UNKNOWN:
        run.use_budget(count)


def charge(run: LoadedRun, position: int, attempt: int, cost: Cost | None) -> None:
    """Record what one attempt of any step reported with `spend()`."""
    if cost is None:
        return

    def count(usage: BudgetUsage) -> None:
        usage.nano_usd += cost.nano_usd
        usage.tokens += cost.tokens
        usage.largest_call_nano_usd = max(usage.largest_call_nano_usd, cost.nano_usd)
        usage.largest_call_tokens = max(usage.largest_call_tokens, cost.tokens)
        usage.unpriced_calls += cost.is_unpriced

    where = {"run_id": run.id, "position": position, "attempt": attempt}
    row = Charge.unsaved(**where, **vars(cost), restarts=run.row.restarts, created_at=run.now)
    run.add(row, Verb.INSERT_IF_MISSING)
    run.use_budget(count)


def set_limits(run_id: UUID, limits: BudgetLimits, by: Person | None) -> None:
    """Change those that `limits` gives, for every run that shares this one's budget."""
    with db.transaction():
        run = Run.objects.only("state", "shared_budget_id").get(pk=run_id)
        if run.state in FINAL:
            raise Conflict(f"The run {run.id} is {run.state}, so it will spend nothing more.")
        usage = budgets.lock(run.budget_id)
        row = BudgetUsage.objects.filter(pk=usage.id)
        row.update(is_set=True, revision=usage.revision + 1, **limits.columns)
        activity.record("budget", by, run.id, str(limits))
    db.on_commit(lambda: wakeups.announce_each(transitions.wake_awaiting()))
