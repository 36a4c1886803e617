"""The tools that touch money. Each raises `Refused` or `Rejected` for the model to read."""

from decimal import Decimal
from uuid import uuid5

import stripe
from django.conf import settings

from durable_agent import Refused, Rejected, StepTask, current
from project.agent import policy
from project.agent.models import RefundRequest
from project.agent.schemas import Charge
from project.refunds import stripe_api
from project.refunds.schemas import Claim, Payment
from project.refunds.tasks import RefundTask, pay, record_refund


def look_up_charges(customer: str) -> str:
    lines = [
        f"{one.id}: {one.refundable:.2f} {one.currency.upper()} refundable. {one.description}"
        for one in list_charges(customer)
    ]
    return "\n".join(lines) or "This customer has no charge that you can refund."


def refundable_charge(customer: str, charge_id: str, amount: Decimal) -> Charge:
    """The model names the charge, so this checks that it is the customer's own."""
    charge = next((one for one in list_charges(customer) if one.id == charge_id), None)
    if charge is None:
        raise Refused(f"This customer has no charge {charge_id!r} that you can refund.")
    if amount > charge.refundable:
        raise Refused(f"Only {charge.refundable:.2f} of that charge can be refunded.")
    return charge


def refund(customer: str, charge_id: str, amount: Decimal) -> str:
    """Part of the workflow: a plain function whose calls are stored steps."""
    claim = open_request(customer.lower(), refundable_charge(customer, charge_id, amount), amount)
    try:
        payment = pay_request(claim)
    except (Rejected, Refused, stripe.InvalidRequestError):
        close_request(claim, is_declined=True)
        raise
    paid = payment.claim  # A reviewer may have changed the amount.
    close_request(paid, is_declined=False)
    record_refund(payment)
    return f"Refunded {paid.amount:.2f} {paid.currency.upper()}."


@StepTask.task(name="agent.list_charges")
def list_charges(customer: str) -> list[Charge]:
    if not settings.STRIPE_API_KEY:
        raise Refused("Charges cannot be seen or refunded: STRIPE_API_KEY is not set.")
    return [
        Charge(
            id=one.id,
            description=one.description or "",
            currency=one.currency,
            refundable=Decimal(one.amount - one.amount_refunded) / 100,
        )
        for one in stripe_api.list_charges(customer)
        if one.captured and one.amount > one.amount_refunded and one.currency in policy.USD_FOR_ONE
    ]


@StepTask.task(name="agent.open_request", atomic=True)
def open_request(customer: str, charge: Charge, amount: Decimal) -> Claim:
    """From here on, the refund counts towards the total of each of the customer's others.

    A redo of this step gives the same claim, so the refund is neither counted nor paid twice.
    """
    step = current()
    name = uuid5(step.run_id, f"{step.step}:{customer}:{charge.id}:{amount:.2f}")
    claim = charge.claim(f"agent:{name}", amount)
    fields = {"customer": customer, "run_id": step.run_id, "usd": policy.in_usd(claim)}
    RefundRequest.objects.get_or_create(claim=claim.id, defaults=fields)
    return claim


@RefundTask.task(name="agent.pay_request", review=policy.review, preview=policy.preview)
def pay_request(claim: Claim) -> Payment:
    """The gate asks both functions again, so it is paid only on the total that was approved."""
    return pay(claim)


@StepTask.task(name="agent.close_request", atomic=True)
def close_request(claim: Claim, is_declined: bool) -> None:
    request = RefundRequest.objects.filter(claim=claim.id)
    request.update(usd=policy.in_usd(claim), is_declined=is_declined, run_id=None)
