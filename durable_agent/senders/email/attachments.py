"""A file that goes with a message. Its bytes are part of the payload, so an approval covers them.

Nothing here opens a file. A path could name other bytes by the time of sending than it did during
the review, and a model that writes a draft could name any file on the server.
"""

import base64
import mimetypes
import re
from dataclasses import field
from pathlib import PurePosixPath
from typing import Annotated, Any

from django.utils.functional import Promise
from pydantic import AfterValidator, ConfigDict, ValidationInfo, field_serializer, field_validator
from pydantic.dataclasses import dataclass

from durable_agent import conf
from durable_agent.senders.email import headers

MAX_FILES = 100
MAX_BYTES = 25_000_000  # Few mail servers take more.
MAX_NAME_BYTES = 255
UNKNOWN_TYPE = "application/octet-stream"

_FIELDS = ("filename", "content", "mimetype")
# These reorder the text around them, so that a name which ends in "fdp.exe" reads "exe.pdf".
_BIDI_CONTROL = re.compile(r"[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_MAX_PATH = 4096
_PATH = re.compile(r"(?:~|\.{0,2}|[A-Za-z]:)[/\\]\w.*|[\w.-]+(?:[/\\][\w.-]+)+")
_TOKEN = r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}"
_TYPE = re.compile(f"{_TOKEN}/{_TOKEN}")
_PARAMETER = re.compile(rf'(charset|method)=("?)({_TOKEN})\2', re.IGNORECASE | re.ASCII)
# Mail libraries parse these and write them anew, so they would not arrive byte for byte.
_CONTAINERS = ("message/", "multipart/")
_GIVE_CONTENT = "Read the file first, as with path.read_bytes() or file.read()"


def _filename(name: str) -> str:
    if len(headers.line(name).encode()) > MAX_NAME_BYTES:
        raise ValueError(f"it is longer than the limit of {MAX_NAME_BYTES} bytes. Shorten it")
    if found := _BIDI_CONTROL.search(name):
        raise ValueError(f"it holds {found[0]!a}, which can disguise a file's type. Remove that")
    if "/" in name or "\\" in name:
        raise ValueError("it is a path. Give only the file's own name, such as invoice.pdf")
    if not name.strip(". "):
        raise ValueError("it is empty. Give the file a name, such as invoice.pdf")
    return name.strip()


@dataclass(frozen=True, config=ConfigDict(extra="forbid", hide_input_in_errors=True))
class Attachment:
    """One file. Text is stored as UTF-8, and a missing type is guessed from the name."""

    filename: Annotated[str, AfterValidator(_filename)]
    """The file's name, of up to 255 bytes. A path or a control character is refused."""

    content: bytes = field(repr=False)
    """Bytes or text. A path or an open file is refused, so read the file yourself.

    In JSON, bytes are written as `{"base64": "..."}`.
    """

    mimetype: str = field(default="", metadata={"validate_default": True})
    """Its media type. The only parameters are `charset=utf-8` and a calendar's `method`.

    A `text/*` file that is not UTF-8 becomes `application/octet-stream`. `message/*` and
    `multipart/*` are refused, since mail libraries rewrite them: give an `.eml` file no type.
    """

    @field_validator("filename", mode="before")
    @classmethod
    def _translated(cls, value: Any) -> Any:
        return headers.translated(value)

    @field_serializer("content", when_used="json")
    def _as_json(self, content: bytes) -> dict[str, str]:
        """Bare base64 would be read back as a text file, and be sent in place of the file."""
        return {"base64": base64.b64encode(content).decode()}

    @field_validator("content", mode="before")
    @classmethod
    def _as_bytes(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, dict) and isinstance(value.get("base64"), str):
            return base64.b64decode(value["base64"], validate=True)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if not isinstance(value, str | Promise):
            raise ValueError(f"it is a {type(value).__name__}, not bytes or text. {_GIVE_CONTENT}")
        if _looks_like_a_path(text := str(value), info.data.get("filename", "")):
            raise ValueError(f"it looks like a path. {_GIVE_CONTENT}, or give this text as bytes")
        return text.encode()

    @field_validator("mimetype", mode="before")
    @classmethod
    def _as_it_is_sent(cls, value: Any, info: ValidationInfo) -> Any:
        """Settled before review, so that the reviewer sees the type that the recipient gets."""
        if value is None or value == "":
            value = _guessed_type(info.data.get("filename", ""))
        if not isinstance(value, str):
            return value
        mimetype = _in_one_spelling(value)
        is_mislabelled = mimetype.startswith("text/") and not _is_utf8(
            info.data.get("content", b"")
        )
        return UNKNOWN_TYPE if is_mislabelled else mimetype  # As Django's `attach()` does.


def max_bytes() -> int:
    """Return the limit on a message's files. As base64, they fill five sixths of a stored value."""
    return min(MAX_BYTES, conf.max_value_bytes() * 5 // 8)


def from_any_form(given: Any) -> Any:
    """Turn the list that the user gave, which may hold Django's tuples, into `Attachment` input."""
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        raise ValueError("it is not a list. Give [(filename, content, mimetype), ...]")
    if len(given) > MAX_FILES:
        raise ValueError(f"it has more than the limit of {MAX_FILES} files. Send fewer")
    return [_as_fields(one) for one in given]


def within_the_limit(files: list[Attachment]) -> list[Attachment]:
    if (size := sum(len(one.content) for one in files)) > (limit := max_bytes()):
        setting = ", or set DURABLE_AGENT['STORAGE'] or a larger DURABLE_AGENT['MAX_VALUE_BYTES']"
        raise ValueError(
            f"the files have {size:,} bytes together, and the limit is {limit:,}. "
            f"Send a link instead{setting if size <= MAX_BYTES else ''}"
        )
    return files


def _as_fields(one: Any) -> Any:
    if isinstance(one, Attachment | dict):
        return one
    if isinstance(one, list | tuple) and len(one) in (2, 3):
        return dict(zip(_FIELDS, one, strict=False))
    raise ValueError(
        f"it holds a {type(one).__name__}, where each file must be an Attachment or "
        f"(filename, content, mimetype). {_GIVE_CONTENT}"
    )


def _looks_like_a_path(text: str, filename: str) -> bool:
    """Django's `attach_file` takes a path, so it is easily given where the content belongs."""
    if len(text) > _MAX_PATH or "\n" in text:
        return False
    suffix = PurePosixPath(filename).suffix
    return bool(_PATH.fullmatch(text) or (suffix and text.endswith(suffix)))


def _guessed_type(filename: str) -> str:
    mimetype, compression = mimetypes.guess_type(f"file{PurePosixPath(filename).suffix}")
    is_usable = mimetype and not compression and not mimetype.startswith(_CONTAINERS)
    return str(mimetype) if is_usable else UNKNOWN_TYPE


def _in_one_spelling(value: str) -> str:
    """The type in lower case, with a calendar's `method`. A charset is always UTF-8."""
    mimetype, *rest = (part.strip() for part in headers.line(value).split(";"))
    mimetype, matches = mimetype.lower(), [_PARAMETER.fullmatch(part) for part in rest]
    if not _TYPE.fullmatch(mimetype) or not all(matches):
        raise ValueError(
            f"{value!r} is not a type such as application/pdf, with no parameter but charset or "
            "method. Mend it, or leave it out"
        )
    if mimetype.startswith(_CONTAINERS):
        raise ValueError(f"a {mimetype} would not arrive byte for byte. Give {UNKNOWN_TYPE}")
    parameters = {found[1].lower(): found[3] for found in matches if found}
    if parameters.get("charset", "utf-8").lower() not in ("utf-8", "utf8", "us-ascii"):
        raise ValueError(
            f"some providers would convert text in {parameters['charset']}. "
            f"Give it in UTF-8, or as {UNKNOWN_TYPE}"
        )
    return f"{mimetype}; method={parameters['method']}" if "method" in parameters else mimetype


def _is_utf8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True
