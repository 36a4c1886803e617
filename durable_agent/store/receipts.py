"""Appending to a locked run's chain of receipts, and checking a chain against the rows."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID

from durable_agent.evidence import histories, keys
from durable_agent.evidence.chains import check_chain
from durable_agent.evidence.hashes import salted, sha256
from durable_agent.evidence.receipts import (
    VERSION,
    BadReceipt,
    ReceiptKind,
    Statement,
    channel_hash,
    seal,
    signed_person,
    unseal,
)
from durable_agent.models import Approval, Decision, Operation, Receipt, Run
from durable_agent.rules.states import Action
from durable_agent.store import comparison, db
from durable_agent.text import storable

MAX_READINGS = 20


@dataclass(frozen=True)
class Person:
    id: str
    name: str

    @classmethod
    def of(cls, user: Any) -> Self:
        return cls(str(user.pk), storable(str(user.get_username())))

    def for_receipt(self) -> dict[str, str]:
        return signed_person(self.id, self.name)


def append(run: Run, kind: ReceiptKind, operation: Operation | None = None, **facts: Any) -> None:
    receipt = build(run.id, run.now, last_of(run.id), kind, operation, **facts)
    receipt.save(force_insert=True, using=db.connection().alias)


def last_of(run_id: UUID) -> tuple[int, str | None]:
    """The sequence and the hash at the end of the run's chain."""
    chain = Receipt.objects.filter(run=run_id).order_by("-sequence")
    return chain.values_list("sequence", "hash").first() or (0, None)


def build(
    run_id: UUID,
    now: datetime,
    last: tuple[int, str | None],
    kind: ReceiptKind,
    operation: Operation | None,
    **facts: Any,
) -> Receipt:
    sequence, previous = last[0] + 1, last[1]
    predicate = {
        "version": VERSION,
        "run": str(run_id),
        "sequence": sequence,
        "previous": previous,
        "kind": kind,
        "at": timestamp(now),
        **facts,
    }
    if operation:
        subject, digest = f"operation:{operation.id}", operation.payload_hash
        predicate["operation"] = {
            "id": str(operation.id),
            "kind": operation.kind,
            "task": operation.task,
            "step": operation.step_name,
            "channelHash": channel_hash(operation.id, operation.channel),
        }
    else:
        subject, digest = f"run:{run_id}", previous or sha256("")
    envelope, own_hash = seal(subject, digest, predicate, keys.signer())
    return Receipt.unsaved(
        run_id=run_id,
        operation_id=operation and operation.id,
        sequence=sequence,
        kind=kind,
        envelope=envelope,
        hash=own_hash,
        created_at=now,
    )


def record_decision(
    run: Run,
    operation: Operation,
    action: Action,
    person: Person,
    note: str,
    approval: Approval | None = None,
    **facts: Any,
) -> None:
    """A person's word, as a row and as a receipt. The receipt holds only a hash of the note."""
    note = storable(note)
    if person.for_receipt() != vars(person):  # What it leaves out is covered by a hash too.
        facts["byHash"] = salted(operation.payload.salt, [person.id, person.name])
    Decision.objects.create(
        operation=operation,
        run_id=operation.run_id,
        approval=approval,
        action=action,
        user_id=person.id,
        username=person.name,
        note=note,
        decided_at=run.now,
    )
    append(
        run,
        ReceiptKind.DECISION if approval else ReceiptKind.RESOLUTION,
        operation,
        action=action,
        by=person.for_receipt(),
        noteHash=salted(operation.payload.salt, note) if note else None,
        **({"digest": approval.digest} if approval else {}),
        **facts,
    )


def timestamp(moment: datetime) -> str:
    return db.aware(moment).astimezone(UTC).isoformat().replace("+00:00", "Z")


def problems(run: Run, trusted: keys.Keys | None = None) -> list[str]:
    """Why the run's receipts do not prove what its rows say. Empty if they do."""
    return _problems(run.id, keys.trusted() if trusted is None else trusted)


def problems_of(operation: Operation, *, with_chain: bool) -> list[str]:
    """The same for one operation's rows. Without the chain, only its own receipts are read."""
    return _problems(operation.run_id, keys.trusted(), operation.id, with_chain)


def flaw(receipt: Receipt) -> str | None:
    """Why this one does not verify. Only its run's whole chain shows that none is missing."""
    try:
        return comparison.of_receipt(receipt, *unseal(receipt.envelope, keys.trusted()))
    except BadReceipt as error:
        return str(error)


def _problems(
    run_id: UUID, trusted: keys.Keys, only: UUID | None = None, with_chain: bool = True
) -> list[str]:
    """A worker may commit between two of our queries, and its rows then seem to lack receipts.

    So whatever differs is read again, and counts once two readings in a row are the same. That
    takes no lock, and works on a read-only database.
    """
    receipts = Receipt.objects.filter(run=run_id)
    operations = Operation.objects.filter(run=run_id).values_list("pk", flat=True)
    suspects = {str(only)} if only else None
    earlier: list[comparison.Difference] = []
    for _ in range(MAX_READINGS):
        if with_chain:
            statements, broken = _read_chain(run_id, list(receipts.all()), trusted)
        else:
            statements, broken = _read_each(list(receipts.filter(operation=only)), trusted)
        if broken:
            return broken
        signed = histories.by_operation(statements)
        ids = {*signed, *map(str, operations)} if suspects is None else suspects
        differing = comparison.of_operations(run_id, ids, signed)
        found = list(differing.values())
        if not only and (of_run := comparison.of_run(run_id, statements)):
            found.append(of_run)
        if not found or found == earlier:
            break
        earlier, suspects = found, set(differing)
    return [finding for difference in found for finding in difference.findings]


def _read_chain(
    run_id: UUID, receipts: list[Receipt], trusted: keys.Keys
) -> tuple[list[Statement], list[str]]:
    report = check_chain(str(run_id), [one.envelope for one in receipts], trusted)
    broken = report.problems or [
        f"Receipt {receipt.sequence} does not verify: {why}."
        for receipt, signed in zip(receipts, report.signed, strict=True)
        if (why := comparison.of_receipt(receipt, *signed))
    ]
    return [statement for statement, _ in report.signed], broken


def _read_each(receipts: list[Receipt], trusted: keys.Keys) -> tuple[list[Statement], list[str]]:
    broken = [
        f"Receipt {receipt.sequence} does not verify: {why}."
        for receipt in receipts
        if (why := flaw(receipt))
    ]
    return [] if broken else [unseal(one.envelope, trusted)[0] for one in receipts], broken
