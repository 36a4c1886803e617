"""Why a run waits, is blocked or has ended.

A run stores the code of a cause and its parameters, such as the name of a step. They are put into
words only when they are shown, so code never has to read a sentence. The codes are stored, so never
rename one. `Run.reason` is the coarser, public name that several causes may share.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from durable_agent.rules.money import money
from durable_agent.rules.recovery import Stake
from durable_agent.rules.states import RECHECK_SECONDS, Reason, RunState, state_for
from durable_agent.text import short_name, storable

MAX_TEXT = 1_000

# How the parameters with these names are put into words. Any other is shown as it is.
_WORDINGS: dict[str, Callable[[Any], str]] = {
    "step": short_name,
    "kept_step": short_name,
    "arguments": ", ".join,
    "used_nano_usd": money,
    "max_nano_usd": money,
    "open_calls": lambda calls: f", counting {calls:,} call(s) of unknown cost" if calls else "",
}
# Parameters that hold the id of another row, which a viewer of this run may not be allowed to see.
_OTHER_ROWS = ("run", "operation")


@dataclass(frozen=True)
class Cause:
    """One kind of reason to stop. Calling it with its parameters gives a `Stop`."""

    code: str
    reason: Reason | None  # None for the cause of a run's end.
    template: str
    #: For a viewer who may not see payloads, if the template quotes an error or a user's text.
    discreet: str | None = None
    #: When the run looks again by itself, unless the one who stops it says otherwise.
    seconds: float | None = None

    def __post_init__(self) -> None:
        BY_CODE[self.code] = self

    def __call__(self, **params: Any) -> "Stop":
        return Stop(self, params, self.seconds)

    @property
    def without_params(self) -> str | None:
        """What can still be said once the parameters are erased or cannot be read, if anything."""
        return self.discreet if "{" in self.template else self.template

    def words(
        self, params: Mapping[str, Any], *, with_payloads: bool = True, with_ids: bool = True
    ) -> str:
        if self.discreet and not with_payloads:
            return self.discreet
        shown = {
            name: _WORDINGS[name](value) if name in _WORDINGS else value
            for name, value in params.items()
        }
        for row in _OTHER_ROWS:
            shown[row] = f"the {row} {params.get(row)}" if with_ids else f"another {row}"
        return storable(self.template.format(**shown), MAX_TEXT)


@dataclass(frozen=True)
class Stop:
    """A cause with its parameters: why one run stops, for now or for good."""

    cause: Cause
    params: Mapping[str, Any] = field(default_factory=dict)
    #: In how many seconds to look again, if at all.
    seconds: float | None = None
    #: The id and revision of an operation or a budget, the revision of the pauses, or the id of a
    #: channel in an outage. The run is woken when that changes.
    awaits: tuple[UUID | None, int | None] | None = None
    #: Why other steps of the run wait, in other branches.
    other_reasons: Sequence[str] = ()

    @property
    def is_due(self) -> bool:
        return self.seconds == 0

    def for_seconds(self, seconds: float | None) -> "Stop":
        return replace(self, seconds=seconds)

    def until_changed(self, row: Any) -> "Stop":
        return replace(self, awaits=(row.id, row.revision))

    def until_unpaused(self, revision: int) -> "Stop":
        return replace(self, awaits=(None, revision))

    def until_released(self, channel_id: UUID) -> "Stop":
        return replace(self, awaits=(channel_id, None))

    @property
    def reason(self) -> str:
        return self.cause.reason or ""

    @property
    def state(self) -> RunState:
        """The state of a run that is parked for this cause."""
        return state_for(self.reason)

    @property
    def detail(self) -> str:
        return self.cause.words(self.params)

    @property
    def columns(self) -> dict[str, str]:
        """What a run's row holds of it."""
        params = {
            name: storable(value, MAX_TEXT) if isinstance(value, str) else value
            for name, value in self.params.items()
        }
        return {
            "reason": self.reason,
            "other_reasons": " ".join(self.other_reasons),
            "cause": self.cause.code,
            "cause_params": json.dumps(params, default=str),
            "detail": self.detail,
        }


BY_CODE: dict[str, Cause] = {}

# Waits that end by themselves

RETRY = Cause(
    "retry", Reason.RETRY, "{step} raised {error}, and is tried again after {delay:.0f} s."
)
LOOK_AGAIN = Cause("look_again", Reason.RETRY, "The operation changed on its way out.", seconds=0)
FIRST_COST = Cause(
    "first_cost", Reason.RETRY, "{step} waits to learn what the call before it costs.", seconds=0
)
DELAYED = Cause("delayed", Reason.TIMER, "{step} is delayed by {delay:.0f} s.")
ASLEEP = Cause("asleep", Reason.TIMER, "The workflow sleeps for {duration:,.0f} s.")
PAST_DEADLINE = Cause(
    "past_deadline", Reason.TIMER, "The run is past its deadline.", seconds=RECHECK_SECONDS
)
EVENT = Cause("event", Reason.EVENT, "The workflow waits for the event {name!r}.")
CHILDREN = Cause(
    "children", Reason.CHILDREN, "It waits for its child runs: {left:,} of {total:,} were open."
)
LIMIT = Cause("limit", Reason.LIMIT, "{step} waits for room under its limit.")
SAME_KEY = Cause("same_key", Reason.SAME_KEY, "{step} waits for {run}, which does the same work.")
UNKNOWN_TASK = Cause(
    "unknown_task",
    Reason.UNKNOWN_TASK,
    "The worker that took the run has no task named {task}: deploy one that has.",
    seconds=5,
)
NEWER_VERSION = Cause(
    "newer_version",
    Reason.UNKNOWN_TASK,
    "The run started under version {version} of {task}, and the worker that took it has {found}: "
    "deploy one that has that version or a later one, or cancel the run.",
    seconds=5,
)

# The gate

APPROVAL = Cause(
    "approval", Reason.APPROVAL, "{title} waits for approval.", "It waits for approval."
)
# The sweeper wakes these only where its own flag is open. The five seconds keep a fleet that is
# half way through a deploy from passing the run back and forth.
SENDING_CLOSED = Cause(
    "sending_closed",
    Reason.SENDING_CLOSED,
    "Sending is closed: DURABLE_AGENT['SEND_ENABLED'] is {found}, and only True opens it.",
    seconds=5,
)
ALL_PAUSED = Cause("all_paused", Reason.PAUSED, "Every channel is paused.")
PAUSED = Cause("paused", Reason.PAUSED, "The channel {channel} is paused.")
PROVIDER_AWAY = Cause(
    "provider_away",
    Reason.PAUSED,
    "The channel {channel} holds its calls until its provider answers again.",
)
#: The words are the same. The code tells the sweeper which of the held calls make the best probes.
HELD_IN_AN_OUTAGE = {
    Stake.NOTHING: PROVIDER_AWAY,
    Stake.DOUBT: replace(PROVIDER_AWAY, code="provider_away_no_contract"),
    Stake.LAST_TRY: replace(PROVIDER_AWAY, code="provider_away_last_try"),
}
UNTRUSTED_KEY = Cause(
    "untrusted_key",
    Reason.UNTRUSTED_KEY,
    "The run started under the signing key {key_id:.12}, which this site does not trust: unless "
    "this database is a copy, add that key to SECRET_KEY_FALLBACKS or TRUSTED_KEYS, or adopt the "
    "run.",
    seconds=0,
)

# Holds, which end without telling us, so the run looks again and again


def _held(code: str, template: str, seconds: float = RECHECK_SECONDS) -> Cause:
    discreet = "It is held until a check passes, and looks again by itself."
    return Cause(code, Reason.HELD, template, discreet, seconds)


OPTION_FAILED = _held("option_failed", "{step} is held until its {option} check passes. {finding}")
NO_STARTER = _held(
    "no_starter",
    "{step} asks the run's starter for approval, but the run has none: cancel it and start it "
    "with by=user, or deploy a review that names somebody else.",
)
UNROUTABLE = _held(
    "unroutable", "The run is held until task_routes can route its next step. {finding}"
)
UNREADABLE = _held("unreadable", "{finding}")
NO_TENANT = _held("no_tenant", "{finding}")
SIDE_EFFECT = _held("side_effect", "{finding}")
PARENT_REVISED = _held(
    "parent_revised", "A parent was revised, and has not yet asked for this run again.", seconds=5
)
FORERUNNER_IN_DOUBT = _held(
    "forerunner_in_doubt",
    "{step} replaces {operation}, and its lookup no longer confirms that that one had no effect: "
    "wait, or check with the provider and then revise the run, naming the step in resend.",
)

# Outcomes that need a person

UNKNOWN_OUTCOME = Cause(
    "unknown_outcome",
    Reason.UNKNOWN_OUTCOME,
    "Nobody knows whether {step} took effect: check with the provider, then resolve the operation.",
)
UNKNOWN_WITH_LOOKUP = Cause(
    "unknown_with_lookup",
    Reason.UNKNOWN_OUTCOME,
    "Nobody knows whether {step} took effect: its lookup is asked again by itself, or you can "
    "check with the provider, then resolve the operation.",
)
ANSWERS_LOST = Cause(
    "answers_lost",
    Reason.UNKNOWN_OUTCOME,
    "The answer of {step} was lost {times} times, and each may have been paid for: to buy it "
    "again, resolve the operation with a resend, or else cancel the run.",
)
UNUSABLE_RESULT = Cause(
    "unusable_result",
    Reason.UNUSABLE_RESULT,
    "{step} took effect, but its result is of no use: mend the annotation and resume, or resolve "
    "the operation as happened, with a result. {finding}",
    "A call took effect, but its result is of no use: mend the annotation and resume, or resolve "
    "the operation as happened, with a result.",
)
#: By the `dispute` of the operation.
DISPUTED: dict[str, Cause] = {
    Reason.DUPLICATE: Cause(
        "duplicate",
        Reason.DUPLICATE,
        "{step} took effect more than once: compensate for the extra effects, then resolve the "
        "operation as happened, naming the effect that stays.",
    ),
    Reason.WRONG_OUTCOME: Cause(
        "wrong_outcome",
        Reason.WRONG_OUTCOME,
        "{step} took effect, but its outcome check does not confirm that this is the effect that "
        "was meant: look at it, then resolve the operation as happened or cancel the run.",
    ),
    Reason.KEY_CONFLICT: Cause(
        "key_conflict",
        Reason.KEY_CONFLICT,
        "{step} was turned down because the provider has seen its idempotency key with other "
        "parameters: find what was done under that key, then resolve the operation.",
    ),
}

# Business keys

KEY_ORPHANED = Cause(
    "key_orphaned",
    Reason.KEY_CONFLICT,
    "The business key of {step} is kept by {operation}, which was once in doubt and which no run "
    "tends: check with the provider, then resolve that one.",
)
KEY_HIDDEN = Cause(
    "key_hidden",
    Reason.KEY_CONFLICT,
    "The business key of {step} belongs to a run that this one may not see: cancel this run or, "
    "if it is other work, give it another key.",
)
KEY_TAKEN = Cause(
    "key_taken",
    Reason.KEY_CONFLICT,
    "The business key of {step} belongs to {run}, with other arguments: review both intents, and "
    "cancel the one that is wrong or, if they are revisions of one run, name the step in redo.",
)
KEY_SPENT = Cause(
    "key_spent",
    Reason.KEY_CONFLICT,
    "The business key of {step} was used by {run}, whose arguments and result are erased or "
    "pruned: cancel this run or, if it is other work, give it another key.",
)

# Crashes, deploys and revisions

CRASH_LOOP = Cause(
    "crash_loop",
    Reason.CRASH_LOOP,
    "Its worker died {crashes} times with no progress: fix the step after the last stored one, "
    "then resume the run.",
)
INTERRUPTED = Cause(
    "interrupted",
    Reason.INTERRUPTED,
    "The worker died inside {step}, a plain task that may not be safe to repeat: resume the run "
    "to repeat it, or cancel the run.",
)
INPUT_CHANGED = Cause(
    "input_changed",
    Reason.INPUT_CHANGED,
    "{step} was stored with another value for {arguments}: revise the run with all-paid in keep, "
    "which pays for no answer again, or undo the change and resume. Revising without that pays "
    "again for each call whose input has changed.",
)
TURN_TAKEN = Cause(
    "turn_taken",
    Reason.INPUT_CHANGED,
    "The answer of {step} would go to a model call that a deploy has put before it: make that call "
    "only in runs of a new version of the workflow and resume, or revise the run and name that "
    "step in redo.",
)
KIND_CHANGED = Cause(
    "kind_changed",
    Reason.INPUT_CHANGED,
    "{step} began as a {before} task and is now a {now} task: give it back its base class and "
    "resume, or cancel the run.",
)
PAYLOAD_CHANGED = Cause(
    "payload_changed",
    Reason.INPUT_CHANGED,
    "The stored arguments of {step} were changed outside this app, and no longer give their "
    "hash: put them back and resume, or revise the run and name the step in redo.",
)
SENT_WITH_OTHER_INPUT = Cause(
    "sent_with_other_input",
    Reason.INPUT_CHANGED,
    "{step} has sent already, with another value for {arguments}: revise the run, naming it in "
    "keep to keep its result, or in resend to send it again.",
)
REPEATS_A_KEPT_SEND = Cause(
    "repeats_a_kept_send",
    Reason.INPUT_CHANGED,
    "{step} would send exactly what {kept_step} has sent: revise the input, or name that step in "
    "resend.",
)
FORERUNNER_TOOK_EFFECT = Cause(
    "forerunner_took_effect",
    Reason.INPUT_CHANGED,
    "{step} replaces {operation}, which took effect after all: cancel the run or, to send a "
    "second time, revise it and name the step in resend.",
)
OPERATION_SKIPPED = Cause(
    "operation_skipped",
    Reason.OPERATION_SKIPPED,
    "The run has attempted {step} and has not passed it this time, so the next call may be the "
    "same one: undo the change or call it .named({label!r}), and resume; or, if the next call is "
    "another, revise the run and name that step in keep.",
)

# Budgets


def _over_budget(code: str, finding: str, advice: str = "raise the budget") -> Cause:
    template = f"{{step}} may not start, as {finding}{{open_calls}}: {advice}, or cancel the run."
    return Cause(code, Reason.BUDGET, template)


OUT_OF_CALLS = _over_budget("out_of_calls", "{used:,} of {most:,} paid calls are used")
OUT_OF_DOLLARS = _over_budget("out_of_dollars", "{used_nano_usd} of {max_nano_usd} is used")
OUT_OF_TOKENS = _over_budget("out_of_tokens", "{used:,} of {most:,} tokens are used")
UNPRICED = _over_budget(
    "unpriced",
    "the budget is in dollars, and a call used tokens whose price is not known",
    "add a budget in tokens",
)
UNMETERED = _over_budget(
    "unmetered",
    "none of {used:,} paid calls reported what the budget limits",
    "add a budget in calls",
)

# Endings

FAILED = Cause("failed", None, "{step} raised {error}", "It stopped at an error.")
UNRUNNABLE = Cause("unrunnable", None, "{error}", "Its message could not be run.")
REJECTED = Cause("rejected", None, "{step} raised {error}", "Its review was rejected, or expired.")
STALE = Cause(
    "stale",
    None,
    "{step} raised {error}",
    "It was cancelled, because its work was no longer needed.",
)
EXPIRED = Cause("expired", None, "{step} expired before it could start.")
GIVEN_UP = Cause(
    "given_up",
    None,
    "{step} raised {error}",
    "It was cancelled, because a step was ignored or revoked, or a child run was cancelled.",
)
CANCELLED = Cause("cancelled", None, "Cancelled.")
CANCELLED_BY = Cause("cancelled_by", None, "Cancelled by {name}.")
REVOKED = Cause("revoked", None, "Revoked through Celery.")
DEADLINE_PASSED = Cause("deadline_passed", None, "The run passed its deadline.")
PARENT_ENDED = Cause("parent_ended", None, "Its parent, {run}, was {state}.")
STARTER_REVISED = Cause("starter_revised", None, "It was started by {run}, which was revised.")
