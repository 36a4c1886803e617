"""E-mail within a send's arguments, and keeping its plain text and its HTML in step.

A reader sees only one of the two, and most see the HTML. If an edit changed one and left the other,
the words that the reviewer had just corrected would still go out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from pydantic import BaseModel

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.rules.edits import InvalidEdit
from durable_agent.rules.inspection import is_a

# The fields by which any arguments are known for an e-mail.
TO = ("to", "to_email", "recipient", "recipients", "recipient_list", "email")
TEXT = ("body", "text", "message", "text_body", "body_text")
HTML = ("html", "html_body", "body_html", "html_message")
# The addresses that an e-mail can do without.
COPIES = ("cc", "bcc", "reply_to")


@dataclass(frozen=True)
class Mail:
    """An e-mail that has both a plain text and HTML, under the names `text` and `html`."""

    fields: dict[str, Any]
    text: str
    html: str

    @property
    def words(self) -> tuple[str, str]:
        return _words(self.fields[self.text]), _words(self.fields[self.html])


def addresses(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(one, str) and "@" in one for one in items) else []


def is_addressed(value: Any) -> bool:
    return isinstance(value, dict) and any(addresses(value.get(name)) for name in TO)


def first_text(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of these fields that holds any text."""
    return next((one for one in names if isinstance(fields.get(one), str) and fields[one]), None)


def with_both_parts(content: Any) -> Iterator[Mail]:
    """At any depth of decoded content."""
    for fields in _addressed(content):
        text, html = first_text(fields, TEXT), first_text(fields, HTML)
        if text and html:
            yield Mail(fields, text, html)


def droppable(types: codec.Types, payload: Mapping[str, Tree]) -> set[tuple[str, str]]:
    """The words of each `Email`, which is sent well with either part alone.

    What a user's own code does when one part is missing is not known.
    """
    values = _within(types.arguments(*types.spread(payload)))
    emails = (value for value in values if is_a(value, "durable_agent.Email"))
    return {(_words(email.body), _words(email.html)) for email in emails}


def without_stale_parts(
    types: codec.Types, before: Mapping[str, Tree], after: Mapping[str, Tree]
) -> dict[str, Tree] | None:
    """`after`, less each part that an edit left behind, or None if it left none.

    Raises if such a part cannot be dropped. Messages are matched by their words and not by
    position, since an edit may reorder a list.
    """
    was = {mail.words for mail in with_both_parts(_decoded(before))}
    old_texts, old_htmls = {text for text, _ in was}, {html for _, html in was}
    values = _decoded(after)
    half_edited = [
        mail
        for mail in with_both_parts(values)
        if mail.words not in was and (mail.words[0] in old_texts or mail.words[1] in old_htmls)
    ]
    if not half_edited:
        return None
    emails = droppable(types, after)
    for mail in half_edited:
        is_html_old = mail.words[1] in old_htmls
        changed, stale = (mail.text, mail.html) if is_html_old else (mail.html, mail.text)
        if mail.words not in emails:
            finding = (
                f"This changes the e-mail's {changed} and not its {stale}, so some readers would "
                f"get the old words. Change {stale} too, or empty it. Both must be editable."
            )
            raise InvalidEdit(finding, {"": [finding]})
        mail.fields[stale] = None if is_html_old else ""
    return {name: codec.encode(value) for name, value in values.items()}


def lost_parts(before: Any, after: Any) -> list[str]:
    """Which of "plain text" and "HTML" more of the e-mails lack now, for telling the reviewer."""

    def lacking(content: Any, names: tuple[str, ...]) -> int:
        return sum(not first_text(fields, names) for fields in _addressed(content))

    parts = {"plain text": TEXT, "HTML": HTML}
    return [part for part, names in parts.items() if lacking(after, names) > lacking(before, names)]


def refused_recipients(result: Any) -> dict[str, str]:
    """The reply for each address that was turned down, from any `Sent` in a decoded result."""
    found: dict[str, str] = {}
    for value in _within(result):
        match value:
            case {"message_id": str(), "refused": dict() as refused}:
                found |= refused
    return found


def _addressed(content: Any) -> Iterator[dict[str, Any]]:
    return filter(is_addressed, _within(content))


def _decoded(payload: Mapping[str, Tree]) -> dict[str, Any]:
    return {name: codec.decode(tree) for name, tree in payload.items()}


def _words(text: str | None) -> str:
    """A change of spaces and line breaks alone makes nothing stale."""
    return " ".join((text or "").split())


def _within(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _within(item)
