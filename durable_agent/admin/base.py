"""What every model's admin shares: a list, a page for each row, and no way to edit either."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from django import forms
from django.apps import apps
from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseNotAllowed,
    HttpResponseRedirect,
)
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.text import capfirst

from durable_agent import db
from durable_agent.admin.addresses import PageOf, guarded, with_query
from durable_agent.admin.lists import detours, parameters
from durable_agent.admin.lists.paging import KeysetList
from durable_agent.models import visibility
from durable_agent.reports.search import search
from durable_agent.rules.permissions import VIEW_PAYLOAD

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

Rows = QuerySet[Any]
PageContext = dict[str, Any]


class ReadOnlyAdmin(ModelAdmin):
    """The base of every admin here. Rows are evidence, so not even a superuser changes one."""

    actions: Any = None
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    list_per_page = 25
    ordering: ClassVar[tuple[str, ...]] = ("-id",)
    sortable_by = ()
    search_fields = ("id",)  # Only so that Django shows the box.
    search_help_text = (
        "The whole of an id, a key, an approval's number, a Message-ID, a provider's id or a label "
        "as name=value. Where you may see payloads: also an address, a ticket number or a title."
    )

    #: Whoever may act on a row may also see it.
    acting_permissions: ClassVar[Sequence[str]] = ()
    #: Whether its list gives each row the `whom` of `reports.concerning`.
    says_whom = False
    #: The relations that a row's page reads.
    page_related: ClassVar[Sequence[str]] = ("run",)
    #: Static files for its list and its pages, after the shared stylesheet.
    stylesheets: ClassVar[Sequence[str]] = ()
    scripts: ClassVar[Sequence[str]] = ()

    @property
    def media(self) -> forms.Media:
        return super().media + self.own_media

    @property
    def own_media(self) -> forms.Media:
        sheets = ["durable_agent/admin.css", "durable_agent/content.css", *self.stylesheets]
        return forms.Media(css={"all": sheets}, js=list(self.scripts))

    def for_list(self, rows: Rows) -> Rows:
        """Leave out the columns that may be large, and fetch what the list's columns need."""
        return rows

    def for_page(self, rows: Rows) -> Rows:
        """Fetch what a row's page needs in the same query as the row."""
        return rows.select_related(*self.page_related) if self.page_related else rows

    def page_context(self, request: HttpRequest, row: Any) -> PageContext:
        """What the model's `page.html` shows beside the row. It includes a `title`."""
        raise NotImplementedError

    def has_view_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        permissions = [f"durable_agent.view_{self.opts.model_name}", *self.acting_permissions]
        return any(request.user.has_perm(permission) for permission in permissions)

    def require_view_permission(self, request: HttpRequest) -> None:
        if not self.has_view_permission(request):
            raise PermissionDenied

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def may_view(self, request: HttpRequest) -> dict[str | None, bool]:
        """By model name: whether this user may open its pages on this site."""
        site = self.admin_site
        return {
            model._meta.model_name: site.is_registered(model)
            and site.get_model_admin(model).has_view_permission(request)
            for model in apps.get_app_config("durable_agent").get_models()
        }

    def get_queryset(self, request: HttpRequest) -> Rows:
        """The rows that exist for this user. Each carries the database's time as `now`."""
        rows: Rows = super().get_queryset(request).annotate(now=db.Now())
        return visibility.limit(rows, request.user)

    def own_actions(self, request: HttpRequest) -> set[str]:
        """The names of the list's actions that this user is offered."""
        return {getattr(one, "__name__", one) for one in self.actions or ()}

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Offer only our actions. A site-wide one, such as an export, ignores `view_payload`."""
        since_django_6_1 = [action_location] if action_location else []
        offered, own = super().get_actions(request, *since_django_6_1), self.own_actions(request)
        return {name: one for name, one in offered.items() if name in own}

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return KeysetList

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        """Refuse a filter that cannot be applied. Django would show the unfiltered list instead."""
        try:
            listing: Any = super().get_changelist_instance(request)
        except IncorrectLookupParameters:
            raise parameters.BadFilter(parameters.BAD_VALUE) from None
        applied = {name for one in listing.filter_specs for name in one.expected_parameters()}
        if any(request.GET.get(name) for name in {*self.filter_names(request)} - applied):
            raise parameters.BadFilter(parameters.BAD_VALUE)
        return listing

    def filter_names(self, request: HttpRequest) -> list[str]:
        filters: Sequence[Any] = self.get_list_filter(request)
        return [
            f"{one}__exact" if isinstance(one, str) else getattr(one, "parameter_name", "")
            for one in filters
        ]

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Allow only the list's filters. Any other would let a URL probe what the page hides."""
        return request is not None and lookup in self.filter_names(request)

    def get_search_results(
        self, request: HttpRequest, queryset: Rows, search_term: str
    ) -> tuple[Rows, bool]:
        term = search_term.strip()
        warn = partial(self.message_user, request, level=messages.WARNING)
        return search(queryset, term, request.user, warn) if term else queryset, False

    def get_urls(self) -> list[URLPattern]:
        """Drop Django's history page, which would be empty. `Activity` and `Decision` log all."""
        replaced = ("_history", "_changelist")
        theirs = [one for one in super().get_urls() if not str(one.name).endswith(replaced)]
        return [self.route("", self.changelist_view, "changelist"), *theirs]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view_permission(request)
        title, asked = capfirst(self.opts.verbose_name_plural), request.GET
        context = {"title": title, **self.permissions_context(request), **(extra_context or {})}
        try:
            own: Any = parameters.for_list(asked, self.model, self.filter_names(request))
            request.GET = own
            if detours.REPORT in asked:
                return self.report_view(request, asked[detours.REPORT])
            if detours.CONFIRM in asked:
                return self.confirmation_view(request, asked[detours.CONFIRM])
            return super().changelist_view(request, context)
        except parameters.BadFilter as error:
            return self.render(request, "bad_filter.html", {**context, "finding": str(error)}, 400)

    def confirmation_view(self, request: HttpRequest, name: Any) -> HttpResponse:
        """The page of the list's action of this name, if that is one of `detours.asking`."""
        action = self.get_actions(request).get(name, (None,))
        show = action[0] if isinstance(action, tuple) else action.func  # An object from Django 6.1.
        if not detours.only_asks(show) or request.method == "POST":
            return self.back_to_list(request, "This list offers you no such action.")
        rows = self.get_changelist_instance(request).queryset
        response: HttpResponse = show(self, request, detours.chosen(request, rows))
        return response

    def report(self, request: HttpRequest, template: str, context: PageContext) -> HttpResponse:
        """Answer a POST with a page that can be reloaded, if the session has room for it.

        `context` is kept in the session, so it is plain JSON and holds no payload.
        """
        if (key := detours.keep_report(request, self.opts.label, (template, context))) is None:
            return self._show_report(request, template, context)
        query = request.GET.copy()
        query[detours.REPORT] = key
        return HttpResponseRedirect(with_query(self.url("changelist"), query))

    def report_view(self, request: HttpRequest, key: Any) -> HttpResponse:
        if (kept := detours.kept_report(request, self.opts.label, key)) is None:
            why = "That report is not kept any more. Activity has what was done."
            return self.back_to_list(request, why)
        return self._show_report(request, *kept)

    def _show_report(self, request: HttpRequest, template: str, kept: PageContext) -> HttpResponse:
        context = {"back": self.list_url(request), **self.report_context(request, kept)}
        return self.render(request, template, context)

    def report_context(self, request: HttpRequest, kept: PageContext) -> PageContext:
        """Add to a report what may not be kept in the session."""
        return kept

    def back_to_list(self, request: HttpRequest, why: str) -> HttpResponse:
        self.message_user(request, why, messages.WARNING)
        return HttpResponseRedirect(self.list_url(request))

    def list_url(self, request: HttpRequest) -> str:
        """The list's URL, with the search and filters that led to this confirmation or report."""
        query = request.GET.copy()
        for name in (detours.CONFIRM, detours.ROWS):
            query.pop(name, None)
        return with_query(self.url("changelist"), query)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        row = self.row_or_404(request, object_id)
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        return self.page(request, row, extra_context or {})

    def row_or_404(self, request: HttpRequest, object_id: str) -> Any:
        self.require_view_permission(request)
        rows = self.for_page(self.get_queryset(request))
        try:
            return rows.get(pk=unquote(object_id))
        except (self.model.DoesNotExist, forms.ValidationError, ValueError):
            raise Http404(f"No {self.opts.verbose_name} has this id.") from None

    def page(
        self, request: HttpRequest, row: Model, extra: PageContext, status: int = 200
    ) -> HttpResponse:
        name = str(self.opts.model_name)
        address = self.url("change", row.pk)
        context = {name: row, "page_address": address, **self.page_context(request, row), **extra}
        return self.render(request, f"{name}/page.html", context, status)

    def render(
        self, request: HttpRequest, template: str, context: PageContext, status: int = 200
    ) -> HttpResponse:
        """A template under `admin/durable_agent/` that extends `page.html`. It needs a `title`."""
        context = {
            **self.admin_site.each_context(request),
            **self.permissions_context(request),
            "opts": self.opts,
            "media": self.own_media,
            "has_view_permission": self.has_view_permission(request),
            "subtitle": None,
            "page_address": detours.page_address(request),
            # The last breadcrumb. A theme may take anything but a str for a row.
            "original": str(context["title"]),
            **context,
        }
        request.current_app = self.admin_site.name
        return TemplateResponse(request, f"admin/durable_agent/{template}", context, status=status)

    def permissions_context(self, request: HttpRequest) -> PageContext:
        may_see_payloads = request.user.has_perm(VIEW_PAYLOAD)
        return {"may_view": self.may_view(request), "may_see_payloads": may_see_payloads}

    def route(
        self, route: str, view: Callable[..., HttpResponse], name: str, page: PageOf | None = None
    ) -> URLPattern:
        """For `get_urls`, and found again by `url(name)`. The view checks its own permission.

        A GET that the view answers with 405 leads to `page`: by default the row's, or the list.
        """
        name = f"durable_agent_{self.opts.model_name}_{name}"
        return path(route, guarded(self.admin_site, view, page or self.page_of), name=name)

    def page_of(self, request: HttpRequest, object_id: str = "", **others: Any) -> str:
        return self.url("change", object_id) if object_id else self.url("changelist")

    def url(self, view: str, *args: object) -> str:
        name = f"admin:durable_agent_{self.opts.model_name}_{view}"
        return reverse(name, args=args, current_app=self.admin_site.name)
