"""Why a run stops outside the gate, each in the one sentence that an operator reads."""

from collections.abc import Sequence

from durable_agent.rules.states import RECHECK_SECONDS, Hold, Reason
from durable_agent.text import short_name

MAX_CRASHES = 3


def retry(step: str, error: str, seconds: float) -> Hold:
    detail = f"{short_name(step)} raised {error}, and is tried again after {seconds:.0f} s."
    return Hold(Reason.RETRY, detail, seconds)


def look_again() -> Hold:
    return Hold(Reason.RETRY, "The operation changed on its way out.", 0)


def unknown_task(task: str) -> Hold:
    detail = f"The worker that took the run has no task named {task}: deploy one that has."
    return Hold(Reason.UNKNOWN_TASK, detail, 5)


def unknown_outcome(step: str, *, ask_again_in: float | None = None) -> Hold:
    advice = "check with the provider, then resolve the operation"
    if ask_again_in is not None:
        advice = f"its lookup is asked again by itself, or you can {advice}"
    detail = f"Nobody knows whether {short_name(step)} took effect: {advice}."
    return Hold(Reason.UNKNOWN_OUTCOME, detail, ask_again_in)


_DISPUTED = {
    Reason.DUPLICATE: "took effect more than once: compensate for the extra effects, then resolve "
    "the operation as happened, naming the effect that stays",
    Reason.WRONG_OUTCOME: "took effect, but its outcome check does not confirm that this is the "
    "effect that was meant: look at it, then resolve the operation as happened or cancel the run",
    Reason.KEY_CONFLICT: "was turned down because the provider has seen its idempotency key with "
    "other parameters: find what was done under that key, then resolve the operation",
}


def disputed(step: str, dispute: str) -> Hold:
    return Hold(Reason(dispute), f"{short_name(step)} {_DISPUTED[Reason(dispute)]}.")


def same_key(step: str, other_run: object) -> Hold:
    detail = f"{short_name(step)} waits for the run {other_run}, which does the same work."
    return Hold(Reason.SAME_KEY, detail)


def key_kept(step: str, operation: object) -> Hold:
    return Hold(
        Reason.KEY_CONFLICT,
        f"The business key of {short_name(step)} is kept by the operation {operation}, which was "
        "once in doubt and which no run tends: check with the provider, then resolve that one.",
    )


def forerunner_in_doubt(step: str, operation: object) -> Hold:
    return Hold(
        Reason.HELD,
        f"{short_name(step)} replaces the operation {operation}, and its lookup no longer confirms "
        "that that one had no effect: wait, or check with the provider and then revise the run, "
        "naming the step in resend.",
        RECHECK_SECONDS,
    )


def forerunner_took_effect(step: str, operation: object) -> Hold:
    return Hold(
        Reason.INPUT_CHANGED,
        f"{short_name(step)} replaces the operation {operation}, which took effect after all: "
        "cancel the run or, to send a second time, revise it and name the step in resend.",
    )


def payload_changed(step: str) -> Hold:
    return Hold(
        Reason.INPUT_CHANGED,
        f"The stored arguments of {short_name(step)} were changed outside this app, and no longer "
        "give their hash: put them back and resume, or revise the run and name the step in redo.",
    )


def key_hidden(step: str) -> Hold:
    return Hold(
        Reason.KEY_CONFLICT,
        f"The business key of {short_name(step)} belongs to a run that this one may not see: "
        "cancel this run or, if it is other work, give it another key.",
    )


def key_taken(step: str, other_run: object) -> Hold:
    return Hold(
        Reason.KEY_CONFLICT,
        f"The business key of {short_name(step)} belongs to the run {other_run}, with other "
        "arguments: review both intents, and cancel the one that is wrong or, if they are "
        "revisions of one run, name the step in redo.",
    )


def key_spent(step: str, other_run: object) -> Hold:
    return Hold(
        Reason.KEY_CONFLICT,
        f"The business key of {short_name(step)} was used by the run {other_run}, whose arguments "
        "and result are erased or pruned: cancel this run or, if it is other work, give it "
        "another key.",
    )


def unusable_result(step: str, finding: str) -> Hold:
    return Hold(
        Reason.UNUSABLE_RESULT,
        f"{short_name(step)} took effect, but its result is of no use: mend the annotation and "
        f"resume, or resolve the operation as happened, with a result. {finding}",
    )


def crash_loop() -> Hold:
    return Hold(
        Reason.CRASH_LOOP,
        f"Its worker died {MAX_CRASHES} times with no progress: "
        "fix the step after the last stored one, then resume the run.",
    )


def interrupted(step: str) -> Hold:
    return Hold(
        Reason.INTERRUPTED,
        f"The worker died inside {short_name(step)}, a plain task that may not be safe to repeat: "
        "resume the run to repeat it, or cancel the run.",
    )


def input_changed(step: str, arguments: Sequence[str]) -> Hold:
    return Hold(
        Reason.INPUT_CHANGED,
        f"{short_name(step)} was stored with another value for {', '.join(arguments)}: "
        "undo the change and resume, or revise the run to accept it.",
    )


def kind_changed(step: str, before: str, now: str) -> Hold:
    return Hold(
        Reason.INPUT_CHANGED,
        f"{short_name(step)} began as a {before} task and is now a {now} task: "
        "give it back its base class and resume, or cancel the run.",
    )


def sent_with_other_input(step: str, arguments: Sequence[str]) -> Hold:
    return Hold(
        Reason.INPUT_CHANGED,
        f"{short_name(step)} has sent already, with another value for {', '.join(arguments)}: "
        "revise the run, naming it in keep to keep its result, or in resend to send it again.",
    )


def operation_skipped(step: str) -> Hold:
    return Hold(
        Reason.OPERATION_SKIPPED,
        f"The run has attempted {short_name(step)} and has not passed it this time, so the next "
        f"call may be the same one: undo the change or call it .named({step.partition('#')[0]!r}), "
        "and resume; or, if the next call is another, revise the run and name that step in keep.",
    )


def repeats_a_kept_send(step: str, kept: str) -> Hold:
    return Hold(
        Reason.INPUT_CHANGED,
        f"{short_name(step)} would send exactly what {short_name(kept)} has sent: revise the "
        "input, or name that step in resend.",
    )


def parent_revised() -> Hold:
    return Hold(Reason.HELD, "A parent was revised, and has not yet asked for this run again.", 5)


def asleep(seconds: float, left: float) -> Hold:
    return Hold(Reason.TIMER, f"The workflow sleeps for {seconds:,.0f} s.", left)


def event(name: str, left: float | None) -> Hold:
    return Hold(Reason.EVENT, f"The workflow waits for the event {name!r}.", left)


def children(left: int, total: int) -> Hold:
    return Hold(Reason.CHILDREN, f"It waits for its child runs: {left:,} of {total:,} were open.")


def limit(step: str) -> Hold:
    return Hold(Reason.LIMIT, f"{short_name(step)} waits for room under its limit.")


def unroutable(finding: str) -> Hold:
    detail = f"The run is held until task_routes can route its next step. {finding}"
    return Hold(Reason.HELD, detail, RECHECK_SECONDS)


def unreadable(finding: str) -> Hold:
    return Hold(Reason.HELD, finding, RECHECK_SECONDS)
