"""The example's refund in a Stripe sandbox. Stripe's own list says what was refunded."""

from decimal import Decimal
from uuid import uuid4

import pytest
import stripe

from durable_agent import start
from project.refunds.models import Refund
from project.refunds.schemas import Claim
from project.refunds.tasks import refund
from provider_tests.variables import PREFIX, optional, required

CHARGED, REFUNDED = 5000, 1250  # In cents. The charge has room for a second refund.


class Sandbox:
    """One new charge, and a claim on it."""

    def __init__(self, key, url):
        self.api = stripe.StripeClient(key, base_addresses={"api": url}).v1
        payment = self.api.payment_intents.create(
            {
                "amount": CHARGED,
                "currency": "usd",
                "payment_method": "pm_card_visa",
                "automatic_payment_methods": {"enabled": True, "allow_redirects": "never"},
                "capture_method": "automatic",
                "confirm": True,
            }
        )
        assert (payment.livemode, payment.status) == (False, "succeeded")
        self.charge, self.claim_id = payment.latest_charge, uuid4().hex

    def claim(self, cents):
        amount = Decimal(cents) / 100
        return Claim(id=self.claim_id, charge=self.charge, amount=amount, currency="usd")

    def refunds(self):
        return list(self.api.refunds.list({"charge": self.charge}).auto_paging_iter())


@pytest.fixture
def sandbox(settings):
    [key] = required("STRIPE_KEY")
    if not key.startswith(("sk_test_", "rk_test_")):
        pytest.fail(
            f"{PREFIX}STRIPE_KEY is not a test key, and these tests charge and refund. "
            "Give one that begins with sk_test_ or rk_test_.",
            pytrace=False,
        )
    url = optional("STRIPE_BASE_URL", "https://api.stripe.com")
    settings.STRIPE_API_KEY, settings.STRIPE_API_BASE = key, url
    return Sandbox(key, url)


@pytest.fixture
def relay(sandbox, settings, relay_to):
    relay = relay_to(settings.STRIPE_API_BASE)
    settings.STRIPE_API_BASE = relay.url
    return relay


@pytest.fixture
def pay(sandbox, durable, admin_user):
    """Starts and approves a refund, and lets the time for a lookup or a retry pass."""

    def approved(cents=REFUNDED):
        run = durable.approve(start(refund(sandbox.claim(cents))), admin_user)
        durable.advance(60)
        run.refresh_from_db()
        return run

    return approved


def assert_refunded_once(run, sandbox, *, learnt_from):
    assert run.state == "completed", run.detail
    [made] = sandbox.refunds()
    assert (made.amount, made.id, Refund.objects.get().stripe_id) == (REFUNDED, run.result, made.id)
    effects = run.operations.get().observations.filter(kind="effect")
    assert [(one.source, one.ref) for one in effects] == [(learnt_from, made.id)]


def test_a_claim_that_is_started_twice_is_refunded_once(sandbox, pay, durable):
    run = pay()
    again = start(refund(sandbox.claim(REFUNDED)))
    durable.drain()

    assert_refunded_once(run, sandbox, learnt_from="worker")
    again.refresh_from_db()
    assert again.result == run.result


def test_a_refund_whose_answer_is_lost_is_found_by_the_lookup(sandbox, relay, pay):
    relay.answers_to_lose = 1

    assert_refunded_once(pay(), sandbox, learnt_from="lookup")
    assert len(relay.posts) == 1


def test_with_no_lookup_a_repeat_under_the_key_gets_the_first_refund(sandbox, relay, pay):
    relay.answers_to_lose, relay.unreadable = 1, "/v1/refunds"

    assert_refunded_once(pay(), sandbox, learnt_from="worker")
    first, second = relay.posts
    assert first.headers["Idempotency-Key"] == second.headers["Idempotency-Key"]
    assert first.answer.json()["id"] == second.answer.json()["id"]


def test_a_request_that_is_lost_on_its_way_is_made_again(sandbox, relay, pay):
    relay.requests_to_lose = 1

    run = pay()

    assert_refunded_once(run, sandbox, learnt_from="worker")
    assert [one.result for one in run.operations.get().attempts.all()] == ["unknown", "success"]


def test_a_key_that_stripe_has_seen_with_another_amount_blocks(sandbox, durable, admin_user):
    run = start(refund(sandbox.claim(REFUNDED)))
    durable.drain()
    first_key = {"idempotency_key": str(run.operations.get().pk)}
    sandbox.api.refunds.create({"charge": sandbox.charge, "amount": 100}, first_key)

    durable.approve(run, admin_user)

    assert run.reason == "key_conflict", run.detail
    assert [one.amount for one in sandbox.refunds()] == [100]


def test_more_than_the_charge_is_refused(sandbox, pay):
    run = pay(CHARGED + 1)

    assert (run.state, run.operations.get().state) == ("failed", "refused"), run.detail
    assert sandbox.refunds() == []
