"""The server's part in keeping what was typed, in the admin and outside it.

The text itself stays in the browser, where `drafts.js` keeps it: a request that is lost on the way,
or that comes after its session has ended, gives the server nothing that it could safely store.
"""

import re

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import CsrfViewMiddleware

_COOKIE, _FIELD = "durable_agent_taken", "draft"
_ID = re.compile(r"[a-z0-9]{1,20}")
_LIFETIME = 12 * 3600  # The cookie lasts as long as a draft does.
_REMEMBERED = 20  # All tabs share the cookie.


def acknowledge(request: HttpRequest, response: HttpResponse) -> HttpResponse:
    """Tell the browser to forget the form's draft, if `response` redirects as a success does.

    It is a cookie because the page that comes next may not be one of ours.
    """
    draft = request.POST.get(_FIELD, "")
    is_taken = isinstance(response, HttpResponseRedirect) and not hasattr(request, "keeps_draft")
    if is_taken and _ID.fullmatch(draft):
        earlier = filter(_ID.fullmatch, request.COOKIES.get(_COOKIE, "").split("."))
        ids = ".".join([*earlier, draft][-_REMEMBERED:])
        response.set_cookie(_COOKIE, ids, _LIFETIME, secure=request.is_secure(), samesite="Lax")
    return response


def keep(request: HttpRequest) -> None:
    """Have the browser keep the draft, when a view redirects without saving all that was typed."""
    vars(request)["keeps_draft"] = True


def csrf_refusal(request: HttpRequest) -> HttpResponse | None:
    """Django's own refusal, if the request does not pass its check."""

    def any_view(request: HttpRequest) -> HttpResponse:
        return HttpResponse()

    return CsrfViewMiddleware(any_view).process_view(request, any_view, (), {})


def is_from_another_site(request: HttpRequest) -> bool:
    """Whether another site posted this. Its fields must then not be shown in our form to submit."""
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.get_host()
