"""Approving many at once: each is shown whole, and approved by its own digest."""

from collections.abc import Iterator, Sequence
from typing import Any

from durable_agent import api
from durable_agent.access import MAX_NOTE
from durable_agent.admin.base import PageContext, Rows
from durable_agent.admin.inbox import deciding, page
from durable_agent.bulk.acts import REFUSALS
from durable_agent.errors import Conflict, InvalidValue, Unreadable
from durable_agent.models import Approval
from durable_agent.rules.states import Action, ApprovalState
from durable_agent.web import repeats

# Far below the cap of other bulk actions, because a person is meant to read each.
LIMIT = 50
_LONGEST = 50_000


def first_of(chosen: Rows) -> tuple[list[int], bool]:
    """The ids of as many as one page takes, and whether that leaves any out."""
    # Careful review comes first in the queue, and must not use up the places.
    careful, ids = (
        list(chosen.filter(careful=is_careful).values_list("pk", flat=True)[: LIMIT + 1])
        for is_careful in (True, False)
    )
    return careful[:LIMIT] + ids[:LIMIT], len(ids) > LIMIT


def confirmation(rows: Rows, ids: list[int], user: Any, site: str) -> PageContext:
    offered, left_out = [], []
    for approval in _one_by_one(rows, ids):
        try:
            deciding.check(approval, user)
            _check_fit(approval, user)
            shown = page.content_of(approval, site)
            if "unreadable" in shown:
                raise Unreadable(f"{approval} cannot be shown. {shown['unreadable']}")
            if len(shown["content"]) + len(shown["preview"]) > _LONGEST:
                raise InvalidValue(f"{approval} is too long to read among others.")
            offered.append({"approval": approval, "score": page.score_of(approval), **shown})
        except REFUSALS as error:
            left_out.append((approval, str(error)))
    return {
        "offered": offered,
        "left_out": left_out,
        "limit": LIMIT,
        "max_note": MAX_NOTE,
    }


def approve(rows: Rows, items: Sequence[str], user: Any, note: str) -> PageContext:
    """`items` are "id:digest", as the confirmation quoted them. Each stands or falls alone."""
    if len(items) > LIMIT:
        raise InvalidValue(f"At most {LIMIT} can be approved at once. Nothing was approved.")
    pairs = (item.partition(":") for item in items)
    digests = {int(pk): digest for pk, _, digest in pairs if pk.isdecimal() and len(pk) < 19}
    approved, left_out = [], []
    for approval in _one_by_one(rows, sorted(digests)):
        try:
            deciding.check(approval, user)
            _check_not_careful(approval)
            options = {"digest": digests[approval.pk], "note": note}
            approved.append(deciding.decide(api.approve, approval, user, **options)[0].state)
        except REFUSALS as error:
            if repeats.is_on_record(approval, user, note, Action.APPROVE):  # A double click.
                approval.refresh_from_db(fields=["state"])
                approved.append(approval.state)
                continue
            # The reason why one is void may be a payload, which must stay out of the session. The
            # report looks it up when it is shown.
            is_void = rows.filter(pk=approval.pk, state=ApprovalState.VOID).exists()
            left_out.append((approval.pk, f"{approval} is void." if is_void else str(error)))
    return {
        "approved": len(approved),
        "short_of_quorum": approved.count(ApprovalState.PENDING),
        "left_out": left_out,
        "missing": len(set(items)) - len(approved) - len(left_out),
    }


def explained(rows: Rows, left_out: list[tuple[int, str]], user: Any) -> list[tuple[Approval, str]]:
    """What `approve` left out, for its report."""
    reasons, found = dict(left_out), []
    for approval in _one_by_one(rows, list(reasons)):
        why = reasons[approval.pk]
        if approval.state == ApprovalState.VOID:
            why = str(deciding.too_late(approval, approval.state, user))
        found.append((approval, why))
    return found


def _one_by_one(rows: Rows, ids: list[int]) -> Iterator[Approval]:
    """Load each approval in turn and free its content afterwards, since that may be megabytes."""
    rows = rows.select_related("run", "operation").defer("run__plan_json", "run__result_json")
    for pk in ids:
        for approval in rows.filter(pk=pk):
            yield approval
            del approval.content_json, approval.preview_json


def _check_not_careful(approval: Approval) -> None:
    if approval.careful:
        raise InvalidValue(f"{approval} is in careful review, so it is decided on its own page.")


def _check_fit(approval: Approval, user: Any) -> None:
    _check_not_careful(approval)
    if approval.decisions_by(user).exists():
        raise Conflict(f"You have already decided {approval}.")
