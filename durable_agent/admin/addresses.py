"""Sending the user back to a form's page, where Django's admin would show an error.

That is when the form was posted after its session ended, or its URL was opened with a GET. The form
is never kept and replayed. On its page, `drafts.js` puts back what was typed, and nothing happens
until the user presses the button again.
"""

from collections.abc import Callable
from functools import wraps
from http import HTTPStatus
from typing import Any

from django.contrib import admin, messages
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import reverse
from django.views.decorators.csrf import csrf_exempt

from durable_agent.web import drafts

View = Callable[..., HttpResponse]
#: Is called like the view, and gives the address of the page that holds the view's form.
PageOf = Callable[..., str]

# This query parameter says that a form was not accepted. It survives the login page.
_UNSENT = "unsent"
_WAS_SIGNED_OUT = (
    "Nothing was done, because you were signed out, or signed in again, after the page was opened. "
    "Check the page, and press the button again."
)
_WAS_OPENED = (
    "Nothing was done by opening that address. "
    "If you had pressed a button, check on this page whether it is still needed."
)


def guarded(site: admin.AdminSite, view: View, page_of: PageOf) -> View:
    """`site.admin_view(view)`, which leads to the form's page where that would show an error.

    A view shows that it is only for a form by answering a GET with 405.
    """
    protected = site.admin_view(view)

    @csrf_exempt  # Only from the middleware, whose refusal is a bare 403. `protected` checks too.
    @wraps(protected)
    def guard(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        if request.method == "POST":
            refusal = _turn_away(site, request)
            return refusal or drafts.acknowledge(request, protected(request, **kwargs))
        query = request.GET.copy()
        was_signed_out = query.pop(_UNSENT, None) is not None
        response: HttpResponse = protected(request, **kwargs)
        if request.method not in ("GET", "HEAD"):
            return response
        if response.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
            page = page_of(request, **kwargs)
        elif response.status_code == HTTPStatus.OK and was_signed_out:
            page = request.path
            list(messages.get_messages(request))  # Drop the page's own, which it will give again.
        else:
            return response
        messages.warning(request, _WAS_SIGNED_OUT if was_signed_out else _WAS_OPENED)
        return HttpResponseRedirect(with_query(page, query))

    return guard


def with_query(path: str, query: QueryDict) -> str:
    return f"{path}?{query.urlencode(safe=',')}" if query else path


def _turn_away(site: admin.AdminSite, request: HttpRequest) -> HttpResponse | None:
    """The response to a POST from a user who is signed out or has a stale CSRF token, or None.

    Signing in changes the token, so the forms in every other tab then have a stale one.
    """
    query = request.GET.copy()
    query[_UNSENT] = "1"
    again = with_query(request.path, query)
    if not site.has_permission(request):
        return redirect_to_login(again, reverse("admin:login", current_app=site.name))
    refusal = drafts.csrf_refusal(request)
    is_ours = "csrfmiddlewaretoken" in request.POST and not drafts.is_from_another_site(request)
    return HttpResponseRedirect(again) if refusal and is_ours else refusal
