"""A list's actions on many rows: a page that shows the rows, and a POST that acts on just those."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from django.conf import settings
from django.contrib import messages
from django.core import signing
from django.core.exceptions import PermissionDenied
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.urls import URLPattern

from durable_agent import conf
from durable_agent.access import MAX_NOTE
from durable_agent.admin.addresses import with_query
from durable_agent.admin.base import ReadOnlyAdmin, Rows
from durable_agent.admin.lists import detours
from durable_agent.bulk.acts import Act, Fate, Outcome, Shown
from durable_agent.models import Operation
from durable_agent.web import drafts
from durable_agent.web.editing import note_of


class BulkAdmin(ReadOnlyAdmin):
    #: Each act, and what a person should know before they confirm it.
    acts: ClassVar[Sequence[tuple[Act, str]]] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.actions = [*(self.actions or ()), *(_asking(*one) for one in self.acts)]

    def own_actions(self, request: HttpRequest) -> set[str]:
        barred = {act.verb for act, _ in self.acts if not _may(request, act)}
        return super().own_actions(request) - barred

    def get_urls(self) -> list[URLPattern]:
        ours = [
            self.route(f"{act.verb}-many/", row_by_row(self.many_view, act), f"{act.verb}_many")
            for act, _ in self.acts
        ]
        return ours + super().get_urls()

    def ask(self, request: HttpRequest, act: Act, warning: str, rows: Rows) -> HttpResponse:
        batch, refused = act.sorted_out(act.batch(rows, conf.BULK_LIMIT()))
        context = {
            "title": f"{act.verb.capitalize()} {self.counted(len(batch.rows))}",
            "act": act,
            "batch": batch,
            "left_out": [(self.model(pk=one.id), one.because) for one in refused],
            "warning": warning,
            "has_unfit": rows.exclude(act.fits).exists(),
            "action_url": with_query(self.url(f"{act.verb}_many"), detours.asked(request)),
            "shown": pack(request, act.verb, batch.shown),
            "max_note": MAX_NOTE if act.model is Operation else None,
            "back": self.list_url(request),
        }
        return self.render(request, "bulk/confirm.html", context)

    def many_view(self, act: Act, request: HttpRequest) -> HttpResponse:
        if not _may(request, act):
            raise PermissionDenied
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        if (packed := unpack(request, act.verb)) is None:
            return self.ask_again(request, self.url("changelist"))
        shown = [Shown(*one) for one in packed]
        outcomes = list(act.carry_out(shown, request.user, note_of(request)))
        left = [one for one in outcomes if one.fate != Fate.DONE]
        title = f"{act.past} {self.counted(len(outcomes) - len(left))}"
        return self.report_outcomes(request, title, left, note_of(request))

    def ask_again(self, request: HttpRequest, page: str) -> HttpResponse:
        """Go back to `page`, since the form's signature is invalid, as after a new `SECRET_KEY`."""
        drafts.keep(request)
        why = "Nothing was done, because that form is out of date. Check this page, and ask again."
        self.message_user(request, why, messages.ERROR)
        return HttpResponseRedirect(with_query(page, request.GET))

    def report_outcomes(
        self, request: HttpRequest, title: str, left: Sequence[Outcome], note: str
    ) -> HttpResponse:
        if left:
            drafts.keep(request)
        context = {"title": title, "left": left, "has_note": bool(note)}
        return self.report(request, "bulk/report.html", context)

    def counted(self, number: int) -> str:
        noun = self.opts.verbose_name if number == 1 else self.opts.verbose_name_plural
        return f"{number:,} {noun}"


def row_by_row(view: Callable[..., HttpResponse], *args: Any) -> Callable[..., HttpResponse]:
    """Exempt a view from `ATOMIC_REQUESTS` on every database, so that each row commits by itself.

    Otherwise it would keep every run locked until it had done the last. And in another database, a
    late error would undo what receivers did for rows that have committed.
    """
    exempt: Callable[..., HttpResponse] = partial(view, *args)
    for alias in settings.DATABASES:
        exempt = non_atomic_requests(alias)(exempt)
    return exempt


def pack(request: HttpRequest, purpose: str, shown: Any) -> str:
    """Sign the rows that a confirmation shows, as the value of one form field.

    A field for each row would exceed Django's limit on fields. The value holds no time, so that the
    same rows in the same state give the same form again.
    """
    return signing.Signer(salt=_salt(request, purpose)).sign_object(shown, compress=True)


def unpack(request: HttpRequest, purpose: str) -> Any:
    """None unless the field is one that `pack` gave this user for this purpose."""
    signer = signing.Signer(salt=_salt(request, purpose))
    try:
        return signer.unsign_object(request.POST.get("shown", ""))
    except signing.BadSignature:
        return None


def _salt(request: HttpRequest, purpose: str) -> str:
    return f"durable_agent.shown:{purpose}:{request.user.pk}"


def _may(request: HttpRequest, act: Act) -> bool:
    return bool(act.permission and request.user.has_perm(act.permission))


def _asking(act: Act, warning: str) -> detours.ListAction:
    def ask(pages: Any, request: HttpRequest, rows: Rows) -> HttpResponse:
        response: HttpResponse = pages.ask(request, act, warning, rows)
        return response

    ask.__name__ = act.verb
    return detours.asking(description=f"{act.verb.capitalize()}…")(ask)
