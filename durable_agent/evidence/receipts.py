"""A receipt: an in-toto Statement in a DSSE envelope, chained by hash within its run."""

import json
from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any, TypeAlias
from uuid import UUID

from cryptography.exceptions import InvalidSignature

from durable_agent.codec import canonical
from durable_agent.errors import DurableError
from durable_agent.evidence.hashes import sha256
from durable_agent.evidence.keys import Keys, Signer
from durable_agent.evidence.lines import parse_strictly

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:durable-agent:receipt:v1"
EXPORT_TYPE = "urn:durable-agent:export:v1"  # Of the first and the last line of an export.
VERSION = 2  # In each receipt's predicate. Those of the first release have none.

Statement: TypeAlias = dict[str, Any]


class ReceiptKind(StrEnum):
    INTENT = "intent"
    DECISION = "decision"
    OUTCOME = "outcome"
    RESOLUTION = "resolution"
    OBSERVATION = "observation"
    CLOSING = "closing"


class BadReceipt(DurableError):
    """The envelope is malformed, or no trusted key signed it."""


def signed_person(user_id: str, username: str) -> dict[str, str]:
    """Receipts hold no address, and on many sites a username is one."""
    return {key: text for key, text in (("id", user_id), ("name", username)) if "@" not in text}


def channel_hash(operation_id: UUID, channel: str) -> str:
    """A channel may be named after a customer or a host, so a receipt does not spell it out."""
    return sha256(f"{operation_id}:{channel}")


def signed_bytes(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def seal(
    subject: str,
    digest: str,
    predicate: Mapping[str, Any],
    signer: Signer,
    predicate_type: str = PREDICATE_TYPE,
) -> tuple[str, str]:
    """The envelope as one line of JSON, and the hash that the next receipt quotes."""
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": subject, "digest": {"sha256": digest}}],
        "predicateType": predicate_type,
        "predicate": predicate,
    }
    payload = canonical(statement).encode()
    signature = signer.key.sign(signed_bytes(PAYLOAD_TYPE, payload))
    envelope = {
        "payloadType": PAYLOAD_TYPE,
        "payload": b64encode(payload).decode(),
        "signatures": [{"keyid": signer.id, "sig": b64encode(signature).decode()}],
    }
    return canonical(envelope), sha256(payload)


def unseal(
    envelope: str, keys: Keys, types: Collection[str] = (PREDICATE_TYPE,)
) -> tuple[Statement, str]:
    """The statement and its hash, if one of `keys` signed it."""
    try:
        parsed = parse_strictly(envelope)
        payload = _from_base64(parsed["payload"])
        [signature] = parsed["signatures"]
        key = keys.get(signature["keyid"])
        if key is None:
            raise BadReceipt(f"its key {str(signature['keyid'])[:12]} is not trusted")
        key.verify(_from_base64(signature["sig"]), signed_bytes(parsed["payloadType"], payload))
        statement = json.loads(payload)
        if parsed["payloadType"] != PAYLOAD_TYPE or statement["predicateType"] not in types:
            raise BadReceipt("it is signed, but it is not a receipt")
    except InvalidSignature:
        raise BadReceipt("its signature does not match its content") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise BadReceipt("it is not a DSSE envelope") from None
    return statement, sha256(payload)


def _from_base64(text: str) -> bytes:
    """Decoders skip some characters and bits, where an edit would otherwise go unnoticed."""
    data = b64decode(text)
    if b64encode(data).decode() != text:
        raise ValueError(text)
    return data
