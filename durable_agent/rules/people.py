"""A user, as the ledger and the log name them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from durable_agent.evidence.receipts import signed_person
from durable_agent.text import storable


@dataclass(frozen=True)
class Person:
    id: str
    name: str
    #: The account outside the site through which they act now. A decision's receipt names it.
    via: Mapping[str, str] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, user: Any) -> Self:
        return cls(str(user.pk), storable(str(user.get_username())))

    def for_receipt(self) -> dict[str, str]:
        return signed_person(self.id, self.name)
