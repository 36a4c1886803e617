"""Who must approve a refund. The model has no say in it."""

from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from django.utils import timezone

from durable_agent import Review
from durable_agent.models import Approval
from project.agent.models import RefundRequest
from project.refunds.schemas import Claim
from project.refunds.tasks import describe

FREE_BELOW_USD = 20
FINANCE_ABOVE_USD = 500
WINDOW = timedelta(days=30)  # A customer's refunds add up over this time.

# Fixed, and meant to be above the market, so that a wrong rate errs towards more review.
USD_FOR_ONE = {"usd": Decimal(1), "eur": Decimal("1.25"), "gbp": Decimal("1.50")}


def in_usd(claim: Claim) -> Decimal:
    return claim.amount * USD_FOR_ONE[claim.currency]


def is_in_finance(user: Any, run: Any) -> bool:
    may_decide = user.has_perm("durable_agent.decide_approval")
    return bool(may_decide and user.groups.filter(name="finance").exists())


ONE_REVIEWER = Review(editable=["claim.amount"], expires=timedelta(days=3))
TWO_FROM_FINANCE = Review(
    who=is_in_finance,
    quorum=2,
    exclude_starter=True,
    editable=["claim.amount"],
    expires=timedelta(days=7),
)


class Standing(NamedTuple):
    total_usd: Decimal
    was_declined: bool


def standing_with(claim: Claim) -> Standing:
    """The customer's recent refunds as they are now, this one included.

    It needs no lock. A request, and each edit of it, is committed before its own gate reads this.
    So of two refunds that race, the one whose gate reads last counts the other in full.
    """
    customer = RefundRequest.objects.get(claim=claim.id).customer
    others = RefundRequest.objects.filter(
        customer=customer, requested_at__gte=timezone.now() - WINDOW
    ).exclude(claim=claim.id)
    total = in_usd(claim) + sum(_latest_usd(one) for one in others if not one.is_declined)
    return Standing(total, any(one.is_declined for one in others))


def _latest_usd(request: RefundRequest) -> Decimal:
    """Until a request is settled, only its newest approval knows of a reviewer's edit."""
    if request.run_id is None:
        return request.usd
    approvals = Approval.objects.filter(
        run=request.run_id, run__erased_at=None, operation__task="agent.pay_request"
    )
    for approval in approvals.order_by("-id"):
        claim = Claim.model_validate(approval.content["claim"])
        if claim.id == request.claim:
            return in_usd(claim)
    return request.usd


def review(claim: Claim) -> Review | None:
    """By the customer's total, so that splitting a refund gains nothing.

    It is asked again when a reviewer edits the amount, and at the gate.
    """
    total, was_declined = standing_with(claim)
    if total > FINANCE_ABOVE_USD:
        return TWO_FROM_FINANCE
    if total >= FREE_BELOW_USD or was_declined:
        return ONE_REVIEWER
    return None


def preview(claim: Claim) -> str:
    total = standing_with(claim).total_usd
    return f"{describe(claim)} That makes {total:,.2f} USD for this customer in {WINDOW.days} days."
