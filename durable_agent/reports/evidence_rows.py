"""The receipts and ledger rows of chosen runs, read in batches for export, audit and verify."""

from collections.abc import Iterator

from django.db.models import Exists, OuterRef, Q, QuerySet

from durable_agent import codec
from durable_agent.errors import Conflict
from durable_agent.evidence.disclosures import Disclosure
from durable_agent.evidence.exports import Exported
from durable_agent.evidence.rows import Row
from durable_agent.models import Attempt, Observation, Operation, Receipt, Run, Step, paging
from durable_agent.store.receipts import timestamp

BATCH = 500


def owing_receipts(runs: QuerySet[Run]) -> QuerySet[Run]:
    """Operations count too, or a run that lost every receipt would pass."""
    return runs.only("state").filter(
        Exists(Receipt.objects.filter(run=OuterRef("pk")))
        | Exists(Operation.objects.filter(run=OuterRef("pk")))
    )


def receipts(runs: QuerySet[Run]) -> Iterator[Exported]:
    """Run by run, each chain in its order."""
    rows = Receipt.objects.filter(Exists(runs.filter(pk=OuterRef("run_id"))))
    rest = ordered = rows.order_by("run_id", "sequence")
    while batch := list(rest.values_list("run_id", "sequence", "hash", "envelope")[:BATCH]):
        yield from (Exported(str(run), own_hash, envelope) for run, _, own_hash, envelope in batch)
        run_id, sequence, *_ = batch[-1]
        rest = ordered.filter(Q(run__gt=run_id) | Q(sequence__gt=sequence), run__gte=run_id)


def ledger_rows(runs: QuerySet[Run]) -> Iterator[Row]:
    """The runs' own operations, and those that they share through a business key.

    Attempts are read after observations, so one that begins meanwhile is not left out.
    """
    owned = Exists(runs.filter(pk=OuterRef("run_id")))
    shared = Exists(Step.objects.filter(operation=OuterRef("pk"), run__in=runs))
    calls = Operation.objects.calls()
    operations = calls.filter(owned | shared) if runs.query.where else calls
    for operation in paging.each(operations.prefetch_related("observations", "attempts"), BATCH):
        yield from _rows(operation)


def disclosure(operation: Operation) -> Disclosure:
    """Its payload as it left, with the preview that its last attempt was approved on."""
    attempts, payload = list(operation.attempts.all()), operation.payload
    if not attempts:
        raise Conflict(
            f"{operation} has not been attempted, so no receipt fixes its payload. "
            f"See it with `manage.py durable show {operation.run_id}`."
        )
    gated = [codec.loads(one.clearance_json) for one in attempts if not one.presumed]
    approval = operation.approvals.filter(digest=gated[-1]["digest"]).first() if gated else None
    arguments = payload.arguments
    return Disclosure(
        operation=str(operation.id),
        task=operation.task,
        salt=payload.salt,
        arguments=arguments,
        volatile=[name for name in payload.volatile if name in arguments],
        preview=codec.loads(approval.preview_json) if approval else None,
    )


def _rows(operation: Operation) -> Iterator[Row]:
    names = operation.effect_names
    said = [_attempt(one) for one in operation.attempts.all()]
    said += [_observation(one, names) for one in operation.observations.all()]
    if not said:  # An intent commits before its call, so with none the ledger itself is the proof.
        said = [
            {"type": "absence", "source": "ledger", "observedAt": timestamp(operation.created_at)}
        ]
    whose = {"operationId": str(operation.id), "runId": str(operation.run_id)}
    for row in said:
        yield {"type": row["type"], **whose, "task": operation.task, **row}


def _attempt(attempt: Attempt) -> Row:
    row: Row = {
        "type": "attempt",
        "attemptId": f"{attempt.operation_id}:{attempt.number}",
        "idempotencyKey": None,
        "payloadHash": f"sha256:{attempt.payload_hash}",
        "result": str(attempt.result),
        "observedAt": timestamp(attempt.started_at),
    }
    if attempt.key_expires_at:
        row["idempotencyKey"] = attempt.idempotency_key
        row["keyScope"] = attempt.key_scope
        row["keyExpiresAt"] = timestamp(attempt.key_expires_at)
    if attempt.presumed:
        row["presumed"] = attempt.presumed
    return row


def _observation(seen: Observation, names: dict[str, str]) -> Row:
    row: Row = {"type": seen.kind}
    if seen.kind == Observation.EFFECT:
        if seen.source == Observation.WORKER:
            row["attemptId"] = f"{seen.operation_id}:{seen.attempt_number}"
        row["effectRef"] = names[seen.ref]
    return {**row, "source": seen.source, "observedAt": timestamp(seen.observed_at)}
