"""A list's actions on many rows: a page that shows the rows, and a POST that acts on just those."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from django.contrib import admin
from django.core import signing
from django.core.exceptions import BadRequest, PermissionDenied
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.urls import URLPattern

from durable_agent import conf
from durable_agent.access import MAX_NOTE
from durable_agent.admin.base import ReadOnlyAdmin, Rows
from durable_agent.bulk.acts import Act, Fate, Shown
from durable_agent.models import Operation
from durable_agent.web.editing import note_of

ListAction = Callable[[Any, HttpRequest, Rows], HttpResponse]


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
        batch = act.batch(rows, conf.BULK_LIMIT())
        context = {
            "title": f"{act.verb.capitalize()} {self.counted(len(batch.rows))}",
            "act": act,
            "batch": batch,
            "warning": warning,
            "has_unfit": rows.exclude(act.fits).exists(),
            "action_url": self.url(f"{act.verb}_many"),
            "shown": pack(request, act.verb, batch.shown),
            "max_note": MAX_NOTE if act.model is Operation else None,
            "back": request.get_full_path(),
        }
        return self.render(request, "bulk/confirm.html", context)

    def many_view(self, act: Act, request: HttpRequest) -> HttpResponse:
        if not _may(request, act):
            raise PermissionDenied
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        shown = [Shown(*one) for one in unpack(request, act.verb)]
        outcomes = list(act.carry_out(shown, request.user, note_of(request)))
        done = Counter(one.fate for one in outcomes)[Fate.DONE]
        left = [one for one in outcomes if one.fate != Fate.DONE]
        return self.report(request, f"{act.past} {self.counted(done)}", left, note_of(request))

    def report(
        self, request: HttpRequest, title: str, left: Sequence[Any], note: str
    ) -> HttpResponse:
        """Each of `left` has an `id`, a `fate` and a `because`. Sending it again is harmless."""
        context = {
            "title": title,
            "left": [(self.model(pk=one.id), one) for one in left],
            "note": note,
            "back": self.url("changelist"),
        }
        return self.render(request, "bulk/report.html", context)

    def counted(self, number: int) -> str:
        noun = self.opts.verbose_name if number == 1 else self.opts.verbose_name_plural
        return f"{number:,} {noun}"


def row_by_row(view: Callable[..., HttpResponse], *args: Any) -> Callable[..., HttpResponse]:
    """Under ATOMIC_REQUESTS, the view would keep every run locked until it had done the last."""
    exempt: Callable[..., HttpResponse] = non_atomic_requests(conf.DATABASE())(partial(view, *args))
    return exempt


def pack(request: HttpRequest, purpose: str, shown: Any) -> str:
    """One signed field: a field for each row would pass Django's limit on fields."""
    return signing.dumps(shown, salt=_salt(request, purpose), compress=True)


def unpack(request: HttpRequest, purpose: str) -> Any:
    try:
        return signing.loads(request.POST.get("shown", ""), salt=_salt(request, purpose))
    except signing.BadSignature:
        raise BadRequest("This is not the form that was shown. Choose the rows again.") from None


def _salt(request: HttpRequest, purpose: str) -> str:
    return f"durable_agent.quoted:{purpose}:{request.user.pk}"


def _may(request: HttpRequest, act: Act) -> bool:
    return bool(act.permission and request.user.has_perm(act.permission))


def _asking(act: Act, warning: str) -> ListAction:
    @admin.action(description=f"{act.verb.capitalize()}…")
    def ask(pages: Any, request: HttpRequest, rows: Rows) -> HttpResponse:
        response: HttpResponse = pages.ask(request, act, warning, rows)
        return response

    ask.__name__ = act.verb
    return ask
