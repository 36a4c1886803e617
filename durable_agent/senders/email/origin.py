"""Which operation a message belongs to, in a form that can make the trip to a provider and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from django.core.signing import BadSignature, Signer

from durable_agent.senders.email.message import Sent

_SALT = "durable_agent.email.origin"
# Short values, since providers limit the length of each.
_FIELDS = ("durable_operation", "durable_domain", "durable_proof")
_REPEAT = "durable_repeat"


@dataclass(frozen=True)
class Origin:
    operation_id: str
    domain: str
    repeat: int | None

    def as_sent(self) -> Sent:
        return Sent(message_id=f"<{self.operation_id}@{self.domain}>", repeat=self.repeat)

    @property
    def label(self) -> str:
        """The part of its metadata that a person can search a provider's log for."""
        return f"{_FIELDS[0]}={self.operation_id}"

    def as_metadata(self) -> dict[str, str]:
        """Return the metadata for the provider to echo in its webhooks.

        It holds a signature that is stored nowhere, so an event that has it is about this very
        copy.
        """
        proof = Signer(salt=_SALT).signature(self.as_sent().ref)
        metadata = dict(zip(_FIELDS, (self.operation_id, self.domain, proof), strict=True))
        return metadata if self.repeat is None else metadata | {_REPEAT: str(self.repeat)}

    @classmethod
    def from_metadata(cls, metadata: object) -> Self | None:
        """Read metadata that a provider echoed. Returns None unless this site signed it."""
        if not isinstance(metadata, Mapping):
            return None
        operation_id, domain, proof = (str(metadata.get(field)) for field in _FIELDS)
        try:
            repeat = int(str(metadata[_REPEAT])) if metadata.get(_REPEAT) else None
            origin = cls(operation_id, domain, repeat)
            Signer(salt=_SALT).unsign(f"{origin.as_sent().ref}:{proof}")
        except (BadSignature, ValueError):
            return None
        return origin
