"""A worker is killed once the provider has applied its send, and the task has a contract."""

from datetime import timedelta

import pytest
from django.db import transaction
from django.db.models import F

from durable_agent import start
from durable_agent.models import Attempt, Decision, Run
from durable_agent.reports import verification
from tests.workers.harness.provider import Provider
from tests.workers.harness.stacks import MARIADB, RABBITMQ, SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import reaches
from tests.workers.payment_tasks import RETENTION, pay_under_key, pay_with_lookup
from tests.workers.tasks import polish

pytestmark = pytest.mark.slow


def results(run):
    return [attempt.result for attempt in run.operations.get().attempts.all()]


def assert_recovered(run, provider):
    assert reaches(run, "completed").result == "payment-1!"
    assert provider.counts() == {"pay": 1, "polish": 1}
    operation = run.operations.get()
    assert (operation.verdict, operation.effects) == ("healthy", ["payment-1"])
    assert not Decision.objects.exists()
    assert verification.problems(run) == []


@runs_on(USUAL, RABBITMQ, MARIADB, SERVERLESS)
def test_under_a_provider_key_it_is_repeated_with_that_key(site, provider):
    run = start(pay_under_key.s("A", 100) | polish.s())

    site.kill_during("pay")

    assert_recovered(run, provider)
    assert results(run) == ["unknown", "success"]
    assert [call.key for call in provider.repeats] == [str(run.operations.get().pk)]


@runs_on(USUAL, MARIADB, SERVERLESS)
def test_with_a_lookup_it_is_found_and_not_repeated(site, provider):
    run = start(pay_with_lookup.s("A", 100) | polish.s())

    site.kill_during("pay")

    assert_recovered(run, provider)
    assert results(run) == ["unknown"]


def let_pass(time, database):
    """By moving the stored times back."""
    fields = ["started_at", "deadline", "settles_at", "key_expires_at", "lost_at", "reported_at"]
    with transaction.atomic(database):
        Attempt.objects.update(**{field: F(field) - time for field in fields})
        Run.objects.update(due_at=F("due_at") - time)


@runs_on(USUAL)
@pytest.mark.parametrize(
    ("time", "state", "later"),
    [
        (RETENTION - timedelta(hours=1), ("completed",), ["success"]),
        (RETENTION, ("blocked", "unknown_outcome"), []),
    ],
    ids=["within it", "after it"],
)
def test_after_a_refused_connection_it_is_repeated_only_within_the_keys_retention(
    site, database, time, state, later
):
    with Provider() as site.provider:
        paying = site.provider.hold("pay")
        worker, run = site.worker(), start(pay_under_key.s("A", 100))
        paying.reached()
        worker.kill()
        paying.release()
    site.worker()
    reaches(run, "waiting", "retry")
    assert results(run) == ["unknown", "not_sent"]

    with Provider(site.provider.server_port) as provider:
        provider.calls = site.provider.calls
        let_pass(time, database)
        reaches(run, *state)

    assert results(run) == ["unknown", "not_sent", *later]
    assert (provider.counts(), len(provider.repeats)) == ({"pay": 1}, len(later))
