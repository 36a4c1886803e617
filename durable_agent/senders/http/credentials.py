"""Secrets on their way out: each to its own hosts only, and never back into what is stored."""

import re
from collections.abc import Iterable
from datetime import datetime

from django.core.exceptions import ImproperlyConfigured

from durable_agent.senders.http import config, headers
from durable_agent.senders.http.config import Secret

_HIDDEN = "[secret]"
_BROKEN_ESCAPE = r"(?i:\\(?:u[0-9a-f]{0,3})?|%[0-9a-f]?)"
_SIGNING_KEY = re.compile(r"(whsec_)?[A-Za-z0-9+/]{22,}={0,2}")


def for_header(name: str, host: str) -> Secret:
    secret = _secret_for_host(name, host)
    if secret.header is None:
        raise _misuse(name, "has no 'header', so it only signs. Name another secret, or add one")
    if not headers.VALUE.fullmatch(secret.prefix + secret.reveal()):
        raise _misuse(name, "cannot stand in a header. Remove line breaks and outer spaces from it")
    return secret


def for_signing(name: str, host: str) -> Secret:
    secret = _secret_for_host(name, host)
    if secret.header is not None:
        raise _misuse(name, "has a 'header', so it does not sign. Name a secret that has none")
    for key in secret.reveal().split():
        if not _SIGNING_KEY.fullmatch(key) or len(key.removeprefix("whsec_").rstrip("=")) % 4 == 1:
            raise _misuse(name, "is not a signing key. Give whsec_ and 16 bytes or more in base64")
    return secret


def signed(secret: Secret, webhook_id: str, at: datetime, body: bytes) -> dict[str, str]:
    """The headers of Standard Webhooks, with one signature for each key in the secret."""
    from standardwebhooks import Webhook

    signers = map(Webhook, secret.reveal().split())
    return {
        "webhook-id": webhook_id,
        "webhook-timestamp": str(int(at.timestamp())),
        "webhook-signature": " ".join(one.sign(webhook_id, at, body.decode()) for one in signers),
    }


def scrub(text: str, secrets: Iterable[Secret], *, is_cut: bool = False) -> str:
    """Return `text` with the secrets hidden, whether they are plain or escaped.

    With `is_cut`, the beginning of a secret is also removed from the end of the text.
    """
    values = sorted({secret.reveal() for secret in secrets}, key=len, reverse=True)
    spelled = [list(map(_spellings, value)) for value in values if value]
    for characters in spelled:
        text = re.sub("".join(f"(?:{one})" for one in characters), _HIDDEN, text)
    for first, *rest in spelled if is_cut else ():
        until_the_end = "".join(rf"(?:{one}|{_BROKEN_ESCAPE}?\Z)" for one in rest)
        text = re.sub(rf"(?:{first}){until_the_end}\Z", "", text)
    return text


def _spellings(character: str) -> str:
    """Return a pattern that matches the character, plain or escaped as in JSON or a URL."""
    plain, code = re.escape(character), ord(character)
    short = {" ": r"|\+", "/": r"|\\/", '"': r'|\\"', "\\": r"|\\\\"}.get(character, "")
    return rf"(?i:\\u{code:04x}|%{code:02x}){short}|{plain}"


def _secret_for_host(name: str, host: str) -> Secret:
    secret = config.secrets().get(name)
    if secret is None:
        raise _misuse(name, "is not set. Add it, or cancel the run if the name is wrong")
    if host not in secret.hosts:
        raise _misuse(name, f"is not for {host}. If it should be, add that to its 'hosts'")
    if not secret.reveal().strip():
        raise _misuse(name, "has no 'value' in this worker. Give it one")
    return secret


def _misuse(name: str, finding: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(f"DURABLE_AGENT['HTTP_SECRETS'][{name!r}] {finding}.")
