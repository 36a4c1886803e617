"""Stored text and values as HTML in which nothing is hidden and nothing is markup."""

import re
from collections.abc import Iterable, Iterator
from html import escape
from itertools import groupby, islice
from typing import Any

from django.template import Library
from django.utils.safestring import SafeString

from durable_agent import codec
from durable_agent.codec.files import File, with_files
from durable_agent.errors import Unreadable
from durable_agent.text import storable

register = Library()

_MARK = '<span class="da-hidden" title="Characters that cannot be seen">'
_BEYOND_PLAIN = re.compile(r"(?:[^\t\n\r -~]|\r(?!\n))+")
# Python calls these printable, but they draw nothing: fillers, joiners and variation selectors.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    r"\U0001d159\U000e0100-\U000e01ef]"
)


@register.filter
def visible(text: object) -> SafeString:
    """Escaped text, with each invisible character replaced by a mark that names it.

    That covers controls, bidi overrides, odd spaces and lone surrogates. Line breaks and tabs stay.
    """
    return SafeString(_BEYOND_PLAIN.sub(_mark_hidden, escape(str(text))))


@register.filter
def has_marks(html: SafeString) -> bool:
    return _MARK in html


@register.filter
def readable(value: Any) -> SafeString:
    """All of a plain value: dicts as labelled fields, lists as lists, text with its line breaks.

    Only a file is summed up, by its name, type and size.
    """
    return SafeString(f'<div class="da-value">{_html(with_files(value))}</div>')


@register.filter
def stored(json_text: str) -> SafeString:
    """The same for a JSON column. It needs none of the task's code."""
    try:
        return readable(codec.decode(codec.loads(json_text)))
    except Unreadable as error:
        return SafeString(f'<p class="da-notice da-bad">{visible(error)}</p>')


@register.filter
def gist(json_text: str) -> SafeString:
    """The start of a JSON column's values, for one line."""
    try:
        values = islice(_leaves(with_files(codec.decode(codec.loads(json_text)))), 10)
    except Unreadable:
        return SafeString("")
    return visible(storable(" · ".join(str(value)[:120] for value in values), 120))


@register.filter
def labelled(pairs: Iterable[tuple[Any, Any]]) -> SafeString:
    """The same for pairs of a name and a value, in which a name may repeat."""
    pairs = [(name, with_files(value)) for name, value in pairs]
    return SafeString(f'<div class="da-value">{_fields(pairs)}</div>')


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _is_hidden(character: str) -> bool:
    return not character.isprintable() or bool(_BLANK.match(character))


def _mark_hidden(match: re.Match[str]) -> str:
    parts = []
    for hidden, characters in groupby(match[0], _is_hidden):
        if hidden:
            parts.append(f"{_MARK}{' '.join(f'U+{ord(one):04X}' for one in characters)}</span>")
        else:
            parts.extend(characters)
    return "".join(parts)


def _html(value: Any) -> str:
    if isinstance(value, str | dict | list | tuple | set | frozenset) and not value:
        kind = "text" if isinstance(value, str) else type(value).__name__
        return f'<span class="da-none">empty {kind}</span>'
    if isinstance(value, str):
        return f'<div class="da-text">{visible(value)}</div>'
    if isinstance(value, File):
        return _file(value)
    if isinstance(value, dict):
        return _fields(value.items())
    if isinstance(value, list | tuple):
        return f"<ol>{_items(value)}</ol>"
    if isinstance(value, set | frozenset):
        return f"<ul>{_items(sorted(value, key=repr))}</ul>"
    return f"<code>{visible(value)}</code>"


def _file(file: File) -> str:
    name = visible(file.name or "File")
    facts = visible(" · ".join(filter(None, [file.mimetype, file.size])))
    link = f' <a href="{escape(file.url)}">Download</a>' if file.url else ""
    return (
        f'<div class="da-file"><span class="da-text">{name}</span> '
        f'<span class="da-file-facts">{facts}</span>{link}</div>'
    )


def _items(values: Iterable[Any]) -> str:
    return "".join(f"<li>{_html(value)}</li>" for value in values)


def _fields(pairs: Iterable[tuple[Any, Any]]) -> str:
    rows = []
    for name, value in pairs:
        nested = ' class="da-nested"' if isinstance(value, dict) and value else ""
        rows.append(f"<div{nested}><dt>{_html(name)}</dt><dd>{_html(value)}</dd></div>")
    return f"<dl>{''.join(rows)}</dl>"
