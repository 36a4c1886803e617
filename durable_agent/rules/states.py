"""The states of runs, steps, operations and approvals, and the moves between them."""

from enum import StrEnum


class RunState(StrEnum):
    """The values of `Run.state`.

    - `queued`: It waits for a free worker.
    - `running`: A worker has it.
    - `waiting`: It goes on by itself once what its `reason` names has come.
    - `blocked`: It needs a person, for the `reason` that it gives.
    - `completed`: Its last step is stored.
    - `failed`: A step failed for good. It can be resumed at that step.
    - `rejected`: A reviewer turned it down, or nobody decided in time.
    - `cancelled`: It was cancelled, passed its deadline or became stale. It never goes on.
    """

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    BLOCKED = "blocked"
    COMPLETED = "completed"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"


PARKED = (RunState.WAITING, RunState.BLOCKED)
ENDED = (RunState.COMPLETED, RunState.FAILED, RunState.REJECTED, RunState.CANCELLED)
FINAL = (RunState.COMPLETED, RunState.REJECTED, RunState.CANCELLED)  # A failed run can be resumed.

RUN_MOVES: dict[tuple[str, str], str] = {
    (RunState.QUEUED, RunState.RUNNING): "a worker claims it",
    (RunState.QUEUED, RunState.CANCELLED): "a person cancels it",
    (RunState.RUNNING, RunState.QUEUED): "it is handed over, or its worker is gone",
    (RunState.RUNNING, RunState.WAITING): "it waits for something that comes by itself",
    (RunState.RUNNING, RunState.BLOCKED): "it needs a person",
    (RunState.RUNNING, RunState.COMPLETED): "its last step is stored",
    (RunState.RUNNING, RunState.FAILED): "a step fails for good",
    (RunState.RUNNING, RunState.REJECTED): "a reviewer turned its send down",
    (RunState.RUNNING, RunState.CANCELLED): "a person cancels it, or it is stale",
    (RunState.WAITING, RunState.QUEUED): "what it waits for may have come",
    (RunState.WAITING, RunState.CANCELLED): "a person cancels it",
    (RunState.BLOCKED, RunState.QUEUED): "a person or late evidence frees it",
    (RunState.BLOCKED, RunState.CANCELLED): "a person cancels it",
    (RunState.FAILED, RunState.QUEUED): "a person resumes or revises it",
    (RunState.QUEUED, RunState.QUEUED): "a person revises it",
    (RunState.COMPLETED, RunState.QUEUED): "a person revises it",
    (RunState.REJECTED, RunState.QUEUED): "a person revises it",
}


class Reason(StrEnum):
    """The values of `Run.reason`. A waiting run has one of these:

    - `approval`: A reviewer has yet to decide.
    - `sending_closed`: The worker's `SEND_ENABLED` is not `True`.
    - `paused`: A person, or an outage of the provider, has paused the channel.
    - `held`: A check failed or a function raised. The run's `detail` says which.
    - `retry`: A step failed, and will be tried again.
    - `timer`: It sleeps, or its start is delayed.
    - `event`: It is in `wait_for`.
    - `children`: Its child runs have yet to end.
    - `limit`: A `Limit` has no room for its step.
    - `unknown_task`: The worker lacked its task, or its workflow's version.
    - `same_key`: Another run holds its business key, and has yet to settle it.

    A blocked run has one of these:

    - `unknown_outcome`: Nobody knows whether a paid call or a send took effect.
    - `duplicate`: An operation took effect more than once.
    - `wrong_outcome`: The task's `outcome` did not confirm the result.
    - `key_conflict`: An idempotency key or a business key was used with other arguments.
    - `unusable_result`: A call took effect, but its result is missing or does not fit.
    - `crash_loop`: Its worker crashed three times with no progress.
    - `interrupted`: Its worker crashed inside a plain Celery task.
    - `input_changed`: A stored step was called with other arguments.
    - `operation_skipped`: The replay did not reach a call that the run had made before.
    - `untrusted_key`: It started under a signing key that this site does not trust.
    - `budget`: Its budget allows no more paid calls.
    """

    APPROVAL = "approval"
    SENDING_CLOSED = "sending_closed"
    PAUSED = "paused"
    HELD = "held"
    RETRY = "retry"
    TIMER = "timer"
    UNKNOWN_TASK = "unknown_task"
    SAME_KEY = "same_key"
    EVENT = "event"
    CHILDREN = "children"
    LIMIT = "limit"

    UNKNOWN_OUTCOME = "unknown_outcome"
    UNUSABLE_RESULT = "unusable_result"
    CRASH_LOOP = "crash_loop"
    INTERRUPTED = "interrupted"
    INPUT_CHANGED = "input_changed"
    OPERATION_SKIPPED = "operation_skipped"
    UNTRUSTED_KEY = "untrusted_key"
    BUDGET = "budget"
    KEY_CONFLICT = "key_conflict"
    DUPLICATE = "duplicate"
    WRONG_OUTCOME = "wrong_outcome"


# What can be wrong with an operation until a person resolves it.
DISPUTES = (Reason.KEY_CONFLICT, Reason.DUPLICATE, Reason.WRONG_OUTCOME)


NEEDS_A_PERSON = frozenset(
    {
        Reason.UNKNOWN_OUTCOME,
        Reason.UNUSABLE_RESULT,
        Reason.CRASH_LOOP,
        Reason.INTERRUPTED,
        Reason.INPUT_CHANGED,
        Reason.OPERATION_SKIPPED,
        Reason.UNTRUSTED_KEY,
        Reason.BUDGET,
        *DISPUTES,
    }
)


def state_for(reason: str) -> RunState:
    """The state of a run that is parked for this reason."""
    return RunState.BLOCKED if reason in NEEDS_A_PERSON else RunState.WAITING


# An event wakes a run that waits for one, or whose send has a precondition to check again.
AT_THE_GATE = (Reason.APPROVAL, Reason.SENDING_CLOSED, Reason.PAUSED, Reason.HELD)
HEARS_EVENTS = (Reason.EVENT, *AT_THE_GATE)

# How soon a run looks again at a cause that ends without telling us.
RECHECK_SECONDS = 15.0


class StepState(StrEnum):
    """The values of `Step.state`.

    - `pending`: It waits, as for an approval, a retry or an event.
    - `running`: It has begun, and has yet to end.
    - `completed`: Its result is stored.
    - `failed`: Its error is stored.
    - `superseded`: A revision has replaced it.
    """

    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    SUPERSEDED = "superseded"


class Kind(StrEnum):
    """The values of `Step.kind`.

    - `step`, `paid`, `send`: A task of that base class.
    - `plain`: A plain Celery task in a chain.
    - `approval`, `timer`, `event`: A workflow's `approval`, `sleep` or `wait_for`.
    - `start`, `notify`: A workflow's call of that function.
    - `children`: A fan-out or a child workflow.
    - `workflow`: The kind of a `WorkflowTask`. Its run stores the steps that it calls.
    """

    STEP = "step"
    PAID = "paid"
    SEND = "send"
    PLAIN = "plain"
    WORKFLOW = "workflow"
    APPROVAL = "approval"
    TIMER = "timer"
    EVENT = "event"
    NOTIFY = "notify"
    CHILDREN = "children"
    START = "start"


IN_LEDGER = (Kind.PAID, Kind.SEND)
TASK_KINDS = (Kind.STEP, Kind.PLAIN, *IN_LEDGER)
MAKES_RUNS = (Kind.CHILDREN, Kind.START)


class OperationState(StrEnum):
    """The values of `Operation.state`.

    - `pending`: It has had no effect, and has yet to be tried or tried again.
    - `in_flight`: An attempt has begun, and has not reported back.
    - `unknown`: An attempt may or may not have taken effect.
    - `done`: It took effect.
    - `refused`: The provider turned it down.
    - `abandoned`: It was rejected, withdrawn or given up.
    """

    PENDING = "pending"
    IN_FLIGHT = "in_flight"
    UNKNOWN = "unknown"
    DONE = "done"
    REFUSED = "refused"
    ABANDONED = "abandoned"


OPEN_OPERATIONS = (OperationState.PENDING, OperationState.IN_FLIGHT, OperationState.UNKNOWN)

# The evidence decides which of these is made: see `recovery.state_after`.
OPERATION_MOVES: dict[tuple[str, str], str] = {
    (OperationState.PENDING, OperationState.IN_FLIGHT): "an attempt is committed",
    (OperationState.PENDING, OperationState.DONE): "the provider shows its effect",
    (OperationState.PENDING, OperationState.ABANDONED): "it is rejected, stale or not needed",
    (OperationState.IN_FLIGHT, OperationState.DONE): "the call succeeded",
    (OperationState.IN_FLIGHT, OperationState.PENDING): "the call was not sent",
    (OperationState.IN_FLIGHT, OperationState.REFUSED): "the provider turned the call down",
    (OperationState.IN_FLIGHT, OperationState.UNKNOWN): "the answer, or the worker, was lost",
    (OperationState.UNKNOWN, OperationState.IN_FLIGHT): "its contract allows a repeat",
    (OperationState.UNKNOWN, OperationState.DONE): "a late answer, a lookup or a person says so",
    (OperationState.UNKNOWN, OperationState.PENDING): "it is shown to have had no effect",
    (OperationState.UNKNOWN, OperationState.REFUSED): "a late answer says that it was turned down",
    (OperationState.UNKNOWN, OperationState.ABANDONED): "it is given up",
    (OperationState.REFUSED, OperationState.PENDING): "its run is resumed",
    (OperationState.REFUSED, OperationState.IN_FLIGHT): "a restore may have lost an attempt",
    (OperationState.REFUSED, OperationState.DONE): "the provider shows an effect after all",
    (OperationState.REFUSED, OperationState.ABANDONED): "a person frees its business key",
    (OperationState.ABANDONED, OperationState.DONE): "the provider shows an effect after all",
}


class Outcome(StrEnum):
    """What is known of one attempt."""

    IN_FLIGHT = "in_flight"
    SUCCESS = "success"
    NOT_SENT = "not_sent"
    REFUSED = "refused"
    KEY_CONFLICT = "key_conflict"
    UNKNOWN = "unknown"


# The outcomes after which an effect may or may not exist.
IN_DOUBT = (Outcome.UNKNOWN, Outcome.KEY_CONFLICT)
# The outcomes that prove that the attempt had no effect.
WITHOUT_EFFECT = (Outcome.NOT_SENT, Outcome.REFUSED)


class Presumed(StrEnum):
    """Why an attempt is on record that no worker of ours is known to have made."""

    RETRY = "retry"
    RESTORE = "restore"
    REMAKE = "remake"  # A restored run started its run, perhaps for the second time.
    RECHECK = "recheck"  # Its lookup once answered `Absent()`, and no longer does.


AFTER_A_RESTORE = (Presumed.RESTORE, Presumed.REMAKE)


class ApprovalState(StrEnum):
    """The values of `Approval.state`.

    - `pending`: It waits for a decision.
    - `held`: A revision may replace it, so nobody can decide it for now.
    - `approved`: It has enough votes. The send must still pass the gate, so it may not have left.
    - `rejected`: A reviewer turned it down.
    - `expired`: Nobody decided in time.
    - `void`: Its content changed, or is no longer wanted.
    """

    PENDING = "pending"
    HELD = "held"
    APPROVED = "approved"
    REJECTED = "rejected"
    EXPIRED = "expired"
    VOID = "void"


UNDECIDED = (ApprovalState.PENDING, ApprovalState.HELD)

APPROVAL_MOVES: dict[tuple[str, str], str] = {
    (ApprovalState.PENDING, ApprovalState.APPROVED): "enough reviewers approve it",
    (ApprovalState.PENDING, ApprovalState.REJECTED): "a reviewer rejects it",
    (ApprovalState.PENDING, ApprovalState.EXPIRED): "nobody decides in time",
    (ApprovalState.PENDING, ApprovalState.VOID): "its content changes, or is no longer wanted",
    (ApprovalState.APPROVED, ApprovalState.VOID): "the same, before it has left",
    (ApprovalState.PENDING, ApprovalState.HELD): "its run, or one above it, is revised",
    (ApprovalState.HELD, ApprovalState.PENDING): "the revision asks for the same content",
    (ApprovalState.HELD, ApprovalState.VOID): "the revision asks for other content, or for none",
    (ApprovalState.HELD, ApprovalState.EXPIRED): "its time is up before a parent's revision is",
}


class Action(StrEnum):
    """What a person decided about an approval, or about an unknown outcome."""

    APPROVE = "approve"
    EDIT = "edit"
    REJECT = "reject"
    HAPPENED = "happened"
    RESEND = "resend"
    ABANDON = "abandon"
    COMPENSATE = "compensate"


class FeedKind(StrEnum):
    """What a run's feed stores. An answer is named by the position of its model call."""

    EVENT = "event"  # From `emit`.
    TEXT = "text"  # A piece to add to an answer that is still being written.
    ANSWER = "answer"  # The whole answer, now stored. Its pieces are deleted as it is added.
    RETRACT = "retract"  # Its attempt failed, or a revision replaced it. Its text is deleted too.
