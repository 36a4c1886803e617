"""The gate: all that must hold for a paid call or a send to leave.

`CHECKS`, at the end of this file, is the one list of them. A check returns None to let a call pass.
To hold it, it returns a cause from `rules.causes`, with the seconds after which to look again:

    def office_is_open(send: AtGate) -> Objection | None:
        if send.spec.kind == Kind.SEND and (wait := seconds_until_open(send.run.now)):
            return causes.OFFICE_CLOSED(step=send.step_name).for_seconds(wait)
        return None

Paid calls meet every check too. The list is gone through twice, the second time as part of the
attempt's commit, so a check is quick and changes nothing. It asks the user's functions only through
`AtGate`, which keeps their answers, and holds the call if one of them raises.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeAlias

from django.utils.functional import cached_property

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.errors import Stale
from durable_agent.evidence import keys
from durable_agent.evidence.hashes import approval_digest
from durable_agent.models import Approval, BudgetUsage, Run
from durable_agent.rules import budgets, causes, recovery, withdrawals
from durable_agent.rules.causes import Stop
from durable_agent.rules.gate import flag_hold, pause_hold
from durable_agent.rules.policies import ProviderKey, Review, seconds
from durable_agent.rules.states import UNDECIDED, ApprovalState, Kind, OperationState
from durable_agent.sends import ledger, lookups, outages, review
from durable_agent.sends.review import ReviewRequest, Score
from durable_agent.steps import option_errors
from durable_agent.steps.call import Call
from durable_agent.store.loaded import LoadedRun


class NeedsReview(NamedTuple):
    request: ReviewRequest
    because: str  # Why the approval before it, if there is one, is void.


class ReviewExpired:
    pass


class NoLongerWanted(NamedTuple):
    error: Stale


Objection: TypeAlias = Stop | NeedsReview | ReviewExpired | NoLongerWanted


class AtGate:
    """A paid call or a send at the gate. Each of the user's functions is asked at most once."""

    def __init__(self, call: Call, key: ProviderKey | None = None) -> None:
        self.call, self.spec, self.step_name, self.key = call, call.spec, call.step.name, key
        self.run, self.operation = call.lease.run, call.operation
        self._first_snapshot = self._snapshot()

    def is_unchanged_in(self, run: LoadedRun) -> bool:
        """Switch to this copy of the run. False if the cached answers may not apply to it."""
        self.run, self.operation = run, run.operation(self.operation.id)
        return self._snapshot() == self._first_snapshot

    def _snapshot(self) -> object:
        """Return the stored state on which the cached answers of the user's functions depend."""
        row, approval = self.operation.row, self.operation.approval
        return (
            *(row.revision, row.state, row.attempt_count, row.held_key, row.payload_hash),
            approval and (approval.pk, approval.state),
            self.run.row.restored_at,
        )

    @property
    def is_in_an_outage(self) -> bool:
        return self.run.pauses().channels.get(self.operation.row.channel, False)

    @property
    def stake(self) -> recovery.Stake:
        spec = self.spec
        facts = self.operation.facts(self.key, spec.seconds_to_land)
        return recovery.stake_of(facts, spec.retries, spec.repeat_unknown)

    @cached_property
    def payload(self) -> dict[str, Tree]:
        return self.operation.payload.arguments

    @cached_property
    def why_unwanted(self) -> Stale | None:
        """The error to end the send with, if its precondition is false or raises `Stale`."""
        if self.spec.precondition is None:
            return None
        with self._asking("precondition"):
            try:
                is_wanted = self.spec.ask(self.spec.precondition, self.payload)
            except Stale as stale:
                return stale
            return None if is_wanted else Stale(withdrawals.NOT_NEEDED)

    @cached_property
    def policy(self) -> Review | None:
        with self._asking("review", only_if=callable(self.spec.review)):
            return review.policy(self.spec, self.payload if self.spec.review else {})

    @cached_property
    def score(self) -> Score:
        with self._asking("score", only_if=bool(self.spec.score)):
            return review.score(self.spec, self.payload if self.spec.score else {})

    @cached_property
    def preview(self) -> Tree:
        with self._asking("preview", only_if=bool(self.spec.preview)):
            return review.preview(self.spec, self.payload)

    @cached_property
    def is_policy_met(self) -> bool:
        approval, approvers = self.operation.approval, self.operation.approvers
        if self.policy is None or approval is None:
            return True
        run = self.call.lease.read(lambda: Run.objects.get(pk=self.run.id))
        with self._asking("review"):
            return review.is_met(self.policy, approval, run, approvers)

    @cached_property
    def verified(self) -> Tree:
        """What `verify=` returned."""
        assert self.spec.verify is not None
        with self._asking("verify"):
            returned = self.spec.ask(self.spec.verify, self.payload)
            return codec.bare(codec.encode(returned, "What verify returned"))

    def clearance(self) -> dict[str, Tree]:
        """What the attempt's row and its receipts say of the gate, once every check has passed."""
        approval, findings = self.operation.approval, {}
        if self.spec.kind == Kind.SEND:
            findings = {
                "flag": "open",
                "review": "approved" if approval else "waived",
                "precondition": "held" if self.spec.precondition else "none",
                "verify": {"returned": self.verified} if self.spec.verify else "none",
            }
        approvers = [one.for_receipt() for one in self.operation.approvers]
        return {"approvers": approvers, "digest": approval and approval.digest, "gate": findings}

    def unless_in_doubt(self, objection: Callable[[], Objection]) -> Objection:
        """The objection or, if the outcome is unknown, the stop that asks a person to resolve it.

        The unknown attempt may itself be why a precondition fails or a preview has changed.
        """
        if self.operation.row.state == OperationState.UNKNOWN:
            return lookups.unknown_stop(self.call, self.operation)
        return objection()

    def needs_review(self, because: str) -> Objection:
        def objection() -> Objection:
            policy = self.policy or Review()
            if review.lacks_its_starter(policy, self.run.row):
                option_errors.report_finding(self.run.id, _NO_STARTER)
                return causes.NO_STARTER(step=self.step_name)
            request = ReviewRequest(self.payload, self.preview, self.score, policy, self.spec.title)
            return NeedsReview(request, because)

        return self.unless_in_doubt(objection)

    def _asking(self, option: str, *, only_if: bool = True) -> AbstractContextManager[None]:
        return self.call.asking(option, self.operation.row.attempt_count + 1, only_if=only_if)


def check(send: AtGate) -> Objection | None:
    """The first objection, or None if the call may be made."""
    for one in CHECKS:
        if objection := one(send):
            return objection
    return None


def signing_key_is_trusted(send: AtGate) -> Stop | None:
    """Hold the calls of a run under an untrusted key, as in a copy of production on a laptop."""
    key_id = send.run.row.signing_key_id
    return None if key_id in keys.trusted() else causes.UNTRUSTED_KEY(key_id=key_id)


def still_wanted(send: AtGate) -> Objection | None:
    stale = send.why_unwanted
    return None if stale is None else send.unless_in_doubt(partial(NoLongerWanted, stale))


def reviewed(send: AtGate) -> Objection | None:
    """Ask for an approval, or wait for it. A low or failed score needs one even with no review."""
    approval = send.operation.approval
    if approval is None and send.policy is None and not send.score.is_doubtful(Review()):
        return None
    if approval is None or approval.state not in (*UNDECIDED, ApprovalState.APPROVED):
        return send.needs_review(withdrawals.CONTENT_CHANGED)
    if approval.state == ApprovalState.APPROVED:
        return None
    return _wait_for(approval, send.run) or ReviewExpired()


def open_review(call: Call) -> Stop | None:
    """The wait for an undecided approval, if any. It calls none of the user's code."""
    approval = call.operation.approval
    return _wait_for(approval, call.lease.run) if approval and approval.state in UNDECIDED else None


def _wait_for(approval: Approval, run: LoadedRun) -> Stop | None:
    """Return the stop that waits for this undecided approval, or None if it is overdue."""
    if approval.is_overdue(now := run.now):
        return None
    left = (approval.expires_at - now).total_seconds() if approval.expires_at else None
    return causes.APPROVAL(title=approval.title).for_seconds(left)


def sending_is_enabled(send: AtGate) -> Objection | None:
    return flag_hold() if send.spec.kind == Kind.SEND else None


def channel_is_open(send: AtGate) -> Objection | None:
    switch, paused = send.run.pauses()
    stop = pause_hold(send.operation.row.channel, paused)
    return stop and stop.until_unpaused(switch.revision)


def provider_is_there(send: AtGate) -> Objection | None:
    """Hold a call during its provider's outage, so that it uses up none of its retries."""
    if not send.is_in_an_outage:
        return None
    operation, deadline = send.operation, send.spec.retries.deadline
    terms = {"is_in_a_hurry": deadline is not None, "lock": send.run.is_locked}
    stop = send.run.read(partial(outages.hold, operation.row.channel, send.stake, **terms))
    if stop and deadline is not None and operation.tries:
        return stop.for_seconds(max(seconds(deadline) - operation.elapsed, 0))
    return stop


def run_is_in_time(send: AtGate) -> Objection | None:
    """Hold a call past its run's deadline, in case the sweeper has yet to cancel that run."""
    for deadline in filter(None, [send.run.row.deadline_at, send.run.ancestry.deadline_at]):
        if not send.run.commits_before(deadline):
            return causes.PAST_DEADLINE()
    return None


def parents_still_ask_for_it(send: AtGate) -> Objection | None:
    """Hold the call if a run above this one is cancelled, or revised and may not want it."""
    above = send.run.ancestry
    return causes.PARENT_REVISED() if above.is_disowned or above.is_in_question else None


def nothing_is_disputed(send: AtGate) -> Objection | None:
    """Hold every call while any operation of the run is disputed, even a replaced step's."""
    for operation in (*send.run.open_operations(), *send.run.shared_operations()):
        if operation.row.dispute:
            return ledger.dispute_stop(operation.row.step_name, operation.row)
    return None


def approval_covers_the_content(send: AtGate) -> Objection | None:
    if (approval := send.operation.approval) is None:
        return None
    salt, task = send.operation.payload.salt, send.call.step.task
    is_covered = approval.digest == approval_digest(salt, task, send.payload, send.preview)
    return None if is_covered else send.needs_review(withdrawals.CONTENT_CHANGED)


def approvals_are_enough(send: AtGate) -> Objection | None:
    """Ask a `review=` function again, since what it reads may have changed during the review.

    Without this, a send would leave on one approval when a running total now calls for two.
    """
    if not (send.operation.approval and callable(send.spec.review)) or send.is_policy_met:
        return None
    return send.needs_review(withdrawals.REVIEW_CHANGED)


def identity_is_verified(send: AtGate) -> Objection | None:
    if send.spec.verify and send.verified is False:
        return causes.OPTION_FAILED(
            step=send.step_name, option="verify", finding="It returned False."
        )
    return None


def within_budget(send: AtGate) -> Objection | None:
    def why_not(usage: BudgetUsage) -> Stop | None:
        stop = budgets.why_over_budget(send.step_name, usage.limits, usage.totals)
        if (
            stop is None
            and are_others_in_flight
            and budgets.lacks_a_cost(usage.limits, usage.totals)
        ):
            return causes.FIRST_COST(step=send.step_name)
        return stop and stop.until_changed(usage)

    if send.spec.kind != Kind.PAID:
        return None
    are_others_in_flight = any(one.row.kind == Kind.PAID for one in ledger.in_flight(send.run))
    return send.run.use_budget(why_not)


_NO_STARTER = 'a review has who="starter", but the run was started without by=user'

#: In this order. A paid call has none of a send's options, so it passes their checks.
CHECKS: list[Callable[[AtGate], Objection | None]] = [
    signing_key_is_trusted,
    still_wanted,  # Early, so that a failed precondition cancels even a send that is waiting.
    reviewed,
    sending_is_enabled,
    channel_is_open,
    provider_is_there,
    run_is_in_time,
    parents_still_ask_for_it,
    nothing_is_disputed,
    approval_covers_the_content,
    approvals_are_enough,
    identity_is_verified,
    within_budget,
]
