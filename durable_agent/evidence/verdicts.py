"""What the evidence says about one operation."""

from collections.abc import Collection
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from durable_agent.rules.states import WITHOUT_EFFECT


class Verdict(StrEnum):
    KEY_CONFLICT = "key_conflict"
    DUPLICATE = "duplicate"
    HEALTHY = "healthy"
    NO_EFFECT = "no_effect"
    UNCERTAIN = "uncertain"


SAFE_ACTION = {
    Verdict.KEY_CONFLICT: "Block; review the intent.",
    Verdict.DUPLICATE: "Block; reconcile, or compensate with approval.",
    Verdict.HEALTHY: "Stop; verify the outcome.",
    Verdict.NO_EFFECT: "May be tried.",
    Verdict.UNCERTAIN: "Ask again, wait, or ask a person.",
}


SETTLED = frozenset({Verdict.HEALTHY, Verdict.NO_EFFECT})  # These need nobody's attention.

SUCCESS = "success"


class AttemptFacts(NamedTuple):
    payload_hash: str
    result: str
    at: datetime
    id: str | None = None
    key: str | None = None
    key_scope: str | None = None
    key_expires_at: datetime | None = None


def judge(
    attempts: Collection[AttemptFacts],
    effects: Collection[str],
    absences: Collection[datetime],
    *,
    key_is_contested: bool = False,
) -> Verdict:
    """Return the verdict on one operation.

    `effects` are the provider's ids, and `absences` the times at which a search found no effect. A
    key is contested if it was also used with another payload.
    """
    if key_is_contested or _payloads_differ(attempts):
        return Verdict.KEY_CONFLICT
    if effects:
        return Verdict.DUPLICATE if len(set(effects)) > 1 else Verdict.HEALTHY
    checked_at = max(absences) if absences else None
    for attempt in attempts:
        if not _had_no_effect(attempt, checked_at):
            return Verdict.UNCERTAIN
    return Verdict.NO_EFFECT


def _payloads_differ(attempts: Collection[AttemptFacts]) -> bool:
    """Whether the attempts had different payloads, by our hashes or by the provider's answer."""
    hashes = set()
    for attempt in attempts:
        if attempt.result == "key_conflict":
            return True
        hashes.add(attempt.payload_hash)
    return len(hashes) > 1


def _had_no_effect(attempt: AttemptFacts, checked_at: datetime | None) -> bool:
    """Whether the attempt's result, or a later search at `checked_at`, shows no effect.

    A search that found nothing does not overrule an attempt that reported success.
    """
    if attempt.result in WITHOUT_EFFECT:
        return True
    return checked_at is not None and attempt.at < checked_at and attempt.result.lower() != SUCCESS
