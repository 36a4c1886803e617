"""`approvals/<id>/`: the page on which whoever may decide an approval does so, staff or not.

Its reader may be a customer. So beside the content it shows only the approval's state, whether it
was carried out, and the reader's own decision: no score, no result or error, and no other
reviewer's name or note. For the same reason a refusal is named by a `Problem`, and the engine's own
message is never shown.
"""

import logging
from enum import Enum
from typing import Any
from urllib.parse import urlencode

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.text import capfirst
from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_deny
from django.views.decorators.csrf import csrf_exempt, requires_csrf_token
from django.views.decorators.http import require_http_methods

from durable_agent import db
from durable_agent.access import MAX_NOTE
from durable_agent.content import layout
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.models import Approval
from durable_agent.models.querysets import made_by
from durable_agent.reports import redos, review_queue
from durable_agent.reports.approval_outcomes import outcome_of
from durable_agent.rules import withdrawals
from durable_agent.rules.edits import InvalidEdit
from durable_agent.rules.states import Action, ApprovalState, Kind
from durable_agent.runs import deciding
from durable_agent.sends.approvals import NoteNeeded
from durable_agent.web import drafts, editing, repeats
from durable_agent.web.login import login_url

log = logging.getLogger(__name__)

# Asking who may decide can run the project's own code, so the search for a later one is bounded.
_MAX_LATER = 10


class Problem(Enum):
    """Why a POST decided nothing. The template has the words for each."""

    OLD_FORM = "old_form", 403
    NO_CHOICE = "no_choice", 400
    NOTE_NEEDED = "note_needed", 400
    NOTE_TOO_LONG = "note_too_long", 400
    BAD_EDIT = "bad_edit", 400
    NOT_ALLOWED = "not_allowed", 403
    OTHER_CONTENT = "other_content", 409
    TOO_LATE = "too_late", 409
    FAILED = "failed", 503

    def __init__(self, code: str, status: int) -> None:
        self.code, self.status = code, status


# The view does the work of the login and CSRF middleware itself, because their refusals would lose
# what the user typed. Under ATOMIC_REQUESTS, a failed query in `who=` would spoil the transaction.
@transaction.non_atomic_requests
@login_not_required
@csrf_exempt
@never_cache
@xframe_options_deny
@require_http_methods(["GET", "HEAD", "POST"])
def approval_page(request: HttpRequest, approval_id: int) -> HttpResponse:
    csrf_refusal = drafts.csrf_refusal(request)
    if csrf_refusal and drafts.is_from_another_site(request):
        return csrf_refusal
    response = _respond(request, approval_id, has_valid_token=csrf_refusal is None)
    return drafts.acknowledge(request, response)


@requires_csrf_token
def _respond(request: HttpRequest, approval_id: int, *, has_valid_token: bool) -> HttpResponse:
    if not request.user.is_authenticated:
        return _ask_to_sign_in(request)
    if not has_valid_token and request.POST.get("author", "") not in ("", _author(request)):
        # Somebody else has signed in at this browser, and is not given what the other typed.
        return HttpResponseRedirect(request.get_full_path(), status=303)
    approval = _readable(approval_id, request.user)
    problem = None
    if approval and request.method == "POST":
        outcome = _decide(request, approval) if has_valid_token else Problem.OLD_FORM
        if not isinstance(outcome, Problem):
            return HttpResponseRedirect(_url_after(request, approval, outcome), status=303)
        approval, problem = _readable(approval_id, request.user), outcome
    if approval is None:
        unsaved = editing.typed_edits(request.POST.dict())
        return _render(request, "not_found", {"unsaved": unsaved}, 404)
    context = {"problem": problem and problem.code, **_context(request, approval)}
    return _render(request, "page", context, problem.status if problem else 200)


# Who is asking


def _author(request: HttpRequest) -> str:
    """The id of the user whose form this is. It may be empty for a form of the site's own."""
    return str(request.user.pk) if request.user.is_authenticated else request.POST.get("author", "")


def _ask_to_sign_in(request: HttpRequest) -> HttpResponse:
    """Redirect a GET to the login page, and answer a POST with a page that keeps what was typed.

    To `fetch()`, a redirect would look like success.
    """
    url = login_url(request)
    if url and request.method != "POST":
        return HttpResponseRedirect(url)
    edits = editing.typed_edits(request.POST.dict())
    typed = {editing.PREFIX + path: text for path, text in edits.items()}
    return _render(request, "signed_out", {"login_url": url, "typed_edits": typed}, 403)


def _readable(approval_id: int, user: Any) -> Approval | None:
    """None both for an id that does not exist, and for an approval that is not for this user."""
    rows = Approval.objects.select_related("run", "operation").annotate(now=db.Now())
    approval = rows.filter(pk=approval_id).first()
    return approval if approval and deciding.may_read(approval, user) else None


# Deciding


def _decide(request: HttpRequest, approval: Approval) -> Approval | Problem:
    """Carry out the form. Returns the approval, which is a new one after an edit, or a problem."""
    user, choice, note = request.user, request.POST.getlist("decision"), editing.note_of(request)
    if choice not in ([Action.APPROVE], [Action.REJECT]):
        return Problem.NO_CHOICE
    if request.POST.get("digest") != approval.digest:
        return Problem.OTHER_CONTENT
    action = Action(choice[0])
    try:
        if action == Action.APPROVE:
            after = _approve(request, approval, note)
        else:
            after = deciding.reject(approval, user, note)
    except NoteNeeded:
        return Problem.NOTE_NEEDED
    except InvalidEdit as error:
        editing.keep_findings(request, error)
        return Problem.BAD_EDIT
    except InvalidValue:
        return Problem.NOTE_TOO_LONG if len(note) > MAX_NOTE else Problem.BAD_EDIT
    except PermissionDenied:
        return approval if repeats.is_repeat(request, approval, action) else Problem.NOT_ALLOWED
    except Conflict:
        return Problem.TOO_LATE
    except Exception:  # From the project's own code, or for content that cannot be read.
        log.exception("Could not decide %s.", approval)
        return Problem.FAILED
    action = action if after == approval else Action.EDIT
    return after if repeats.is_on_record(approval, user, note, action) else Problem.TOO_LATE


def _approve(request: HttpRequest, approval: Approval, note: str) -> Approval:
    edits = editing.edits_of(request, approval)
    return deciding.approve(approval, request.user, approval.digest, edits, note, by_sight=True)


def _url_after(request: HttpRequest, before: Approval, after: Approval) -> str:
    """Where to go after deciding. An edit that got no vote is shown again, even with `next`."""
    user = request.user
    if after == before or after.decisions_by(user).exists():
        return _next_url(request) or _url_of(request, after)
    if deciding.may_decide(after, user):
        return _url_of(request, after)
    return _next_url(request) or _url_of(request, before)


def _next_url(request: HttpRequest) -> str:
    """The request's `next` URL, or "" unless it stays on this site."""
    url = request.POST.get("next") or request.GET.get("next", "")
    is_safe = url_has_allowed_host_and_scheme(url, {request.get_host()}, request.is_secure())
    return url if is_safe and url.isprintable() and len(url) <= 2_000 else ""


def _url_of(request: HttpRequest, approval: Approval) -> str:
    app = request.resolver_match.namespace if request.resolver_match else None
    url = reverse("durable:approval", args=[approval.pk], current_app=app)
    return f"{url}?{urlencode({'next': back})}" if (back := _next_url(request)) else url


# Showing


def _render(request: HttpRequest, name: str, context: dict[str, Any], status: int) -> HttpResponse:
    shared = {
        "note": editing.note_of(request),
        "max_note": MAX_NOTE,
        "next": _next_url(request),
        "author": _author(request),
        "username": request.user.get_username(),
    }
    return render(request, f"durable_agent/approval/{name}.html", shared | context, status=status)


def _context(request: HttpRequest, approval: Approval) -> dict[str, Any]:
    user, operation, state = request.user, approval.operation, review_queue.state_of(approval)
    is_open, outcome = state == ApprovalState.PENDING, outcome_of(approval)
    send = outcome.send if outcome else None
    shown = layout.shown(approval)
    is_readable = "content" in shown
    own = list(approval.decisions_by(user))
    may_decide = is_open and deciding.may_decide(approval, user)
    may_approve = may_decide and is_readable and not own
    last_word = operation.decisions.only("pk").last()
    own_edit = operation.decisions.filter(made_by(user), action=Action.EDIT).only("pk").last()
    return {
        "approval": approval,
        "title": _title(approval) if is_readable else "Approval",
        "state": state,
        "shown": shown if is_readable else None,
        "is_erased": approval.run.erased_at is not None,
        # Only the state of the send. Its wording is for staff, and may quote an error.
        "send_state": send and send.state,
        "sent_at": send and send.at,
        "votes": approval.decisions.filter(action=Action.APPROVE).count(),
        "own_decisions": own,
        "held_because": withdrawals.HELD,
        "withdrawn_because": review_queue.reason_of_precondition(approval),
        "outlasted_revision": redos.outlasted_revision(approval),
        "is_own_edit": own_edit is not None and own_edit == last_word,
        "may_decide": may_decide,
        "may_approve": may_approve,
        **({} if is_open else _onward(request, approval)),
        **editing.context(request, approval, is_readable=is_readable, may_approve=may_approve),
    }


def _title(approval: Approval) -> str:
    """A send has its step's name as its title, so `pay_refund#2` is shown as "Pay refund"."""
    if approval.operation.kind == Kind.APPROVAL:
        return approval.title
    return capfirst(approval.title.partition("#")[0].replace("_", " "))


def _onward(request: HttpRequest, approval: Approval) -> dict[str, Any]:
    """Links from a closed approval to its newer version, or else to a workflow's next draft."""
    if newer := review_queue.latest_version(approval):
        may_read = deciding.may_read(newer, request.user)
        return {"is_replaced": True, "newer_url": _url_of(request, newer) if may_read else ""}
    later = approval.run.approvals.decidable().filter(pk__gt=approval.pk).order_by("pk")
    for one in later[:_MAX_LATER]:
        if deciding.may_decide(one, request.user):
            return {"later_url": _url_of(request, one)}
    return {}
