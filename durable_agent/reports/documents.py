"""Rows as JSON. Users' values keep the form that they are stored in, or are null if withheld."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any, TypeAlias

from durable_agent import codec
from durable_agent.errors import Unreadable
from durable_agent.models import (
    Activity,
    Approval,
    BudgetUsage,
    Decision,
    Event,
    Operation,
    Run,
    Step,
)
from durable_agent.reports import sentences, spending
from durable_agent.reports.approval_outcomes import outcomes_of
from durable_agent.reports.concerning import Whom
from durable_agent.reports.operation_facts import facts_of
from durable_agent.reports.operation_record import Effect, Tried
from durable_agent.reports.spending import Bill, Spend
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.rules.failures import Failure
from durable_agent.rules.money import dollars
from durable_agent.rules.permissions import RESOLVE
from durable_agent.rules.states import Kind
from durable_agent.runs.resolving import compensator
from durable_agent.sends import resolutions
from durable_agent.store.receipts import timestamp
from durable_agent.text import short_name

Document: TypeAlias = dict[str, Any]


def run(row: Run, viewer: Viewer = ANYONE) -> Document:
    """A run in brief. It reads none of `family.LARGE_COLUMNS`, so those may be deferred."""
    return {
        "id": str(row.id),
        "title": viewer.title_of(row),
        "chain": row.chain,
        "state": row.state,
        "reason": row.reason or None,
        "detail": sentences.cause(row, viewer),
        "halted": viewer.fleet.obstacle(row),
        "key": row.key or None,
        "labels": row.labels,
        "parent": str(row.parent_id) if row.parent_id else None,
        "version": row.version or None,
        "revision": row.revision,
        "created_at": _time(row.created_at),
        "deadline_at": _time(row.deadline_at),
        "finished_at": _time(row.finished_at),
        "erased_at": _time(row.erased_at),
        "pruned_at": _time(row.pruned_at),
    }


def about(whom: Whom) -> Document:
    return {"about": list(whom.about), "about_truncated": whom.has_more}


def outcome(row: Run, viewer: Viewer = ANYONE) -> Document:
    result = _values(viewer.of(row), result=row.result_json)
    return {**run(row, viewer), **result, **_errors(row, viewer)}


def step(row: Step, viewer: Viewer = ANYONE) -> Document:
    return {
        "name": row.name,
        "kind": row.kind,
        "state": row.shown_state,
        "kept": row.is_kept,
        "attempts": row.attempts,
        "seconds": row.seconds,
        "wake_at": _time(row.wake_at),
        "updated_at": _time(row.updated_at),
        **_values(viewer, result=row.result_json),
        **_errors(row, viewer),
    }


def spend(amount: Spend) -> Document | None:
    """An amount, or None if nothing was spent. Dollars are text, so that they stay exact."""
    if not amount:
        return None
    return {
        "usd": _usd(amount.nano_usd) if amount.has_dollars else None,
        "tokens": amount.tokens,
        "unpriced_calls": amount.unpriced,
        "unknown_calls": amount.unknown,
        "detail": str(amount),
    }


def step_spend(row: Step, bill: Bill) -> Document | None:
    if (whole := spend(bill.of_step(row.position))) is None:
        return None
    each = sorted(bill.attempts[row.position].items())
    return {**whole, "attempts": [{"number": n, **(spend(one) or {})} for n, one in each]}


def budget(usage: BudgetUsage) -> Document:
    limits, totals = usage.limits, usage.totals
    used = [
        f"{one.name}: {one.used}" + (f" of {one.limit}" if one.limit else "")
        for one in spending.meters(usage)
    ]
    return {
        "run": str(usage.id),
        "limit": {"usd": _usd(limits.nano_usd), "tokens": limits.tokens, "calls": limits.calls},
        "used": {
            "usd": _usd(totals.counted_nano_usd) if totals.nano_usd or not totals.calls else None,
            "tokens": totals.counted_tokens,
            "calls": totals.calls,
        },
        "open_calls": totals.open_calls,
        "unpriced_calls": totals.unpriced_calls,
        "used_up": spending.is_used_up(usage),
        "detail": [*used, *spending.caveats(usage)],
    }


def event(row: Event, viewer: Viewer = ANYONE) -> Document:
    return {"name": row.name, "at": _time(row.created_at), **_values(viewer, data=row.data_json)}


def activity(row: Activity) -> Document:
    return {
        "action": row.action,
        "subject": row.subject or None,
        "user": row.username or None,
        "at": _time(row.created_at),
    }


def approval_in_brief(row: Approval, viewer: Viewer = ANYONE) -> Document:
    """An approval without its digest, which is given only beside the content that it covers."""
    return {
        "id": row.pk,
        "run": str(row.run_id),
        "title": row.title if viewer.sees_payloads else short_name(row.operation.step_name),
        "state": row.state,
        "score": row.score,
        "careful": row.careful,
    }


def approval(row: Approval, viewer: Viewer = ANYONE) -> Document:
    seen = _values(viewer, content=row.content_json, preview=row.preview_json)
    return {
        **approval_in_brief(row, viewer),
        "operation": None if row.operation.kind == Kind.APPROVAL else str(row.operation_id),
        **seen,
        "remarks": None if seen["content"] is None else row.remarks,
        "digest": row.digest if viewer.sees_payloads and not seen["unreadable"] else None,
        "quorum": row.quorum,
        "expires_at": _time(row.expires_at),
        "void_because": (viewer.sees_payloads and row.void_because) or None,
        "decisions": [_decision(one, viewer) for one in row.decisions.all()],
    }


def sends(rows: Sequence[Approval], viewer: Viewer = ANYONE) -> list[Document]:
    """To add to each approval's document, in order: what became of its send, if one was due."""
    outcomes = outcomes_of(rows, viewer)
    found = (outcomes[row.pk].send if row.pk in outcomes else None for row in rows)
    return [
        {"send": one and {"state": one.state, "at": _time(one.at), "detail": str(one)}}
        for one in found
    ]


def operation(row: Operation, viewer: Viewer = ANYONE) -> Document:
    verdict, facts = row.verdict, facts_of(row, viewer)
    keyed = [one.attempt for one in facts.attempts if one.attempt.key_expires_at]
    return {
        "id": str(row.id),
        "run": str(row.run_id),
        "step": row.step_name,
        "kind": row.kind,
        "channel": row.channel,
        "state": row.state,
        "attempt": row.attempt_count,
        "verdict": verdict,
        "safe_action": facts.safe_action,
        "dispute": row.dispute or None,
        "dispute_detail": facts.dispute,
        "halted": facts.halted,
        "payload_hash": row.payload_hash,
        "business_key": facts.business_key
        and {"hash": row.key_hash, "held": bool(row.held_key), "detail": facts.business_key},
        "shared_with": [str(sharer.pk) for sharer in facts.sharers],
        "attempts": [_attempt(one) for one in facts.attempts],
        "key": {
            "scope": keyed[-1].key_scope if keyed else None,
            "expires_at": _time(keyed[-1].key_expires_at) if keyed else None,
            "detail": facts.provider_key,
        },
        "effects": [_effect(one) for one in facts.effects],
        "who_may": asdict(facts.who_may),
        "allowed": resolutions.allowed(row),
        "acceptable": facts.acceptable if viewer.may(RESOLVE) else [],
        "look_for": {**facts.clues.ids, **facts.clues.details},
        "expected_ref": facts.clues.ref,
        "result_example": facts.result_example,
        "compensator": compensator(row),
        "resolutions": [_decision(one, viewer) for one in row.decisions.filter(approval=None)],
        "error": _error(row.payload.shown_error, viewer),
    }


def _attempt(tried: Tried) -> Document:
    row = tried.attempt
    return {
        "number": row.number,
        "result": row.result,
        "error_type": row.error_type or None,
        "presumed": row.presumed or None,
        "key_scope": row.key_scope or None,
        "key_expires_at": _time(row.key_expires_at),
        "started_at": _time(row.started_at),
        "settles_at": _time(row.settles_at),
        "notes": tried.notes,
    }


def _effect(effect: Effect) -> Document:
    undoing = effect.undoing if effect.shows_undoing else None
    return {
        "ref": effect.ref,
        "named": effect.is_named,
        "sources": effect.sources,
        "detail": effect.origin,
        "compensation": undoing and {"run": str(undoing.pk), "state": undoing.state},
    }


def _decision(row: Decision, viewer: Viewer) -> Document:
    return {
        "action": row.action,
        "user": row.username,
        "note": row.note if viewer.sees_payloads else None,
        "at": _time(row.decided_at),
    }


def _errors(row: Run | Step, viewer: Viewer) -> Document:
    return {
        "error": _error(row.shown_error, viewer),
        "earlier_error": _error(row.earlier_error, viewer),
    }


def _error(failure: Failure | None, viewer: Viewer) -> Document | None:
    if failure is None:
        return None
    if not viewer.sees_payloads:
        return {"type": failure.name, "message": None, "traceback": None}
    return {"type": failure.name, "message": failure.message, "traceback": failure.traceback}


def _values(viewer: Viewer, **columns: str | None) -> Document:
    """The columns' values or, if one is out of reach in storage, nulls and the reason."""
    if not viewer.sees_payloads:
        return {**dict.fromkeys(columns), "unreadable": None}
    try:
        values = {name: text and codec.keeping(codec.loads(text)) for name, text in columns.items()}
    except Unreadable as error:
        return {**dict.fromkeys(columns), "unreadable": str(error)}
    return {**values, "unreadable": None}


def _usd(nano_usd: int | None) -> str | None:
    return None if nano_usd is None else f"{dollars(nano_usd):f}"


def _time(moment: datetime | None) -> str | None:
    return timestamp(moment) if moment else None
