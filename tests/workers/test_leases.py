"""A lease stays with a worker that lives, and leaves one that is frozen, hung or timed out."""

from datetime import timedelta

import pytest

from durable_agent import db, start
from durable_agent.models import Attempt, Run
from durable_agent.reports import verification
from tests.workers.harness.site import LEASE_SECONDS
from tests.workers.harness.stacks import MARIADB, SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import add_one, gather, polish, send, send_briefly, take_ticket

pytestmark = pytest.mark.slow


def freeze(worker, run):
    """While we hold the run's lock, the worker cannot be frozen with SQLite's one lock in hand."""
    with db.transaction():
        Run.objects.locked().get(pk=run.pk)
        worker.freeze()


@runs_on(USUAL, SERVERLESS)
def test_a_second_worker_leaves_a_long_healthy_step_alone(site, provider):
    gathering = provider.hold("gather")
    site.worker("--prefetch-multiplier=1", name="first")
    run = start(gather.s("Hello") | polish.s())
    gathering.reached()
    claimed = reaches(run, "running")

    site.worker(name="second")
    assert reaches(start(add_one.s(1)), "completed").result == 2
    later = claimed.lease_until + timedelta(seconds=LEASE_SECONDS)
    clock = Run.objects.annotate(now=db.Now())
    outlasted = eventually(clock.filter(pk=run.pk, now__gt=later).first, "two leases to pass")
    gathering.release()

    assert (outlasted.lease_token, outlasted.crashes) == (claimed.lease_token, 0)
    assert reaches(run, "completed").result == "Hello!"
    assert provider.counts() == {"gather": 1, "add_one": 1, "polish": 1}


@runs_on(USUAL, MARIADB, SERVERLESS)
def test_a_worker_frozen_in_a_send_adds_only_its_evidence_which_settles_it(site, provider):
    sending = provider.hold("send")
    frozen = site.worker(name="frozen")
    run = start(send.s("Hello") | polish.s())
    sending.reached()

    freeze(frozen, run)
    site.worker(name="other")
    reaches(run, "blocked", "unknown_outcome")
    assert run.operations.get().verdict == "uncertain"
    sending.release()
    frozen.thaw()

    assert reaches(run, "completed").result == "message-1!"
    assert provider.counts() == {"send": 1, "polish": 1}
    operation = run.operations.get()
    assert (operation.state, operation.verdict) == ("done", "healthy")
    assert operation.effects == ["message-1"]
    assert "is no longer this worker's" in frozen.log
    assert verification.problems(run) == []


@runs_on(USUAL, SERVERLESS)
def test_a_thawed_worker_cannot_store_a_step_of_a_run_that_was_taken_over(site, provider):
    stale, fresh = provider.hold("ticket"), provider.hold("ticket")
    frozen = site.worker(name="frozen")
    run = start(take_ticket.s() | add_one.s())
    stale.reached()
    freeze(frozen, run)
    site.worker(name="heir")
    fresh.reached()

    stale.release()
    frozen.thaw()
    frozen.logs("is no longer this worker's")

    assert not run.steps.exists()
    fresh.release()
    assert reaches(run, "completed").result == 3
    assert [(call.worker, call.value) for call in provider.calls["add_one"]] == [("heir", 2)]


@runs_on(USUAL)
def test_a_hung_send_is_unknown_at_its_timeout_until_its_late_result_comes(site, provider):
    sending = provider.hold("send")
    site.worker()
    run = start(send_briefly.s("Hello") | polish.s())

    reaches(run, "blocked", "unknown_outcome")
    attempt = Attempt.objects.get()
    assert (attempt.result, attempt.lost_at >= attempt.deadline) == ("unknown", True)
    assert Run.objects.get().crashes == 0  # Its lease did not run out.
    sending.release()

    assert reaches(run, "completed").result == "message-1!"
    assert run.operations.get().verdict == "healthy"
    assert provider.counts() == {"send": 1, "polish": 1}


@runs_on(USUAL)
def test_the_hard_time_limit_repeats_a_step_and_makes_a_send_unknown(site, provider):
    provider.hold("gather")
    provider.hold("send")
    worker = site.worker("--time-limit=3", "--concurrency=2")
    stepping, sending = start(gather.s("Hello")), start(send.s("Hello"))

    reaches(sending, "blocked", "unknown_outcome")

    assert sending.operations.get().state == "unknown"
    assert reaches(stepping, "completed").result == "Hello"
    assert provider.counts() == {"gather": 2, "send": 1}
    assert worker.log.count("Hard time limit") == 2
