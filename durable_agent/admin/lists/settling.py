"""Settling many unknown outcomes: all in one way, or each as a provider's evidence says."""

import csv
from collections import Counter
from collections.abc import Iterator
from io import StringIO
from typing import Any
from uuid import UUID

from django import forms
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.urls import URLPattern

from durable_agent import conf
from durable_agent.access import MAX_NOTE
from durable_agent.admin.addresses import with_query
from durable_agent.admin.base import Rows
from durable_agent.admin.lists import detours
from durable_agent.admin.lists.bulk import BulkAdmin, pack, row_by_row, unpack
from durable_agent.bulk import acts, records
from durable_agent.bulk.acts import Outcome
from durable_agent.bulk.findings import BadRecords
from durable_agent.bulk.records.resolution import SHAPE
from durable_agent.bulk.settlement import Fate, Settlement
from durable_agent.errors import InvalidValue
from durable_agent.models import Operation
from durable_agent.reports import concerning
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import permissions

# The confirmation carries it back, within Django's default limit on a form's size.
MAX_BYTES = 1_500_000


class EvidenceForm(forms.Form):
    file = forms.FileField(required=False, label="Upload a file")
    text = forms.CharField(
        required=False,
        label="Or paste the records",
        widget=forms.Textarea({"rows": 10, "class": "da-code", "spellcheck": "false"}),
    )
    attempt = forms.IntegerField(
        required=False, min_value=1, label="The attempt that you checked, for records with none"
    )
    note = forms.CharField(
        max_length=MAX_NOTE, label="What you found, and where", widget=forms.Textarea({"rows": 2})
    )

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        file, text = given.get("file"), given.get("text")
        if bool(file) == bool(text):
            raise forms.ValidationError("Upload a file or paste its records, but not both.")
        content = file.read(MAX_BYTES + 1) if file else str(text).encode()
        if len(content) > MAX_BYTES:
            raise forms.ValidationError(
                f"The evidence is larger than the limit of {MAX_BYTES:,} bytes. Split it, or use "
                "manage.py durable resolve --each."
            )
        return {**given, "name": file.name if file else "the pasted text", "content": content}


class BulkOperations(BulkAdmin):
    actions = ("happened",)
    acts = (
        (
            acts.RESEND,
            "Check with the provider that none of these attempts took effect. "
            "Any that did will happen twice.",
        ),
        (acts.ABANDON, "None is ever tried again. Each one's step fails, and cannot be resumed."),
    )

    def get_urls(self) -> list[URLPattern]:
        evidence = self.route("evidence/", row_by_row(self.evidence_view), "evidence")
        return [evidence, *super().get_urls()]

    def has_resolve_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(permissions.RESOLVE)

    @detours.asking(description="Mark as happened…", permissions=["resolve"])
    def happened(self, request: HttpRequest, rows: Rows) -> HttpResponse:
        """Open the evidence form with a line for each row, since each needs the provider's id."""
        chosen = acts.RESEND.batch(rows, conf.BULK_LIMIT()).rows
        concerning.attach(chosen, Viewer(request.user))
        return self._form(request, EvidenceForm(initial={"text": _to_fill_in(chosen)}))

    def evidence_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_resolve_permission(request):
            raise PermissionDenied
        if request.method != "POST":
            if detours.CONFIRM in request.GET:  # Its form is the one with a line for each row.
                return HttpResponseNotAllowed(["POST"])
            return self._form(request, EvidenceForm())
        if "shown" in request.POST:
            if (packed := unpack(request, "evidence")) is None:
                return self.ask_again(request, self.url("evidence"))
            return self._settle(request, *packed)
        form = EvidenceForm(request.POST, request.FILES)
        if form.is_valid():
            try:
                return self._check(request, form.cleaned_data)
            except InvalidValue as error:
                form.add_error(None, error.lines if isinstance(error, BadRecords) else str(error))
        return self._form(request, form, status=400)

    def _form(self, request: HttpRequest, form: EvidenceForm, status: int = 200) -> HttpResponse:
        title = "Resolve from the provider's evidence"
        context = {"title": title, "form": form, "action_url": self._evidence_url(request)}
        return self.render(request, "bulk/evidence.html", context, status)

    def _evidence_url(self, request: HttpRequest) -> str:
        return with_query(self.url("evidence"), detours.asked(request))

    def _check(self, request: HttpRequest, given: dict[str, Any]) -> HttpResponse:
        name, content, note, attempt = (given[k] for k in ("name", "content", "note", "attempt"))
        warnings: list[str] = []
        found = _capped(records.read_bytes(name, content, SHAPE, warnings.append))
        settlement = Settlement(name, request.user, note, attempt)
        entries = settlement.check(found, lambda _: None)
        due = [one for one in entries if one["outcome"] == Fate.RESOLVED]
        already = len(entries) - len(due)
        checked = [name, content.decode(), note, attempt, settlement.seen, already]
        context = {
            "title": f"Resolve {self.counted(len(due))}",
            "entries": _with_operations(due, Viewer(request.user)),
            "ways": sorted(Counter(one["resolution"] for one in due).items()),
            "already": already,
            "warnings": warnings,
            "note": note,
            "shown": pack(request, "evidence", checked),
            "action_url": self._evidence_url(request),
            "draft": request.POST.get("draft", ""),
        }
        return self.render(request, "bulk/settle.html", context)

    def _settle(
        self,
        request: HttpRequest,
        name: str,
        text: str,
        note: str,
        attempt: int | None,
        seen: dict[str, str],
        already: int,
    ) -> HttpResponse:
        """Apply the confirmed records. Those that a double click has resolved count as done."""
        settlement = Settlement(name, request.user, note, attempt)
        settlement.take(records.read_bytes(name, text.encode(), SHAPE, lambda _: None), seen)
        entries = settlement.apply(lambda _: None)
        left = [
            Outcome(one["operation"], acts.Fate.REFUSED, one["because"])
            for one in entries
            if one["because"]
        ]
        done = max(len(entries) - len(left) - already, 0)
        return self.report_outcomes(request, f"Resolved {self.counted(done)}", left, note)


def _to_fill_in(operations: list[Operation]) -> str:
    """CSV with a line for each. Where it is known whom one concerns, a column says so."""
    whom = [" ".join(str(concerning.attached(one)).split()) for one in operations]
    whom = [text and f"({text})" for text in whom]  # So that no spreadsheet takes it for a formula.
    lines: list[list[Any]] = [["operation", "attempt", "about", "ref"]]
    lines += [
        [one.pk, one.attempt_count, about, ""] for one, about in zip(operations, whom, strict=True)
    ]
    if not any(whom):
        lines = [line[:2] + line[3:] for line in lines]
    csv.writer(text := StringIO(), lineterminator="\n").writerows(lines)
    return text.getvalue().rstrip()


def _with_operations(entries: list[Any], viewer: Viewer) -> list[tuple[Operation, Any]]:
    """Pair each entry with its operation. One named by a later idempotency key gets no `whom`."""
    stored = Operation.objects.only("run").in_bulk([UUID(one["operation"]) for one in entries])
    concerning.attach(stored.values(), viewer)
    named = [Operation(pk=UUID(one["operation"])) for one in entries]
    return [(stored.get(row.pk, row), one) for row, one in zip(named, entries, strict=True)]


def _capped(found: Iterator[records.Record]) -> Iterator[records.Record]:
    for number, record in enumerate(found, 1):
        if number > conf.BULK_LIMIT():
            raise records.BadFile(
                record.line,
                f"There are more records than the limit of {conf.BULK_LIMIT():,}. Split them, or "
                "use manage.py durable resolve --each.",
            )
        yield record
