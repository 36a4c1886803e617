"""Two rules about waits: when two are the same wait, and which one a run with several shows."""

from collections.abc import Sequence
from dataclasses import replace

from durable_agent.rules.causes import Stop
from durable_agent.rules.states import NEEDS_A_PERSON, RECHECK_SECONDS, Reason

#: A step that is ready to go is kept back for these, and may pass from one to another, as from
#: retries to an outage's pause. The other reasons are waits on purpose, or for a person's answer.
STUCK = (Reason.SENDING_CLOSED, Reason.PAUSED, Reason.HELD, Reason.RETRY, Reason.UNKNOWN_TASK)

# These say that the replay itself may be wrong, so no branch may take another step.
DOUBTS_THE_REPLAY = (Reason.INPUT_CHANGED, Reason.OPERATION_SKIPPED)

# The run shows the first of these that applies. What a person must know before resuming is first.
_SHOWN_FIRST = (
    *(Reason.INTERRUPTED, Reason.UNKNOWN_OUTCOME),
    *sorted(NEEDS_A_PERSON),
    *(Reason.APPROVAL, Reason.SENDING_CLOSED, Reason.PAUSED, Reason.HELD, Reason.SAME_KEY),
    *(Reason.CHILDREN, Reason.LIMIT, Reason.EVENT, Reason.RETRY, Reason.TIMER),
)
# The sweeper looks for the end of these only in a run that shows them, as it does with `awaits`.
_SWEPT = (Reason.SENDING_CLOSED, Reason.UNTRUSTED_KEY)
_CHILDREN_RECHECK_SECONDS = 300.0


def is_same_wait(before: str, reason: str) -> bool:
    """Whether a run that has ended no step since it waited for `before` is still in that wait."""
    return before == reason or (before in STUCK and reason in STUCK)


def together(stops: Sequence[Stop]) -> Stop:
    """Choose the wait to show, and change it so that the run also wakes for any of the others."""
    ready = [one for one in stops if one.reason == Reason.RETRY and not one.seconds]
    if ready:
        return ready[0]
    has_timer = any(one.seconds is not None and one.reason not in _SWEPT for one in stops)

    def rank(stop: Stop) -> int:
        # A run that shows a closed flag is not woken while it stays closed, even by its timer.
        is_last = stop.reason == Reason.SENDING_CLOSED and has_timer
        is_ranked = stop.reason in _SHOWN_FIRST and not is_last
        return _SHOWN_FIRST.index(Reason(stop.reason)) if is_ranked else len(_SHOWN_FIRST)

    shown, *others = sorted(stops, key=rank)
    times = [shown.seconds, *(time for one in others for time in _when_to_look(one, shown))]
    seconds = min((time for time in times if time is not None), default=None)
    return replace(shown, seconds=seconds, other_reasons=sorted({one.reason for one in others}))


def _when_to_look(hidden: Stop, shown: Stop) -> list[float | None]:
    if hidden.reason == Reason.CHILDREN:  # Only in case the worker that should wake it dies.
        return [_CHILDREN_RECHECK_SECONDS]
    if hidden.reason in _SWEPT:
        return [RECHECK_SECONDS]
    is_unwatched = hidden.awaits and hidden.awaits != shown.awaits
    return [hidden.seconds, RECHECK_SECONDS if is_unwatched else None]
