"""Laying out an approval's content as an e-mail, a request or fields. No value is left out."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from django.template.loader import render_to_string
from django.urls import reverse

from durable_agent import codec
from durable_agent.codec.files import File, files_in, with_files
from durable_agent.content.html_mail import outline
from durable_agent.errors import Unreadable
from durable_agent.models import Approval
from durable_agent.rules import mail
from durable_agent.rules.states import Kind

_HEADERS = {
    "From": ("from_email", "from", "sender"),
    "To": mail.TO,
    "Cc": ("cc",),
    "Bcc": ("bcc",),
    "Reply-To": ("reply_to",),
}
_REQUEST_BODY = ("payload", "json", "form", "text", "body", "data")


@dataclass
class Part:
    """`shape` is "email", "request" or "fields". What it has no place for is in `rest`.

    That includes every file, so code that shows a part cannot overlook one.
    """

    shape: str
    rest: Any
    name: str = ""
    headline: str | None = None
    method: str | None = None
    headers: list[tuple[str, list[str]]] = field(default_factory=list)
    body_name: str = ""
    body: str | None = None
    html: str | None = None
    unset: list[str] = field(default_factory=list)

    @property
    def outline(self) -> str | None:
        return outline(self.html or "")


def shown(
    approval: Approval, file_view: str = "durable:approval_file", current_app: str | None = None
) -> dict[str, Any]:
    """`content` and `preview` as HTML, or else `unreadable`. Files link to `file_view`."""
    try:
        content, preview = laid_out(approval)
    except Unreadable as error:
        return {"unreadable": str(error)}
    numbers = {file: number for number, file in numbered_files(content + preview).items()}

    def linked(file: File) -> File:
        url = reverse(file_view, args=[approval.pk, numbers[file]], current_app=current_app)
        return replace(file, url=url)

    return {"content": _html(content, linked), "preview": _html(preview, linked) if preview else ""}


def laid_out(approval: Approval) -> tuple[list[Part], list[Part]]:
    """The parts of its content, and those of its preview."""
    content, preview = reviewed(approval)
    method = "POST" if approval.operation.task == "durable_agent.send_webhook" else None
    remarks = [Part("fields", {"About these values": said})] if (said := approval.remarks) else []
    return parts(content, method) + remarks, [] if preview is None else parts(preview)


def reviewed(approval: Approval) -> tuple[Any, Any]:
    """All that the digest covers: the arguments, or `approval()`'s content, and the preview."""
    content = approval.content
    is_bare = approval.operation.kind == Kind.APPROVAL
    return content["content"] if is_bare else content, approval.preview


def numbered_files(found: list[Part]) -> dict[int, File]:
    """The files, by the number in their URLs. They are sorted, so that all processes agree."""
    return dict(enumerate(sorted({file for part in found for file in files_in(part.rest)}), 1))


def parts(content: Any, method: str | None = None) -> list[Part]:
    """Split content into parts. The arguments may make one e-mail together, or each be one."""
    if whole := _shaped(content, method):
        return [whole]
    if not isinstance(content, dict):
        return [Part("fields", content)]
    found, rest = [], {}
    for name, value in content.items():
        if part := _shaped(value, method):
            part.name = name if len(content) > 1 else ""
            found.append(part)
        else:
            rest[name] = value
    return [*found, Part("fields", rest)] if rest or not found else found


def _html(found: list[Part], linked: Callable[[File], File]) -> str:
    found = [replace(part, rest=with_files(part.rest, linked)) for part in found]
    pairs = [(part, _take_attachments(part)) for part in found]
    return render_to_string("durable_agent/content/parts.html", {"parts": pairs})


def _take_attachments(part: Part) -> list[File]:
    """Take an e-mail's files out of `rest`, to show them above a body that might be long."""
    files = part.rest.get("attachments") if part.shape == "email" else None
    is_all_files = isinstance(files, list) and all(isinstance(one, File) for one in files)
    return list(part.rest.pop("attachments")) if is_all_files else []


def _shaped(value: Any, method: str | None) -> Part | None:
    if not isinstance(value, dict) or not (part := _request(value, method) or _email(value)):
        return None
    part.unset = [name for name, item in part.rest.items() if item in (None, [], {})]
    part.rest = {name: item for name, item in part.rest.items() if item not in (None, [], {})}
    return part


def _email(value: Mapping[Any, Any]) -> Part | None:
    part = Part("email", rest := dict(value))
    for label, names in _HEADERS.items():
        if name := next((name for name in names if mail.addresses(rest.get(name))), None):
            part.headers.append((label, mail.addresses(rest.pop(name))))
    part.headline, part.body = _take_text(rest, "subject"), _take_text(rest, *mail.TEXT)
    part.html = _take_text(rest, *mail.HTML)
    has_content = part.body or part.html or files_in(rest.get("attachments"))
    if "To" not in dict(part.headers) or not has_content:
        return None
    part.headers += _take_headers(rest)
    return part


def _request(value: Mapping[Any, Any], method: str | None) -> Part | None:
    part = Part("request", rest := dict(value))
    part.headline, part.method = _take_text(rest, "url"), _take_text(rest, "method") or method
    if not part.headline or not (part.method or "payload" in rest or "json" in rest):
        return None
    part.headers = _take_headers(rest)
    for name in _REQUEST_BODY:
        # It is plain JSON, so showing it as that hides nothing.
        if (body := rest.get(name)) and codec.encode(body) == body:
            is_text = isinstance(body, str) and name not in ("payload", "json")
            part.body = body if is_text else json.dumps(body, indent=2, ensure_ascii=False)
            part.body_name = name
            del rest[name]
            break
    return part


def _take_headers(rest: dict[Any, Any]) -> list[tuple[str, list[str]]]:
    headers = rest.get("headers")
    if not isinstance(headers, dict) or set(map(type, [*headers, *headers.values()])) != {str}:
        return []
    return [(name, [one]) for name, one in rest.pop("headers").items()]


def _take_text(rest: dict[Any, Any], *names: str) -> str | None:
    name = mail.first_text(rest, names)
    return rest.pop(name) if name else None
