"""First moves, so that examples set out from states that chance alone would seldom reach."""

from tests.machine.chance import BACKOFF, DEADLINE, LEASE_ENDS, SETTLED
from tests.machine.workers import CHAIN_POINTS, Mishap


def unreviewed(machine):
    """No move: one run waits for approval, and the other for the key."""


def edited(machine):
    machine.edit(60, then=(0, None))


def approved(machine):
    machine.approve(then=(0, None))


def frozen_at_the_gate(machine):
    machine.approve(then=(0, Mishap(point="at the gate", freezes=True)))


def died_between_transactions(machine):
    machine.approve(then=(0, Mishap(point=1)))


def refused(machine):
    machine.approve(then=(0, Mishap("refused")))


def lands_late(machine):
    machine.approve(then=(0, Mishap("lands late")))


def died_before_the_call(machine):
    machine.approve(then=(0, Mishap(point="before the call")))
    machine.time_passes(SETTLED, Mishap("request lost"))


def repeat_not_sent(machine):
    machine.approve(then=(0, Mishap(point="after the call")))
    machine.time_passes(LEASE_ENDS, Mishap("not sent", lookup_can_tell=False))


def frozen_with_the_reply(machine):
    machine.approve(then=(0, Mishap(point="after the call", freezes=True)))
    machine.time_passes(DEADLINE, Mishap("reply lost", lookup_can_tell=False))


def two_frozen_workers(machine):
    machine.approve(then=(0, Mishap("request lost", lookup_can_tell=False)))
    machine.time_passes(SETTLED, Mishap("refused", point="after the call", freezes=True))
    machine.time_passes(SETTLED, Mishap(point="after the lookup", freezes=True))


def reported_late(machine):
    frozen_with_the_reply(machine)
    machine.a_frozen_worker_wakes(0, then=(0, None))


def resolved_by_a_person(machine):
    machine.approve(then=(0, Mishap("reply lost")))
    machine.time_passes(SETTLED, Mishap())
    machine.resolve(give_up=False, then=(0, None))


def bought_again(machine):
    """The lost paid call has used up the budget, so its repeat waits for a person."""
    machine.time_passes(0, Mishap(point="after the paid call"))
    machine.time_passes(SETTLED, Mishap())
    machine.time_passes(BACKOFF, Mishap())
    machine.raise_a_budget(then=(0, Mishap("reply lost")))


def _stops_at(point, *, freezes):
    def opening(machine):
        machine.time_passes(0, Mishap(point=point, freezes=freezes))

    opening.__name__ = f"{'frozen' if freezes else 'dead'} at {point}"
    return opening


# For unreviewed chains, which nothing holds up: the first worker stops at each point in turn.
_ON_THE_FIRST_PASS = [point for point in CHAIN_POINTS if point != "after the lookup"]
DEATHS = [_stops_at(point, freezes=False) for point in _ON_THE_FIRST_PASS]
FREEZES = [_stops_at(point, freezes=True) for point in _ON_THE_FIRST_PASS]
