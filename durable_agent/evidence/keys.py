"""The key that signs, and the keys that are trusted. Both come from settings alone."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.encoding import force_bytes

from durable_agent import conf
from durable_agent.errors import InvalidValue
from durable_agent.evidence.hashes import sha256

Keys: TypeAlias = dict[str, Ed25519PublicKey]  # By key id.

_PEM_START = re.compile(r"(?=-----BEGIN )")


@dataclass(frozen=True)
class Signer:
    key: Ed25519PrivateKey
    public_key: Ed25519PublicKey
    id: str


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw())


def signer() -> Signer:
    pem = conf.SIGNING_KEY()
    return _derive(settings.SECRET_KEY) if pem is None else _load_private(pem)


def trusted() -> Keys:
    """Return the trusted public keys.

    None comes from the database, or a staging copy would trust production's runs and send for them.
    """
    signers = [signer(), *map(_derive, [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS])]
    keys = {one.id: one.public_key for one in signers}
    return keys | {key_id(key): key for key in map(_load_public, conf.TRUSTED_KEYS())}


def to_pem(key: Ed25519PublicKey) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, form).decode()


def from_pem(text: str) -> Keys:
    """Every key of a file that an auditor was given."""
    fix = "Get the public keys with `manage.py durable export keys`."
    keys = {}
    for number, block in enumerate(_PEM_START.split(text)[1:], 1):
        if (key := _parse_public(block)) is None:
            raise InvalidValue(f"Key {number} is not an Ed25519 public key in PEM form. {fix}")
        keys[key_id(key)] = key
    if not keys:
        raise InvalidValue(f"It holds no key in PEM form. {fix}")
    return keys


def _signer(key: Ed25519PrivateKey) -> Signer:
    return Signer(key, key.public_key(), key_id(key.public_key()))


@lru_cache(maxsize=64)
def _derive(secret: str | bytes) -> Signer:
    kdf = HKDF(hashes.SHA256(), length=32, salt=None, info=b"durable_agent receipt key v1")
    return _signer(Ed25519PrivateKey.from_private_bytes(kdf.derive(force_bytes(secret))))


@lru_cache(maxsize=8)
def _load_private(pem: str) -> Signer:
    try:
        key = serialization.load_pem_private_key(pem.encode(), password=None)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ImproperlyConfigured(
            "DURABLE_AGENT['SIGNING_KEY'] is not an unencrypted Ed25519 private key in PEM form. "
            "Make one with: openssl genpkey -algorithm ed25519"
        )
    return _signer(key)


@lru_cache(maxsize=64)
def _load_public(pem: str) -> Ed25519PublicKey:
    if (key := _parse_public(pem)) is None:
        raise ImproperlyConfigured(
            "DURABLE_AGENT['TRUSTED_KEYS'] holds something that is not an Ed25519 public key in "
            "PEM form. Get one from its private key with: openssl pkey -pubout"
        )
    return key


def _parse_public(pem: str) -> Ed25519PublicKey | None:
    try:
        key = serialization.load_pem_public_key(pem.encode())
    except (ValueError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, Ed25519PublicKey) else None
