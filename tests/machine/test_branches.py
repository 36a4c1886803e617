"""The promises hold for steps that run at once, and the machine can tell if they do not."""

import pytest

from durable_agent.runs import branches
from tests.conftest import on_postgresql
from tests.machine.branches import Branches, Mishap, ending_calls_in_order

pytestmark = [pytest.mark.slow, on_postgresql]


@pytest.fixture(autouse=True)
def calls_end_in_order(monkeypatch):
    wrapper = ending_calls_in_order(branches.Branches._wait_or_end)
    monkeypatch.setattr(branches.Branches, "_wait_or_end", wrapper)


def overtaken_with_one_unapproved(machine):
    machine.time_passes(100, Mishap())
    machine.approve(2, False, Mishap(fates=("reply lost",) * 3, is_overtaken=True))


def all_approved(machine):
    machine.time_passes(100, Mishap(order=(30, 10, 20)))
    machine.approve(3, False, Mishap(fates=("reply lost", "answered", "answered"), dies_at=4))


def test_the_promises_hold(explore):
    reached = explore("branches", [overtaken_with_one_unapproved, all_approved], rules=Branches)
    assert set(reached) >= {
        "calls overlapped",
        "died with several calls in flight",
        "overtaken with calls in flight",
        "branches waited for different things",
        "the provider de-duplicated a repeat",
        "resolved: happened",
    }


def test_a_replay_that_ignores_the_order_in_which_steps_ended_is_found(explore, monkeypatch):
    monkeypatch.setattr(branches, "ended_as", lambda step: step.position)
    with pytest.raises(AssertionError, match="another course"):
        explore("branches", [all_approved], rounds=50, rules=Branches)
