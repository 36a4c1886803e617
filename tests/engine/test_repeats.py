"""Repeats at a provider that stores its first answer to a key, and may apply a call late."""

import json
from base64 import b64decode

import pytest
from celery import group

import durable_agent
from durable_agent import (
    Absent,
    Backoff,
    Conflict,
    Found,
    NotSent,
    ProviderKey,
    Refused,
    SendTask,
    WorkflowTask,
    current,
)
from durable_agent.models import Payload
from tests.conftest import on_postgresql
from tests.support.backups import backup
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

KEY = ProviderKey("account", retention=1000)
DAY = 86_400


def refund(cents: int) -> str:
    provider.call("request", key := current().idempotency_key)
    return f"refund-{provider.call('refund', key)}"


def find_refunds(cents):
    provider.call("lookup", current().past_attempts)
    key = current().idempotency_key
    found = [n for n, used in enumerate(provider.received["refund"], 1) if used == key]
    return [Found(f"refund-{n}", f"refund-{n}") for n in found] or Absent()


def roll_forward():
    """The provider completes the first request after all."""
    provider.call("refund", provider.received["request"][0])


def lookup_goes_dark():
    provider.before("lookup", *[OSError()] * 20)


@pytest.fixture
def send(task):
    def define(body=refund, **options):
        usual = {"review": None, "ref": str, "lookup": find_refunds, "retries": Backoff(1)}
        return task(SendTask, body, **usual | options)

    return define


@pytest.fixture
def resolve(reviewer):
    def resolve(run, **how):
        operation = run.operations.get()
        attempt = operation.attempt_count
        durable_agent.resolve(operation, attempt=attempt, user=reviewer, note="Checked.", **how)

    return resolve


def given_up(signature):
    """Its only try was unknown, and then the lookup answered `Absent()`."""
    provider.before("refund", TimeoutError())
    run = started(signature)
    advance(DAY)
    assert fresh(run).state == "failed"
    return run


def resumed(run):
    durable_agent.resume(run)
    drain()
    return fresh(run)


@pytest.mark.parametrize("is_applied_late", [True, False])
class TestTheLookupIsAskedAgain:
    @pytest.fixture
    def later(self, is_applied_late):
        return roll_forward if is_applied_late else lambda: None

    def test_on_resume(self, send, later):
        run = given_up(send().s(5))
        later()
        assert (resumed(run).result, provider.count("refund")) == ("refund-1", 1)

    @on_postgresql
    def test_on_resend(self, send, resolve, later):
        provider.before("refund", TimeoutError())
        provider.before("lookup", OSError(), OSError())
        run = started(send().s(5))
        advance(DAY)
        resolve(run, resend=True)
        later()
        drain()
        assert (fresh(run).result, provider.count("refund")) == ("refund-1", 1)

    @on_postgresql
    def test_after_a_wait_at_the_gate(self, send, later):
        provider.before("refund", TimeoutError())
        run = started(send(retries=Backoff(2)).s(5))
        durable_agent.pause()
        advance(DAY)
        later()
        durable_agent.unpause()
        drain()
        assert (fresh(run).result, provider.count("refund")) == ("refund-1", 1)

    def test_by_another_run_with_its_business_key(self, send, resolve, later):
        keyed = send(key=lambda cents: "order:1")
        resolve(given_up(keyed.s(5)), resend=True)
        later()
        assert (started(keyed.s(5)).result, provider.count("refund")) == ("refund-1", 1)

    @on_postgresql
    def test_by_another_run_that_waited_for_approval(self, send, resolve, reviewer, later):
        resolve(given_up(send(key=lambda cents: "order:1").s(5)), resend=True)
        second = started(send(key=lambda cents: "order:1", review=durable_agent.Review()).s(5))
        later()
        assert (approved(second, reviewer).result, provider.count("refund")) == ("refund-1", 1)

    @on_postgresql
    @pytest.mark.parametrize("in_workflow", [False, True])
    def test_on_revise(self, send, task, reviewer, later, is_applied_late, in_workflow):
        paying = send()

        def pays(cents: int) -> str:
            return paying(cents)

        first = task(WorkflowTask, pays) if in_workflow else paying
        run = given_up(first.s(5))
        later()
        durable_agent.revise(run, input=6, user=reviewer)
        drain()
        expected = "blocked" if is_applied_late else "completed"
        assert (fresh(run).state, provider.count("refund")) == (expected, 1)


@on_postgresql
class TestWhenTheLookupCannotTellAnyMore:
    def test_its_own_earlier_word_does_not_stand_but_a_persons_does(self, send, resolve):
        run = given_up(send().s(5))
        lookup_goes_dark()
        assert (resumed(run).reason, provider.count("request")) == ("unknown_outcome", 1)
        assert run.operations.get().verdict == "uncertain"
        resolve(run, resend=True)
        drain()
        assert (fresh(run).state, provider.count("refund")) == ("completed", 1)

    def test_the_run_goes_on_by_itself_once_it_can(self, send):
        run = given_up(send().s(5))
        provider.before("lookup", OSError())
        assert resumed(run).reason == "unknown_outcome"
        advance(5)
        assert (fresh(run).state, provider.count("refund")) == ("completed", 1)

    def test_a_revision_waits_for_an_order_to_resend(self, send, reviewer):
        paying = send()
        run = given_up(paying.s(5))
        lookup_goes_dark()
        durable_agent.revise(run, input=6, user=reviewer)
        drain()
        assert (fresh(run).reason, provider.count("refund")) == ("held", 0)
        durable_agent.revise(run, resend=["refund"], user=reviewer, note="Not there.")
        drain()
        assert (fresh(run).state, provider.count("refund")) == ("completed", 1)


@on_postgresql
def test_a_person_may_order_a_second_send_once_the_late_effect_is_known(send, reviewer):
    paying = send()
    run = given_up(paying.s(5))
    roll_forward()
    durable_agent.revise(run, input=6, user=reviewer)
    drain()
    assert "took effect after all" in fresh(run).detail
    durable_agent.revise(run, resend=["refund"], user=reviewer, note="Both are owed.")
    drain()
    assert fresh(run).result == "refund-2"


@on_postgresql
def test_a_child_that_only_a_lookup_has_cleared_is_not_simply_made_again(send, reviewer):
    run = given_up(group(send().s(5)))
    roll_forward()
    with pytest.raises(Conflict, match="has sent, or may have"):
        durable_agent.revise(run, redo=["parallel"], user=reviewer)


@on_postgresql
def test_a_lookup_knows_what_the_attempts_answered(send):
    provider.before("refund", NotSent(), TimeoutError(), Crash())
    started(send(provider_key=KEY, retries=Backoff(first=0)).s(5))
    advance(31)
    assert [(one.outcome, one.error) for one in provider.received["lookup"][-1]] == [
        ("not_sent", "NotSent"),
        ("unknown", "TimeoutError"),
        ("unknown", ""),
    ]


class TestAFreshKey:
    @pytest.fixture
    def refused(self, send):
        def refused(**options):
            provider.before("refund", Refused("The balance is too low."))
            return started(send(**{"provider_key": KEY} | options).s(5))

        return refused

    def test_follows_a_refusal_and_is_on_record(self, refused):
        run = resumed(refused())
        operation, (first, second) = run.operations.get(), provider.received["request"]
        assert (run.result, operation.verdict) == ("refund-1", "healthy")
        assert str(operation.id) == first != second
        assert [one.idempotency_key for one in operation.attempts.all()] == [first, second]
        envelopes = [json.loads(one.envelope) for one in run.receipts.filter(kind="intent")]
        assert [second.encode() in b64decode(one["payload"]) for one in envelopes] == [False, True]

    @on_postgresql
    def test_is_not_needed_where_the_provider_honours_no_key(self, refused):
        resumed(refused(provider_key=None))
        assert len(set(provider.received["request"])) == 1

    @on_postgresql
    def test_never_follows_an_attempt_that_was_in_doubt(self, send):
        run = given_up(send(provider_key=KEY).s(5))
        provider.before("refund", Refused())
        assert (resumed(run).state, resumed(run).state) == ("failed", "completed")
        assert (provider.count("request"), len(set(provider.received["request"]))) == (3, 1)

    @on_postgresql
    def test_is_kept_for_a_repeat_and_has_its_own_retention(self, refused):
        run = refused(lookup=None, retries=Backoff(first=0))
        advance(DAY)
        provider.before("refund", TimeoutError())
        assert resumed(run).state == "completed"
        first, second, third = provider.received["request"]
        assert first != second == third

    @on_postgresql
    def test_is_what_the_lookup_searches_for(self, refused):
        run = refused()
        provider.after("refund", TimeoutError())
        assert (resumed(run).result, provider.count("refund")) == ("refund-1", 1)

    @on_postgresql
    def test_is_known_to_observe(self, refused):
        run = refused(lookup=None)
        provider.after("refund", TimeoutError())
        assert resumed(run).reason == "unknown_outcome"
        durable_agent.observe(provider.received["refund"][0], Found("refund-1", "refund-1"))
        drain()
        assert fresh(run).result == "refund-1"

    @on_postgresql
    def test_is_searched_for_after_a_restore_that_lost_it(self, send):
        run = durable_agent.start(send(provider_key=KEY).s(5))
        restore = backup()
        provider.before("refund", Refused())
        drain()
        resumed(run)
        restore()
        durable_agent.adopt(run, restored=True)
        drain()
        advance(DAY)
        assert (fresh(run).result, provider.count("refund")) == ("refund-1", 1)

    @on_postgresql
    def test_is_taken_fifteen_times_at_most(self, refused):
        run = refused()
        provider.before("refund", *[Refused()] * 15)
        for _ in range(16):
            resumed(run)
        assert (provider.count("request"), len(set(provider.received["request"]))) == (17, 16)
        assert durable_agent.observe(provider.received["refund"][0], Found("refund-1"))


@on_postgresql
def test_the_business_key_of_a_redone_step_still_leads_to_its_first_call(send, reviewer):
    keyed = send(key=lambda cents: "order:1")
    run = given_up(keyed.s(5))
    provider.before("refund", Refused())
    durable_agent.revise(run, redo=["refund"], user=reviewer)
    drain()
    roll_forward()
    assert (started(keyed.s(5)).result, provider.count("refund")) == ("refund-1", 1)


@on_postgresql
def test_a_replaced_call_is_asked_about_before_its_successor_is_repeated(send, reviewer):
    run = given_up(send(retries=Backoff(1)).s(5))
    send(retries=Backoff(2))
    provider.before("refund", TimeoutError())
    durable_agent.revise(run, input=6, user=reviewer)
    drain()
    roll_forward()
    advance(DAY)
    assert (fresh(run).reason, provider.count("refund")) == ("input_changed", 1)


@on_postgresql
def test_a_dispute_about_a_replaced_call_blocks_its_successor(send, reviewer):
    run = started(send().s(5))
    first = run.operations.get()
    durable_agent.revise(run, resend=["refund"], user=reviewer, note="Both are owed.")
    durable_agent.observe(first.id, Found("refund-0"))
    drain()
    assert (fresh(run).reason, provider.count("refund")) == ("duplicate", 1)
    durable_agent.resolve(first, attempt=1, happened="refund-1", user=reviewer, note="Undone.")
    drain()
    assert fresh(run).result == "refund-2"


@on_postgresql
@pytest.mark.parametrize("is_put_back", [True, False])
def test_arguments_that_were_changed_in_the_database_are_not_sent(send, is_put_back):
    durable_agent.pause()
    run = started(send().s(5))
    stored = Payload.objects.get().arguments_json
    Payload.objects.update(arguments_json=stored.replace("5", "500"))
    durable_agent.unpause()
    drain()
    assert (fresh(run).reason, provider.count("request")) == ("input_changed", 0)
    if is_put_back:
        Payload.objects.update(arguments_json=stored)
    else:
        durable_agent.revise(run, redo=["refund"])
    assert resumed(run).result == "refund-1"
