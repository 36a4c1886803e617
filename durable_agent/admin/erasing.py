"""Erasing a customer: name them, see what goes and what stays, confirm, and read the report.

The list and the report are one page, at an address that can be reloaded. That address ends up in
the web server's log, so what it says is encrypted, under a key that ends with the session. The
session in turn holds only that key, and so nothing of the customer.
"""

import json
import time
import zlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any
from uuid import UUID

from cryptography.fernet import Fernet, InvalidToken
from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.urls import URLPattern, reverse
from django.utils import timezone
from django.utils.html import format_html
from django.views.decorators.debug import sensitive_variables

from durable_agent import conf, db
from durable_agent.admin.base import PageContext, ReadOnlyAdmin
from durable_agent.admin.lists.bulk import row_by_row
from durable_agent.errors import Conflict, InvalidValue, Unreadable
from durable_agent.models import Run
from durable_agent.reports import erasures
from durable_agent.reports.erasures import Siblings
from durable_agent.retention import customers, site_data
from durable_agent.retention.customers import Family, Request
from durable_agent.templatetags.durable_values import visible

SESSION_KEY = "durable_agent.erasing"
MAX_CHARACTERS = 1_000  # Of all the identifiers together, so that a web server takes the address.
MAX_LEADS = 10
MAX_STAYING = 100
MAX_SECONDS = 15  # Web servers give up on a request after 30, and the report would then be lost.


class CustomerEraser(ReadOnlyAdmin):
    def get_urls(self) -> list[URLPattern]:
        ours = self.route("erase-customer/", row_by_row(self.erasing_view), "erase_customer")
        return [ours, *super().get_urls()]

    def permissions_context(self, request: HttpRequest) -> PageContext:
        may = not customers.why_not(request.user)
        ours = {"may_erase_customers": may, "site_clears": site_data.is_heard()}
        return {**super().permissions_context(request), **ours}

    @sensitive_variables()
    def erasing_view(self, request: HttpRequest) -> HttpResponse:
        request.sensitive_post_parameters = "__ALL__"  # type: ignore[attr-defined]
        if reason := customers.why_not(request.user):
            raise PermissionDenied(reason)
        if request.method not in ("GET", "HEAD", "POST"):
            return HttpResponseNotAllowed(["GET", "HEAD", "POST"])
        try:
            if request.method == "POST":
                state = _erase(request) if "shown" in request.POST else {"about": _typed(request)}
                return HttpResponseRedirect(f"{request.path}?of={_seal(request, state)}")
            if "of" in request.GET:
                context = _listing(request, _unseal(request, request.GET["of"]))
                return self.render(request, "run/erase_customer.html", context)
        except (Conflict, InvalidValue, Unreadable) as error:
            self.message_user(request, visible(error), messages.ERROR)
            return self._ask(request, 400 if request.method == "POST" else 200)
        return self._ask(request, 200)

    def _ask(self, request: HttpRequest, status: int) -> HttpResponse:
        """The form that names a customer. Opened from a run, it offers that run's identifiers."""
        try:
            run = self.get_queryset(request).only("pk").filter(pk=request.GET.get("run")).first()
        except forms.ValidationError:
            run = None
        _cipher(request)  # Made now, or a double click would make two keys.
        context = {
            "title": "Erase a customer",
            "offered": Siblings.of([run.pk], request.user).about if run else [],
            "about_text": "\n".join(_lines(request)),
        }
        return self.render(request, "run/erase_customer.html", context, status)


def say_what_is_left(request: HttpRequest, siblings: Siblings) -> None:
    """After erasing one run, warn of the other runs about the same customer.

    The link names one of those, since the erased run has lost its identifiers.
    """
    if not siblings.sentence:
        return
    if reason := customers.why_not(request.user):
        messages.warning(request, f"{siblings.sentence} You cannot erase the customer: {reason}")
        return
    site = request.resolver_match.namespace if request.resolver_match else None
    page = reverse("admin:durable_agent_run_erase_customer", current_app=site)
    link = format_html('<a href="{}?run={}">Erase the customer…</a>', page, siblings.run_ids[0])
    messages.warning(request, format_html("{} {}", siblings.sentence, link))


def _lines(request: HttpRequest) -> list[str]:
    given = "\n".join(request.POST.getlist("about"))
    return [line for line in given.splitlines() if line.strip()]


def _typed(request: HttpRequest) -> tuple[str, ...]:
    about = Request.of(_lines(request), request.user).about
    if sum(map(len, about)) > MAX_CHARACTERS:
        raise InvalidValue(
            f"These identifiers have over {MAX_CHARACTERS:,} characters in all. Erase some of them "
            "at a time, or use `manage.py durable erase --about`."
        )
    return about


def _listing(request: HttpRequest, state: dict[str, Any]) -> PageContext:
    """The page of what goes and what stays. `state` carries what erased runs can no longer tell."""
    asked = Request.of(state["about"], request.user)
    found = customers.survey(asked, conf.BULK_LIMIT())
    leads = {**erasures.leads(asked, found.members), **state.get("leads", {})}
    related = {*map(str, customers.related(asked, found.members)), *state.get("related", ())}
    carried = {
        "about": asked.about,
        "leads": dict(list(leads.items())[:MAX_LEADS]),
        "related": sorted(related)[: customers.MAX_RELATED],
    }
    shown = {**carried, "runs": [family.top.hex for family in found.going]}
    going, done = list(erasures.rows(asked, found.going)), state.get("done")
    unerased = asked.in_reach().filter(erased_at=None).only("chain", "given_title", "state")
    return {
        "title": "Erase a customer",
        "about": asked.about,
        "about_text": "\n".join(asked.about),
        "done": done and {**done, "at": datetime.fromisoformat(done["at"])},
        "is_over": done and done["is_complete"] and not found.families,
        "going": going,
        "going_count": len(customers.members_of(found.going)),
        "concern_others": any(row.others for row in going),
        "is_cut": found.is_cut,
        "staying": list(erasures.rows(asked, found.staying[:MAX_STAYING])),
        "staying_count": len(customers.members_of(found.staying)),
        "more_staying": len(found.staying[MAX_STAYING:]),
        "leads": list(leads.items())[:MAX_LEADS],
        "more_leads": max(len(leads) - MAX_LEADS, 0),
        "related": unerased.filter(pk__in=carried["related"]).order_by("pk"),
        "why_related": erasures.RELATED,
        "site": erasures.about_the_site(asked, is_complete=done and done["is_complete"]),
        "site_clears": site_data.is_heard() and asked.limits() is not None,
        "always_stays": erasures.ALWAYS_STAYS,
        "out_of_reach": erasures.OUT_OF_REACH,
        "shown": _seal(request, shown),
    }


def _erase(request: HttpRequest) -> dict[str, Any]:
    """Erase the runs that were shown. The count includes those that a double click erased."""
    state = _unseal(request, request.POST["shown"])
    asked, shown = Request.of(state["about"], request.user), {*map(UUID, state.pop("runs", ()))}
    going = customers.survey(asked, conf.BULK_LIMIT()).going
    outcome = customers.carry_out(asked, _for_a_while(one for one in going if one.top in shown))
    erased = asked.in_reach().exclude(erased_at=None)
    members = db.chunks(list(Run.objects.family(shown)))
    done = {
        "at": timezone.now().isoformat(),
        "erased": sum(erased.filter(pk__in=ids).count() for ids in members),
        "is_complete": outcome.is_complete,
        "failure": outcome.failure and str(outcome.failure),
    }
    return {**state, "done": done}


def _for_a_while(families: Iterable[Family]) -> Iterator[Family]:
    """Yield families until `MAX_SECONDS` have passed. The report lists the rest."""
    give_up_at = time.monotonic() + MAX_SECONDS
    for family in families:
        yield family
        if time.monotonic() >= give_up_at:
            return


def _cipher(request: HttpRequest) -> Fernet:
    return Fernet(request.session.setdefault(SESSION_KEY, Fernet.generate_key().decode()))


def _seal(request: HttpRequest, state: dict[str, Any]) -> str:
    return _cipher(request).encrypt(zlib.compress(json.dumps(state).encode())).decode()


def _unseal(request: HttpRequest, token: str) -> dict[str, Any]:
    try:
        return dict(json.loads(zlib.decompress(_cipher(request).decrypt(token.encode()))))
    except InvalidToken:
        raise InvalidValue(
            "That page ended with the session in which it was opened. Name the customer again, "
            "to see what is left of them."
        ) from None
