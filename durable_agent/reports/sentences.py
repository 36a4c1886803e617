"""A run's one sentence. The stored one may quote an error or a note, or name another run."""

import re

from durable_agent.models import Run
from durable_agent.reports.viewers import ID, Viewer
from durable_agent.rules.states import Reason, RunState

_WITHOUT_A_REASON: dict[str, str] = {
    RunState.QUEUED: "It waits for a worker.",
    RunState.RUNNING: "A worker is on it.",
    RunState.COMPLETED: "It ran to its end.",
    RunState.CANCELLED: "It was cancelled.",
}
# By reason or state: what stands in for a sentence that may quote a payload.
_DISCREET: dict[str, str] = {
    Reason.APPROVAL: "It waits for approval.",
    Reason.HELD: "It is held until a check passes, and looks again by itself.",
    Reason.UNUSABLE_RESULT: "A call took effect, but its result is of no use: mend the annotation "
    "and resume, or resolve the operation as happened, with a result.",
    RunState.FAILED: "It stopped at an error.",
    RunState.REJECTED: "Its review was rejected, or expired.",
}
_STALE = "It was cancelled, because a precondition no longer held."
_OTHER_ROW = re.compile(rf"\b[Tt]he (run|operation) {ID.pattern}")


def sentence(run: Run, viewer: Viewer) -> str:
    """It reads `state`, `reason` and `detail`, and makes no query."""
    text = run.detail or _WITHOUT_A_REASON.get(run.state, "")
    if not viewer.sees_payloads or not text:
        is_stale = run.state == RunState.CANCELLED and " raised " in text
        text = _STALE if is_stale else _DISCREET.get(run.reason or run.state, text)
    return _OTHER_ROW.sub(_unnamed, text) if viewer.is_limited else text


def _unnamed(match: re.Match[str]) -> str:
    return f"{'A' if match[0][0] == 'T' else 'a'}nother {match[1]}"
