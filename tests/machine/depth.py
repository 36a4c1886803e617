"""Names for the states that are hard to reach, so that a test can insist on reaching them."""

from itertools import pairwise


def states_of(world):
    for run in world.runs:
        yield f"run: {run.reason or run.state}"
        if run.state == "completed" and world.refunds_for(run)[0].request.run_id != run.pk:
            yield "a run took the other's result"
    if world.shares_a_key and len(world.sends) == 2:
        yield "the key changed hands"
    for refund in world.bank.refunds:
        if refund.request.amount != world.amounts[refund.request.run_id]:
            yield "an edited amount was sent"
    if any(world.pricing.count(run.pk) > 1 for run in world.runs):
        yield "a paid call was bought again"
    for operation in world.sends:
        yield from _states_of_operation(world, operation)


def _states_of_operation(world, operation):
    attempts = list(operation.attempts.all())
    for seen in operation.observations.all():
        yield f"{seen.kind} seen by {seen.source}"
    if any(one.lost_at and one.reported for one in attempts):
        yield "a worker reported late"
    if any(one.result == "unknown" for one, _ in pairwise(attempts)):
        yield "an unknown was repeated"
    if world.keeps_the_key(operation):
        yield "a key was kept with nobody to use it"
    if operation.state == "unknown":
        if world.people.stopped.get(operation.run_id) == "cancelled":
            yield "an unknown outlived its run"
        if attempts[-1].result in ("not_sent", "refused"):
            yield "a refusal followed an unknown"
        expiry = attempts[0].key_expires_at
        if expiry and expiry < world.clock.moment:
            yield "an unknown outlived its key"
