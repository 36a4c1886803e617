"""Decisions, cancels and pauses against each other and against the send, with each side winning."""

from contextlib import suppress
from functools import partial

import pytest

import durable_agent
from durable_agent import Conflict, SendTask
from durable_agent.models import Attempt, Run
from durable_agent.reports import verification
from durable_agent.store import claims
from tests.site.tasks import main_job
from tests.support.provider import provider
from tests.support.races import claim_elsewhere, race
from tests.support.world import advance, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")

DECIDED = "INSERT durable_agent_decision"
CANCELLED = "UPDATE durable_agent_run finished_at"
PAUSED = "UPDATE durable_agent_channel"
ATTEMPTED = "INSERT durable_agent_attempt"


@pytest.fixture
def run():
    return started(main_job())


@pytest.fixture
def approve(run, reviewer):
    approval = pending(run)
    return partial(durable_agent.approve, approval, user=reviewer, digest=approval.digest)


@pytest.fixture
def reject(run, staff):
    user = staff("critic", "decide_approval")
    return partial(durable_agent.reject, pending(run), user=user, note="No.")


def outcome(run):
    advance(60)
    run = fresh(run)
    assert verification.problems(run) == []
    return run.state, provider.count("deliver")


def test_two_approvals_at_once_send_once(run, approve, staff):
    other = partial(approve, user=staff("other", "decide_approval"))
    first, second = race(approve, other, after=DECIDED)
    assert first.result() == second.result()
    assert first.result().decisions.count() == 1
    assert outcome(run) == ("completed", 1)


def test_approve_beats_reject(run, approve, reject):
    _, lost = race(approve, reject, after=DECIDED)
    assert isinstance(lost.exception(), Conflict)
    assert outcome(run) == ("completed", 1)


def test_reject_beats_approve(run, approve, reject):
    _, lost = race(reject, approve, after=DECIDED)
    assert isinstance(lost.exception(), Conflict)
    assert outcome(run) == ("rejected", 0)


def test_an_edit_beats_an_approval_of_the_old_content(run, approve, staff):
    edit = partial(approve, user=staff("editor", "decide_approval"), edits={"body": "New."})
    _, lost = race(edit, approve, after=DECIDED)
    assert isinstance(lost.exception(), Conflict)
    assert outcome(run) == ("completed", 1)
    assert provider.received["deliver"][0].body == "New."


def test_a_cancel_just_after_the_approval_still_stops_the_send(run, approve):
    race(approve, partial(durable_agent.cancel, run), after=DECIDED)
    assert outcome(run) == ("cancelled", 0)


def test_cancel_beats_approve(run, approve):
    _, lost = race(partial(durable_agent.cancel, run), approve, after=CANCELLED)
    assert isinstance(lost.exception(), Conflict)
    assert outcome(run) == ("cancelled", 0)


@pytest.mark.parametrize("pause_wins", [True, False])
def test_approve_and_pause_both_stand_and_nothing_is_sent(run, approve, pause_wins):
    pause = partial(durable_agent.pause, "mail")
    sides, after = ((pause, approve), PAUSED) if pause_wins else ((approve, pause), DECIDED)
    for side in race(*sides, after=after, loser_waits=False):
        side.result()
    assert outcome(run) == ("waiting", 0)


def test_a_pause_that_is_being_committed_beats_the_send(run, approve):
    approve()
    race(partial(durable_agent.pause, "mail"), drain, after=PAUSED)
    assert (outcome(run), fresh(run).reason) == (("waiting", 0), "paused")


@pytest.mark.parametrize("rival", ["pause", "cancel"])
def test_a_pause_or_cancel_waits_for_a_send_that_is_being_committed(run, approve, rival):
    approve()

    def stop():
        with suppress(Conflict):  # The run may have completed by then.
            durable_agent.pause() if rival == "pause" else durable_agent.cancel(run)
        return Attempt.objects.filter(operation__kind="send").count()

    _, lost = race(drain, stop, after=ATTEMPTED)
    assert lost.result() == 1  # The attempt was committed before, never after.
    assert outcome(run)[1] == 1
    assert run.operations.get(kind="send").state == "done"


@pytest.mark.parametrize("rival", ["pause", "cancel", "lease"])
def test_what_changes_after_the_gate_stops_the_attempt(task, rival):
    def interfere():
        if not provider.count("verify") and provider.call("verify"):
            {
                "pause": durable_agent.pause,
                "cancel": lambda: durable_agent.cancel(Run.objects.get()),
                "lease": lambda: advance(31),
            }[rival]()

    def send():
        provider.call("send")

    started(task(SendTask, send, review=None, verify=interfere).s())
    assert provider.count("send") == (rival == "lease")  # By the worker that took over.


def test_one_of_two_workers_claims_a_run():
    durable_agent.start(main_job())
    first, second = race(
        claims.claim,
        claim_elsewhere,
        after="UPDATE durable_agent_run SET lease_token",
        loser_waits=False,
    )
    assert (bool(first.result()), second.result()) == (True, None)


def test_two_starts_with_one_key_make_one_run():
    start = partial(durable_agent.start, main_job(), key="ticket:1")
    first, second = race(start, start, after="INSERT durable_agent_run")
    assert first.result() == second.result() == Run.objects.get()
