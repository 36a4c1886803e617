"""The signed first and last lines of an export of receipts, which show that the file is whole.

The summary alone could not: cut it off, and the rest would look like an export of the first
release, which had none. So the opening line announces it, and so does every receipt that has been
signed since, by its `version`.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from durable_agent.evidence.hashes import sha256
from durable_agent.evidence.keys import Signer
from durable_agent.evidence.receipts import EXPORT_TYPE, Statement, seal
from durable_agent.text import count

_EXPORT_AGAIN = "Get the whole file, or export it again."


class ExportLine(StrEnum):
    OPENING = "opening"
    SUMMARY = "summary"


class Exported(NamedTuple):
    run: str
    hash: str
    envelope: str


def with_summary(
    receipts: Iterable[Exported], signer: Signer, *, at: str, is_filtered: bool
) -> Iterator[str]:
    """The receipts, with each run's in their order, between an opening and a summary."""
    about = {"at": at, "filtered": is_filtered}
    opening, opening_hash = _seal(sha256(""), {"kind": ExportLine.OPENING, **about}, signer)
    yield opening
    last_hashes, total = {}, 0
    for receipt in receipts:
        last_hashes[receipt.run], total = receipt.hash, total + 1
        yield receipt.envelope
    summary = {"kind": ExportLine.SUMMARY, **about, "runs": len(last_hashes), "receipts": total}
    yield _seal(_digest(opening_hash, last_hashes), summary, signer)[0]


def _seal(digest: str, predicate: Mapping[str, Any], signer: Signer) -> tuple[str, str]:
    return seal("export", digest, predicate, signer, EXPORT_TYPE)


def _digest(opening_hash: str, last_hashes: Mapping[str, str]) -> str:
    """Hash the opening and each run's last receipt, whose hash covers all the earlier ones.

    The hashes are sorted, so the order of the runs in the file does not matter.
    """
    return sha256(opening_hash + "".join(sorted(last_hashes.values())))


class Completeness:
    """Follows the verified lines of a file, which may hold several exports one after another."""

    def __init__(self) -> None:
        self.summaries: list[dict[str, Any]] = []  # Those that match what stood before them.
        self._problem: str | None = None
        self._opening: tuple[int, str] | None = None  # Its line and its hash, until its summary.
        self._last_hashes: dict[str, str] = {}
        self._receipts = 0
        self._first_stray: int | None = None  # The line of a receipt that is in no export.
        self._needs_summary = False

    def take(self, line: int, statement: Statement, own_hash: str) -> None:
        said = statement["predicate"]
        if statement["predicateType"] != EXPORT_TYPE:
            self._needs_summary |= "version" in said
            if self._opening:
                self._last_hashes[said["run"]], self._receipts = own_hash, self._receipts + 1
            else:
                self._first_stray = self._first_stray or line
        elif said["kind"] == ExportLine.OPENING:
            self._problem = self._problem or self._unfinished()
            self._opening, self._last_hashes, self._receipts = (line, own_hash), {}, 0
            self._needs_summary = True
        else:
            self._problem = self._problem or self._sum_up(line, statement)
            self._opening = None

    @property
    def problem(self) -> str | None:
        """Why the file is not whole. Read it after the last line."""
        problem = self._problem or self._unfinished()
        if not problem and self._first_stray and self._needs_summary:
            problem = f"No signed summary covers the receipt on line {self._first_stray}."
        return problem and f"{problem} {_EXPORT_AGAIN}"

    def _unfinished(self) -> str | None:
        if self._opening is None:
            return None
        return f"The export that opens on line {self._opening[0]} has no summary: it was cut short."

    def _sum_up(self, line: int, statement: Statement) -> str | None:
        said = statement["predicate"]
        if self._opening is None:
            return f"The export that ends on line {line} has no opening: its start was cut off."
        listed, found = (said["receipts"], said["runs"]), (self._receipts, len(self._last_hashes))
        if listed != found:
            return (
                f"The summary on line {line} lists {_amount(*listed)}, "
                f"but the file has {_amount(*found)}."
            )
        signed = statement["subject"][0]["digest"]["sha256"]
        if signed != _digest(self._opening[1], self._last_hashes):
            return f"The summary on line {line} was signed for other lines than those before it."
        self.summaries.append({name: said[name] for name in ("at", "filtered", "runs", "receipts")})
        return None


def _amount(receipts: int, runs: int) -> str:
    return f"{count(receipts, 'receipt')} of {count(runs, 'run')}"
