"""Approvals: the inbox, the page on which a person decides, and the way from one to the next."""

from datetime import timedelta
from typing import Any

from django.contrib import admin, messages
from django.db.models import OuterRef, Subquery
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseNotAllowed,
    HttpResponseRedirect,
)
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.timesince import timesince

from durable_agent.admin.actions import Action, ActionAdmin
from durable_agent.admin.addresses import with_query
from durable_agent.admin.base import PageContext, Rows
from durable_agent.admin.inbox import bulk, deciding, excerpts, page, queue, status_column
from durable_agent.admin.lists import detours
from durable_agent.admin.lists.filters import OF_CALLS
from durable_agent.errors import InvalidValue
from durable_agent.models import Approval, Operation, Run
from durable_agent.reports import approval_outcomes, concerning, review_queue
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.rules import permissions
from durable_agent.rules.states import ApprovalState
from durable_agent.templatetags.durable_values import visible
from durable_agent.text import short_name
from durable_agent.web import drafts, files
from durable_agent.web.editing import note_of

# The session's list of approvals that the reviewer skipped. It may be a cookie, so it is short.
_SKIPPED, _MAX_SKIPPED = "durable_agent_skipped", 200
# In the address of the bulk page: more were selected than it names.
_CUT = "cut"


class ApprovalAdmin(ActionAdmin):
    acting_permissions = (permissions.DECIDE,)
    page_actions = (
        Action("approve", deciding.approve, None),
        Action("reject", deciding.reject, None),
    )
    page_related = ("run", "operation")
    actions: Any = ("approve_selected",)
    list_display = ("approval", "status", "shown_score", "asked")
    list_filter = (queue.StateFilter, "careful", *OF_CALLS)
    stylesheets = ("durable_agent/inbox.css",)
    scripts = ("durable_agent/inbox.js",)

    def own_actions(self, request: HttpRequest) -> set[str]:
        return super().own_actions(request) if queue.may_review(request) else set()

    def get_ordering(self, request: HttpRequest) -> tuple[str, ...]:
        is_queue = queue.state_asked(request) == ApprovalState.PENDING
        return review_queue.ORDER if is_queue else ("-run_id", "-id")

    def for_list(self, rows: Rows) -> Rows:
        # With a join, MariaDB may begin at the runs and sort every approval.
        rows = rows.annotate(
            starter=Subquery(Run.objects.filter(pk=OuterRef("run_id")).values("started_by")),
            step=Subquery(Operation.objects.filter(pk=OuterRef("operation")).values("step_name")),
            start_of_content=excerpts.start_of("content_json"),
            start_of_preview=excerpts.start_of("preview_json"),
            votes=approval_outcomes.votes(),
        )
        return rows.defer("content_json", "preview_json")

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        """Put on each row what its reader may see, since a column's method gets no request."""
        listing = super().get_changelist_instance(request)
        outcomes = approval_outcomes.outcomes_of(listing.result_list, Viewer(request.user))
        vars(listing)["may_review"] = queue.may_review(request)
        for row in listing.result_list:
            row.outcome = outcomes.get(row.pk)
            row.may_skim = queue.may_skim(row, request.user)
            row.is_own = row.claimed_by == str(request.user.pk)
        concerning.attach([row for row in listing.result_list if row.may_skim], ANYONE)
        return listing

    @admin.display
    def approval(self, approval: Any) -> str:
        title = approval.title if approval.may_skim else short_name(approval.step)
        quoted = excerpts.lines(approval) if approval.may_skim else ""
        whom = str(concerning.attached(approval))
        about = whom and format_html("<small>{}</small>", visible(whom))
        return format_html("{} ({}){}{}", visible(title), approval, about, quoted)

    @admin.display(description="state")
    def status(self, approval: Any) -> str:
        return status_column.of(approval, lambda pk: self.url("change", pk))

    @admin.display(description="score")
    def shown_score(self, approval: Approval) -> str:
        return page.score_of(approval)

    @admin.display
    def asked(self, approval: Any) -> str:
        if approval.now - approval.created_at < timedelta(minutes=1):
            return "just now"
        return f"{timesince(approval.created_at, approval.now, depth=1)} ago"

    def page_context(self, request: HttpRequest, approval: Approval) -> PageContext:
        return page.context(request, approval, self.admin_site.name)

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("next/", self.next_view, "next"),
            self.route("bulk/", self.bulk_view, "bulk"),
            self.route("<int:approval_id>/files/<int:number>", self.file_view, "file"),
            *super().get_urls(),
        ]

    def file_view(self, request: HttpRequest, approval_id: int, number: int) -> HttpResponse:
        approval = self.row_or_404(request, str(approval_id))
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        if not queue.may_read(approval, request.user):
            raise Http404("There is no such file.")
        return files.download(approval, number)

    def url_after_action(self, request: HttpRequest, row: Approval | None) -> str:
        skipped = request.session.get(_SKIPPED, [])
        if following := queue.hand_out(request.user, skipped):
            return self.url("change", following.pk)
        has_skipped = review_queue.waiting().filter(pk__in=skipped).exists()
        but = ", but for what you skipped" if has_skipped else ""
        self.message_user(request, f"Nothing more was found for you{but}.", messages.INFO)
        return self.url("changelist")

    def next_view(self, request: HttpRequest) -> HttpResponse:
        """Go on past the approval `after` or, with none, start again from the head of the queue."""
        if refusal := self.unless_posted(request):
            return refusal
        skipped = []
        if after := request.POST.get("after"):
            skipped = [*request.session.get(_SKIPPED, []), self.row_or_404(request, after).pk]
        request.session[_SKIPPED] = skipped[-_MAX_SKIPPED:]
        return HttpResponseRedirect(self.url_after_action(request, None))

    @detours.asking(description="Read and approve the selected")
    def approve_selected(self, request: HttpRequest, chosen: Rows) -> HttpResponse:
        ids, is_cut = bulk.first_of(chosen)
        asked = detours.asked(request)
        if ids and asked.get(detours.ROWS) == detours.ALL:
            # Otherwise a reload would add approvals that came later, ticked and perhaps unread.
            more = {_CUT: "1"} if is_cut else {}
            return detours.to_confirmation(request, "approve_selected", ids, **more)
        context = {
            "title": "Approve many",
            "is_cut": is_cut or _CUT in asked,
            "action_url": with_query(self.url("bulk"), asked),
            **bulk.confirmation(
                self.get_queryset(request), ids, request.user, self.admin_site.name
            ),
        }
        return self.render(request, "approval/bulk.html", context)

    def bulk_view(self, request: HttpRequest) -> HttpResponse:
        if refusal := self.unless_posted(request):
            return refusal
        rows, items = self.get_queryset(request), request.POST.getlist("item")
        try:
            report = bulk.approve(rows, items, request.user, note_of(request))
        except InvalidValue as error:
            drafts.keep(request)
            self.message_user(request, str(error), messages.ERROR)
            return HttpResponseRedirect(with_query(self.url("changelist"), request.GET))
        said = f"Approved {report['approved']} of {len(set(items))}."
        if short := report["short_of_quorum"]:
            said += f" Others must still approve {short} of those."
        if not (report["left_out"] or report["missing"]):
            self.message_user(request, said, messages.SUCCESS)
            return HttpResponseRedirect(self.url("changelist"))
        drafts.keep(request)
        context = {"title": "Not all were approved", "said": said, **report}
        return self.report(request, "approval/bulk.html", context)

    def report_context(self, request: HttpRequest, kept: PageContext) -> PageContext:
        left_out = bulk.explained(self.get_queryset(request), kept["left_out"], request.user)
        return {**kept, "left_out": left_out}

    def unless_posted(self, request: HttpRequest) -> HttpResponse | None:
        self.require_view_permission(request)
        return None if request.method == "POST" else HttpResponseNotAllowed(["POST"])
