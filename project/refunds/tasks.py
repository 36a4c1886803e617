"""Refunding a charge: pay once approved, and note that. A crash at any line needs no person."""

import stripe
from celery import Signature

from durable_agent import Absent, Found, Review, SendTask, StepTask, current, http_errors
from durable_agent.senders import stripe_v1_key
from project.refunds import stripe_api
from project.refunds.models import Refund
from project.refunds.schemas import Claim, Payment


def describe(claim: Claim) -> str:
    """From the arguments alone: a preview that showed the balance would change with the refund."""
    return f"Refund {claim.amount:,.2f} {claim.currency.upper()} of the charge {claim.charge}."


def check_charge(claim: Claim) -> dict[str, bool]:
    """Stripe refunds in the charge's currency, so that must be the one that was approved."""
    charge = stripe_api.get_charge(claim)
    if charge.currency != claim.currency:
        raise ValueError(f"The charge is in {charge.currency}. Cancel the run, and mend the claim.")
    return {"livemode": charge.livemode}


def find_payments(claim: Claim) -> list[Found] | Absent | None:
    """If Stripe does not answer, this raises, which proves nothing.

    An empty list proves nothing either once Stripe has answered 500, which its SDK raises as
    `APIError`: Stripe may still complete that refund, at any later time.
    """
    if refunds := stripe_api.find_refunds(claim, current().idempotency_key):
        return [Found(refund.id, result=_payment(claim, refund)) for refund in refunds]
    has_failed_inside = any(
        (one.outcome, one.error) == ("unknown", "APIError") for one in current().past_attempts
    )
    return None if has_failed_inside else Absent()


def pay(claim: Claim) -> Payment:
    return _payment(claim, stripe_api.create_refund(claim, current().idempotency_key))


class RefundTask(SendTask):
    """For a task that takes a `Claim` first, and returns `pay(claim)`."""

    # Before the call
    channel = "refunds"
    key = staticmethod(lambda claim: f"refund:{claim.id}")
    about = staticmethod(lambda claim: claim.charge)
    preview = staticmethod(describe)
    verify = staticmethod(check_charge)
    # If its answer is an error, or is lost
    errors = staticmethod(http_errors)
    lookup = staticmethod(find_payments)
    provider_key = stripe_v1_key("example-support")
    # Once there is an answer
    ref = staticmethod(lambda payment: payment.refund)
    outcome = staticmethod(lambda payment: payment.status in ("succeeded", "pending"))


@RefundTask.task(name="refunds.pay_refund", review=Review(exclude_starter=True))
def pay_refund(claim: Claim) -> Payment:
    return pay(claim)


@StepTask.task(name="refunds.record_refund", atomic=True)
def record_refund(payment: Payment) -> str:
    """A second run for the same claim is given the same payment, and finds the row there."""
    claim = payment.claim
    Refund.objects.get_or_create(
        stripe_id=payment.refund,
        defaults={
            "claim": claim.id,
            "charge": claim.charge,
            "amount": claim.amount,
            "currency": claim.currency,
            "run_id": current().run_id,
        },
    )
    return payment.refund


def refund(claim: Claim) -> Signature:
    """An ordinary Celery chain. Start it with `.delay()`."""
    return pay_refund.s(claim) | record_refund.s()


def _payment(claim: Claim, refund: stripe.Refund) -> Payment:
    return Payment(claim=claim, refund=refund.id, status=refund.status or "")
