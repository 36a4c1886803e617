"""What the pages of a run, and of its steps, operations and receipts, have in common."""

from django.db.models import QuerySet
from django.http import HttpRequest

from durable_agent.admin.base import PageContext, ReadOnlyAdmin
from durable_agent.models import Receipt, Run
from durable_agent.reports.verification import flaw, problems
from durable_agent.reports.viewers import Viewer
from durable_agent.reports.windows import Window, window
from durable_agent.templatetags import durable_receipts

STYLESHEETS = ("durable_agent/run.css",)


def viewer_of(admin: ReadOnlyAdmin, request: HttpRequest, run: Run) -> Viewer:
    barred = frozenset(str(name) for name, may in admin.may_view(request).items() if not may)
    return Viewer(request.user, barred).of(run)


def payloads(viewer: Viewer) -> PageContext:
    return {"may_see_payloads": viewer.sees_payloads, "withheld": viewer.withheld}


def page_number(request: HttpRequest, part: str) -> int:
    try:
        return int(request.GET.get(part, ""))
    except ValueError:
        return 1


def chain(run: Run, viewer: Viewer) -> PageContext:
    """The context for `parts/chain.html`: what is wrong with the run's chain of receipts."""
    if run.receipts.all()[durable_receipts.MAX_CHAIN :].exists():
        return {"is_unchecked": True}
    return {"problems": [viewer.without_hidden_ids(one) for one in problems(run)]}


def receipts(rows: QuerySet[Receipt], size: int, page: int = 1) -> Window[Receipt]:
    """The first page holds the latest. Each row gets its `flaw`."""
    found = window(rows.select_related("operation").order_by("-sequence"), size, page)
    found.rows.reverse()
    for receipt in found.rows:
        vars(receipt)["flaw"] = flaw(receipt)
    return found
