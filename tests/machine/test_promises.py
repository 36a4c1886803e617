"""The promises hold under every contract, in examples that get far enough to test them."""

import pytest

from tests.conftest import on_postgresql
from tests.machine import openings

pytestmark = pytest.mark.slow

ALWAYS = {
    "died before the call",
    "died after the call",
    "died between transactions",
    "froze at the gate",
    "froze after the call",
    "froze between transactions",
    "a call landed late",
    "a stale digest was quoted",
    "a run took the other's result",
    "the key changed hands",
    "effect seen by outside",
    "run: key_conflict",
    "run: unknown_outcome",
    "run: cancelled",
    "run: failed",
}
BY_KEY = {
    "the provider de-duplicated a repeat",
    "a refusal followed an unknown",
    "an unknown outlived its key",
    "a worker reported late",
}
BY_LOOKUP = {"effect seen by lookup", "absence seen by lookup", "an unknown was repeated"}
DEEP_STATES = {
    "nothing": {"resolved: happened", "an unknown outlived its run"},
    "provider_key": BY_KEY,
    "lookup": BY_LOOKUP,
    "provider_key and lookup": BY_KEY | BY_LOOKUP,
}

# To save time, each contract takes a share of the openings.
OPENINGS = {
    "nothing": [
        openings.died_between_transactions,
        openings.edited,
        openings.frozen_at_the_gate,
        openings.lands_late,
        openings.died_before_the_call,
        openings.repeat_not_sent,
        openings.frozen_with_the_reply,
        openings.resolved_by_a_person,
    ],
    "provider_key": [
        openings.unreviewed,
        openings.approved,
        openings.frozen_at_the_gate,
        openings.refused,
        openings.repeat_not_sent,
        openings.two_frozen_workers,
        openings.reported_late,
    ],
    "lookup": [
        openings.lands_late,
        openings.unreviewed,
        openings.edited,
        openings.approved,
        openings.frozen_at_the_gate,
        openings.died_before_the_call,
        openings.repeat_not_sent,
    ],
    "provider_key and lookup": [
        openings.edited,
        openings.frozen_at_the_gate,
        openings.refused,
        openings.died_before_the_call,
        openings.repeat_not_sent,
        openings.frozen_with_the_reply,
        openings.reported_late,
    ],
}

IN_A_CHAIN = {
    "died between transactions",
    "froze between transactions",
    "run: budget",
    "a budget was raised",
    "a paid call was bought again",
    "run: unknown_outcome",
}
# Between them, the two contracts have a death and a freeze at every point.
CHAINS = {
    "unreviewed": (
        openings.DEATHS[::2] + openings.FREEZES[1::2],
        {
            "died before the paid call",
            "froze after the paid call",
            "died before the call",
            "froze after the call",
            "a run took the other's result",
        },
    ),
    "unreviewed, no business key": (
        openings.FREEZES[::2] + openings.DEATHS[1::2],
        {
            "froze before the paid call",
            "died after the paid call",
            "froze before the call",
            "died after the call",
        },
    ),
}


@on_postgresql
@pytest.mark.parametrize("contract", DEEP_STATES)
def test_the_promises_hold(explore, contract):
    reached = explore(contract, OPENINGS[contract])
    assert (ALWAYS | DEEP_STATES[contract]) - set(reached) == set()


@on_postgresql
@pytest.mark.parametrize("contract", CHAINS)
def test_they_hold_for_a_paid_call_and_an_unreviewed_send(explore, contract):
    chosen, states = CHAINS[contract]
    reached = explore(contract, [*chosen, openings.bought_again])
    assert (IN_A_CHAIN | states) - set(reached) == set()
