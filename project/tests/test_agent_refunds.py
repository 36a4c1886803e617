"""Who approves a refund, whatever the model tries."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.test import Client
from django.utils import timezone
from stripe import Charge

from durable_agent import InvalidValue, approve, pause, unpause
from durable_agent.models import Approval, Run
from durable_agent.testing.kit import Durable
from project.agent.models import RefundRequest
from project.refunds import stripe_api
from project.refunds.models import Refund
from project.refunds.schemas import Claim
from project.tests.fake_stripe import FakeStripe
from project.tests.script import CUSTOMER, play, refund, told, waiting


@pytest.mark.parametrize(
    ("amount", "currency", "people"),
    [
        ("19.99", "usd", 0),
        ("20.00", "usd", 1),
        ("500.00", "usd", 1),
        ("500.01", "usd", 2),
        ("15.99", "eur", 0),
        ("16.00", "eur", 1),
        ("333.34", "gbp", 2),
    ],
)
def test_the_value_in_dollars_says_how_many_people_approve(
    durable: Durable,
    stripe: FakeStripe,
    finance: list[User],
    amount: str,
    currency: str,
    people: int,
) -> None:
    stripe.add_charge("ch_1", CUSTOMER, 100_000, currency)

    run = play(durable, refund(amount, "ch_1"))
    for user in finance[:people]:
        assert stripe.refunded == []
        durable.approve(run, user)

    assert stripe.refunded == [amount] == [str(Refund.objects.get().amount)]
    assert told(durable) == [f"Refunded {amount} {currency.upper()}."]


def test_a_large_refund_needs_two_from_finance_and_never_the_starter(
    durable: Durable, stripe: FakeStripe, finance: list[User], reviewer: User
) -> None:
    starter, first, second = finance
    run = play(durable, refund("600"), by=starter)

    for outsider in (starter, reviewer):
        with pytest.raises(PermissionDenied):
            durable.approve(run, outsider)
    durable.approve(run, first)
    durable.approve(run, first)
    assert stripe.refunded == []

    durable.approve(run, second)
    assert stripe.refunded == ["600.00"]


def test_splitting_a_refund_gains_nothing(
    durable: Durable, stripe: FakeStripe, reviewer: User
) -> None:
    stripe.add_charge("ch_2", CUSTOMER, 100_000)

    run = play(durable, refund("19"), refund("19", "ch_2"), refund("470"))
    assert (stripe.refunded, waiting(run).quorum) == (["19.00"], 1)

    durable.approve(run, reviewer)
    assert waiting(run).quorum == 2
    assert "508.00 USD for this customer" in waiting(run).preview


def test_refunds_add_up_across_tickets_even_before_they_are_paid(durable: Durable) -> None:
    runs = [play(durable, refund("300")) for _ in range(2)]

    assert [waiting(run).quorum for run in runs] == [1, 2]


def test_refunds_stop_adding_up_after_thirty_days(durable: Durable, stripe: FakeStripe) -> None:
    play(durable, refund("19"))
    RefundRequest.objects.update(requested_at=timezone.now() - timedelta(days=30))

    play(durable, refund("19"))

    assert stripe.refunded == ["19.00", "19.00"]


def test_a_note_goes_back_to_the_model_whose_smaller_refund_is_reviewed_too(
    durable: Durable, stripe: FakeStripe, reviewer: User
) -> None:
    run = play(durable, refund("499"), refund("5"))

    durable.reject(run, reviewer, note="Only the postage.")

    assert told(durable) == ["Rejected in review: Only the postage."]
    assert (stripe.refunded, waiting(run).quorum) == ([], 1)


def test_a_review_that_nobody_decides_expires(durable: Durable, stripe: FakeStripe) -> None:
    play(durable, refund("50"))

    durable.advance(timedelta(days=3))

    assert "expired" in told(durable)[0]
    assert stripe.refunded == []


def test_a_reviewer_may_change_the_amount_and_nothing_else(
    durable: Durable, stripe: FakeStripe, reviewer: User
) -> None:
    run = play(durable, refund("50"))

    for edit in ({"claim.charge": "ch_2"}, {"claim.id": "other"}):
        with pytest.raises(InvalidValue):
            durable.approve(run, reviewer, edits=edit)
    durable.approve(run, reviewer, edits={"claim.amount": "30"})

    assert (stripe.refunded, told(durable)) == (["30.00"], ["Refunded 30.00 USD."])
    assert RefundRequest.objects.get().usd == 30


def edit(run: Run, user: User, amount: str) -> None:
    """Only the decision: no worker gets to see it yet."""
    approval = waiting(run)
    approve(approval, user=user, digest=approval.digest, edits={"claim.amount": amount})


def test_an_edit_counts_a_refund_that_was_requested_later(
    durable: Durable, stripe: FakeStripe, reviewer: User
) -> None:
    small, large = play(durable, refund("50")), play(durable, refund("440"))
    durable.approve(large, reviewer)

    durable.approve(small, reviewer, edits={"claim.amount": "500"})

    assert (stripe.refunded, waiting(small).quorum) == (["440.00"], 2)
    assert "940.00 USD for this customer" in waiting(small).preview


@pytest.mark.parametrize("order", [1, -1])
def test_two_edits_that_no_worker_has_seen_add_up(
    durable: Durable, stripe: FakeStripe, reviewer: User, order: int
) -> None:
    runs = [play(durable, refund("50")) for _ in range(2)]

    for run in runs[::order]:
        edit(run, reviewer, "450")
    for approval in Approval.objects.filter(state="pending", quorum=1):
        approve(approval, user=reviewer, digest=approval.digest)
    durable.drain()

    assert (stripe.refunded, [waiting(run).quorum for run in runs]) == ([], [2, 2])


@pytest.mark.parametrize("order", [1, -1])
def test_an_edit_counts_a_refund_that_is_just_leaving(
    durable: Durable,
    stripe: FakeStripe,
    reviewer: User,
    monkeypatch: pytest.MonkeyPatch,
    order: int,
) -> None:
    leaving, other = [play(durable, refund("50")) for _ in range(2)][::order]

    def edit_the_other_meanwhile(claim: Claim) -> Charge:
        edit(other, reviewer, "450")
        return stripe.get_charge(claim)

    monkeypatch.setattr(stripe_api, "get_charge", edit_the_other_meanwhile)
    edit(leaving, reviewer, "450")
    for approval in leaving.approvals.filter(state="pending"):
        approve(approval, user=reviewer, digest=approval.digest)
    durable.drain()

    assert (stripe.refunded, waiting(other).quorum) == (["450.00"], 2)


def test_an_approved_refund_is_reviewed_again_if_the_total_grows_before_it_leaves(
    durable: Durable, stripe: FakeStripe, reviewer: User
) -> None:
    pause("refunds")
    run = durable.approve(play(durable, refund("300")), reviewer)
    play(durable, refund("300"))

    unpause("refunds")
    durable.drain()

    assert (stripe.refunded, waiting(run).quorum) == ([], 2)
    assert "600.00 USD for this customer" in waiting(run).preview


def test_an_edit_that_raises_the_amount_goes_to_finance(
    durable: Durable, stripe: FakeStripe, reviewer: User
) -> None:
    run = play(durable, refund("50"))

    durable.approve(run, reviewer, edits={"claim.amount": "501"})

    assert (stripe.refunded, waiting(run).quorum) == ([], 2)


@pytest.mark.parametrize(
    ("charge", "amount", "finding"),
    [
        ("ch_other", "5", "no charge 'ch_other'"),
        ("ch_yen", "5", "no charge 'ch_yen'"),
        ("ch_usd", "1000.01", "Only 1000.00"),
    ],
)
def test_only_what_this_customer_paid_is_refunded(
    durable: Durable, stripe: FakeStripe, charge: str, amount: str, finding: str
) -> None:
    stripe.add_charge("ch_other", "mei@example.net", 1_000)
    stripe.add_charge("ch_yen", CUSTOMER, 1_000, "jpy")

    run = play(durable, refund(amount, charge))

    assert finding in told(durable)[0]
    assert (stripe.refunded, run.approvals.count()) == ([], 0)


def test_a_refusal_by_stripe_goes_back_to_the_model(
    durable: Durable, stripe: FakeStripe, reviewer: User, admin_client: Client
) -> None:
    run = play(durable, refund("50"))
    stripe.charges["ch_usd"].amount_refunded = 100_000

    durable.approve(run, reviewer)

    assert told(durable) == ["Refused: More than the charge."]
    page = admin_client.get(f"/admin/durable_agent/approval/{run.approvals.get().pk}/change/")
    for words in ("Not sent:", "More than the charge.", "Left to a person: Done."):
        assert words in page.content.decode()
