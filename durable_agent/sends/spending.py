"""Counting paid calls and their cost. The rule itself is `rules.budgets.why_over_budget`."""

from uuid import UUID

from durable_agent import db
from durable_agent.celery import wakeups
from durable_agent.errors import Conflict
from durable_agent.models import BudgetUsage, Charge, Run
from durable_agent.rules.budgets import BudgetLimits, Cost
from durable_agent.rules.people import Person
from durable_agent.rules.states import FINAL, Outcome
from durable_agent.store import activity, transitions
from durable_agent.store.changes import Verb
from durable_agent.store.loaded import LoadedRun, lock_budget

_NOT_APPLIED = (Outcome.NOT_SENT, Outcome.REFUSED)


def open_call(run: LoadedRun) -> None:
    usage = run.budget()
    run.change_budget(calls=usage.calls + 1, open_calls=usage.open_calls + 1)


def close_call(run: LoadedRun, outcome: Outcome, cost: Cost | None) -> None:
    """A call that was turned away is given back. One of unknown outcome and cost stays open."""
    if cost is None and outcome == Outcome.UNKNOWN:
        return
    usage, is_free = run.budget(), cost is None and outcome in _NOT_APPLIED
    run.change_budget(
        calls=usage.calls - is_free, open_calls=usage.open_calls - 1, revision=usage.revision + 1
    )


def charge(run: LoadedRun, position: int, attempt: int, cost: Cost | None) -> None:
    """What one attempt of any step reported with `spend()`."""
    if cost is None:
        return
    where = {"run_id": run.id, "position": position, "attempt": attempt}
    row = Charge.unsaved(**where, **vars(cost), restarts=run.row.restarts, created_at=run.now)
    run.add(row, Verb.INSERT_IF_MISSING)
    usage = run.budget()
    run.change_budget(
        nano_usd=usage.nano_usd + cost.nano_usd,
        tokens=usage.tokens + cost.tokens,
        largest_call_nano_usd=max(usage.largest_call_nano_usd, cost.nano_usd),
        largest_call_tokens=max(usage.largest_call_tokens, cost.tokens),
        unpriced_calls=usage.unpriced_calls + cost.is_unpriced,
    )


def set_limits(run_id: UUID, limits: BudgetLimits, by: Person | None) -> None:
    """Change those that `limits` gives, for every run that shares this one's budget."""
    with db.transaction():
        run = Run.objects.only("state", "shared_budget_id").get(pk=run_id)
        if run.state in FINAL:
            raise Conflict(f"The run {run.id} is {run.state}, so it will spend nothing more.")
        given = {f"max_{name}": it for name, it in limits._asdict().items() if it is not None}
        usage = lock_budget(run.budget_id)
        row = BudgetUsage.objects.filter(pk=usage.id)
        row.update(is_set=True, revision=usage.revision + 1, **given)
        activity.record("budget", by, run.id, str(limits))
    db.on_commit(lambda: wakeups.announce_each(transitions.wake_awaiting()))
