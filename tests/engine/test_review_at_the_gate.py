"""A `review=` function is asked again at the gate, since what it reads may have changed."""

import pytest

from durable_agent import Review, SendTask
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import approved, pending, started

pytestmark = pytest.mark.usefixtures("database")


def pay() -> None:
    provider.call("pay")


@pytest.fixture
def approved_as_it_changes(task, reviewer):
    """The run's starter approves it under one review, and the gate then finds another."""

    def run(then):
        reviews = [Review()]
        run = started(task(SendTask, pay, review=lambda: reviews[-1]).s(), by=reviewer)
        reviews.append(then)
        return approved(run, reviewer)

    return run


@on_postgresql
@pytest.mark.parametrize(
    "stricter",
    [
        Review(quorum=2),
        Review(exclude_starter=True),
        Review(who="durable_agent.erase_run"),
        Review(who=lambda user, run: user.username != "reviewer"),
    ],
    ids=["quorum", "starter", "permission", "function"],
)
def test_approvals_that_are_no_longer_enough_open_it_again(approved_as_it_changes, staff, stricter):
    run = approved_as_it_changes(stricter)
    assert (run.reason, provider.count("pay")) == ("approval", 0)
    assert "needs more approvals" in run.approvals.get(state="void").void_because

    for number in range(pending(run).quorum):
        run = approved(run, staff(f"finance{number}", "decide_approval", "erase_run"))
    assert (run.state, provider.count("pay")) == ("completed", 1)


@on_postgresql
@pytest.mark.parametrize(
    "other",
    [None, Review(expires=60), Review(who=lambda user, run: user.username == "reviewer")],
    ids=["waived", "expiry", "function"],
)
def test_approvals_that_are_still_enough_stand(approved_as_it_changes, other):
    assert (approved_as_it_changes(other).state, provider.count("pay")) == ("completed", 1)
