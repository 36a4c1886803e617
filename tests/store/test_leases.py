"""Every write proves its lease, and no wake-up falls between a look and a wait."""

import itertools
import time
from types import SimpleNamespace

import pytest
from django.db import IntegrityError, OperationalError
from durable_agent.store.operations import Intent

import durable_agent
from durable_agent import SendTask, StepTask
from durable_agent.errors import LeaseLost
from durable_agent.models import Run, Step
from durable_agent.reports import verification
from durable_agent.rules.causes import Stop
from durable_agent.rules.failures import Failure
from durable_agent.rules.states import Reason
from durable_agent.store import (
    approvals,
    attempts,
    claims,
    endings,
    leases,
    operations,
    shortcuts,
)
from durable_agent.sweeper import sweeps
from tests.site.models import Note
from tests.site.tasks import gather, main_job
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")

WRITES = {
    "checkpoint": lambda lease, step: leases.checkpoint(lease, step),
    "persist": lambda lease, step: operations.persist(
        lease, step, Intent({}, (), "mail", "", "{}")
    ),
    "release": lambda lease, step: leases.release(lease, None),
    "complete": lambda lease, step: endings.complete(lease, "1", report=True, has_operations=False),
    "close": lambda lease, step: endings.complete(lease, "1", report=True, has_operations=True),
    "fail": lambda lease, step: endings.fail(lease, Failure.of(KeyError()), "", report=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_worker_that_was_replaced_writes_nothing(write):
    run = durable_agent.start(gather.s("a"))
    old = claims.claim()
    Run.objects.update(lease_until=run.created_at.replace(year=2000))
    sweeps.sweep()
    assert claims.claim().token != old.token
    before = list(Run.objects.values())
    step = Step(run=run, position=0, name="gather", state="completed", result_json="1")
    with pytest.raises(LeaseLost):
        write(old, step)
    leases.renew(old)
    assert (list(Run.objects.values()), Step.objects.count()) == (before, 0)


def test_an_atomic_step_that_lost_its_lease_is_rolled_back(task):
    def write():
        Note.objects.create(text="hello")
        Run.objects.update(state="queued", lease_token=None)

    run = durable_agent.start(task(StepTask, write, atomic=True).s())
    drain()
    assert (Note.objects.count(), run.steps.count()) == (0, 0)


def test_a_claim_takes_the_oldest_run_of_its_own_lane():
    elsewhere = durable_agent.start(gather.s("a").set(queue="gpu"))
    first, second = durable_agent.start(gather.s("b")), durable_agent.start(gather.s("c"))
    Run.objects.filter(pk=first.pk).update(created_at=first.created_at.replace(year=2000))
    assert claims.claim(run_id=elsewhere.pk, lane=first.lane) is None
    assert [claims.claim(lane=first.lane).run_id for _ in range(2)] == [first.pk, second.pk]
    assert claims.claim(lane=first.lane) is None


def test_a_decision_made_while_the_run_is_held_keeps_it_from_waiting(reviewer):
    run = started(main_job())
    approval = pending(run)
    durable_agent.resume(run)
    lease = claims.claim()
    durable_agent.approve(approval, user=reviewer, digest=approval.digest)
    assert leases.release(lease, Stop(Reason.APPROVAL, "Seen as pending.")).state == "queued"


def test_a_pause_lifted_while_the_run_is_held_keeps_it_from_waiting():
    durable_agent.pause()
    durable_agent.start(main_job())
    lease = claims.claim()
    durable_agent.unpause()
    assert leases.release(lease, Stop(Reason.PAUSED, "Seen as paused.")).state == "queued"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (leases, "checkpoint"),
        (operations, "persist"),
        (approvals, "ask"),
        (attempts, "begin"),
        (attempts, "attest"),
    ],
)
@pytest.mark.parametrize("committed", [True, False])
def test_a_write_whose_answer_is_lost_is_repeated_safely(
    monkeypatch, reviewer, module, name, committed
):
    real, calls = getattr(module, name), []

    def every_other_answer_is_lost(*args):
        if leases.db.connection().in_atomic_block:
            return real(*args)
        calls.append(name)
        if len(calls) % 2 == 0:
            return real(*args)
        if committed:
            real(*args)
        raise OperationalError("the connection is lost")

    monkeypatch.setattr(shortcuts, "are_open", lambda: False)  # They have a test of their own.
    monkeypatch.setattr(module, name, every_other_answer_is_lost)
    run = approved(started(main_job()), reviewer)
    assert (run.state, run.approvals.count(), run.receipts.count()) == ("completed", 1, 6)
    assert [provider.count(step) for step in ("gather", "draft", "deliver")] == [1, 1, 1]
    assert calls
    assert verification.problems(run) == []


@pytest.mark.parametrize("change", ["approval", "attempts", "state"])
def test_an_attempt_commits_only_on_what_the_gate_saw(task, reviewer, change):
    def send():
        provider.call("send")

    def interfere():
        if provider.call("verify") > 1:
            raise OSError("Hold it from here on.")
        if change == "approval":
            run.approvals.update(state="void")
        else:
            run.operations.update(
                **{"attempts": {"attempt_count": 1}}.get(change, {"state": "done"})
            )

    run = started(task(SendTask, send, verify=interfere).s())
    approved(run, reviewer)
    assert provider.count("send") == 0


@pytest.mark.parametrize(
    "nonsense", [{"state": "running"}, {"state": "completed"}, {"state": "blocked"}]
)
def test_the_database_refuses_a_state_without_what_goes_with_it(nonsense):
    durable_agent.start(gather.s("a"))
    with pytest.raises(IntegrityError):
        Run.objects.update(**nonsense)


def test_a_checkpoint_renews_the_lease(task, monkeypatch):
    def slow(*_):
        advance(20)
        monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: next(clock)))

    clock = itertools.count(time.monotonic() + 20, 20)

    step = task(StepTask, slow)
    assert fresh(started(step.s() | step.s() | step.s())).steps.filter(attempts=1).count() == 3
