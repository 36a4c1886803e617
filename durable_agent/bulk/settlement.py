"""The resolutions of one file: all are checked before any is made, and then made one by one.

They cannot share a transaction, since none may lock two runs.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from typing import Any
from uuid import UUID

from durable_agent import access, api, db
from durable_agent.bulk.findings import Findings
from durable_agent.bulk.records import Record, until_unreadable
from durable_agent.bulk.records.resolution import Resolution
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.models import Operation, visibility
from durable_agent.reports import quotes, statements
from durable_agent.reports.documents import Document
from durable_agent.rules import permissions
from durable_agent.rules.states import Action, OperationState
from durable_agent.sends import resolutions


class Fate(StrEnum):
    RESOLVED = "resolved"
    ALREADY = "already"
    CHANGED = "changed"


@contextmanager
def rolled_back() -> Iterator[None]:
    """Roll back what the block does, so that it can be checked against every rule."""
    with db.transaction():
        yield
        db.connection().set_rollback(True)


class Settlement:
    def __init__(self, source: str, user: Any, note: str, attempt: int | None = None) -> None:
        access.require(user, permissions.RESOLVE)
        self.source, self.user, self.note, self.attempt = source, user, note, attempt
        self._checked: dict[UUID, tuple[int, Resolution]] = {}
        #: By id, each operation as `check` found it. `apply` refuses one that has changed since.
        self.seen: dict[str, str] = {}

    def check(self, records: Iterable[Record], advance: Callable[[int], None]) -> list[Document]:
        """Try each record and roll it back, and return what would become of it.

        A record that repeats an earlier line is skipped. If any is bad, `BadRecords` is raised.
        """
        findings, expected = Findings(), []
        for record in until_unreadable(records, findings):
            try:
                if self._is_new(record.line, resolution := Resolution.of(record, self.attempt)):
                    with rolled_back():
                        fate = self._settle(resolution)
                    expected.append(_entry(record.line, resolution, fate))
            except (Conflict, InvalidValue) as error:
                findings.note(record.line, error)
            advance(1)
        if findings:
            raise findings.error("Nothing was resolved", self.source)
        return expected

    def take(self, records: Iterable[Record], seen: Mapping[str, str]) -> None:
        """Load records that passed `check` in an earlier request, with that check's `seen`."""
        self.seen.update(seen)
        for record in records:
            self._is_new(record.line, Resolution.of(record, self.attempt))

    def apply(self, advance: Callable[[int], None]) -> list[Document]:
        made = []
        for line, resolution in self._checked.values():
            try:
                made.append(_entry(line, resolution, self._settle(resolution)))
            except (Conflict, InvalidValue) as error:
                made.append(_entry(line, resolution, Fate.CHANGED, str(error)))
            advance(1)
        return made

    def _is_new(self, line: int, resolution: Resolution) -> bool:
        """Remember the resolution for `apply`. False if an earlier line says the same."""
        first_line, first = self._checked.setdefault(resolution.operation, (line, resolution))
        if first != resolution:
            raise Conflict(
                f"Line {first_line} says something else about the operation {first.operation}. "
                "Keep one of them. If it took effect twice, undo one effect at the provider."
            )
        return first_line == line

    def _settle(self, resolution: Resolution) -> Fate:
        named = quotes.quotable(Operation.with_key(resolution.operation))
        if (operation := visibility.limit(named, self.user).first()) is None:
            raise InvalidValue(
                f"No operation has the id or idempotency key {resolution.operation}. "
                "Correct it, or remove the record."
            )
        quote = self.seen.setdefault(str(operation.pk), quotes.of(operation))
        if _is_already_resolved(resolution, operation):
            return Fate.ALREADY
        if operation.dispute and operation.state == OperationState.DONE:
            raise Conflict(
                f"{operation} is disputed ({operation.dispute}), and evidence that it happened "
                "does not settle that. Remove the record, and resolve it on its own."
            )
        try:
            with quotes.unchanged(operation, resolution.action, quote):
                self._resolve(operation, resolution)
        except Conflict:
            # The same request may have held the run's lock, as in a double click.
            if _is_already_resolved(resolution, named.get()):
                return Fate.ALREADY
            raise
        return Fate.RESOLVED

    def _resolve(self, operation: Operation, resolution: Resolution) -> None:
        api.resolve(
            operation,
            attempt=resolution.attempt,
            user=self.user,
            note=self.note,
            happened=resolution.ref,
            result=resolution.result_for(operation.task),
            resend=resolution.action == Action.RESEND,
            abandon=resolution.action == Action.ABANDON,
        )


def _is_already_resolved(resolution: Resolution, operation: Operation) -> bool:
    """Whether a person has said the same already, or other evidence has shown the same effect."""
    if operation.state == OperationState.DONE and not operation.dispute:
        is_wanted = resolution.result is not None and resolutions.allowed(operation)
        if operation.effects == [resolution.ref]:
            return not is_wanted
    return any(
        (said.get("attempt"), said.get("effect")) == (resolution.attempt, resolution.ref)
        for said in statements.resolutions(operation, resolution.action)
    )


def _entry(line: int, resolution: Resolution, fate: Fate, why: str | None = None) -> Document:
    return {
        "line": line,
        "operation": str(resolution.operation),
        "attempt": resolution.attempt,
        "resolution": resolution.action,
        "ref": resolution.ref,
        "result": resolution.result,
        "outcome": fate,
        "because": why,
    }
