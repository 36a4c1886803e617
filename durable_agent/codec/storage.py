"""Large values by reference: the column holds a hash, and the storage holds the text.

Each run has a folder of its own, so its files can be deleted without asking who else needs them.
With encryption, each file has a key of its own, sealed in its reference, so that a change of
`ENCRYPTION_KEYS` rewrites no file.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

from cryptography.fernet import Fernet
from django.core.files.base import ContentFile
from django.core.files.storage import storages

from durable_agent import conf
from durable_agent.codec import cipher
from durable_agent.errors import Unreadable

log = logging.getLogger(__name__)

PREFIX = "@sha256:"  # No JSON text begins like this.
ABOVE_BYTES = 100_000
CLEAR, ENCRYPTED = ".json", ".fernet"


def put(text: str, alias: str, run: UUID) -> str:
    """Save the text as a file, and return the reference to write in the column.

    If the storage fails, the text itself is returned, unless it is too large for the database.
    """
    data, ending, sealed_key = text.encode(), CLEAR, ""
    if cipher.is_on():
        key = Fernet.generate_key()
        data, ending, sealed_key = Fernet(key).encrypt(data), ENCRYPTED, cipher.seal(key.decode())
    digest = hashlib.sha256(data).hexdigest()
    name = f"{_folder(run)}/{digest}{ending}"
    try:
        storage = storages[alias]
        if not (storage.exists(name) and storage.size(name) == len(data)):
            name = storage.save(name, ContentFile(data))
    except Exception as error:
        if len(text) > conf.MAX_VALUE_BYTES.default:
            raise
        log.warning("A value stays in the database: its storage raised %s.", type(error).__name__)
        return text
    return f"{PREFIX}{digest}:{name}{sealed_key}"


def get(reference: str) -> bytes:
    address, sealed_key = _split(reference)
    digest, _, name = address.removeprefix(PREFIX).partition(":")
    key = cipher.unseal(sealed_key)
    try:
        with storages[conf.STORAGE() or "default"].open(name) as file:
            data: bytes = file.read()
    except Exception as error:
        raise Unreadable(
            f"The stored value {name} cannot be read ({type(error).__name__}). "
            "Check DURABLE_AGENT['STORAGE'], or put the file back."
        ) from error
    if hashlib.sha256(data).hexdigest() != digest:
        raise Unreadable(f"The stored value {name} does not match its hash. Put the file back.")
    return Fernet(key).decrypt(data) if key else data


def is_clear_file(text: str) -> bool:
    return text.startswith(PREFIX) and not _split(text)[1]


def resealed(reference: str) -> str:
    """Return the reference with its file's key sealed under the first of `ENCRYPTION_KEYS`.

    It is unchanged if this process cannot open that key.
    """
    address, sealed_key = _split(reference)
    with suppress(Unreadable):
        return address + (sealed_key and cipher.seal(cipher.unseal(sealed_key)))
    return reference


def delete(run: UUID, which: Callable[[str], bool] | None = None) -> None:
    """Delete the run's files, or those whose names `which` accepts, even if no row names them."""
    if alias := conf.STORAGE():
        storage, folder = storages[alias], _folder(run)
        with suppress(FileNotFoundError):
            for name in storage.listdir(folder)[1]:
                if which is None or which(name):
                    storage.delete(f"{folder}/{name}")
            if which is None:
                storage.delete(folder)


def _split(reference: str) -> tuple[str, str]:
    address, mark, rest = reference.partition(cipher.PREFIX)
    return address, mark + rest


def _folder(run: UUID) -> str:
    return f"durable_agent/{run.hex[-2:]}/{run}"
