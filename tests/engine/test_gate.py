"""What is tested at the moment of sending."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from django.db import connections

import durable_agent
from durable_agent import NotSent, PaidTask, SendTask, StepTask, Unsupported, current
from durable_agent.evidence import keys
from durable_agent.evidence.receipts import unseal
from durable_agent.models import Operation, Run
from durable_agent.rules import causes
from durable_agent.sends import gate
from durable_agent.testing.kit import Durable
from tests.conftest import on_postgresql
from tests.site.tasks import deliver, draft, main_job
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


def send(text: str) -> None:
    provider.call("send", text)


@on_postgresql
@pytest.mark.parametrize("flag", ["false", "true", 1, False, ...])
def test_only_true_opens_the_flag_and_approved_sends_wait_for_it(
    flag, settings, configure, reviewer
):
    configure(SEND_ENABLED=flag)
    if flag is ...:
        del settings.DURABLE_AGENT["SEND_ENABLED"]
    run = approved(started(main_job()), reviewer)
    advance(3600)
    assert (fresh(run).state, fresh(run).reason) == ("waiting", "sending_closed")
    assert "SEND_ENABLED" in run.detail
    assert (provider.count("draft"), provider.count("deliver")) == (1, 0)

    configure(SEND_ENABLED=True)
    advance(0)
    assert (fresh(run).state, provider.count("deliver")) == ("completed", 1)


@on_postgresql
def test_the_flag_applies_where_review_is_waived(task, configure):
    configure(SEND_ENABLED=False)
    run = started(task(SendTask, send, review=None).s("hi"))
    assert (run.reason, provider.count("send")) == ("sending_closed", 0)


def test_a_pause_holds_its_own_channel_until_it_is_lifted(task):
    by_text = task(SendTask, send, review=None, channel=lambda text: text)
    durable_agent.pause("sms")
    held, free = started(by_text.s("sms")), started(by_text.s("SMS"))
    advance(3600)
    assert (fresh(held).reason, free.state) == ("paused", "completed")
    durable_agent.unpause("sms")
    drain()
    assert provider.received["send"] == ["SMS", "sms"]


def test_pausing_everything_holds_paid_calls_too():
    durable_agent.pause()
    run = started(main_job())
    durable_agent.unpause("draft")
    drain()
    assert (fresh(run).reason, provider.count("gather"), provider.count("draft")) == (
        "paused",
        1,
        0,
    )
    durable_agent.unpause()
    drain()
    assert provider.count("draft") == 1


@on_postgresql
@pytest.mark.parametrize("option", ["verify", "preview", "precondition", "review", "channel"])
def test_an_error_in_a_check_holds_the_send_until_it_is_gone(task, option):
    answers = {"review": None, "channel": "mail"}

    def check(text):
        provider.call("check")
        return answers.get(option, True)

    provider.before("check", OSError("DNS is down"))
    options = {"review": None} if option != "preview" else {}
    run = started(task(SendTask, send, **{**options, option: check}).s("hi"))
    assert (run.state, run.reason, provider.count("send")) == ("waiting", "held", 0)
    assert option in run.detail
    assert "DNS is down" in run.detail
    advance(16)
    assert fresh(run).reason == ("approval" if option == "preview" else "")


@on_postgresql
def test_a_verify_that_returns_false_holds_the_send(task):
    run = started(task(SendTask, send, review=None, verify=lambda text: False).s("hi"))
    assert (run.reason, provider.count("send")) == ("held", 0)


@on_postgresql
@pytest.mark.parametrize(
    ("verify", "finding"), [(None, "none"), (lambda text: {"tls": 1}, {"returned": {"tls": 1}})]
)
def test_the_receipt_names_the_approver_the_findings_and_the_effect(
    task, reviewer, verify, finding
):
    run = started(task(SendTask, send, verify=verify, ref=lambda _: "id-7").s("hi"))
    digest = pending(run).digest
    approved(run, reviewer)
    statement, _ = unseal(run.receipts.get(kind="outcome").envelope, keys.trusted())
    facts = statement["predicate"]
    assert statement["subject"][0]["digest"]["sha256"] == run.operations.get().payload_hash
    assert facts["approvers"] == [{"id": str(reviewer.pk), "name": "reviewer"}]
    assert (facts["digest"], facts["gate"]["verify"], facts["effect"]) == (digest, finding, "id-7")


@on_postgresql
def test_a_false_precondition_opens_no_review(task):
    run = started(task(SendTask, send, precondition=lambda text: False).s("hi"))
    assert (run.state, run.error.name, run.approvals.count()) == ("cancelled", "Stale", 0)


@on_postgresql
@pytest.mark.parametrize("answers", [[True, False], [True, True, False]])
def test_the_precondition_is_checked_before_each_attempt(task, reviewer, answers):
    answers = iter(answers)
    provider.before("send", NotSent())
    run = started(task(SendTask, send, precondition=lambda text: next(answers)).s("hi"))
    approved(run, reviewer)
    advance(2)
    assert (fresh(run).state, run.approvals.get().state) == ("cancelled", "void")
    assert provider.count("send") == 0


@on_postgresql
def test_a_copy_under_another_key_pays_and_sends_nothing(settings, reviewer):
    waiting, unstarted = started(main_job()), durable_agent.start(main_job())
    original, settings.SECRET_KEY = settings.SECRET_KEY, "the staging site's key"
    approved(waiting, reviewer)
    advance(3600)
    assert [run.reason for run in Run.objects.all()] == ["untrusted_key"] * 2
    assert (provider.count("draft"), provider.count("deliver")) == (1, 0)

    settings.SECRET_KEY_FALLBACKS = [original]
    advance(1)
    assert (fresh(waiting).state, fresh(unstarted).reason) == ("completed", "approval")


@on_postgresql
def test_a_copy_cannot_pay_through_a_run_that_a_step_starts(task, settings):
    def delegate():
        draft.delay({"text": "hi"})

    durable_agent.start(task(StepTask, delegate).s())
    settings.SECRET_KEY = "the staging site's key"
    drain()
    assert (Run.objects.get(task="draft").reason, provider.count("draft")) == ("untrusted_key", 0)


def test_the_body_runs_outside_a_transaction_with_its_intent_committed(task, database):
    def look():
        operation = Operation.objects.get()
        in_transaction = connections[database].in_atomic_block
        assert 0 < current().remaining <= 5
        return [operation.state, in_transaction, current().idempotency_key == str(operation.id)]

    assert started(task(PaidTask, look, timeout=5).s()).result == ["in_flight", False, True]


@on_postgresql
def test_a_direct_call_cannot_go_around_the_ledger(task):
    def sneak():
        deliver({"to": "a@example.com", "body": "hi"})

    with pytest.raises(Unsupported, match="called directly"):
        draft({"text": "hi"})
    assert started(task(StepTask, sneak).s()).error.name == "Unsupported"
    assert provider.count("draft") == provider.count("deliver") == 0


@pytest.fixture
def office(monkeypatch):
    """One more line in the gate's list, which holds every send while the office is closed."""
    office = SimpleNamespace(is_open=False)

    def office_is_open(send):
        closed = causes.OPTION_FAILED(step=send.step_name, option="office", finding="It is closed.")
        return None if office.is_open else closed

    monkeypatch.setattr(gate, "CHECKS", [*gate.CHECKS, office_is_open])
    return office


@on_postgresql
@pytest.mark.parametrize("worker", ["real", "the kit's"])
def test_a_new_check_holds_a_send(task, office, settings, worker):
    kit = Durable(settings)
    with kit.installed() if worker == "the kit's" else nullcontext():
        go_on = kit.advance if worker == "the kit's" else advance
        run = durable_agent.start(task(SendTask, send, review=None).s("Hello."))
        go_on(1)
        assert (fresh(run).reason, provider.count("send")) == ("held", 0)

        office.is_open = True
        go_on(120)
        assert (fresh(run).state, provider.count("send")) == ("completed", 1)
