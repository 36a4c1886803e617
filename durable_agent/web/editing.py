"""What a reviewer types, in the admin or outside it: a note, and edits where a review allows."""

from collections.abc import Iterator, Mapping
from typing import Any

from django.http import HttpRequest

from durable_agent import codec
from durable_agent.codec.files import files_in
from durable_agent.errors import InvalidValue
from durable_agent.models import Approval
from durable_agent.rules import mail
from durable_agent.rules.edits import InvalidEdit, Schema, editable_values, schema_of, schemas_at
from durable_agent.runs import deciding
from durable_agent.web.edit_fields import Editor, editor_for

PREFIX = "edit:"
# A browser sends every field back, with a rejection too, and Django refuses a large request.
MAX_FIELDS, MAX_CHARACTERS = 100, 100_000


class EditForm:
    """The fields for an approval's editable values. One that is unchanged or absent is no edit."""

    def __init__(self, approval: Approval, typed: Mapping[str, str]) -> None:
        self.fields: dict[str, Editor] = {}
        self.too_long: list[str] = []
        self.with_files: list[str] = []
        room = MAX_CHARACTERS
        for path, editor in _editors(approval):
            if editor is None:
                self.with_files.append(path)
            elif len(editor.initial) > room or len(self.fields) == MAX_FIELDS:
                self.too_long.append(path)
            else:
                room -= len(editor.initial)
                editor.text = typed.get(PREFIX + path, editor.initial).replace("\r\n", "\n")
                self.fields[path] = editor
        self.changed = {path: one for path, one in self.fields.items() if one.text != one.initial}
        #: Typed into fields that the form no longer has, as after a deploy.
        self.strays = {
            path: text for path, text in typed_edits(typed).items() if path not in self.fields
        }
        self.warnings = _warnings(approval)

    def edits(self) -> dict[str, Any]:
        if self.strays:
            raise InvalidValue(
                f"{', '.join(self.strays)} cannot be edited here, so nothing was approved."
            )
        edits, findings = {}, {}
        for path, editor in self.changed.items():
            try:
                edits[path] = editor.clean()
            except InvalidValue as error:
                findings[path] = [str(error)]
        if findings:
            raise InvalidEdit("The edit is not valid.", findings)
        return edits


def context(
    request: HttpRequest, approval: Approval, *, is_readable: bool, may_approve: bool
) -> dict[str, Any]:
    """The template's context. What was typed comes back in the form, or else as text to copy."""
    typed = request.POST.dict()
    is_offered = may_approve and approval.editable and not approval.operation.attempt_count
    if not (is_offered or (is_readable and typed_edits(typed))):
        return {"unsaved": typed_edits(typed)}
    form = EditForm(approval, typed)
    if not is_offered:
        return {"unsaved": {path: one.text for path, one in form.changed.items()} | form.strays}
    findings = getattr(request, "edit_findings", {})
    for path, editor in form.fields.items():
        editor.errors = findings.get(path, ())
    return {"edit_form": form, "edit_errors": findings.get(""), "unsaved": form.strays}


def edits_of(request: HttpRequest, approval: Approval) -> dict[str, Any] | None:
    """The values that the posted form has changed, by path. None if it has no fields to edit."""
    typed = request.POST.dict()
    return EditForm(approval, typed).edits() if typed_edits(typed) else None


def keep_findings(request: HttpRequest, error: InvalidEdit) -> None:
    """Have `context` put each finding beside its field, when this request shows the form again."""
    vars(request)["edit_findings"] = error.findings


def note_of(request: HttpRequest) -> str:
    """The posted note, with `\\r\\n` made one character, as browsers count it for `maxlength`."""
    return request.POST.get("note", "").replace("\r\n", "\n").strip()


def typed_edits(typed: Mapping[str, str]) -> dict[str, str]:
    return {key.removeprefix(PREFIX): text for key, text in typed.items() if key.startswith(PREFIX)}


def _warnings(approval: Approval) -> list[str]:
    """What to tell the reviewer about changing only the text or only the HTML of an e-mail."""
    mails = list(mail.with_both_parts(approval.content))
    if not mails:
        return []
    try:
        emails = mail.droppable(deciding.types_of(approval), codec.loads(approval.content_json))
    except Exception:  # Then no edit can be validated either, and an attempt says why.
        return []
    warnings = (
        f"Readers see either {one.text} or {one.html}. "
        + (
            "If you change only one, the other is dropped and is not sent."
            if one.words in emails
            else "If you change one, change the other too."
        )
        for one in mails
    )
    return list(dict.fromkeys(warnings))


def _editors(approval: Approval) -> Iterator[tuple[str, Editor | None]]:
    """Each editable path and its editor. A file has none, since it would be pages of base64."""
    content = approval.content
    todo = list(editable_values(content, approval.editable).items())
    schemas = {name: _schema(approval, name) for name in {p.partition(".")[0] for p, _ in todo}}
    while todo:
        path, value = todo.pop(0)
        name, *below = path.split(".")
        options = schemas_at(schemas[name], below)
        if _is_a_record(value, options):
            todo[:0] = [(f"{path}.{key}", item) for key, item in value.items()]
        elif files_in(value):
            yield path, None
        else:
            editor = editor_for([name, *below][-1], value, options)
            editor.label = ".".join(below) if below and len(content) == 1 else path
            yield path, editor


def _schema(approval: Approval, name: str) -> Schema:
    """The JSON schema of an argument, or {}. It only chooses widgets, and never validates."""
    try:
        return schema_of(deciding.types_of(approval), name)
    except Exception:
        return {}


def _is_a_record(value: Any, options: list[Schema]) -> bool:
    """Whether each key gets a field, as for a model. A plain dict is one field of JSON."""
    return (
        isinstance(value, dict)
        and any("properties" in one for one in options)
        and all(isinstance(key, str) and key.isidentifier() for key in value)
    )
