"""Why a run stands where it does, in one sentence that this viewer may read.

The sentence is made from the run's cause (`rules.causes`) each time that it is shown. It leaves out
payloads and the ids of other rows for a viewer who may not see those.
"""

from durable_agent.codec.columns import Locked
from durable_agent.models import Run
from durable_agent.reports import fleet
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import causes
from durable_agent.rules.states import Reason, RunState

#: What this module reads of a run. Add them to `only()`, or each run costs more queries.
COLUMNS = (*fleet.COLUMNS, "other_reasons", "cause", "cause_params", "detail")

# By reason or else by state, for a run whose cause or parameters are not known.
_GENERAL: dict[str, str] = {
    RunState.QUEUED: "It waits for a worker.",
    RunState.RUNNING: "A worker is on it.",
    RunState.COMPLETED: "It ran to its end.",
    RunState.FAILED: "It stopped at an error.",
    RunState.REJECTED: "Its review was rejected, or expired.",
    RunState.CANCELLED: "It was cancelled.",
    Reason.APPROVAL: "It waits for approval.",
    Reason.SENDING_CLOSED: "Sending is closed.",
    Reason.PAUSED: "Its channel is paused.",
    Reason.HELD: "It is held until a check passes, and looks again by itself.",
    Reason.RETRY: "A step raised an error, and is tried again.",
    Reason.TIMER: "It waits for a timer.",
    Reason.UNKNOWN_TASK: "The worker that took the run lacks one of its tasks.",
    Reason.SAME_KEY: "It waits for another run, which does the same work.",
    Reason.EVENT: "It waits for an event.",
    Reason.CHILDREN: "It waits for its child runs.",
    Reason.LIMIT: "A step waits for room under its limit.",
    Reason.UNKNOWN_OUTCOME: "Nobody knows whether a call took effect.",
    Reason.UNUSABLE_RESULT: "A call took effect, but its result is of no use.",
    Reason.CRASH_LOOP: "Its worker died several times with no progress.",
    Reason.INTERRUPTED: "The worker died inside a plain task that may not be safe to repeat.",
    Reason.INPUT_CHANGED: "A step no longer matches what was stored for it.",
    Reason.OPERATION_SKIPPED: "The run has attempted a call that it has not passed this time.",
    Reason.UNTRUSTED_KEY: "The run started under a signing key that this site does not trust.",
    Reason.BUDGET: "Its budget allows no more paid calls.",
    Reason.KEY_CONFLICT: "The key of one of its calls was used for another call.",
    Reason.DUPLICATE: "A call took effect more than once.",
    Reason.WRONG_OUTCOME: "A call took effect, but its outcome check does not confirm it.",
}


def sentence(run: Run, viewer: Viewer) -> str:
    """Why the run stands where it does. Only the viewer's `fleet` makes a query, and just once."""
    return unless_halted(_first_cause(run, viewer) + other_branches(run), run, viewer)


def unless_halted(said: str, run: Run, viewer: Viewer) -> str:
    """Add to a sentence that no worker is there to move the run, if that is so."""
    if not (obstacle := viewer.fleet.obstacle(run)):
        return said
    if run.state == RunState.RUNNING:
        return obstacle
    return f"{said} But {obstacle[0].lower()}{obstacle[1:]}"


def other_branches(run: Run) -> str:
    """What follows the sentence of a run that waits for several things."""
    reasons = [one.replace("_", " ") for one in run.other_reasons.split()]
    return f" Other branches wait too: {', '.join(reasons)}." if reasons else ""


def _first_cause(run: Run, viewer: Viewer) -> str:
    if stop := run.stop:
        return stop.cause.words(
            stop.params, with_payloads=viewer.sees_payloads, with_ids=not viewer.is_limited
        )
    known = causes.BY_CODE.get(run.cause)  # The code outlives erasure, and is never encrypted.
    general = (known and known.without_params) or _GENERAL[run.reason or run.state]
    if isinstance(run.detail, Locked):  # It reads as the advice on the missing key.
        return f"{general} {run.detail}"
    # Version 0.1.0 stored only the sentence, which may quote a payload or name another run.
    sees_everything = viewer.sees_payloads and not viewer.is_limited
    return run.detail if run.detail and sees_everything else general


def explanation(run: Run, viewer: Viewer) -> str | None:
    """The sentence, or None where it would only repeat the state, as for a completed run."""
    has_news = run.cause or run.detail or viewer.fleet.obstacle(run)
    return sentence(run, viewer) if has_news else None


def cause(run: Run, viewer: Viewer) -> str | None:
    """Only what the run itself has stored, which stays the same whoever is alive."""
    return _first_cause(run, viewer) + other_branches(run) if run.cause or run.detail else None
