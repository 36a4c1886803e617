"""A revision sends nothing stale, and leaves no approval held that nothing would release."""

import pytest

from tests.conftest import on_postgresql
from tests.machine.revisions import FAILS, NO_LETTER, OTHER, WAITS, Revisions

pytestmark = [pytest.mark.slow, on_postgresql]

TOP, MIDDLE, LOWEST = 0, 2, -1


def redo(machine, which, says):
    machine.revise(which, says, keeps=False, works=True)


def held(machine):
    redo(machine, TOP, WAITS)


def erased_after_a_failed_redo(machine):
    redo(machine, TOP, FAILS)
    machine.time_passes(100)
    machine.act("erase", TOP, works=True)


def failed_below_and_never_reached(machine):
    redo(machine, LOWEST, FAILS)
    redo(machine, TOP, NO_LETTER)


def failed_below_and_cancelled(machine):
    redo(machine, LOWEST, FAILS)
    redo(machine, TOP, WAITS)
    machine.act("cancel", TOP, works=True)


def failed_between_and_replaced(machine):
    """The lowest run still waits, and no cancellation gets to it through its failed parent."""
    redo(machine, MIDDLE, FAILS)
    redo(machine, TOP, OTHER)


@pytest.mark.parametrize(
    ("contract", "opening"),
    [
        ("child", failed_below_and_cancelled),
        ("child", failed_below_and_never_reached),
        ("grandchild", failed_between_and_replaced),
        ("started", failed_below_and_never_reached),
        ("started", erased_after_a_failed_redo),
    ],
)
def test_a_hold_that_nothing_could_release_is_void(explore, contract, opening):
    assert "held, then void" in explore(contract, [opening], examples=1, rules=Revisions)


@pytest.mark.parametrize("contract", ["own", "child", "grandchild", "started"])
def test_the_promises_hold(explore, contract):
    assert "held, then pending" in explore(contract, [held], rules=Revisions)
