"""The files in a decoded value. Any `bytes` is one, since nobody can read it on a page.

A file's name and type are taken from the values beside it, as in Django's
`(filename, content, mimetype)`. They are the user's text, and nothing here trusts them.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from django.template.defaultfilters import filesizeformat

_NAME_KEYS = ("filename", "file_name", "name")
_TYPE_KEYS = ("mimetype", "mime_type", "content_type", "media_type", "type")


@dataclass(frozen=True, order=True, repr=False)
class File:
    content: bytes
    name: str = ""
    mimetype: str = ""
    #: Where it can be downloaded, on a page that offers that.
    url: str = field(default="", compare=False)

    @property
    def size(self) -> str:
        return str(filesizeformat(len(self.content))).replace("\xa0", " ")

    def __repr__(self) -> str:
        return f"{self.name or 'file'} ({', '.join(filter(None, [self.mimetype, self.size]))})"

    def with_hash(self) -> str:
        """A summary that differs whenever the file does."""
        return f"{self}, SHA-256 {hashlib.sha256(self.content).hexdigest()}"


def with_files(value: Any, convert: Callable[[File], Any] = lambda file: file) -> Any:
    """A copy of the value in which each file is a `File`, or what `convert` makes of that.

    A dict or a list that holds only a file, its name and its type becomes that file.
    """
    match value:
        case bytes():
            return convert(File(value))
        case [str(name), bytes(content)] | [str(name), bytes(content), None] if "." in name:
            return convert(File(content, name))
        case [str(name), bytes(content), str(mimetype)] if name and "/" in mimetype:
            return convert(File(content, name, mimetype))
        case dict():
            return _in_dict(value, convert)
        case list() | tuple() | set() | frozenset():
            kind = next(one for one in (list, tuple, set, frozenset) if isinstance(value, one))
            return kind(with_files(item, convert) for item in value)
    return value


def files_in(value: Any) -> list[File]:
    found: list[File] = []
    with_files(value, found.append)
    return found


def _in_dict(fields: Mapping[Any, Any], convert: Callable[[File], Any]) -> Any:
    of_bytes = [key for key, item in fields.items() if isinstance(item, bytes)]
    named = {}
    if len(of_bytes) == 1:  # With more, a name could be that of either.
        # A plain "name" or "type" may be a customer's or an order's, unless it looks like a file's.
        name_key = _first(fields, _NAME_KEYS, lambda key, text: key != "name" or "." in text)
        type_key = _first(fields, _TYPE_KEYS, lambda _, text: "/" in text)
        name, mimetype = (fields[key] if key else "" for key in (name_key, type_key))
        file = convert(File(fields[of_bytes[0]], name, mimetype))
        if name_key and of_bytes == ["content"] and len(fields) == (3 if type_key else 2):
            return file
        named[of_bytes[0]] = file
    return {
        with_files(key, convert): named[key] if key in named else with_files(item, convert)
        for key, item in fields.items()
    }


def _first(
    fields: Mapping[Any, Any], keys: tuple[str, ...], fits: Callable[[str, str], bool]
) -> str | None:
    texts = ((key, fields.get(key)) for key in keys)
    return next(
        (key for key, text in texts if text and type(text) is str and fits(key, text)), None
    )
