"""Comparing rows with what their signed receipts say. Nothing here writes.

A finding names the field that differs and never its value, since whoever may see receipts is shown
it. Times are not compared, because the test kit lets time pass by moving those of the rows.
`parts/chain.html` and the docs say what is covered, so change them with this file.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db.models import F, Model

from durable_agent import codec, db
from durable_agent.errors import Unreadable
from durable_agent.evidence import hashes
from durable_agent.evidence.histories import Attempted, History, Observed, Predicate
from durable_agent.evidence.receipts import ReceiptKind, Statement, channel_hash, signed_person
from durable_agent.models import Approval, Attempt, Decision, Operation, Payload, Receipt, Run
from durable_agent.rules import recovery
from durable_agent.rules.states import (
    FINAL,
    IN_DOUBT,
    UNDECIDED,
    Action,
    ApprovalState,
    Kind,
    OperationState,
    Outcome,
    Reason,
    RunState,
)
from durable_agent.text import short_name

BATCH = 200  # Operations, each with its payload in memory.

# What reading a column raises once it holds something that we never wrote.
_GARBLED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Difference(NamedTuple):
    findings: list[str]
    #: Equal in two readings only if neither the rows nor their receipts changed in between.
    version: object


def of_receipt(receipt: Receipt, statement: Statement, own_hash: str) -> str | None:
    """Why the columns that find and describe a receipt do not belong to its envelope."""
    said = statement["predicate"]
    if (said["run"], said["sequence"]) != (str(receipt.run_id), receipt.sequence):
        return "it was signed for another run, or another place in the chain"
    operation_id = receipt.operation_id and str(receipt.operation_id)
    differing = _differing(
        kind=(receipt.kind, said["kind"]),
        operation=(operation_id, said.get("operation", {}).get("id")),
        hash=(receipt.hash, own_hash),
    )
    return f"its row has another {' and '.join(differing)} than was signed" if differing else None


def of_run(run_id: UUID, statements: Sequence[Statement]) -> Difference | None:
    run = Run.objects.only("state", "revision").filter(pk=run_id).first()
    if run is None:  # It had no receipts, and was pruned meanwhile.
        return None
    findings = list(_ending(run, [one["predicate"] for one in statements]))
    if run.approvals.exclude(operation__run=run).exists():
        findings.append("The run has an approval of another run's operation.")
    return Difference(findings, (run.state, len(statements))) if findings else None


def of_operations(
    run_id: UUID, ids: Collection[str], histories: Mapping[str, History]
) -> dict[str, Difference]:
    """Those of these operations that differ. A batch of them costs a fixed number of queries."""
    found, ordered = {}, sorted(ids)
    for start in range(0, len(ordered), BATCH):
        batch = ordered[start : start + BATCH]
        rows = _load(run_id, batch)
        for pk in batch:
            operation, history = rows.get(pk), histories.get(pk, History())
            if findings := list(_operation(operation, history)):
                step = history.identity.get("step", operation and operation.step_name)
                finding = f"{short_name(step or '')} ({pk}): {' '.join(findings)}"
                version = history.last_sequence, operation and _version(operation)
                found[pk] = Difference([finding], version)
    return found


def _load(run_id: UUID, ids: Sequence[str]) -> dict[str, Operation]:
    rows = list(
        Operation.objects.filter(run=run_id, pk__in=ids)
        .annotate(erased_at=F("run__erased_at"))
        .select_related("payload")
        .defer("payload__result_json", "payload__error_json")
        .prefetch_related("attempts", "observations", "approvals", "decisions")
    )
    with suppress(*_GARBLED):  # It is raised again when that payload is read.
        Payload.read_together(one.payload for one in rows if hasattr(one, "payload"))
    return {str(one.pk): one for one in rows}


def _version(operation: Operation) -> str:
    rows: list[Model] = [operation, *operation.attempts.all(), *operation.observations.all()]
    rows += [*_approvals(operation), *operation.decisions.all()]
    rows += [operation.payload] if hasattr(operation, "payload") else []
    columns = [[vars(row).get(one.attname) for one in row._meta.fields] for row in rows]
    return hashes.sha256(repr(columns))


def _ending(run: Run, said: Sequence[Predicate]) -> Iterator[str]:
    """Findings if the run's state and its closing receipt disagree. Later evidence is allowed."""
    closings = [one for one in said if one["kind"] == ReceiptKind.CLOSING]
    ended_as = closings[-1]["state"] if closings else None
    if not run.has_ended:
        if ended_as == RunState.CANCELLED or (ended_as in FINAL and not run.revision):
            yield f"The run is {run.state}, but its closing receipt says {ended_as}."
        return
    since = said[closings[-1]["sequence"] :] if closings else said
    has_called = any(one["kind"] == ReceiptKind.INTENT and "gate" in one for one in since)
    was_reviewed = any(one["kind"] == ReceiptKind.DECISION for one in since)
    went_on = has_called or (was_reviewed and run.state != RunState.FAILED)
    if went_on or ended_as not in (None, run.state):
        yield f"The run is {run.state}, but no closing receipt says so."


def _operation(operation: Operation | None, history: History) -> Iterator[str]:
    if operation is None:
        if history.identity:
            yield "It has receipts, but its row is missing."
        return
    if not hasattr(operation, "payload"):
        yield "Its payload is missing."
        return
    yield from _identity(operation, history)
    of_rows = [
        *_attempts(operation, history),
        *_observations(operation, history),
        *_decisions(operation, history),
    ]
    # The states follow from those rows, so they would only repeat what is wrong with them.
    yield from of_rows or [*_state(operation, history), *_reviews(operation, history)]
    try:
        yield from _content(operation, history)
    except Unreadable as error:
        yield f"Its content cannot be compared with its receipts. {error}"
    except _GARBLED:
        yield "Its content is not in the form that it was stored in."


def _identity(operation: Operation, history: History) -> Iterator[str]:
    if signed := history.identity:
        channel = channel_hash(operation.id, operation.channel)
        yield from _report(
            "It",
            task=(operation.task, signed["task"]),
            kind=(operation.kind, signed["kind"]),
            step=(operation.step_name, signed["step"]),
            channel=(channel, signed.get("channelHash", channel)),
            payload_hash=(operation.payload_hash, history.payload_hash or operation.payload_hash),
        )


def _attempts(operation: Operation, history: History) -> Iterator[str]:
    rows = list(operation.attempts.all())
    if len(rows) != len(history.attempts):
        yield _miscounted("attempts", rows, history.attempts)
        return
    yield from _report("It", count_of_attempts=(operation.attempt_count, len(rows)))
    for row, signed in zip(rows, history.attempts, strict=True):
        yield from _attempt(row, signed)


def _attempt(row: Attempt, signed: Attempted) -> Iterator[str]:
    intent, key = signed.intent, signed.intent["providerKey"] or {}
    clearance = None
    with suppress(*_GARBLED):
        clearance = json.loads(row.clearance_json)
    cleared = {name: intent[name] for name in ("approvers", "digest", "gate") if name in intent}
    lifetime = row.key_expires_at and _between(row.started_at, row.key_expires_at)
    signed_lifetime = None
    if key:
        signed_lifetime = _between(*map(datetime.fromisoformat, (intent["at"], key["expiresAt"])))
    yield from _report(
        f"Attempt {intent['attempt']}",
        number=(row.number, intent["attempt"]),
        payload_hash=(row.payload_hash, signed.payload_hash),
        outcome=((row.reported, bool(row.lost_at)), (signed.reported, signed.is_lost)),
        error=(row.error_type, signed.error_type),
        clearance=((clearance, bool(row.presumed)), (cleared, "gate" not in intent)),
        idempotency_key=(row.idempotency_key, intent.get("idempotencyKey", str(row.operation_id))),
        provider_key=((row.key_scope, lifetime), (key.get("scope", ""), signed_lifetime)),
    )


def _observations(operation: Operation, history: History) -> Iterator[str]:
    rows = list(operation.observations.all())
    if len(rows) != len(history.observations):
        yield _miscounted("observations of effects", rows, history.observations)
        return
    for number, (row, signed) in enumerate(zip(rows, history.observations, strict=True), 1):
        yield from _report(
            f"Observation {number}",
            finding=(row.kind, signed.kind),
            effect_id=((row.ref, row.is_stand_in), (signed.ref, signed.is_stand_in)),
            source=(row.source, signed.source),
            attempt=(row.attempt_number, signed.attempt_number),
        )
        # The verdict lets an absence speak for every attempt that is dated before it.
        later = (one for one in operation.attempts.all() if one.number > signed.attempt_number)
        if _is_absence(signed) and any(one.started_at < row.observed_at for one in later):
            yield f"Observation {number} is dated after an attempt that its receipt comes before."


def _decisions(operation: Operation, history: History) -> Iterator[str]:
    rows = list(operation.decisions.all())
    if len(rows) != len(history.decisions):
        yield _miscounted("decisions", rows, history.decisions)
        return
    digests = {one.pk: one.digest for one in operation.approvals.all()}
    for number, (row, signed) in enumerate(zip(rows, history.decisions, strict=True), 1):
        approval = row.approval_id and digests.get(row.approval_id, "")
        yield from _report(
            f"Decision {number}",
            action=(row.action, signed["action"]),
            user=(signed_person(row.user_id, row.username), signed["by"]),
            approval=(approval, signed.get("digest")),
            run=(row.run_id, operation.run_id),
        )


def _state(operation: Operation, history: History) -> Iterator[str]:
    """Findings if the operation's state is not one that its receipts allow.

    No receipt marks a resume or a withdrawal. So the row is believed about those, unless believing
    it would hide an attempt that is in doubt.
    """
    results = [one.result for one in operation.attempts.all()]
    absent_after = max(
        (one.attempt_number for one in history.observations if _is_absence(one)), default=0
    )
    outcomes, effects = results[operation.cleared_count :], history.effect_count
    was_given_up = any(
        one["action"] in (Action.ABANDON, Action.REJECT) for one in history.decisions
    )
    is_in_doubt = any(one in IN_DOUBT for one in results[absent_after:])
    reviews = [one.state for one in _approvals(operation)]
    may_be_withdrawn = not is_in_doubt or ApprovalState.EXPIRED in reviews
    abandoned = was_given_up or (may_be_withdrawn and operation.state == OperationState.ABANDONED)
    states = {recovery.state_after(outcomes, has_effect=bool(effects), abandoned=abandoned)}
    if operation.kind == Kind.APPROVAL and reviews[-1:] == [ApprovalState.APPROVED]:
        states.add(OperationState.DONE)
    cleared_by_the_row = results[absent_after : operation.cleared_count]
    is_cleared_in_vain = any(one in (*IN_DOUBT, Outcome.IN_FLIGHT) for one in cleared_by_the_row)
    if operation.state not in states or is_cleared_in_vain:
        yield f"It is {operation.state}, which its receipts do not bear out."
    paid_again = max((one.intent.get("paidAgain", 0) for one in history.attempts), default=0)
    is_duplicate = recovery.is_duplicate(effects, history.accepted_effects, paid_again)
    yield from _report(
        "It",
        count_of_accepted_effects=(operation.accepted_effects, history.accepted_effects),
        count_of_repeats=(operation.paid_again, paid_again),
        dispute=(operation.dispute == Reason.DUPLICATE, is_duplicate),
    )


def _reviews(operation: Operation, history: History) -> Iterator[str]:
    approvals = _approvals(operation)
    for approval in approvals:
        decided = [one for one in operation.decisions.all() if one.approval_id == approval.pk]
        if approval.state not in _states_after(decided, approval.quorum):
            yield f"Approval {approval.pk} is {approval.state}, which its receipts do not bear out."
        yield from _report(f"Approval {approval.pk}", run=(approval.run_id, operation.run_id))
    last = history.attempts[-1] if history.attempts else None
    if last and last.reported == Outcome.SUCCESS and not last.is_lost:
        # It went from in flight to done, so nothing can have voided or replaced its approval.
        standing = [(one.state, one.digest) for one in approvals[-1:]]
        digest = last.intent["digest"]
        if standing != ([(ApprovalState.APPROVED, digest)] if digest else []):
            yield "Its latest approval is not the one that it left with."


def _states_after(decisions: Sequence[Decision], quorum: int) -> Collection[str]:
    actions = [one.action for one in decisions]
    if Action.REJECT in actions:
        return [ApprovalState.REJECTED]
    if Action.EDIT in actions:
        return [ApprovalState.VOID]
    if len(actions) >= max(quorum, 1):
        return [ApprovalState.APPROVED, ApprovalState.VOID]
    return [*UNDECIDED, ApprovalState.EXPIRED, ApprovalState.VOID]


def _content(operation: Operation, history: History) -> Iterator[str]:
    """All that receipts hold only as a hash under the payload's salt."""
    payload, approvals = operation.payload, _approvals(operation)
    decisions = list(operation.decisions.all())
    if len(decisions) == len(history.decisions):
        for number, (row, signed) in enumerate(zip(decisions, history.decisions, strict=True), 1):
            yield from _report(f"Decision {number}", **_note_and_name(payload, row, signed))
    if payload.is_erased:
        left = {text for one in approvals for text in (one.content_json, one.preview_json)}
        if not vars(operation)["erased_at"] or left - {codec.ERASED}:
            yield "Its payload is marked as erased, but the rest of its run was not erased."
        return
    arguments = payload.arguments
    if payload.hash_of(arguments) != operation.payload_hash:
        yield "Its arguments were changed: they do not give its payload hash."
    sent_with = {one.intent.get("digest") for one in history.attempts} - {None}
    if sent_with - {one.digest for one in approvals}:
        yield "The approval that it left with is missing."
    for approval in approvals:
        content, preview = codec.loads(approval.content_json), codec.loads(approval.preview_json)
        digest = hashes.approval_digest(payload.salt, operation.task, content, preview)
        # The approval covers the volatile arguments too, which the payload hash leaves out.
        is_binding = approval is approvals[-1] or approval.digest in sent_with
        if digest != approval.digest:
            yield f"The content and preview of approval {approval.pk} do not give its digest."
        elif is_binding and digest != hashes.approval_digest(
            payload.salt, operation.task, arguments, preview
        ):
            yield f"Its arguments are not the content of approval {approval.pk}."


def _note_and_name(
    payload: Payload, row: Decision, signed: Predicate
) -> dict[str, tuple[object, object]]:
    """Erasing blanks the notes and replaces the salt, so only a later note can be checked."""
    pairs: dict[str, tuple[object, object]] = {}
    if row.note or not payload.is_erased:
        note = hashes.salted(payload.salt, codec.opened(row.note)) if row.note else None
        pairs["note"] = note, signed["noteHash"]
    if "byHash" in signed and not payload.is_erased:
        pairs["name"] = hashes.salted(payload.salt, [row.user_id, row.username]), signed["byHash"]
    return pairs


def _approvals(operation: Operation) -> list[Approval]:
    return sorted(operation.approvals.all(), key=lambda approval: approval.pk)


def _is_absence(observed: Observed) -> bool:
    return observed.kind == "absence"


def _between(start: datetime, end: datetime) -> timedelta:
    return db.aware(end).astimezone(UTC) - db.aware(start).astimezone(UTC)


def _differing(**pairs: tuple[object, object]) -> list[str]:
    """Each pair is what the row has, and what was signed."""
    return [name.replace("_", " ") for name, (stored, signed) in pairs.items() if stored != signed]


def _report(subject: str, **pairs: tuple[object, object]) -> Iterator[str]:
    if differing := _differing(**pairs):
        yield f"{subject} has another {' and '.join(differing)} than was signed."


def _miscounted(things: str, rows: Sequence[object], signed: Sequence[object]) -> str:
    return f"Its {things} number {len(rows)} in the database, but {len(signed)} in its receipts."
