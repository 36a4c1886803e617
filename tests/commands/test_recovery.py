"""Disputes, outages, contracts and shared operations, as the commands show them."""

from uuid import uuid4

import pytest

import durable_agent
from durable_agent import Absent, Backoff, Found, ProviderKey, Review, SendTask, StepTask
from durable_agent.models import Run
from durable_agent.sweeper import workers
from tests.conftest import on_sqlite
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, started

pytestmark = pytest.mark.usefixtures("database")

KEY = ProviderKey("account-1", retention=1000)


def pay(amount: int = 1) -> str:
    return f"charge-{provider.call('pay')}"


def undo(charge: str):
    provider.call("undo", charge)


@pytest.fixture
def send(task):
    return lambda **options: task(SendTask, pay, **{"review": None, "ref": str, **options})


@pytest.fixture
def shown(manage):
    return lambda run: manage("show", run.id, "--json").json["operations"][0]


def test_a_duplicate_of_an_ended_run_is_found_compensated_and_resolved(
    manage, send, task, reviewer, shown
):
    run = started(send(compensate=task(SendTask, undo)).s())
    operation = durable_agent.observe(run.operations.get().id, Found("charge-9"))
    signed = ("--user", "reviewer", "--note", "Twice.")

    status = manage("status")
    assert (status.code, status.err) == (1, "A person is needed for 1 dispute.")
    assert "charge-1 Reported by its worker. charge-9 Reported by the provider." in status.words
    assert f"compensate {operation.id} --effect REF" in status.out

    compensate = ("compensate", operation.id, *signed, "--effect")
    assert "on record are: charge-1, charge-9" in manage(*compensate, "charge-2").err
    undoing = manage(*compensate, "charge-9", "--json").json
    assert undoing["new"]
    assert "Started nothing" in manage(*compensate, "charge-9").out
    drain()
    approved(Run.objects.get(pk=undoing["id"]), reviewer)
    assert provider.received["undo"] == ["charge-9"]
    assert shown(run)["effects"][1]["compensation"] == {"run": undoing["id"], "state": "completed"}

    manage("resolve", operation.id, "--attempt", 1, *signed, "--happened", "charge-1")
    assert manage("status").code == 0


@on_sqlite
def test_status_tells_an_outage_from_a_persons_pause(manage, send):
    provider.after("pay", *[TimeoutError()] * 5)
    for _ in range(5):
        started(send(channel="cards").s())
    durable_agent.pause("mail")
    assert "cards, by an outage. No worker is alive" in manage("status").words
    workers.report(uuid4(), "w@host", ["celery"], is_sweeping=True)

    status = manage("status", "--json").json
    assert (status["paused"], status["outages"]) == (["cards", "mail"], ["cards"])
    words = manage("status").words
    assert "cards, by an outage. It probes its provider" in words
    assert "mail, by a person." in words


@on_sqlite
@pytest.mark.parametrize("key", [KEY, lambda: KEY])
def test_a_provider_key_may_repeat_until_it_expires(send, shown, key):
    provider.after("pay", TimeoutError())
    run = started(send(provider_key=key, retries=Backoff(first=100)).s())
    durable_agent.pause()

    covered = shown(run)
    assert covered["key"]["scope"] == covered["attempts"][0]["key_scope"] == "account-1"
    assert covered["key"]["expires_at"] == covered["attempts"][0]["key_expires_at"] is not None
    assert covered["who_may"]["repeat"].startswith("A worker, under the provider key, until 2")

    advance(1001)
    assert "It expired at" in shown(run)["key"]["detail"]
    assert shown(run)["who_may"]["repeat"] == "Only a person with resolve_operation."


@on_sqlite
def test_a_lookup_is_named_while_it_is_asked_and_once_it_has_answered(send, shown):
    provider.before("pay", TimeoutError())
    run = started(send(lookup=Absent).s())
    who_may = shown(run)["who_may"]
    assert "A worker, if its lookup proves an absence after" in who_may["repeat"]
    assert who_may["reconcile"].startswith("Its lookup")

    advance(200)
    assert shown(run)["attempts"][0]["notes"][0].startswith("Its lookup found no effect at")


def test_a_shared_operation_shows_under_both_runs_and_their_channel(manage, send, shown, task):
    paying = send(key=lambda: "order:1", channel="cards", review=Review())
    first, second = started(paying.s()), started(paying.s())
    started(task(StepTask, undo).s("other"))

    assert (shown(second)["run"], shown(first)["shared_with"]) == (str(first.id), [str(second.id)])
    assert f"of the run {first.id}" in manage("show", second.id).words
    listed = manage("list", "--channel", "cards", "--json").json["runs"]
    assert [one["id"] for one in listed] == [str(second.id), str(first.id)]
