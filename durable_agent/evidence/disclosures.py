"""What one operation sent, disclosed with its salt, and the check of that against receipts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue
from durable_agent.evidence.hashes import approval_digest, payload_hash
from durable_agent.evidence.lines import parse_strictly, quoted
from durable_agent.evidence.receipts import ReceiptKind, Statement
from durable_agent.text import storable


class Disclosure(BaseModel):
    """It has no field that the check leaves out, so nothing false can ride along."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    operation: str
    task: str
    salt: str = Field(pattern="^[0-9a-f]{32}$")
    arguments: dict[str, Tree]
    volatile: list[str]
    preview: Tree

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            disclosure = cls.model_validate(parse_strictly(text))
            disclosure.digest()
        except ValidationError as error:
            first = error.errors()[0]
            finding = f"{quoted(first['loc'][0])}: {first['msg']}" if first["loc"] else "no object"
        except RecursionError:
            finding = "it is nested deeper than any payload can be"
        except ValueError as error:
            finding = storable(str(error), 200).rstrip(".")
        else:
            return disclosure
        raise InvalidValue(
            f"It is not a disclosure ({finding}). "
            "Get one with `manage.py durable export disclosure OPERATION`."
        )

    def payload_hash(self) -> str:
        return payload_hash(self.salt, self.arguments, self.volatile)

    def digest(self) -> str:
        return approval_digest(self.salt, self.task, self.arguments, self.preview)

    def is_subject_of(self, statement: Statement) -> bool:
        return bool(statement["subject"][0]["name"] == f"operation:{self.operation}")


@dataclass(frozen=True)
class Proof:
    """What the receipts say of the disclosed operation. It holds only with no `problems`."""

    problems: list[str]
    attempts: list[tuple[int, str]]  # Each number, with its last known result.
    digest: str | None  # None if it needed no approval.
    approvers: list[dict[str, str]]
    effects: list[str]
    unproven: list[str]  # Volatile arguments that no approval covers.


def check(disclosure: Disclosure, statements: Sequence[Statement]) -> Proof:
    """`statements` are the verified receipts of the disclosed operation, in order."""
    facts = [statement["predicate"] for statement in statements]
    intents = [one for one in statements if one["predicate"]["kind"] == ReceiptKind.INTENT]
    # A presumed attempt passed no gate, and so names no approval.
    gated = [one for one in facts if one["kind"] == ReceiptKind.INTENT and "gate" in one]
    digest, approvers = (gated[-1]["digest"], gated[-1]["approvers"]) if gated else (None, [])
    results = {
        one["attempt"]: one.get("result", "in_flight")
        for one in facts
        if one["kind"] in (ReceiptKind.INTENT, ReceiptKind.OUTCOME)
    }
    return Proof(
        problems=[*_against_intents(disclosure, intents), *_against_approval(disclosure, digest)]
        if intents
        else ["No receipt says that this operation was attempted."],
        attempts=list(results.items()),
        digest=digest,
        approvers=approvers,
        effects=list(dict.fromkeys(one["effect"] for one in facts if one.get("effect"))),
        unproven=[] if digest else disclosure.volatile,
    )


def _against_intents(disclosure: Disclosure, intents: Sequence[Statement]) -> Iterator[str]:
    if {one["subject"][0]["digest"]["sha256"] for one in intents} != {disclosure.payload_hash()}:
        yield "Its arguments and salt do not give the payload hash of what was sent."
    if (task := intents[0]["predicate"]["operation"]["task"]) != disclosure.task:
        yield f"Its task is {quoted(disclosure.task)}, but the receipts say {quoted(task)}."
    if strays := [name for name in disclosure.volatile if name not in disclosure.arguments]:
        yield f"It calls {quoted(strays)} volatile, but has no such argument."


def _against_approval(disclosure: Disclosure, digest: str | None) -> Iterator[str]:
    if digest is None and disclosure.preview is not None:
        yield "It has a preview, but the operation left with no approval."
    if digest is not None and digest != disclosure.digest():
        yield "Its content and preview do not give the digest of what was approved."
