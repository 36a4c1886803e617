"""The table for an unknown outcome: lookups, provider keys and outside evidence."""

import time
from uuid import uuid4

import pytest
from django.core.exceptions import PermissionDenied

import durable_agent
from durable_agent import (
    Absent,
    Backoff,
    Conflict,
    Found,
    KeyConflict,
    NotSent,
    ProviderKey,
    SendTask,
    StepTask,
    current,
    db,
)
from durable_agent.models import Operation
from durable_agent.reports import verification
from durable_agent.store import clock as workers_clock
from durable_agent.testing import clock
from tests.conftest import on_postgresql
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

KEY = ProviderKey("account-1", retention=1000)


def pay() -> str:
    return f"charge-{provider.call('pay', current().idempotency_key)}"


def pay_once() -> str:
    """At a provider that de-duplicates."""
    provider.call("request", current().idempotency_key)
    return "charge-1"


def charges():
    key = current().idempotency_key
    found = [n for n, used in enumerate(provider.received["pay"], 1) if used == key]
    return [Found(f"charge-{n}", f"charge-{n}") for n in found] or Absent()


@pytest.fixture
def send(task):
    def define(body=pay, **options):
        return task(SendTask, body, **{"review": None, "ref": str, **options})

    return define


@pytest.fixture
def resolve(reviewer):
    def resolve(run, **how):
        operation = run.operations.get()
        attempt = operation.attempt_count
        durable_agent.resolve(operation, attempt=attempt, user=reviewer, note="Checked.", **how)
        drain()
        return fresh(run)

    return resolve


def settled(run, *waits):
    for seconds in waits:
        advance(seconds)
    run = fresh(run)
    assert verification.problems(run) == []
    return run


@pytest.mark.parametrize("mishap", [Crash(), TimeoutError()])
class TestWithNoPerson:
    def test_a_lookup_that_finds_the_effect_completes_the_run(self, send, mishap):
        provider.after("pay", mishap)
        run = settled(started(send(lookup=charges, provider_key=KEY).s()), 31)
        assert (run.result, provider.count("pay")) == ("charge-1", 1)
        assert run.operations.get().verdict == "healthy"

    @pytest.mark.parametrize("ref", [str, None])
    def test_a_provider_key_repeats_with_the_same_key(self, send, mishap, ref):
        provider.after("request", mishap)
        run = settled(started(send(pay_once, provider_key=KEY, ref=ref).s()), 31)
        operation = run.operations.get()
        assert (run.result, operation.verdict) == ("charge-1", "healthy")
        assert provider.received["request"] == [str(operation.id)] * 2

    def test_an_absence_counts_only_after_the_deadline_plus_settle(self, send, mishap):
        provider.before("pay", mishap)
        run = settled(started(send(lookup=charges, timeout=50, settle=50).s()), 31, 30, 30)
        assert (run.reason, provider.count("pay")) == ("unknown_outcome", 0)
        assert (settled(run, 10).result, provider.count("pay")) == ("charge-1", 1)


@pytest.mark.parametrize("answer", [None, [], OSError("down"), "charge-1", False])
def test_a_lookup_that_cannot_tell_is_asked_again_and_repeats_nothing(send, answer):
    def lookup():
        if provider.call("lookup") > 4:
            return charges()
        if isinstance(answer, Exception):
            raise answer
        return answer

    provider.after("pay", TimeoutError())
    run = settled(started(send(lookup=lookup).s()), 3600, 3600, 3600)
    assert (run.state, provider.count("lookup")) == ("blocked", 4)
    assert (settled(run, 3600).state, provider.count("pay")) == ("completed", 1)


def test_an_absence_is_judged_by_when_the_lookup_was_asked(send):
    def slow_lookup():
        if provider.call("lookup") == 1:
            provider.call("pay", current().idempotency_key)  # The call lands after the search,
            attempts = Operation.objects.get().attempts  # and the answer comes after `settle`.
            attempts.update(settles_at=db.Now())
            return Absent()
        return charges()

    provider.before("pay", TimeoutError())
    run = settled(started(send(lookup=slow_lookup).s()), 121)
    assert (run.state, provider.count("pay")) == ("completed", 1)


def test_repeats_after_an_absence_are_bounded(send):
    provider.before("pay", *[TimeoutError()] * 9)
    run = started(send(lookup=charges, retries=Backoff(attempts=2)).s())
    operation = settled(run, 121, 121, 121).operations.get()
    assert (fresh(run).state, operation.attempt_count, operation.verdict) == (
        "failed",
        2,
        "no_effect",
    )


def test_repeats_under_a_key_are_bounded(send):
    provider.after("request", *[TimeoutError()] * 9)
    run = started(send(pay_once, provider_key=KEY, retries=Backoff(3, first=0)).s())
    assert (settled(run, 60).reason, provider.count("request")) == ("unknown_outcome", 3)


def test_an_unknown_then_a_refused_connection_then_the_end_of_retention_blocks(send):
    provider.before("request", None, NotSent("connection refused"))
    provider.after("request", TimeoutError())
    run = settled(started(send(pay_once, provider_key=KEY).s()), 2, 1000, 3600)
    operation = run.operations.get()
    assert (run.state, operation.verdict, provider.count("request")) == ("blocked", "uncertain", 1)
    assert [attempt.result for attempt in operation.attempts.all()] == ["unknown", "not_sent"]


@pytest.mark.parametrize(("away", "requests"), [(870, 2), (881, 1)])
def test_the_key_must_cover_the_new_deadline_plus_settle(send, away, requests):
    provider.after("request", Crash())
    settled(started(send(pay_once, provider_key=KEY).s()), away)
    assert provider.count("request") == requests


def test_a_key_that_runs_out_inside_the_gate_does_not_cover_the_attempt(send, monkeypatch):
    def slow_verify():
        if provider.call("verify") == 2:
            clock.age(Operation.objects.get().attempts.all(), KEY.retention)
            monkeypatch.setattr(
                workers_clock, "monotonic", lambda: time.monotonic() + KEY.retention
            )

    provider.after("request", Crash())
    run = settled(started(send(pay_once, provider_key=KEY, verify=slow_verify).s()), 31)
    assert (run.reason, provider.count("request")) == ("unknown_outcome", 1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, KEY),
        (KEY, None),
        (KEY, ProviderKey("account-2", 1000)),
        (ProviderKey("account-1", 100), KEY),
        (KEY, ProviderKey("account-1", 100)),
    ],
)
def test_a_deploy_cannot_stretch_a_key_over_an_earlier_attempt(send, before, after):
    provider.after("request", Crash())
    run = started(send(pay_once, provider_key=before, lookup=lambda: None).s())
    send(pay_once, provider_key=after)
    assert (settled(run, 31).state, provider.count("request")) == ("blocked", 1)


def test_a_repeat_passes_the_gate(send, configure):
    provider.after("request", Crash())
    run = started(send(pay_once, provider_key=lambda: KEY).s())
    configure(SEND_ENABLED=False)
    assert (settled(run, 31).reason, provider.count("request")) == ("sending_closed", 1)
    configure(SEND_ENABLED=True)
    assert (settled(run, 1000).reason, provider.count("request")) == ("unknown_outcome", 1)


@pytest.mark.parametrize("option", ["precondition", "preview"])
def test_what_the_unknown_attempt_may_have_changed_leaves_it_to_a_person(send, reviewer, option):
    unpaid = {option: lambda: not provider.count("request"), "review": durable_agent.Review()}
    provider.after("request", Crash())
    run = settled(approved(started(send(pay_once, provider_key=KEY, **unpaid).s()), reviewer), 31)
    assert (run.reason, run.operations.get().state) == ("unknown_outcome", "unknown")


def test_a_providers_mismatch_blocks_as_a_key_conflict(send, resolve):
    provider.before("pay", KeyConflict("other parameters"))
    run = settled(started(send(provider_key=KEY, lookup=charges).s()), 500)
    assert (run.reason, run.operations.get().verdict) == ("key_conflict", "key_conflict")
    assert (resolve(run, abandon=True).state, provider.count("pay")) == ("failed", 0)


class TestDisputes:
    @pytest.fixture
    def twice(self, task, send):
        def undo(charge: str):
            provider.call("undo", charge)

        provider.after("pay", TimeoutError())
        two = [Found("charge-1"), Found("charge-2")]
        return started(send(lookup=lambda: two, compensate=task(SendTask, undo)).s())

    def test_a_duplicate_blocks_until_a_person_names_the_effect_that_stays(self, twice, resolve):
        assert (twice.reason, twice.operations.get().verdict) == ("duplicate", "duplicate")
        with pytest.raises(Conflict, match="disputed"):
            durable_agent.resume(twice)
        with pytest.raises(Conflict, match="charge-1, charge-2"):
            resolve(twice, happened="charge-3")
        with pytest.raises(Conflict, match="only be resolved as happened"):
            resolve(twice, resend=True)
        assert settled(resolve(twice, happened="charge-1")).state == "completed"

    def test_a_compensation_starts_once_and_passes_review(self, twice, reviewer, staff):
        operation, asked = twice.operations.get(), {"effect": "charge-2", "note": "Twice."}
        with pytest.raises(PermissionDenied):
            durable_agent.compensate(operation, user=staff("nobody"), **asked)
        with pytest.raises(Conflict, match="not an effect"):
            durable_agent.compensate(operation, user=reviewer, effect="charge-9", note="?")
        turned_down = durable_agent.compensate(operation, user=reviewer, **asked)
        drain()
        durable_agent.reject(pending(turned_down), user=reviewer, note="Wait.")
        drain()
        undoing = durable_agent.compensate(operation, user=reviewer, **asked)
        drain()
        assert provider.count("undo") == 0
        approved(undoing, reviewer)
        assert durable_agent.compensate(operation, user=reviewer, **asked) == undoing
        assert (provider.received["undo"], settled(twice).reason) == (["charge-2"], "duplicate")

    def test_a_duplicate_found_later_stops_the_runs_next_send(self, send, task):
        def notify(charge):
            provider.call("notify")

        def second_charge_shows_up(charge):
            if provider.call("verify") == 1:
                durable_agent.observe(provider.received["pay"][0], Found("charge-2"))

        later = task(SendTask, notify, review=None, verify=second_charge_shows_up)
        run = settled(started(send().s() | later.s()))
        assert (run.reason, provider.count("notify")) == ("duplicate", 0)

    @pytest.mark.parametrize("check", [lambda charge: False, lambda charge: 1 / 0])
    @pytest.mark.parametrize("mishap", [None, TimeoutError()])
    def test_a_wrong_outcome_is_done_and_blocks(self, send, resolve, check, mishap):
        provider.after("pay", mishap)
        run = started(send(outcome=check, lookup=charges).s())
        assert (run.reason, run.operations.get().state) == ("wrong_outcome", "done")
        assert (resolve(run, happened="charge-1").result, provider.count("pay")) == ("charge-1", 1)


class TestOutsideEvidence:
    def test_it_settles_an_unknown_once(self, send):
        provider.after("pay", TimeoutError())
        run = started(send().s())
        for _ in range(2):
            operation = durable_agent.observe(provider.received["pay"][0], Found("charge-1", "ok"))
        assert (settled(run, 0).result, operation.observations.count()) == ("ok", 1)

    @pytest.mark.parametrize("key", [uuid4(), "not a key", None])
    def test_a_key_that_is_not_ours_is_ignored(self, key):
        assert durable_agent.observe(key, Found("charge-1")) is None

    @pytest.mark.parametrize("then", [None, Crash()])
    def test_it_may_come_while_the_call_is_in_flight(self, send, then):
        def webhook():
            durable_agent.observe(current().idempotency_key, Found("charge-1"))
            if then:
                raise then

        provider.after("pay", webhook)
        run = settled(started(send().s()), 31)
        assert (run.state, run.operations.get().verdict) == ("completed", "healthy")

    def test_a_real_id_takes_the_place_of_an_unnamed_effect(self, send):
        key = started(send(ref=None).s()).operations.get().id
        assert durable_agent.observe(key, Found("charge-1")).effects == ["charge-1"]
        assert durable_agent.observe(key, Found("CHARGE-1")).verdict == "duplicate"

    def test_an_effect_with_no_result_does_not_feed_the_next_step(self, send, task, resolve):
        def file(charge: str):
            return charge.upper()

        provider.after("pay", TimeoutError())
        run = started(send(lookup=lambda: Found("charge-1")).s() | task(StepTask, file).s())
        assert run.reason == "unusable_result"
        assert resolve(run, happened="charge-1", result="charge-1").result == "CHARGE-1"
