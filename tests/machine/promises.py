"""What must hold, judged by the provider's records. Each takes a world that has just looked."""

from durable_agent.reports import verification
from durable_agent.store import pauses


def at_most_one_effect(world):
    for run in world.runs:
        assert len(world.refunds_for(run)) <= 1, f"A second effect: {world.bank.refunds}"


def nothing_leaves_without_permission(world):
    for request in [*world.bank.requests, *world.pricing.purchases]:
        assert not request.objections, f"A forbidden call: {', '.join(request.objections)}"


def the_ledger_agrees_with_the_provider(world):
    for operation in world.sends:
        made = world.bank.refunds_of(operation)
        coming = [one for one in world.bank.on_the_wire if one.operation_id == operation.id]
        allowed = {"uncertain", "healthy"} if made else {"uncertain", "no_effect"}
        assert operation.verdict in allowed - ({"no_effect"} if coming else set()), (
            f"A false verdict: {operation.verdict}, with {made} made and {coming} on the way"
        )
        named = {ref for ref in operation.effects if not ref.startswith("unnamed:")}
        assert named <= {refund.id for refund in made}, f"A false effect: {named}"


def a_completed_run_has_the_effect_it_asked_for(world):
    for run in world.runs:
        if run.state == "completed":
            [refund] = world.refunds_for(run)
            before_any_edit = world.amounts[refund.request.run_id]
            assert run.result == refund.id
            assert world.is_reviewed or world.pricing.count(run.pk), "A skipped paid call"
            assert world.amounts[run.pk] in (before_any_edit, refund.request.amount)


def every_wait_has_its_cause(world):
    """Once the workers are idle. A wait whose cause has gone is a lost wake-up."""
    for run in world.runs:
        if run.reason:
            assert run.detail
            assert _has_its_cause(world, run), f"A needless wait: {run.reason}"


def receipts_verify(world):
    assert [problem for run in world.runs for problem in verification.problems(run)] == []


def _has_its_cause(world, run):
    own = [one.state for one in world.operations if one.run_id == run.pk]
    holder = next((one for one in world.operations if one.held_key and one.run_id != run.pk), None)
    match run.reason:
        case "approval":
            return any(one.run_id == run.pk and one.state == "pending" for one in world.approvals)
        case "paused":
            return bool(pauses.paused())
        case "unknown_outcome":
            return own == ["unknown"] or (own == ["done", "unknown"] and not world.is_reviewed)
        case "budget":
            paid = next(one for one in world.operations if one.run_id == run.pk)
            used = sum(attempt.result != "not_sent" for attempt in paid.attempts.all())
            return used >= world.people.paid_calls[run.pk]
        case "same_key":
            return holder and holder.state != "done" and not world.keeps_the_key(holder)
        case "key_conflict":
            return holder and (len(set(world.amounts.values())) > 1 or world.keeps_the_key(holder))
        case "retry" | "sending_closed":
            return run.due_at is not None
    return run.reason == "crash_loop" and run.crashes >= 3
