"""Checking chains of receipts: one run's, or those of every run in a file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from durable_agent.evidence.exports import Completeness
from durable_agent.evidence.keys import Keys
from durable_agent.evidence.receipts import (
    EXPORT_TYPE,
    PREDICATE_TYPE,
    BadReceipt,
    ReceiptKind,
    Statement,
    unseal,
)


def _reopens_the_chain(predicate: dict[str, Any]) -> bool:
    """Whether this receipt shows that a run which had closed is working again.

    Other receipts after a closing one may only be late evidence about the run.
    """
    # A resend that names no attempt was ordered by a revision.
    if predicate.get("kind") == ReceiptKind.RESOLUTION:
        return predicate["action"] == "resend" and "attempt" not in predicate
    return predicate.get("kind") in (ReceiptKind.INTENT, ReceiptKind.DECISION)


@dataclass(slots=True)
class Chain:
    """How far one run's receipts have been followed."""

    expected: int = 1
    previous: str | None = None
    previous_is_known: bool = True
    is_closed: bool = False

    def follow(self, predicate: dict[str, Any], own_hash: str) -> str | None:
        """Take the next receipt, and say what is wrong with its place, if anything."""
        sequence, problem = predicate["sequence"], None
        if sequence < self.expected:
            return f"Receipt {sequence} comes after {self.expected - 1}: it was doubled or moved."
        if sequence > self.expected:
            problem = (
                f"Receipt {sequence} stands where {self.expected} should: one was removed or moved."
            )
        elif self.previous_is_known and predicate["previous"] != self.previous:
            problem = f"Receipt {sequence} does not follow the one before it."
        self.expected, self.previous, self.previous_is_known = sequence + 1, own_hash, True
        if predicate.get("kind") == ReceiptKind.CLOSING:
            self.is_closed = True
        elif _reopens_the_chain(predicate):
            self.is_closed = False
        return problem

    def skip(self) -> None:
        """Pass over a receipt that was found bad, without blaming the next one for it."""
        self.expected, self.previous_is_known = self.expected + 1, False


@dataclass
class ChainReport:
    #: The statement and the hash of each receipt that verifies.
    signed: list[tuple[Statement, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check_chain(run_id: str, envelopes: Iterable[str], keys: Keys) -> ChainReport:
    """Check one run's receipts, given in order."""
    report, chain = ChainReport(), Chain()
    for envelope in envelopes:
        try:
            statement, own_hash = unseal(envelope, keys)
        except BadReceipt as error:
            report.problems.append(f"Receipt {chain.expected} does not verify: {error}.")
            chain.skip()
            continue
        predicate = statement["predicate"]
        if predicate["run"] != run_id:
            report.problems.append(
                f"Receipt {chain.expected} belongs to the run {predicate['run']}."
            )
            chain.skip()
            continue
        if problem := chain.follow(predicate, own_hash):
            report.problems.append(problem)
        report.signed.append((statement, own_hash))
    return report


class Checked(NamedTuple):
    line: int
    statement: dict[str, Any] | None  # None unless a trusted key signed it.
    problem: str | None


class Chains:
    """The runs of a file. They may be interleaved, as long as each keeps its own order."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.by_run: dict[str, Chain] = defaultdict(Chain)
        self.completeness = Completeness()

    def check(self, lines: Iterable[tuple[int, str]]) -> Iterator[Checked]:
        """Yield a result for each line, except an export's opening and summary if they verify."""
        for number, envelope in lines:
            try:
                statement, own_hash = unseal(envelope, self.keys, (PREDICATE_TYPE, EXPORT_TYPE))
            except BadReceipt as error:
                yield Checked(number, None, f"The receipt does not verify: {error}.")
                continue
            self.completeness.take(number, statement, own_hash)
            if statement["predicateType"] == EXPORT_TYPE:
                continue
            predicate = statement["predicate"]
            problem = self.by_run[predicate["run"]].follow(predicate, own_hash)
            yield Checked(number, statement, problem)

    @property
    def unclosed(self) -> list[str]:
        """The runs that are unfinished or cut off. Receipts alone cannot tell which."""
        return [run for run, chain in self.by_run.items() if not chain.is_closed]
