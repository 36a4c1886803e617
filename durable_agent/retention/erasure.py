"""Taking the values out of ended families of runs. Their keys, ledger and receipts stay."""

import secrets
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple
from uuid import UUID

from django.db.models import F

from durable_agent import db
from durable_agent.codec import ERASED
from durable_agent.errors import Conflict
from durable_agent.models import (
    Approval,
    Decision,
    Event,
    Feed,
    FeedEntry,
    Identifier,
    Operation,
    Payload,
    Run,
    Step,
)
from durable_agent.models.querysets import RunQuerySet
from durable_agent.rules.states import ApprovalState, RunState
from durable_agent.runs import endings
from durable_agent.store import notices


class Need(StrEnum):
    """Why a family is left as it is."""

    UNFINISHED = "unfinished"
    UNREPORTED = "unreported"
    UNRESOLVED = "unresolved"
    SHARED = "shared"
    STARTED = "started"
    FAILED = "failed"
    RECENT = "recent"
    BUSY = "busy"
    HIDDEN = "hidden"
    UNREACHED = "unreached"


class Obstacle(NamedTuple):
    need: Need
    member: UUID
    cause: UUID  # The run or the operation to see to.


_ADVICE = {
    Need.UNFINISHED: "the run {} has not ended. Wait for it, or cancel it",
    Need.UNREPORTED: "the end of the run {} is not reported yet. Let a worker do that first",
    Need.UNRESOLVED: "the operation {} is unknown or disputed. Resolve it first",
    Need.SHARED: "the run {} shares one of its business keys. Wait for that one, or cancel it",
}


def lock(run_id: UUID) -> list[UUID]:
    """Lock the run and its descendants, and return their ids.

    It raises `Conflict` if anything could still need their values.
    """
    return _erasable(Run.objects.locked().get(pk=run_id), Run.objects.locked())


def check(run: Run, members: Sequence[UUID] = ()) -> None:
    """Raise what `lock` would raise now, for the whole family or only for these of it."""
    _erasable(run, Run.objects.all(), members)


def _erasable(run: Run, rows: RunQuerySet, members: Sequence[UUID] = ()) -> list[UUID]:
    if run.parent_id:
        raise Conflict(
            f"The run {run.id} is a child, whose input and result its parent holds too. "
            f"Erase the run {run.parent_id}, which erases its children."
        )
    members = list(members or rows.family([run.id]))
    if obstacle := next(obstacles(members), None):
        advice = _ADVICE[obstacle.need].format(obstacle.cause)
        raise Conflict(f"The run {run.id} cannot be erased yet: {advice}.")
    return members


def obstacles(members: Sequence[UUID]) -> Iterator[Obstacle]:
    """Yield each reason why one of these runs cannot be erased yet.

    Another run may reach one of their business keys just after this check. That is safe: it finds
    the key spent, and blocks.
    """
    for ids in db.chunks(members):
        own, calls = Run.objects.filter(pk__in=ids), Operation.objects.filter(run__in=ids)
        sharing = Step.objects.filter(
            operation__in=calls.filter(key_hash__gt="", run__erased_at=None), run__finished_at=None
        )
        found = {
            Need.UNFINISHED: own.unfinished().values_list("pk", F("pk")),
            Need.UNREPORTED: own.exclude(due_at=None).values_list("pk", F("pk")),
            Need.UNRESOLVED: calls.unsettled().values_list("run", "pk"),
            Need.SHARED: sharing.order_by().values_list("operation__run", "run"),
        }
        for need, rows in found.items():
            yield from (Obstacle(need, *row) for row in rows)


def erase(members: Sequence[UUID]) -> None:
    """Erase these runs' values, except their identifiers. The caller holds their locks."""
    for ids in db.chunks(members):
        erase_steps(ids)
        erase_all_but_steps(ids)


def erase_identifiers(members: Sequence[UUID]) -> None:
    """Delete the identifiers. Call it last, so that a repeated erasure still finds the runs."""
    for ids in db.chunks(members):
        Identifier.objects.filter(run__in=ids).delete()


def erase_steps(ids: Sequence[UUID]) -> None:
    steps = Step.objects.filter(run__in=ids)
    steps.update(input_hashes=ERASED, error_json=None, retry_call_json=None)
    steps.exclude(result_json=None).update(result_json=ERASED)


def erase_all_but_steps(ids: Sequence[UUID]) -> None:
    own = Run.objects.filter(pk__in=ids)
    errors = {"error_json": None, "earlier_error_json": None}
    own.update(plan_json=ERASED, input_hash="", salt="", key="", **errors)
    own.update(detail="", cause_params="", given_title="", has_about=False)
    own.exclude(result_json=None).update(result_json=ERASED)
    # Once it is erased, a revised run that failed can never come to the rest of its steps.
    half_revised = own.filter(erased_at=None, state=RunState.FAILED, revision__gt=0)
    stopped = list(half_revised.only("revision"))
    own.filter(erased_at=None).update(erased_at=db.Now())
    for run in stopped:
        endings.disown_unreached(run)
    for table in (Event, FeedEntry, Feed):
        table.objects.filter(run__in=ids).delete()
    notices.note_erased(ids)

    calls = Operation.objects.filter(run__in=ids).values_list("pk", flat=True)
    for some in db.chunks(list(calls)):
        payloads = Payload.objects.filter(pk__in=some)
        # The old salt must go, or guesses could be tested against the receipts. A new one takes its
        # place, since the note of whoever resolves late evidence is hashed with it.
        payloads.update(arguments_json=ERASED, error_json=None, salt=secrets.token_hex(16))
        payloads.exclude(result_json=None).update(result_json=ERASED)
        Decision.objects.filter(operation__in=some).update(note="")

    approvals = Approval.objects.filter(run__in=ids)
    approvals.update(title="erased", content_json=ERASED, preview_json=ERASED, void_because="")
    pending = approvals.undecided()  # A failed run may have left one.
    pending.update(state=ApprovalState.VOID, closed_at=db.Now())
