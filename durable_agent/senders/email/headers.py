"""What may stand in a header: exactly what a reviewer reads there, and nothing hidden."""

import re
from email import headerregistry, policy
from email.errors import MessageError
from email.header import decode_header, make_header
from email.utils import quote
from encodings.idna import nameprep
from functools import lru_cache
from typing import Any, cast

from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.utils.functional import Promise

MAX_LINE = 998  # RFC 5322's limit.

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
# Mail libraries decode these on the way out, line breaks included.
_ENCODED_WORD = re.compile(r"=\?[^?]*\?[bq]\?", re.IGNORECASE)
# How `email.utils.formataddr` writes a name that is not ASCII.
_ENCODED_NAME = re.compile(r" *((?:=\?[\w-]+\?[bBqQ]\?[!->@-~]*\?= *)+)(<[^<>]*>) *")


def translated(value: Any) -> Any:
    """Lazy text is put into the language that is active now, so that the reviewer reads it too."""
    return str(value) if isinstance(value, Promise) else value


def text(value: str) -> str:
    if found := re.search(r"[\x00\ud800-\udfff]", value):
        raise ValueError(f"it holds {found[0]!a}, which mail cannot carry. Remove that")
    return value


def line(value: str, limit: int = MAX_LINE) -> str:
    if len(value) > limit:
        raise ValueError(f"it is longer than the limit of {limit} characters. Shorten it")
    if found := _CONTROL.search(text(value)):
        raise ValueError(f"it holds {found[0]!a}, which could start another header. Remove that")
    if _ENCODED_WORD.search(value):
        raise ValueError("it holds a MIME encoded word, which hides its text. Write it out")
    return value


@lru_cache(maxsize=128)  # The parser is slow, and each pass validates the same few addresses often.
def mailbox(value: str) -> headerregistry.Address:
    """The one mailbox that `value` names."""
    value = line(_with_its_name_decoded(value))
    malformed = ValueError(
        f"{value!r} is not one e-mail address. Write ada@example.com or Ada <ada@example.com>"
    )
    try:
        header = policy.default.header_factory("To", value)
        [group] = header.groups
        [found] = cast(tuple[headerregistry.Address, ...], group.addresses)
    except Exception:  # The parser raises errors of many kinds on malformed input.
        raise malformed from None
    # "Dr. Ada <ada@example.com>" is obsolete syntax, but common and harmless.
    defects = [one for one in header.defects if str(one) != "period in 'phrase'"]
    if defects or group.display_name is not None or not found.username.isascii():
        raise malformed
    try:
        validate_email(f"{found.addr_spec.rpartition('@')[0]}@{ascii_domain(found)}")
    except (ValidationError, UnicodeError):
        raise malformed from None
    _check_spelling(found)
    return found


def address(value: str) -> str:
    """`value` in the one spelling that every parser reads alike: quoted, and with no comment."""
    return line(str(mailbox(value)))


def ascii_domain(mailbox: headerregistry.Address) -> str:
    return mailbox.domain.encode("idna").decode().lower()


def _with_its_name_decoded(value: str) -> str:
    """The name as the recipient will read it, in quotes, so that it is checked as any other is."""
    if len(value) > MAX_LINE or not (found := _ENCODED_NAME.fullmatch(value)):
        return value
    try:
        name = str(make_header(decode_header(found[1].strip())))
    except (LookupError, MessageError, ValueError):
        return value  # It is refused as an encoded word.
    return f'"{quote(name)}" {found[2]}'


def _check_spelling(mailbox: headerregistry.Address) -> None:
    """Python's IDNA drops some characters and replaces others, which gives another domain."""
    labels = mailbox.domain.lower().split(".")
    if any(not label.isascii() and nameprep(label) != label for label in labels):
        raise ValueError(
            f"its domain would be sent as {ascii_domain(mailbox)}. Write it in ASCII or punycode"
        )
