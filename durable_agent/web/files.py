"""`approvals/<id>/files/<number>`: a file in an approval's content, for whoever may read that.

A model or a customer may have written the file, its name and its type. If a browser opened it as a
page of this site, its scripts would act as the reviewer. So it is only ever offered for saving.
"""

import re

from django.contrib.auth.decorators import login_not_required
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import content_disposition_header
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from durable_agent.codec.files import File
from durable_agent.content import layout
from durable_agent.errors import Unreadable
from durable_agent.models import Approval
from durable_agent.runs import deciding
from durable_agent.web.login import login_url

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_MAX_NAME = 120
# A file with no name gets its extension from how it begins, so that the reviewer can open it.
_EXTENSIONS = {b"%PDF-": "pdf", b"\x89PNG": "png", b"\xff\xd8\xff": "jpg", b"PK\x03\x04": "zip"}


@transaction.non_atomic_requests  # As for the page: a failed query in `who=` is only a refusal.
@login_not_required
@never_cache
@require_safe
def approval_file(request: HttpRequest, approval_id: int, number: int) -> HttpResponse:
    if not request.user.is_authenticated:
        url = login_url(request)
        return HttpResponseRedirect(url) if url else _plain("Sign in to get this file.", 403)
    approval = Approval.objects.select_related("run", "operation").filter(pk=approval_id).first()
    if approval is None or not deciding.may_read(approval, request.user):
        raise Http404("There is no such file.")
    return download(approval, number)


def download(approval: Approval, number: int) -> HttpResponse:
    """The file as an attachment. The caller has checked that the user may read the content."""
    try:
        content, preview = layout.laid_out(approval)
    except Unreadable:
        if approval.run.erased_at:
            return _plain("This file was erased.", 410)
        return _plain("This file cannot be read at the moment.", 503)
    if (file := layout.numbered_files(content + preview).get(number)) is None:
        raise Http404("There is no such file.")
    disposition = content_disposition_header(True, _name_to_save(file, number))
    headers = {**_HEADERS, "Content-Disposition": disposition}
    return HttpResponse(file.content, "application/octet-stream", headers=headers)


def _name_to_save(file: File, number: int) -> str:
    """A file name with no folder, and nothing that could end the header or hide the extension."""
    name = re.split(r"[/\\]", file.name[-_MAX_NAME:])[-1]
    if name := "".join(one if one.isprintable() else "_" for one in name).strip(". "):
        return name
    known = (one for start, one in _EXTENSIONS.items() if file.content.startswith(start))
    return f"file-{number}.{next(known, 'bin')}"


def _plain(sentence: str, status: int) -> HttpResponse:
    return HttpResponse(sentence, "text/plain; charset=utf-8", status)
