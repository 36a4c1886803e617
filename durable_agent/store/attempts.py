"""Stages 6 and 7: the intent is committed before a call, and what came of it after."""

from dataclasses import replace
from uuid import UUID, uuid4

from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import Attempt, Observation, Operation, Run, Step
from durable_agent.rules import gate, holds, recovery
from durable_agent.rules.gate import Clearance
from durable_agent.rules.states import (
    AFTER_A_RESTORE,
    RECHECK_SECONDS,
    ApprovalState,
    Hold,
    Kind,
    OperationState,
    Outcome,
    Presumed,
    Reason,
    StepState,
)
from durable_agent.store import (
    attempt_rows,
    channels,
    children,
    db,
    leases,
    observations,
    operations,
    receipts,
    runs,
    spending,
)
from durable_agent.store.attempt_rows import Report, Terms
from durable_agent.store.children import Standing
from durable_agent.store.leases import Lease
from durable_agent.store.operations import Snapshot

_PRESUMED_BECAUSE = {
    Presumed.RETRY: "it arrived as a Celery retry",
    Presumed.RESTORE: "the database was restored from a backup",
    Presumed.REMAKE: "its run was started by one that was restored from a backup",
    Presumed.RECHECK: "its lookup no longer confirms that it had no effect",
}


def begin(
    lease: Lease, step: Step, seen: Snapshot, clearance: Clearance, terms: Terms
) -> Attempt | Hold:
    """Commit an attempt if everything that the decision to call rested on still holds.

    Safe to repeat after a commit whose answer was lost: the attempt that it made is returned.
    """
    lease.last_receipt = None
    with db.transaction(outermost=True):
        paused = channels.hold_still(for_repeat=seen.was_in_doubt)
        run = leases.lock(lease)
        operation = operations.fetch(seen.operation.id)
        if operation.state == OperationState.IN_FLIGHT:
            ours = operation.attempts.filter(
                number=seen.operation.attempt_count + 1, lease_token=lease.token
            )
            return ours.first() or holds.look_again()
        standing = children.standing(run)
        if standing == Standing.OVERDUE or (run.deadline_at and run.deadline_at <= run.now):
            return Hold(Reason.TIMER, "The run is past its deadline.", RECHECK_SECONDS)
        if standing != Standing.WANTED:
            return holds.parent_revised()
        if hold := gate.pause_hold(operation.channel, paused):
            return hold
        # The replay may never come to that step, as when a revision has replaced it.
        if disputed := Operation.objects.filter(dispute__gt="", steps__run=run).first():
            hold = holds.disputed(disputed.step_name, disputed.dispute)
            return replace(hold, awaits=(disputed.id, disputed.revision))
        approval = operation.approvals.order_by("id").last()
        if (
            not _is_as_seen(run, operation, seen)
            or (approval and approval.pk) != clearance.approval_id
            or (approval and approval.state != ApprovalState.APPROVED)
            or (terms.relies_on_key and not _key_covers(run, operation, terms))
        ):
            return holds.look_again()
        if operation.kind == Kind.PAID and (hold := spending.open_call(run, step.name)):
            return hold
        cleared = attempt_rows.clearance_json(approval, clearance)
        attempt = _insert(run, operation, lease.token, terms, clearance_json=cleared)
        step.state, step.attempts = StepState.RUNNING, attempt.number
        leases.checkpoint(lease, step)
    return attempt


def _is_as_seen(run: Run, operation: Operation, seen: Snapshot) -> bool:
    return (
        operation.state in (OperationState.PENDING, OperationState.UNKNOWN)
        and operation.attempt_count == seen.operation.attempt_count
        and (operation.held_key or "") == operation.key_hash
        and operation.revision == seen.operation.revision
        and operation.payload_hash == seen.operation.payload_hash
        and (run.restored_at, run.signing_key_id) == (seen.run.restored_at, seen.run.signing_key_id)
    )


def _key_covers(run: Run, operation: Operation, terms: Terms) -> bool:
    earlier, needs = list(operation.attempts.all()), terms.timeout + terms.settle
    return recovery.key_covers(terms.key, earlier, operation.cleared_count, run.now, needs)


def presume(lease: Lease, seen: Snapshot, why: Presumed, settle: float) -> None:
    """Record that this call may have been made where we did not see it. Safe to repeat."""
    with db.transaction():
        run = leases.lock(lease)
        operation = operations.fetch(seen.operation.id)
        if operation.revision == seen.operation.revision:
            put_in_doubt(run, operation, why, settle)


def put_in_doubt(run: Run, operation: Operation, why: Presumed, settle: float) -> None:
    if why == Presumed.RESTORE and operations.inherits_doubt(run):
        why = Presumed.REMAKE
    _insert(run, operation, uuid4(), Terms(0, settle), presumed=why, clearance_json="{}")
    lose(run, _PRESUMED_BECAUSE[why])


def attest(
    lease: Lease, attempt: Attempt, report: Report, step: Step
) -> tuple[Run, Operation, bool]:
    """Commit the evidence, its receipt and, if the lease is still ours, the checkpoint.

    Evidence needs no lease: a worker that was given up for dead still knows what it saw. Returns
    whether the lease is ours. Safe to repeat.
    """
    lease.last_receipt = None
    with db.transaction():
        run = runs.lock(lease.run_id)
        operation = operations.fetch(attempt.operation_id)
        before = operations.standing(operation)
        error_type = report.failure.name if report.failure else ""
        unreported = Attempt.objects.filter(pk=attempt.pk, reported="")
        if unreported.update(reported=report.outcome, reported_at=run.now, error_type=error_type):
            _record(run, operation, attempt, report)
            if run.restored_at and report.effect and _has_caught_up(run, operation, step):
                runs.change(run, restored_at=None)
            if operation.kind == Kind.PAID:
                spending.close_call(run, report.outcome, report.cost)
            if report.cost:
                spending.charge(run, step.position, attempt.number, report.cost)
        ours = run.lease_token == lease.token
        if ours:
            leases.checkpoint(lease, step)
        elif operations.standing(operation) != before:
            runs.signal(run)
    return run, operation, ours


def _has_caught_up(run: Run, operation: Operation, step: Step) -> bool:
    """Whether this step's effect takes a restored run further than it can have got before.

    A chain stops at a call that had no effect, so once that call is made, the rest is new. Until
    then the doubt stays, because the call may have failed before and started an errback. A workflow
    can catch the failure and go on, so none of its steps proves anything about the next.
    """
    shown_absent = operation.attempts.filter(
        presumed__in=AFTER_A_RESTORE, number__lte=operation.cleared_count
    )
    is_link_of_chain = any(link.task == step.task for link in run.plan.links[step.link :][:1])
    return is_link_of_chain and shown_absent.exists()


def lose(run: Run, why: str) -> Operation | None:
    """The locked run's attempt in flight, if it has one, becomes unknown."""
    attempt = Attempt.objects.filter(operation__run=run, reported="", lost_at=None).first()
    if attempt is None:
        return None
    Attempt.objects.filter(pk=attempt.pk).update(lost_at=run.now)
    operation = operations.fetch(attempt.operation_id)
    operations.settle(run, operation)
    run.steps.filter(operation=operation, state=StepState.RUNNING).update(state=StepState.PENDING)
    facts = attempt_rows.facts(attempt, result=Outcome.UNKNOWN, because=why)
    receipts.append(run, ReceiptKind.OUTCOME, operation, **facts)
    return operation


def _insert(run: Run, operation: Operation, token: UUID, terms: Terms, **fields: str) -> Attempt:
    earlier = list(operation.attempts.all()) if operation.attempt_count else []
    attempt = attempt_rows.build(operation, run.now, token, terms, earlier, **fields)
    attempt.save(force_insert=True, using=db.connection().alias)
    operations.change(operation, **attempt_rows.in_flight(attempt, terms))
    receipts.append(run, ReceiptKind.INTENT, operation, **attempt_rows.intent_facts(attempt))
    return attempt


def _record(run: Run, operation: Operation, attempt: Attempt, report: Report) -> None:
    if report.effect:
        observations.add_effect(run, operation, report.effect, Observation.WORKER, attempt.number)
    if report.failure and operation.state != OperationState.ABANDONED:
        operations.change(operation.payload, error_json=report.failure.dumps())
    is_wrong = report.is_wrong and not operation.accepted_effects
    operations.settle(
        run, operation, dispute=Reason.WRONG_OUTCOME if is_wrong else operation.dispute
    )
    receipts.append(
        run, ReceiptKind.OUTCOME, operation, **attempt_rows.outcome_facts(attempt, report)
    )
