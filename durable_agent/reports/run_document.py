"""One run as one JSON document: what `durable show --json` prints, and its page downloads."""

import json
from collections.abc import Callable
from typing import Any

from durable_agent.errors import Unreadable
from durable_agent.models import Run, Step
from durable_agent.reports import concerning, documents, family, run_rows, spending, stopped_at
from durable_agent.reports.documents import Document
from durable_agent.reports.next_steps import NextSteps
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.reports.windows import Window
from durable_agent.rules import permissions

_NOTHING: Window[Any] = Window([], total=0, page=1, pages=1)
_VERBS = {
    permissions.RESUME: "resume",
    permissions.REVISE: "revise",
    permissions.CANCEL: "cancel",
    permissions.RESOLVE: "resolve",
    permissions.ADOPT: "adopt",
    permissions.BUDGET: "budget",
    permissions.NOTIFY: "notify",
    permissions.PAUSE: "unpause",
}


def of(run: Run, limit: int, viewer: Viewer = ANYONE, *, operations: int | None = None) -> Document:
    """Each list holds at most `limit` rows, and `totals` says how many there are.

    An operation costs several queries, so `operations` can set a lower limit for those.
    """
    viewer, sent = viewer.of(run), stopped_at.sent_with_other_input(run)
    changed, bill = stopped_at.changed(run), spending.bill(run)
    next_steps = NextSteps(run, viewer)

    def step(row: Step, viewer: Viewer) -> Document:
        return {**documents.step(row, viewer), "spend": documents.step_spend(row, bill)}

    shown = {
        **documents.outcome(run, viewer),
        **documents.about(concerning.of(run, viewer)),
        **_plan(run, limit, viewer),
        **money(run, bill, viewer),
        "withheld": viewer.withheld,
        "remedies": [_VERBS[one] for one in next_steps.remedies if viewer.may(one)],
        "advice": next_steps.advice,
        "awaited_event": stopped_at.awaited_event(run),
        "changed_step": changed and changed.name,
        "sent_with_other_input": sent and sent.name,
        "children_by_state": family.count_by_state([run.pk], viewer)[run.pk],
        "receipts": None if "receipt" in viewer.barred else run.receipts.count(),
    }
    approvals = calls = _NOTHING
    if "approval" not in viewer.barred:
        approvals = run_rows.approvals(run, limit)
    if "operation" not in viewer.barred:
        calls = run_rows.operations(run, operations or limit, viewer=viewer)
    parts: dict[str, tuple[Window[Any], Callable[[Any, Viewer], Document]]] = {
        "steps": (run_rows.steps(run, limit), step),
        "superseded": (run_rows.superseded(run, limit), step),
        "children": (family.children(run, limit, viewer=viewer), documents.run),
        "events": (run_rows.untaken_events(run, limit), documents.event),
        "approvals": (approvals, documents.approval),
        "operations": (calls, documents.operation),
        "activity": (run_rows.activity(run, limit), lambda row, _: documents.activity(row)),
    }
    for part, (found, describe) in parts.items():
        shown[part] = [describe(row, viewer) for row in found.rows]
        shown["totals"][part] = found.total
    for one, send in zip(shown["approvals"], documents.sends(approvals.rows, viewer), strict=True):
        one |= send
    if viewer.is_limited:
        shown = json.loads(viewer.without_hidden_ids(json.dumps(shown)))
    return shown


def money(run: Run, bill: spending.Bill, viewer: Viewer) -> Document:
    usage = spending.usage_of(run, viewer)
    return {
        "spend": documents.spend(bill.total),
        "saved": documents.spend(bill.saved),
        "budget": usage and documents.budget(usage),
    }


def _plan(run: Run, limit: int, viewer: Viewer) -> Document:
    unknown: Document = {"tasks": [], "input": None, "to_come": [], "totals": {"to_come": 0}}
    if run.erased_at:
        return unknown
    try:
        nodes = run.plan.nodes
    except Unreadable as error:
        return {**unknown, "unreadable": str(error)}
    to_come, given = (
        run_rows.to_come(run, nodes),
        {"args": nodes[0].args, "kwargs": nodes[0].kwargs},
    )
    return {
        "tasks": [node.task for node in nodes],
        "input": given if viewer.sees_payloads else None,
        "to_come": [node.task for node in to_come[:limit]],
        "totals": {"to_come": len(to_come)},
    }
