"""The headers that a caller may add: those that cannot change who gets a message, or what it says.

Standard headers are allowed by name. An `X-` header is the site's own, unless a provider or a relay
reads it as a command. No list of those can be complete, so an `X-` header may also hold neither an
address nor JSON, which such a command would need in order to add a recipient.
"""

import re
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from django.utils.functional import Promise

from durable_agent.senders.email import headers

MAX_HEADERS = 30
MAX_VALUE = 10_000

_OF_A_THREAD = ("in-reply-to", "references")
_ALLOWED = {
    *_OF_A_THREAD,
    *("thread-index", "thread-topic"),
    *("list-unsubscribe", "list-unsubscribe-post", "list-id", "list-help", "list-subscribe"),
    *("list-archive", "list-owner", "list-post"),
    *("auto-submitted", "precedence", "feedback-id"),
    *("importance", "priority", "sensitivity", "keywords", "organization"),
}
# The word after "X-" in the headers of providers and mail servers.
_PROVIDERS = {
    *("amazon", "aws", "ses", "metadata"),  # Anymail puts our own metadata into X-Metadata.
    *("smtpapi", "sg", "sendgrid", "mc", "mandrill", "mailgun", "pm", "postmark"),
    *("mj", "mailjet", "msys", "sparkpost", "sib", "mailin", "brevo", "mailersend", "resend"),
    *("mt", "mailtrap", "postal", "scw", "scaleway", "unisender", "smtp2go", "elasticemail"),
    *("cmail", "socketlabs", "ms", "microsoft", "google", "gm", "postfix", "virtual", "dkim"),
}
# A name with one of these words speaks of a message's route, identity or structure.
_RESERVED_WORDS = {
    *("to", "cc", "bcc", "rcpt", "recipient", "recipients", "receiver", "envelope", "forward"),
    *("from", "sender", "return", "resent", "redirect", "original", "content", "mime"),
}
_NAME = re.compile(r"[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*")
_MAX_NAME = 76
_FOLD = re.compile(r"\r?\n(?=[ \t])")


def checked(given: Any) -> dict[str, str]:
    """The headers as they are sent. Raises `ValueError`, which names the header at fault."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ValueError("it is not a dict. Give {name: value}")
    if len(given) > MAX_HEADERS:
        raise ValueError(f"it has more than the limit of {MAX_HEADERS} headers. Give fewer")
    found: dict[str, str] = {}
    for name, value in given.items():
        _check_name(name)
        if name.lower() in map(str.lower, found):
            raise ValueError(f"{name} is given twice. Give it once")
        try:
            found[name] = _value(name, value)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None
    return found


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or len(name) > _MAX_NAME or not _NAME.fullmatch(name):
        raise ValueError(
            f"{str(name)[:_MAX_NAME]!a} is not a header's name. "
            f"Use up to {_MAX_NAME} letters, digits and hyphens"
        )
    if name.lower() in _ALLOWED:
        return
    prefix, *words = name.lower().split("-")
    if prefix != "x" or not words:
        raise ValueError(
            f"{name} is not an allowed header. Addresses, the subject and files have fields of "
            "their own. Give a header such as In-Reply-To or List-Unsubscribe, or an X- header"
        )
    if words[0] in _PROVIDERS or not _RESERVED_WORDS.isdisjoint(words):
        raise ValueError(
            f"{name} could tell a provider or a mail server to change the message or its "
            "recipients. Leave it out or, if it is your own, give it another name"
        )


def _value(name: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Promise | int | UUID):
        raise ValueError(f"the value is a {type(value).__name__}. Give text")
    if len(text := str(value)) > MAX_VALUE:
        raise ValueError(f"the value is longer than the limit of {MAX_VALUE:,} characters. Cut it")
    if name.lower() in _OF_A_THREAD:  # They are copied from a received message, folds and all.
        text = _FOLD.sub("", text).replace("\t", " ")
    if not (text := headers.line(text, MAX_VALUE).strip()):
        raise ValueError("the value is empty. Leave the header out")
    if not text.isascii():
        raise ValueError("the value is not ASCII, which providers treat differently. Use quote()")
    # A line can be folded only at a space, and the first one begins with the name.
    room = headers.MAX_LINE - len(f"{name}: ")
    if max(map(len, re.findall(r"[ \t]*[^ \t]+", text))) > room:
        raise ValueError(
            f"a word or URL is longer than the {room} characters of a line. Shorten it"
        )
    if name.lower() not in _ALLOWED and ("@" in text or "{" in text):
        raise ValueError(
            "the value holds @ or {, and a provider may read an address or JSON in an X- header "
            "as more recipients. Give an id instead"
        )
    return text
