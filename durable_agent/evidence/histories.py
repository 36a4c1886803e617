"""What one operation's receipts say happened to it, in the shape that its rows have.

Receipts are read for as long as they are kept, so this must understand those of every release.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from durable_agent.evidence.receipts import ReceiptKind, Statement
from durable_agent.rules.states import Action

Predicate = dict[str, Any]


class Observed(NamedTuple):
    """An effect or, with no `ref`, an absence. The fields are those of `Observation`."""

    source: str
    attempt_number: int
    kind: str = "absence"
    ref: str = ""
    is_stand_in: bool = False


@dataclass
class Attempted:
    intent: Predicate
    payload_hash: str
    is_lost: bool = False
    reported: str = ""
    error_type: str = ""


@dataclass
class History:
    #: Its task, kind and step, as its latest receipt has them. Empty if it has no receipt.
    identity: dict[str, str] = field(default_factory=dict)
    #: None while no receipt states it: before the first receipt, and just after an edit.
    payload_hash: str | None = None
    attempts: list[Attempted] = field(default_factory=list)
    decisions: list[Predicate] = field(default_factory=list)
    observations: list[Observed] = field(default_factory=list)
    accepted_effects: int = 0
    last_sequence: int = 0

    @property
    def effect_count(self) -> int:
        """How many distinct effects there were.

        A stand-in is the id that we make up for an effect that has none. One stand-in and one real
        id count as the same effect.
        """
        seen = {(one.ref, one.is_stand_in) for one in self.observations if one.kind == "effect"}
        stand_ins = sum(is_stand_in for _, is_stand_in in seen)
        return max(stand_ins, len(seen) - stand_ins)

    def take(self, statement: Statement) -> None:
        said, payload_hash = statement["predicate"], statement["subject"][0]["digest"]["sha256"]
        self.identity, self.last_sequence = said["operation"], said["sequence"]
        self.payload_hash = None if said.get("action") == Action.EDIT else payload_hash
        match said["kind"]:
            case ReceiptKind.INTENT:
                self.attempts.append(Attempted(said, payload_hash))
            case ReceiptKind.OUTCOME:
                self._take_outcome(said)
            case ReceiptKind.OBSERVATION if "effect" in said:
                self._add_effect(said["source"], len(self.attempts), said["effect"])
            case ReceiptKind.OBSERVATION:
                self.observations.append(Observed(said["source"], said["absentAfterAttempt"]))
            case ReceiptKind.DECISION | ReceiptKind.RESOLUTION:
                self._take_decision(said)

    def _take_outcome(self, said: Predicate) -> None:
        for attempt in self.attempts:
            if attempt.intent["attempt"] != said["attempt"]:
                continue
            if "because" in said:
                attempt.is_lost = True
            else:
                attempt.reported, attempt.error_type = said["result"], said["error"] or ""
        if (ref := said.get("effect")) is None:
            return
        is_stand_in = ref.startswith(f"unnamed:{self.identity['id']}:")
        if len(self.attempts) == 1 and not is_stand_in:
            # A worker that reports late takes the id that a person gave this one effect.
            by_hand = (one.ref for one in self.observations if one.source == "person" and one.ref)
            ref = next(by_hand, ref)
        self._add_effect("worker", said["attempt"], ref, is_stand_in)

    def _take_decision(self, said: Predicate) -> None:
        self.decisions.append(said)
        if said["action"] == Action.HAPPENED:
            if said["effect"] not in (one.ref for one in self.observations):
                self._add_effect("person", said["attempt"], said["effect"])
            self.accepted_effects = self.effect_count
        elif said["action"] == Action.RESEND and "attempt" in said:
            self.observations.append(Observed("person", said["attempt"]))

    def _add_effect(self, source: str, attempt: int, ref: str, is_stand_in: bool = False) -> None:
        self.observations.append(Observed(source, attempt, "effect", ref, is_stand_in))


def by_operation(statements: Iterable[Statement]) -> dict[str, History]:
    """`statements` are verified, and in the order of their chain."""
    histories: dict[str, History] = {}
    for statement in statements:
        if about := statement["predicate"].get("operation"):
            histories.setdefault(about["id"], History()).take(statement)
    return histories
