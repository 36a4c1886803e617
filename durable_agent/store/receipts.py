"""Signing a receipt, and adding it to the end of its run's chain."""

from datetime import UTC, datetime
from typing import Any

from durable_agent import db
from durable_agent.evidence import keys
from durable_agent.evidence.hashes import salted, sha256
from durable_agent.evidence.receipts import VERSION, ReceiptKind, channel_hash, seal
from durable_agent.models import Approval, Decision, Operation, Receipt
from durable_agent.rules.people import Person
from durable_agent.rules.states import Action
from durable_agent.store import notices
from durable_agent.store.loaded import LoadedRun
from durable_agent.text import storable


def append(
    run: LoadedRun, kind: ReceiptKind, operation: Operation | None = None, **facts: Any
) -> None:
    sequence, previous = run.last_receipt[0] + 1, run.last_receipt[1]
    predicate = {
        "version": VERSION,
        "run": str(run.id),
        "sequence": sequence,
        "previous": previous,
        "kind": kind,
        "at": timestamp(run.now),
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
        subject, digest = f"run:{run.id}", previous or sha256("")
    envelope, own_hash = seal(subject, digest, predicate, keys.signer())
    receipt = Receipt.unsaved(
        run_id=run.id,
        operation_id=operation and operation.id,
        sequence=sequence,
        kind=kind,
        envelope=envelope,
        hash=own_hash,
        created_at=run.now,
    )
    run.add(receipt)
    run.last_receipt = sequence, own_hash


def record_decision(
    run: LoadedRun,
    operation: Operation,
    action: Action,
    person: Person,
    note: str,
    approval: Approval | None = None,
    **facts: Any,
) -> None:
    """A person's word, as a row and as a receipt. The receipt holds only a hash of the note."""
    note = storable(note)
    if person.for_receipt().keys() != {"id", "name"}:  # What it leaves out is covered by a hash.
        facts["byHash"] = salted(operation.payload.salt, [person.id, person.name])
    if person.via:
        facts["via"] = person.via
    decision = Decision(
        operation=operation,
        run_id=operation.run_id,
        approval=approval,
        action=action,
        user_id=person.id,
        username=person.name,
        note=note,
        decided_at=run.now,
    )
    run.add(decision)
    notices.note_decision(run, decision)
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
