"""No review is opened that asks the starter of a run which has none."""

import pytest

from durable_agent import InvalidValue, Review, SendTask
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import approved, pending, started

pytestmark = on_postgresql


@pytest.fixture
def pay(database, task):
    def pay(cents: int) -> None:
        provider.call("pay", cents)

    def review(cents):
        who = "starter" if cents < 100 else lambda user, run: user.username == "reviewer"
        return Review(who=who, editable=["cents"])

    return task(SendTask, pay, review=review)


def test_it_is_refused_when_first_asked_and_on_an_edit(pay, reviewer):
    run = started(pay.s(50))
    assert (run.reason, run.approvals.count()) == ("held", 0)

    first = pending(run := started(pay.s(500)))
    with pytest.raises(InvalidValue, match="the run has no starter"):
        approved(run, reviewer, edits={"cents": 50})
    assert pending(run) == first
    assert (approved(run, reviewer).state, provider.received["pay"]) == ("completed", [500])


def test_an_edit_may_pass_the_review_to_a_starter_who_exists(pay, reviewer, staff):
    customer = staff("customer")
    run = approved(started(pay.s(500), by=customer), reviewer, edits={"cents": 50})
    assert (run.reason, provider.received["pay"]) == ("approval", [])
    assert (approved(run, customer).state, provider.received["pay"]) == ("completed", [50])
