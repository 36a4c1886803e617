"""Spend on a run's page, and the form that changes its budget."""

from django.http import HttpRequest

from durable_agent import access, api
from durable_agent.admin.actions import Done
from durable_agent.admin.base import PageContext
from durable_agent.errors import InvalidValue
from durable_agent.models import Activity, BudgetUsage, Run
from durable_agent.reports import spending
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import permissions
from durable_agent.rules.budgets import Budget
from durable_agent.rules.states import FINAL


def context(request: HttpRequest, run: Run, viewer: Viewer) -> PageContext:
    usage = spending.usage_of(run, viewer)
    may_spend = run.state not in FINAL and not run.erased_at
    is_open = may_spend and (not run.shared_budget_id or viewer.sees(run.budget_id))
    meters = spending.meters(usage) if usage else []
    holder = (
        usage and run.shared_budget_id and Run.objects.only("chain").filter(pk=usage.pk).first()
    )
    return {
        "usage": usage,
        "budget_run": holder,
        "meters": meters,
        "limits": {meter.key: meter.limit for meter in meters},
        "caveats": usage and spending.caveats(usage),
        "may_budget": request.user.has_perm(permissions.BUDGET) and is_open,
    }


def budget_of(request: HttpRequest, run: Run) -> BudgetUsage:
    """The row that the form quotes. It is the budget, since other runs may share and change it."""
    access.require_own_budget(request.user, run)
    return BudgetUsage(pk=run.budget_id)


def set_budget(request: HttpRequest, run: Run) -> Done:
    budget = _typed(request)
    api.set_budget(run, budget, user=request.user)
    usage = spending.usage_of(run, Viewer(request.user))
    but = " The budget still allows no paid call." if usage and spending.is_used_up(usage) else ""
    return Done(f"Set the budget to {budget.limits}.{but}")


def was_the_same(request: HttpRequest, run: Run, record: Activity) -> bool:
    """Whether the logged change set these same limits, and they still stand.

    Another run that shares the budget may have changed them since, which only that run's log shows.
    """
    try:
        limits = _typed(request).limits
    except InvalidValue:
        return False
    still_stands = BudgetUsage.objects.filter(pk=run.budget_id, **limits.columns).exists()
    return still_stands and record.subject == str(limits)


def _typed(request: HttpRequest) -> Budget:
    usd = request.POST.get("usd", "").strip() or None
    tokens, calls = _whole(request, "tokens"), _whole(request, "calls")
    if (usd, tokens, calls) == (None, None, None):
        raise InvalidValue("The budget is unchanged. Give a limit in dollars, tokens or calls.")
    return Budget(usd, tokens, calls)


def _whole(request: HttpRequest, name: str) -> int | None:
    text = request.POST.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise InvalidValue(f"The limit on {name} is {text[:50]!r}. Give a whole number.") from None
