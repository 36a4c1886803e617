"""Stages 2 to 5: score, review, approval and the gate. Any doubt or error holds the call."""

from collections.abc import Iterator
from contextlib import contextmanager

from durable_agent import codec, conf
from durable_agent.codec import Tree
from durable_agent.engine import context, lookups, option_errors, review
from durable_agent.engine.call import Call, Suspend
from durable_agent.engine.patience import patiently
from durable_agent.engine.spec import StepSpec
from durable_agent.errors import Stale
from durable_agent.evidence.hashes import approval_digest
from durable_agent.models import Approval
from durable_agent.rules import gate
from durable_agent.rules.gate import Clearance
from durable_agent.rules.states import ApprovalState, Hold, Kind, OperationState
from durable_agent.store import approvals, channels
from durable_agent.store.operations import Snapshot
from durable_agent.text import short_name

_CONTENT_CHANGED = "The content changed after it was reviewed."
_POLICY_CHANGED = "Its review now asks for more than these approvals."


def clear(call: Call, seen: Snapshot) -> Clearance | None:
    """Leave to call, or None if the operation has moved and needs another look. Or suspends."""
    if call.spec.kind == Kind.PAID:
        return Clearance()
    with context.inside(call.current(seen.operation.attempt_count + 1)):
        return _check_at_the_gate(call, seen) if pass_review(call, seen) else None


def passed(spec: StepSpec, *, is_approved: bool) -> dict[str, Tree]:
    """What a receipt says of an open gate, before `verify` has its say."""
    return {
        "flag": "open",
        "review": "approved" if is_approved else "waived",
        "precondition": "held" if spec.precondition else "none",
        "verify": "none",
    }


def pass_review(call: Call, seen: Snapshot) -> bool:
    """True if it is approved or needs no review, and False if it has moved. Or suspends."""
    approval = seen.approval
    if approval and approval.state == ApprovalState.PENDING:
        _wait_for_decision(call, seen, approval)
        return False
    is_approved = approval is not None and approval.state == ApprovalState.APPROVED
    return is_approved or not _open_review(call, seen)


@contextmanager
def holding_on_error(call: Call, option: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        option_errors.report(call.lease.run_id, f"{option}= of {call.step.task}", error)
        finding = f"{type(error).__name__}: {error}"
        raise Suspend(gate.error_hold(call.step.name, option, finding)) from None


def _stop_for(hold: Hold | None) -> None:
    if hold:
        raise Suspend(hold)


def _stop_if_in_doubt(call: Call, seen: Snapshot) -> None:
    """What changed since an unknown attempt may have been changed by it, so a person must look."""
    if seen.operation.state == OperationState.UNKNOWN:
        raise Suspend(lookups.hold(call, seen))


def _wait_for_decision(call: Call, seen: Snapshot, approval: Approval) -> None:
    left = (approval.expires_at - seen.now).total_seconds() if approval.expires_at else None
    if not call.has_asked and not _is_still_wanted(call, seen):  # As after an event.
        return
    if left is None or left > 0:
        raise Suspend(gate.approval_hold(approval.title, left))
    patiently(lambda: approvals.expire(call.lease, approval))


def _open_review(call: Call, seen: Snapshot, because: str = _CONTENT_CHANGED) -> bool:
    """False if the send needs no review. One that had a review always gets another."""
    payload = seen.payload.arguments
    with holding_on_error(call, "review"):
        policy = review.policy(call.spec, payload)
    if policy is None and seen.approval is None and not review.is_doubtful(call.spec, payload):
        return False
    _stop_if_in_doubt(call, seen)
    if _is_still_wanted(call, seen):
        with holding_on_error(call, "preview"):
            request = review.request(call.spec, payload, policy)
        patiently(
            lambda: approvals.ask(call.lease, seen.operation, request, seen.approval, because)
        )
        call.has_asked = True
    return True


def _check_at_the_gate(call: Call, seen: Snapshot) -> Clearance | None:
    spec, payload, approval = call.spec, seen.payload.arguments, seen.approval
    if not _is_still_wanted(call, seen):  # First, so that a held send goes stale when it does.
        return None
    _stop_for(gate.flag_hold(conf.why_sending_is_closed()))
    paused = patiently(lambda: channels.paused(for_repeat=seen.was_in_doubt))
    _stop_for(gate.pause_hold(seen.operation.channel, paused))
    if approval:
        with holding_on_error(call, "preview"):
            preview = review.preview(spec, payload)
        if approval.digest != approval_digest(seen.payload.salt, call.step.task, payload, preview):
            _open_review(call, seen)
            return None
        if not _is_approval_enough(call, seen, approval):
            _open_review(call, seen, _POLICY_CHANGED)
            return None
    findings = passed(spec, is_approved=approval is not None)
    if spec.verify:
        with holding_on_error(call, "verify"):
            if (verified := spec.ask(spec.verify, payload)) is False:
                raise Suspend(gate.error_hold(call.step.name, "verify", "It returned False."))
            findings["verify"] = {
                "returned": codec.bare(codec.encode(verified, "What verify returned"))
            }
        _stop_for(gate.flag_hold(conf.why_sending_is_closed()))
    return Clearance(approval.pk if approval else None, findings)


def _is_approval_enough(call: Call, seen: Snapshot, approval: Approval) -> bool:
    """Ask a `review=` function again, since what it reads may have changed during the review.

    Without this, a send would leave on one approval when a running total now calls for two.
    """
    if not callable(call.spec.review):
        return True
    voters = patiently(lambda: approvals.approvers(approval))
    with holding_on_error(call, "review"):
        policy = review.policy(call.spec, seen.payload.arguments)
        return policy is None or review.is_met(policy, approval, voters)


def _is_still_wanted(call: Call, seen: Snapshot) -> bool:
    spec = call.spec
    with holding_on_error(call, "precondition"):
        if spec.precondition is None or spec.ask(spec.precondition, seen.payload.arguments):
            return True
    _stop_if_in_doubt(call, seen)
    stale = Stale(f"The precondition of {short_name(call.step.name)} no longer holds.")
    patiently(lambda: approvals.withdraw(call.lease, seen.operation, stale))
    return False
