"""The buttons on a row's page. Each is a POST to a URL of its own. The api logs them.

Each form quotes the state that its page showed, and its action is refused if that has passed.
The second half of a double click is told that it is done, since its user was refused nothing.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.urls import URLPattern

from durable_agent.admin.base import ReadOnlyAdmin, Rows
from durable_agent.errors import Conflict, DurableError, InvalidValue, Unreadable
from durable_agent.reports import quotes
from durable_agent.templatetags.durable_quotes import FIELD
from durable_agent.templatetags.durable_values import visible
from durable_agent.web.editing import note_of

DONE_ALREADY = "You have done that already, and it was not done a second time."

_REFUSALS = {
    InvalidValue: 400,
    PermissionDenied: 403,
    Conflict: 409,
    Unreadable: 409,
    DurableError: 503,
}
_QUOTE_TEXT = " Put text in double quotes."


@dataclass(frozen=True)
class Done:
    """What an action reports to its user."""

    message: str
    changed: bool = True
    #: A row that the user must look at next, since the action stopped short.
    look_at: Model | None = None


@dataclass(frozen=True)
class Action:
    """A button on a row's page. `name` is the last part of its URL."""

    name: str
    perform: Callable[[HttpRequest, Any], Done]
    #: The permission that it needs. None if the row says who may, which the api then checks.
    permission: str | None
    #: Gives the row whose state the form quotes (see `reports.quotes`), from the page's own row.
    subject: Callable[[HttpRequest, Any], Model] = lambda request, row: row
    #: Tells a double click from a new request, for a form with more fields than a note. It is given
    #: the record of the user's earlier action, and says whether that had this request's values.
    had_same_values: Callable[[HttpRequest, Any, Any], bool] = lambda request, row, record: True


class ActionAdmin(ReadOnlyAdmin):
    page_actions: ClassVar[Sequence[Action]] = ()

    def for_page(self, rows: Rows) -> Rows:
        return quotes.quotable(super().for_page(rows))

    def url_after_action(self, request: HttpRequest, row: Any) -> str:
        return self.url("change", row.pk)

    def get_urls(self) -> list[URLPattern]:
        ours = [
            self.route(f"<str:object_id>/{one.name}/", partial(self.action_view, one), one.name)
            for one in self.page_actions
        ]
        return ours + super().get_urls()

    def action_view(self, action: Action, request: HttpRequest, object_id: str) -> HttpResponse:
        if action.permission and not request.user.has_perm(action.permission):
            raise PermissionDenied
        row = self.row_or_404(request, object_id)
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        try:
            done = _perform_once(action, request, row)
        except tuple(_REFUSALS) as error:
            # The page as it is now, which may not be as the user saw it, with what they typed.
            self.message_user(request, visible(error), messages.ERROR)
            status = next(code for kind, code in _REFUSALS.items() if isinstance(error, kind))
            typed = {"refused": action.name, "typed": request.POST.dict(), "status": status}
            return self.page(request, self.row_or_404(request, object_id), typed, status)
        if done.look_at:
            self.message_user(request, visible(done.message), messages.WARNING)
            return HttpResponseRedirect(self.url("change", done.look_at.pk))
        level = messages.SUCCESS if done.changed else messages.INFO
        self.message_user(request, visible(done.message), level)
        return HttpResponseRedirect(self.url_after_action(request, row))


def _perform_once(action: Action, request: HttpRequest, row: Model) -> Done:
    """Perform the action if the row is as it was shown. A double click is told that it is done."""
    try:
        with quotes.unchanged(action.subject(request, row), action.name, quote_of(request)):
            return action.perform(request, row)
    except Conflict:
        record = quotes.done_by(request.user, row, action.name, quote_of(request), note_of(request))
        if record and action.had_same_values(request, row, record):
            return Done(DONE_ALREADY, changed=False)
        raise


def quote_of(request: HttpRequest) -> str:
    return request.POST.get(FIELD, "")


def typed_json(request: HttpRequest, field: str, what: str, advice: str = _QUOTE_TEXT) -> Any:
    """Parse a posted field as JSON, where empty means None. `advice` ends the error message."""
    try:
        return json.loads(request.POST.get(field, "").strip() or "null")
    except (RecursionError, ValueError) as error:
        raise InvalidValue(f"{what} is not JSON ({error}).{advice}") from None
