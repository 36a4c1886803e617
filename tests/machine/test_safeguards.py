"""The machine can fail: with any one safeguard taken out, it finds the harm."""

from datetime import UTC, datetime

import pytest

from durable_agent.rules import recovery
from durable_agent.rules.states import Outcome
from durable_agent.sends import approvals, gate, persisting, send
from tests.conftest import on_sqlite
from tests.machine import openings, promises

pytestmark = [pytest.mark.slow, on_sqlite]

LONG_AGO = datetime.min.replace(tzinfo=UTC)


@pytest.fixture
def finds(explore, monkeypatch):
    """Only the provider's records may tell, so the checks that would notice sooner are off."""
    for check in ("the_ledger_agrees_with_the_provider", "every_wait_has_its_cause"):
        monkeypatch.setattr(promises, check, lambda world: None)

    def finds(harm, *, under, after):
        with pytest.raises(AssertionError, match=harm):
            explore(under, [after], rounds=50)

    return finds


def take_out(monkeypatch, check):
    monkeypatch.setattr(gate, "CHECKS", [one for one in gate.CHECKS if one is not check])


def test_an_unknown_taken_for_not_sent(finds, monkeypatch):
    monkeypatch.setattr(send, "outcome_of", lambda *_: Outcome.NOT_SENT)
    finds("A second effect", under="nothing", after=openings.lands_late)


def test_a_key_trusted_after_its_retention(finds, monkeypatch):
    monkeypatch.setattr(recovery, "key_covers", lambda key, *history: key is not None)
    finds("A second effect", under="provider_key", after=openings.repeat_not_sent)


def test_an_absence_believed_before_settle(finds, monkeypatch):
    monkeypatch.setattr(recovery, "absence_counts_from", lambda attempts: LONG_AGO)
    finds("A second effect", under="lookup", after=openings.lands_late)


def test_a_business_key_that_is_not_shared(finds, monkeypatch):
    monkeypatch.setattr(persisting, "_key_hash", lambda call, payload: "")
    finds("A second effect", under="provider_key and lookup", after=openings.approved)


def test_a_digest_that_is_not_checked(finds, monkeypatch):
    monkeypatch.setattr(approvals, "_check_digest", lambda approval, digest: None)
    finds("A forbidden call: unapproved", under="nothing", after=openings.edited)


def test_a_gate_that_asks_for_no_approval(finds, monkeypatch):
    take_out(monkeypatch, gate.reviewed)
    finds("A forbidden call: unapproved", under="nothing", after=openings.unreviewed)


def test_a_flag_that_is_not_read(finds, monkeypatch):
    take_out(monkeypatch, gate.sending_is_enabled)
    finds("A forbidden call: flag closed", under="provider_key", after=openings.approved)


def test_a_pause_that_is_not_read(finds, monkeypatch):
    take_out(monkeypatch, gate.channel_is_open)
    finds("A forbidden call: paused", under="provider_key", after=openings.frozen_at_the_gate)
