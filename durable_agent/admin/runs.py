"""Runs: what each was given, what has happened to it, and what would move it."""

from django.contrib.auth import get_user_model
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, JsonResponse
from django.urls import URLPattern
from django.utils.http import content_disposition_header

from durable_agent.access import MAX_NOTE
from durable_agent.admin import shared
from durable_agent.admin.actions import ActionAdmin
from durable_agent.admin.base import PageContext
from durable_agent.admin.erasing import CustomerEraser
from durable_agent.admin.lists.runs import MAX_TITLE, RunList
from durable_agent.admin.run_page import budgeting, inputs, revising, status, steering
from durable_agent.admin.run_page.timeline import layout
from durable_agent.admin.shared import page_number
from durable_agent.errors import Unreadable
from durable_agent.models import Run, Step
from durable_agent.reports import (
    concerning,
    conversation,
    family,
    run_document,
    run_rows,
    spending,
    timeline,
)
from durable_agent.reports.erasures import Siblings
from durable_agent.reports.next_steps import NextSteps
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import permissions
from durable_agent.rules.states import RunState
from durable_agent.text import storable

ENTRIES_PER_PAGE = 50
TURNS_PER_PAGE = 20
ROWS_PER_PAGE = 10
MAX_LINKS = 10
MAX_EXPORTED = 20_000
MAX_EXPORTED_OPERATIONS = 500


class RunAdmin(RunList, CustomerEraser, ActionAdmin):
    page_actions = steering.ACTIONS
    acting_permissions = tuple(str(action.permission) for action in page_actions)
    page_related = ()
    stylesheets = shared.STYLESHEETS

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("<str:object_id>/export/", self.export, "export"),
            self.route("<str:object_id>/conversation/", self.conversation, "conversation"),
            *super().get_urls(),
        ]

    def conversation(self, request: HttpRequest, object_id: str) -> HttpResponse:
        run = self.row_or_404(request, object_id)
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        viewer, bill = shared.viewer_of(self, request, run), spending.bill(run)
        context = {**_status(request, NextSteps(run, viewer)), "bill": bill}
        if viewer.sees_payloads:
            page = page_number(request, "conversation")
            context["turns"] = conversation.page_of(run, bill, viewer, TURNS_PER_PAGE, page)
        return self.render(request, "run/conversation.html", context)

    def export(self, request: HttpRequest, object_id: str) -> HttpResponse:
        run = self.row_or_404(request, object_id)
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        viewer = shared.viewer_of(self, request, run)
        document = run_document.of(run, MAX_EXPORTED, viewer, operations=MAX_EXPORTED_OPERATIONS)
        download = {"Content-Disposition": content_disposition_header(True, f"run-{run.pk}.json")}
        return JsonResponse(document, json_dumps_params={"indent": 2}, headers=download)

    def page_context(self, request: HttpRequest, run: Run) -> PageContext:
        viewer, may = shared.viewer_of(self, request, run), request.user.has_perm
        page = timeline.page_of(run, viewer, ENTRIES_PER_PAGE, page_number(request, "timeline"))
        on_page = [entry for entry in page.rows if entry.kind == "step"]
        bill, steps = spending.bill(run), NextSteps(run, viewer)
        context: PageContext = {
            **_status(request, steps),
            "key": viewer.without_hidden_ids(run.key),
            "labels": list(run.labels.items()),
            "starter": _starter(run),
            "age": timeline.Span(run.created_at, timeline.present(run)),
            "timeline": page,
            "layout": layout(run, page, bill),
            "bill": bill,
            "has_conversation": conversation.exists(run, bill, viewer),
            **_plan(run),
            **_own_errors(run, [entry.row for entry in on_page]),
            **_family(request, run, viewer),
            **_records(request, run, viewer),
            **_last_resorts(run, steps),
            "may_resend": may(permissions.RESOLVE),
            "max_note": MAX_NOTE,
        }
        if context["may_erase"]:
            context["siblings"] = Siblings.of([run.pk], request.user)
        if context["may_revise"]:
            culprit = context["sent_step"] or context["skipped_step"]
            context |= revising.form(request, on_page, culprit)
        return context


def _status(request: HttpRequest, steps: NextSteps) -> PageContext:
    """What stands above both the timeline and the conversation."""
    run, viewer = steps.run, steps.viewer
    return {
        "run": run,
        "title": storable(viewer.title_of(run), MAX_TITLE),
        "whom": concerning.of(run, viewer),
        **shared.payloads(viewer),
        **status.of(run, viewer, steps),
        **budgeting.context(request, run, viewer),
        "may_notify": steps.can(permissions.NOTIFY),
        "may_cancel": steps.can(permissions.CANCEL),
        "may_revise": steps.can(permissions.REVISE),
    }


def _last_resorts(run: Run, steps: NextSteps) -> PageContext:
    """The forms at the foot of the page, or why each has to wait."""
    is_erasable = run.has_ended and not run.erased_at and not run.parent_id
    is_revisable = run.state != RunState.CANCELLED and not run.erased_at
    revising_waits = is_revisable and steps.why_not(permissions.REVISE)
    return {
        "may_erase": is_erasable and steps.can(permissions.ERASE),
        "erasing_waits": is_erasable and steps.why_not(permissions.ERASE),
        "revising_waits": revising_waits not in steps.advice and revising_waits,
    }


def _plan(run: Run) -> PageContext:
    if run.erased_at:
        return {}
    try:
        nodes = run.plan.nodes
    except Unreadable as error:
        return {"unreadable_input": str(error)}
    given, to_come = list(inputs.given(nodes)), run_rows.to_come(run, nodes)
    return {
        "inputs": given[:MAX_LINKS],
        "more_inputs": len(given[MAX_LINKS:]),
        "to_come": to_come[:MAX_LINKS],
        "more_to_come": len(to_come[MAX_LINKS:]),
    }


def _own_errors(run: Run, steps: list[Step]) -> PageContext:
    """The run's error and its earlier one, unless one of these steps shows the same."""
    shown = {str(step.shown_error or step.earlier_error) for step in steps}
    errors = {"own_error": run.shown_error, "earlier_error": run.earlier_error}
    return {name: error for name, error in errors.items() if str(error) not in shown}


def _family(request: HttpRequest, run: Run, viewer: Viewer) -> PageContext:
    others = viewer.limit(Run.objects.only("chain", "given_title", "state"))
    return {
        "parent": run.parent_id and others.filter(pk=run.parent_id).first(),
        "origin": run.origin_id and others.filter(pk=run.origin_id).first(),
        "children": family.children(run, ROWS_PER_PAGE, page_number(request, "children"), viewer),
        "children_by_state": list(family.count_by_state([run.pk], viewer)[run.pk].items()),
        "runs_under_a_step": timeline.RUNS_UNDER_A_STEP,
    }


def _records(request: HttpRequest, run: Run, viewer: Viewer) -> PageContext:
    """The parts that have permissions of their own."""
    found: PageContext = {}
    if "operation" not in viewer.barred:
        page = page_number(request, "operations")
        found["operations"] = run_rows.operations(run, ROWS_PER_PAGE, page, viewer)
    if "receipt" not in viewer.barred:
        page = page_number(request, "receipts")
        found["receipts"] = shared.receipts(run.receipts.all(), ROWS_PER_PAGE, page)
        found |= shared.chain(run, viewer)
    return found


def _starter(run: Run) -> str | None:
    """A query of its own, because users may live in another database."""
    if run.started_by_id is None:
        return None
    user = get_user_model()._default_manager.filter(pk=run.started_by_id).first()
    return user.get_username() if user else f"a deleted user ({run.started_by_id})"
