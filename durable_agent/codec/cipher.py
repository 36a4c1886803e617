"""Authenticated encryption under `ENCRYPTION_KEYS`. Sealed text names the key that opens it."""

import hmac
from base64 import urlsafe_b64encode
from functools import lru_cache
from typing import NamedTuple

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from durable_agent import conf
from durable_agent.errors import Unreadable

PREFIX = "@sealed:"  # No JSON text begins like this.
ID_LENGTH = 8
# With encryption off, this escapes a user's text that happens to begin with PREFIX.
_CLEAR = f"{PREFIX}:"


class _Key(NamedTuple):
    id: str
    fernet: Fernet
    for_digests: bytes


def key_ids() -> list[str]:
    return [_derive(secret).id for secret in conf.ENCRYPTION_KEYS()]


def is_on() -> bool:
    return conf.ENCRYPTION_KEYS.raw() not in ((), [])


def mark(key_id: str) -> str:
    """Return the prefix of everything that is sealed under this key."""
    return f"{PREFIX}{key_id}:"


def seal(text: str) -> str:
    if not is_on():
        return _CLEAR + text if text.startswith(PREFIX) else text
    key = _derive(conf.ENCRYPTION_KEYS()[0])
    return mark(key.id) + key.fernet.encrypt(text.encode(errors="surrogatepass")).decode()


def unseal(text: str) -> str:
    """Decrypt the text, or raise `Unreadable`. Text that is not sealed comes back as it is."""
    if not text.startswith(PREFIX):
        return text
    key_id, _, token = text.removeprefix(PREFIX).partition(":")
    if not key_id:
        return token
    key = next((key for key in map(_derive, conf.ENCRYPTION_KEYS()) if key.id == key_id), None)
    if key is None:
        raise Unreadable(
            f"A stored value is encrypted under the key {key_id[:ID_LENGTH]}, which this process "
            "lacks. Add that key to DURABLE_AGENT['ENCRYPTION_KEYS']."
        )
    try:
        return key.fernet.decrypt(token).decode(errors="surrogatepass")
    except (InvalidToken, ValueError):
        raise Unreadable(
            "A stored value was changed after it was encrypted. Restore its row from a backup."
        ) from None


def digest(text: str, key_id: str) -> str:
    """A hash by which sealed text can be looked up. It has no secret if `key_id` is empty."""
    secrets = {key.id: key.for_digests for key in map(_derive, conf.ENCRYPTION_KEYS())}
    secret = secrets[key_id] if key_id else b""
    return hmac.digest(secret, text.encode(errors="surrogatepass"), "sha256")[:16].hex()


@lru_cache(maxsize=32)
def _derive(secret: str) -> _Key:
    material = HKDF(SHA256(), 64, salt=None, info=b"durable_agent values").derive(secret.encode())
    for_digests = HKDF(SHA256(), 32, salt=None, info=b"durable_agent digests")
    fernet = Fernet(urlsafe_b64encode(material[:32]))
    return _Key(material[32:].hex()[:ID_LENGTH], fernet, for_digests.derive(secret.encode()))
