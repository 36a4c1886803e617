"""The first words of an approval's content and of its preview, for its row in the list."""

import json
import re
from collections.abc import Iterator
from typing import Any

from django.db.models import Case, F, Q, When
from django.db.models.functions import Left, Length
from django.db.models.lookups import LessThanOrEqual
from django.utils.html import format_html_join
from django.utils.safestring import SafeString
from django.utils.text import Truncator

from durable_agent import codec
from durable_agent.codec import storage
from durable_agent.codec.trees import NOTED
from durable_agent.models.fields import PrivateJSON
from durable_agent.templatetags.durable_values import visible

_EXCERPT_SOURCE, _EXCERPT_LENGTH = 1_000, 140
_WHOLE_UP_TO = 50_000
_TOKEN = re.compile(r'"((?:[^"\\]|\\u[0-9a-f]{4}|\\[^u])*)"?(:)?|(-?\d[\d.e+-]*)|([][{},])')


def start_of(column: str) -> Case:
    """An expression for the start of a JSON column, so that a list loads no large content.

    Encrypted text cannot be cut, so it is loaded whole if it is small, and otherwise not at all.
    """
    return Case(
        When(~Q((f"{column}__startswith", codec.NOT_JSON)), then=Left(column, _EXCERPT_SOURCE)),
        When(LessThanOrEqual(Length(column), _WHOLE_UP_TO), then=F(column)),
        output_field=PrivateJSON(),
    )


def lines(approval: Any) -> SafeString:
    """The preview comes first, since it is written to say what the send does."""
    preview, content = approval.start_of_preview, excerpt_of(approval.start_of_content)
    is_shown = preview and not preview.startswith(codec.NOT_JSON)
    found = [("da-preview", excerpt_of(preview) if is_shown else ""), ("", content)]
    spans = ((style, visible(text)) for style, text in found if text)
    return format_html_join(" ", '<span class="da-excerpt {}">{}</span>', spans)


def excerpt_of(start: str | None) -> str:
    if start is None or start.startswith(storage.PREFIX):
        return "Large content. Open it to read it."
    if start.startswith(codec.NOT_JSON):
        return "The content is erased." if start == codec.ERASED else "The content is unreadable."
    return excerpt(start[:_EXCERPT_SOURCE])


def excerpt(start_of_json: str) -> str:
    """The first values in JSON that may be cut off anywhere, to tell the queue's rows apart."""
    line = re.sub(r"[ \t\r\n]+", " ", " · ".join(_values(start_of_json)))
    is_cut = len(start_of_json) >= _EXCERPT_SOURCE
    return Truncator(line + "…" * is_cut).chars(_EXCERPT_LENGTH)


def _values(start_of_json: str) -> Iterator[str]:
    """Its texts and numbers, but for those in the note of a `{"$noted": [value, note]}`."""
    depth, is_in_a_note, last_key = 0, False, ""
    pairs: list[int] = []  # The depth of each such pair that is open.
    for text, is_key, number, mark in _TOKEN.findall(start_of_json):
        if mark in (",", "]") and pairs[-1:] == [depth]:
            is_in_a_note = mark == ","
            if mark == "]":
                pairs.pop()
        depth += (mark in ("[", "{")) - (mark in ("]", "}"))
        if is_in_a_note:
            continue
        if is_key and text == NOTED:
            pairs.append(depth + 1)
        elif not is_key and (text or number):
            yield "[file]" if last_key == "$bytes" else number or json.loads(f'"{text}"')
        last_key = text if is_key else ""
