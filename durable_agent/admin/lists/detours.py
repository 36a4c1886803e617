"""The pages before and after an action on many rows. Each has an address that is only read.

Both are at the list's own address, with `confirm=` or `report=`. So a reload or Back never posts a
form again, and the confirmation shows the rows as they are then.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from typing import Any

from django.contrib import admin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.sessions.backends import signed_cookies
from django.contrib.sessions.backends.base import SessionBase
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict

from durable_agent.admin.addresses import with_query
from durable_agent.admin.lists.parameters import BadFilter
from durable_agent.codec import cipher
from durable_agent.errors import Unreadable
from durable_agent.evidence.hashes import sha256
from durable_agent.reports.joins import Rows

ListAction = Callable[[Any, HttpRequest, Rows], HttpResponse]
#: A template and its context.
Report = tuple[str, dict[str, Any]]

CONFIRM, ROWS, REPORT = "confirm", "rows", "report"
ALL = "all"

_REPORTS, _MAX_REPORTS = "durable_agent_reports", 5
_MAX_COOKIE = 3_000  # It leaves room for what else the session is given later.


def asking(**options: Any) -> Callable[[ListAction], ListAction]:
    """`admin.action`, for one that changes nothing and only shows a page. A GET calls it."""

    def decorate(show: ListAction) -> ListAction:
        @wraps(show)
        def action(pages: Any, request: HttpRequest, rows: Rows) -> HttpResponse:
            if request.method != "POST":
                return show(pages, request, rows)
            is_all = request.POST.get("select_across") == "1"
            ids = [ALL] if is_all else request.POST.getlist(ACTION_CHECKBOX_NAME)
            return to_confirmation(request, show.__name__, ids)

        vars(action)["only_asks"] = True
        admin.action(action, **options)
        return action

    return decorate


def only_asks(action: Callable[..., Any]) -> bool:
    return hasattr(action, "only_asks")


def to_confirmation(
    request: HttpRequest, action: str, ids: Iterable[object], **more: str
) -> HttpResponse:
    query = request.GET.copy()
    query.update({CONFIRM: action, ROWS: ",".join(map(str, ids)), **more})
    return HttpResponseRedirect(with_query(request.path, query))


def asked(request: HttpRequest) -> QueryDict:
    """The request's whole query string. A list has cut `request.GET` down to its own filters."""
    return QueryDict(request.META.get("QUERY_STRING", ""), mutable=True)


def chosen(request: HttpRequest, rows: Rows) -> Rows:
    if (ids := asked(request).get(ROWS, "")) == ALL:
        return rows
    try:
        return rows.filter(pk__in=[rows.model._meta.pk.clean(pk, None) for pk in ids.split(",")])
    except ValidationError:
        raise BadFilter("This address does not say which rows were chosen.") from None


def page_address(request: HttpRequest) -> str:
    """The key under which `drafts.js` keeps a page's text. A report shares its confirmation's."""
    query = asked(request)
    return " ".join([request.path, *query.getlist(CONFIRM), *query.getlist(ROWS)])


def keep_report(request: HttpRequest, listed: str, report: Report) -> str | None:
    """Put it into the session, and give its key, or None if the session has no room for it.

    `listed` names the list that may show it. Both halves of a double click get the same key, so
    it does not matter which saves the session.
    """
    form = sorted(item for item in request.POST.lists() if item[0] != "csrfmiddlewaretoken")
    key = sha256(json.dumps([request.path, form]))[:16]
    others = [one for one in request.session.get(_REPORTS, []) if one[0] != listed + key]
    reports = [*others, [listed + key, cipher.seal(json.dumps(report))]][-_MAX_REPORTS:]
    while not _has_room(request.session, reports):
        if not (reports := reports[1:]):
            return None
    request.session[_REPORTS] = reports
    return key


def kept_report(request: HttpRequest, listed: str, key: str) -> Report | None:
    with suppress(KeyError, Unreadable):
        sealed = dict(request.session[_REPORTS])[listed + key]
        template, context = json.loads(cipher.unseal(sealed))
        return template, context
    return None


def _has_room(session: SessionBase, reports: list[Any]) -> bool:
    """A browser drops a cookie of over 4 KB, and a proxy may refuse the whole response."""
    if not isinstance(session, signed_cookies.SessionStore):
        return True
    return len(session.encode({**dict(session.items()), _REPORTS: reports})) <= _MAX_COOKIE
