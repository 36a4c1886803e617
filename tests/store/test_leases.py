"""Every write proves its lease, and no wake-up falls between a look and a wait."""

import time
from types import SimpleNamespace

import pytest
from django.db import IntegrityError

import durable_agent
from durable_agent import SendTask, StepTask
from durable_agent.errors import LeaseLost
from durable_agent.models import Attempt, Operation, Run, Step
from durable_agent.store import claims, clock, heartbeat, leases
from durable_agent.sweeper import sweeps
from tests.site.models import Note
from tests.site.tasks import gather, main_job
from tests.support.provider import provider
from tests.support.races import at_commit_of, before_commit_of, work
from tests.support.world import advance, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


def replace_worker():
    """The run's lease runs out, and another worker claims it."""
    Run.objects.update(lease_until=Run.objects.get().created_at.replace(year=2000))
    sweeps.sweep()
    return claims.claim()


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_worker_that_thaws_between_steps_does_not_run_one_that_is_stored(is_replaced):
    run = durable_agent.start(gather.s("first") | gather.si("second"))
    frozen = claims.claim()

    def freeze_after(commit):
        answer = commit()
        if is_replaced:
            work(replace_worker())
        frozen.renewed_at -= 31  # Only now: this process is not frozen, and would renew the lease.
        return answer

    with at_commit_of(Step, freeze_after):
        work(frozen)

    assert (fresh(run).state, provider.received["gather"]) == ("completed", ["first", "second"])


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_worker_that_thaws_in_its_claim_does_not_run_a_stored_step(monkeypatch, is_replaced):
    run = durable_agent.start(gather.s("first"))
    real, make_lease = clock.monotonic, claims._lease

    def freeze_first(*args, **kwargs):
        monkeypatch.setattr(clock, "monotonic", lambda: real() + 31)
        return make_lease(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(claims, "_lease", freeze_first)
        frozen = claims.claim()
    if is_replaced:
        work(replace_worker())
    work(frozen)

    assert (fresh(run).state, provider.received["gather"]) == ("completed", ["first"])


@pytest.mark.parametrize("write", ["checkpoint", "failure", "intent", "review", "wait"])
def test_a_worker_that_was_replaced_writes_nothing(task, add, pay, write):
    first = {
        "checkpoint": add.s(0),
        "failure": add.s(0),
        "intent": pay.s(0),
        "review": task(SendTask, pay.run, name="test.reviewed").s(0),
        "wait": pay.s(0),
    }[write]
    if write == "failure":
        provider.before("add", KeyError("A bug."))
    if write == "wait":
        durable_agent.pause()
    durable_agent.start(first | add.s())
    old = claims.claim()
    assert replace_worker().token != old.token
    before = list(Run.objects.values())

    work(old)

    assert heartbeat.renew([old]) == set()
    assert list(Run.objects.values()) == before
    assert (Step.objects.count(), Operation.objects.count(), provider.count("pay")) == (0, 0, 0)


def test_a_worker_that_has_seen_its_successors_lease_does_not_write_under_it(add):
    run = durable_agent.start(add.s(0))
    old = claims.claim()
    replace_worker()

    for _ in range(2):
        with pytest.raises(LeaseLost):
            old.commit(lambda loaded: loaded.change(loaded.row, crashes=99))

    assert fresh(run).crashes == 1


def test_an_atomic_step_that_lost_its_lease_is_rolled_back(task):
    def write():
        Note.objects.create(text="hello")
        Run.objects.update(state="queued", lease_token=None)

    run = durable_agent.start(task(StepTask, write, atomic=True).s())
    drain()
    assert (Note.objects.count(), run.steps.count()) == (0, 0)


def test_a_claim_takes_the_oldest_run_of_its_own_lane():
    elsewhere = durable_agent.start(gather.s("a").set(queue="gpu"))
    second, first = durable_agent.start(gather.s("b")), durable_agent.start(gather.s("c"))
    Run.objects.filter(pk=first.pk).update(created_at=first.created_at.replace(year=2000))
    assert claims.claim(run_id=elsewhere.pk, lane=first.lane) is None
    assert [claims.claim(lane=first.lane).run_id for _ in range(2)] == [first.pk, second.pk]
    assert claims.claim(lane=first.lane) is None


def test_an_approval_just_before_the_run_waits_is_not_missed(reviewer):
    run = started(main_job())
    approval = pending(run)
    durable_agent.resume(run)

    def approve():
        durable_agent.approve(approval, user=reviewer, digest=approval.digest)

    with before_commit_of(Run, approve):
        drain()

    assert (fresh(run).state, provider.count("deliver")) == ("completed", 1)


def test_an_unpause_just_before_the_run_waits_is_not_missed(pay):
    durable_agent.pause()
    with before_commit_of(Run, durable_agent.unpause):
        run = started(pay.s(0))
    advance(0)

    assert (fresh(run).state, provider.count("pay")) == ("completed", 1)


@pytest.mark.parametrize(
    "nonsense", [{"state": "running"}, {"state": "completed"}, {"state": "blocked"}]
)
def test_the_database_refuses_a_state_without_what_goes_with_it(nonsense):
    durable_agent.start(gather.s("a"))
    with pytest.raises(IntegrityError):
        Run.objects.update(**nonsense)


def test_a_checkpoint_renews_the_lease(task, monkeypatch):
    """Each step takes 20 s, by the stored times and by the worker's own count."""
    passed = SimpleNamespace(monotonic=lambda: time.monotonic() + 20 * provider.count("slow"))
    monkeypatch.setattr(leases, "time", passed)

    def slow(*_):
        provider.call("slow")
        advance(20)

    step = task(StepTask, slow)
    run = started(step.s() | step.s() | step.s())
    assert (run.state, run.restarts, provider.count("slow")) == ("completed", 0, 3)


@pytest.mark.parametrize("error", [-10, 10])
def test_no_time_is_signed_that_the_database_does_not_confirm(pay, monkeypatch, error):
    """The worker's monotonic clock jumps after the claim, and again during the call."""
    real, jumps = clock.monotonic, []
    monkeypatch.setattr(clock, "monotonic", lambda: real() + sum(jumps))
    run = durable_agent.start(pay.s(0))
    lease = claims.claim()
    jumps.append(error)
    provider.before("pay", lambda: jumps.append(error))

    work(lease)

    attempt, run = Attempt.objects.get(), fresh(run)
    signed = run.receipts.order_by("sequence").values_list("created_at", flat=True)
    times = [run.created_at, attempt.started_at, *signed, run.finished_at]
    times.append(durable_agent.start(pay.s(0)).created_at)
    assert times == sorted(times)
    assert (run.state, provider.count("pay")) == ("completed", 1)


def test_time_stands_still_within_a_decision_whoever_looks_at_the_run(database):
    durable_agent.start(gather.s("Hello"))
    lease = claims.claim()

    def decide(run):
        before = run.now
        assert lease.run
        return run.now - before

    assert not lease.commit(decide)
