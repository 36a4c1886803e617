"""A whole ledger, live or from a file: its rows gathered by operation, and judged."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from operator import attrgetter
from typing import IO, NamedTuple, Self

from durable_agent.errors import InvalidValue
from durable_agent.evidence import lines, rows
from durable_agent.evidence.verdicts import SUCCESS, AttemptFacts, Verdict, judge
from durable_agent.rules.states import WITHOUT_EFFECT

_ANSWERS = {*WITHOUT_EFFECT, SUCCESS, "key_conflict", "in_flight"}
_by_time = attrgetter("at")

# These marks are fields of ordinary rows, since a new type of row would break existing readers.
_BEGINS, _ROWS = "exportBegins", "exportRows"


def marked(exported: Iterable[rows.Row]) -> Iterator[rows.Row]:
    """Mark the first row as such, and put the number of rows on the last.

    `Ledger.read` can then refuse a truncated file, in which a duplicate might look healthy.
    """
    held, total = None, 0
    for total, row in enumerate(exported, 1):
        if held:
            yield held
        held = {**row, _BEGINS: True} if total == 1 else row
    if held:
        yield {**held, _ROWS: total}


class Finding(NamedTuple):
    operation_id: str
    verdict: Verdict
    attempts: list[AttemptFacts]  # Oldest first.
    effects: list[str]  # Distinct.
    absent_at: datetime | None  # The last time that a search found no effect.
    contested_keys: list[str]  # Those of its keys that went with several payloads.

    @property
    def timeout_policy_repeats(self) -> bool:
        """Whether "retry on timeout" would make the same call again.

        Under a key conflict there is no one call to make again, so it is not counted.
        """
        for attempt in self.attempts:
            if attempt.result not in _ANSWERS:
                return self.verdict != Verdict.KEY_CONFLICT
        return False


class Ledger:
    def __init__(self) -> None:
        self._evidence: dict[str, list[rows.Evidence]] = {}

    @classmethod
    def of(cls, given: Iterable[rows.Row]) -> Self:
        ledger = cls()
        for row in given:
            ledger._add(row)
        return ledger

    @classmethod
    def read(cls, file: IO[str]) -> Self:
        ledger = cls()
        exports_begun = exports_ended = rows_read = rows_declared = 0
        for number, line in lines.numbered(file):
            try:
                ledger._add(row := lines.parse_object(line))
                rows_read += 1
                exports_begun += bool(row.get(_BEGINS))
                if row.get(_ROWS) is not None:
                    exports_ended += 1
                    rows_declared += rows.whole_number(row, _ROWS)
            except InvalidValue as error:
                raise lines.BadLine(number, error) from None
        if not ledger._evidence:
            raise InvalidValue("It holds no rows, which proves nothing. Check how it was exported.")
        if exports_begun != exports_ended or rows_read < rows_declared:
            raise InvalidValue(
                "It is only a part of an export, and the missing rows could change a verdict. "
                "Get the whole file, or choose runs with the filters of `export ledger`."
            )
        return ledger

    def findings(self) -> Iterator[Finding]:
        """One for each operation, in the order of their first rows."""
        contested = self._contested_keys()
        for operation_id, evidence in self._evidence.items():
            attempts, effects, absences, keys = [], [], [], []
            for one in evidence:
                if isinstance(one, AttemptFacts):
                    attempts.append(one)
                    if one.key and contested and (one.key, one.key_scope) in contested:
                        keys.append(one.key)
                elif isinstance(one, rows.Effect):
                    effects.append(one.ref)
                else:
                    absences.append(one.at)
            if len(evidence) > 1:
                attempts.sort(key=_by_time)
                effects, keys = sorted(set(effects)), sorted(set(keys))
            verdict = judge(attempts, effects, absences, key_is_contested=bool(keys))
            absent_at = max(absences) if absences else None
            yield Finding(operation_id, verdict, attempts, effects, absent_at, keys)

    def _add(self, row: rows.Row) -> None:
        operation_id, evidence = rows.read(row)
        if known := self._evidence.get(operation_id):
            known.append(evidence)
        else:
            self._evidence[operation_id] = [evidence]

    def _contested_keys(self) -> set[tuple[str, str | None]]:
        """Return each idempotency key and scope that was used with several payload hashes.

        A key with no stated scope may have been used in any scope.
        """
        first: dict[str, str] = {}
        suspects = {
            key
            for key, attempt in self._uses_of_keys()
            if first.setdefault(key, attempt.payload_hash) != attempt.payload_hash
        }
        if not suspects:
            return set()
        first.clear()
        only: dict[tuple[str, str | None], str | None] = {}  # Its one hash, or None for several.
        for key, attempt in self._uses_of_keys():
            use, used = (key, attempt.key_scope), attempt.payload_hash
            if key in suspects and only.setdefault(use, used) != used:
                only[use] = None
        return {
            use
            for use, used in only.items()
            if use[1] is None or used is None or only.get((use[0], None), used) != used
        }

    def _uses_of_keys(self) -> Iterator[tuple[str, AttemptFacts]]:
        for evidence in self._evidence.values():
            for one in evidence:
                if isinstance(one, AttemptFacts) and one.key:
                    yield one.key, one
