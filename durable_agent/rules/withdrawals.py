"""What reviewers are told of an approval that is void, or that is held and may become void."""

from durable_agent.rules.states import RunState

#: The reason of a precondition that gives none.
NOT_NEEDED = "it is no longer needed"


def because(reason: str) -> str:
    """A reason that is a whole sentence is shown as it is. Any other completes one of ours."""
    reason = reason.strip() or NOT_NEEDED
    is_sentence = reason.endswith((".", "!", "?", "。"))
    return reason if is_sentence else f"This was withdrawn, because {reason}."


def run_ended(state: str) -> str:
    if state == RunState.CANCELLED:
        return "The run was cancelled."
    return because("its run ended without it")


REVISED = because("the work that led to it was revised")
ALREADY_SENT = because("it turned out to have been sent already")
CONTENT_CHANGED = "This was replaced, because its content or its preview has changed."
REVIEW_CHANGED = "This was replaced, because it now needs more approvals, or other reviewers."

HELD = (
    "The work that led to this is being revised, so it cannot be decided for now. "
    "It opens again if it comes out the same, and is withdrawn otherwise."
)
