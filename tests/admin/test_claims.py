"""Reviewers who work at once are handed different items."""

import pytest
from django.db.models import Q

import durable_agent
from durable_agent import Review, SendTask
from durable_agent.admin.inbox import queue
from durable_agent.errors import Conflict
from durable_agent.models import Approval
from durable_agent.reports import review_queue
from tests.admin.pages import everything_stored, list_url, url
from tests.admin.reviews import asked, decided, inbox_url, send
from tests.conftest import on_sqlite
from tests.support.races import race
from tests.support.world import advance, fresh, pending, started


def handed(user, **fields):
    return user.post(inbox_url("next"), **fields).response.url


@pytest.fixture
def three(visitor):
    return [visitor("decide_approval") for _ in range(3)]


@pytest.mark.usefixtures("database")
def test_three_reviewers_are_handed_different_items_with_careful_review_first(three):
    old, middle, doubtful, new = asked(), asked(), asked(confidence=0.1), asked()

    assert [handed(user) for user in three] == [url(doubtful), url(old), url(middle)]
    assert handed(three[1]) == url(old)
    assert three[1].do(old, "approve").response.redirect_chain == [(url(new), 302)]
    assert three[2].do(middle, "approve").response.redirect_chain == [(list_url(Approval), 302)]


@pytest.mark.usefixtures("database")
@pytest.mark.parametrize("winner", [0, 1])
def test_two_who_ask_at_the_same_moment_get_one_each(staff, winner):
    users = [staff(name, "decide_approval") for name in ("ada", "bob")]
    approvals = [asked(), asked()]

    first, second = race(
        lambda: queue.hand_out(users[winner], []),
        lambda: queue.hand_out(users[1 - winner], []),
        after="UPDATE claimed_by",
        loser_waits=False,
    )

    assert [first.result(), second.result()] == approvals
    holders = [fresh(one).claimed_by for one in approvals]
    assert holders == [str(users[winner].pk), str(users[1 - winner].pk)]


@pytest.mark.usefixtures("database")
def test_what_was_taken_or_decided_since_it_was_read_is_not_taken(staff, reviewer):
    other, (taken, done) = staff("bob", "decide_approval"), (asked(), asked())
    assert review_queue.take(taken, other)
    durable_agent.reject(done, user=other, note="No.")

    assert [review_queue.take(one, reviewer) for one in (taken, done)] == [False, False]


@pytest.mark.usefixtures("database")
def test_a_claim_expires(three):
    approval = asked()
    handed(three[0])
    assert handed(three[1]) == list_url(Approval)

    advance(review_queue.CLAIM_SECONDS + 1)

    assert "is reviewing this" not in three[1].open(url(approval)).text
    assert handed(three[1]) == url(approval)


@on_sqlite
def test_a_claim_is_shown_and_blocks_no_decision(database, three):
    approval = asked()
    handed(three[0])

    assert " yours 0.90" in three[0].open(list_url(Approval)).text
    assert " taken 0.90" in three[1].open(list_url(Approval)).text
    assert "user1 is reviewing this." in three[1].open(url(approval)).text
    three[1].do(approval, "approve")
    assert decided() == ["user2 approve"]


@on_sqlite
def test_what_is_skipped_goes_to_others_and_comes_back_on_a_new_start(database, three):
    first, second, third = asked(), asked(), asked()
    user, other, _ = three
    handed(user)

    assert handed(user, after=first.pk) == url(second)
    assert user.do(second, "approve").response.redirect_chain == [(url(third), 302)]
    assert "but for what you skipped" in user.do(third, "approve").text
    assert handed(other) == url(first)
    assert handed(other, after=first.pk) == list_url(Approval)
    assert handed(user) == url(first)


@on_sqlite
def test_a_quorum_reaches_the_second_reviewer_at_once(database, three, task):
    approval = pending(started(task(SendTask, send, review=Review(quorum=2)).s("Hi")))
    handed(three[0])
    three[0].do(approval, "approve")

    assert [handed(user) for user in three[:2]] == [list_url(Approval), url(approval)]


@on_sqlite
@pytest.mark.parametrize("others", [{"permission": "auth.add_user"}, {"exclude_starter": True}])
def test_a_backlog_for_other_reviewers_hides_nothing(database, visitor, others):
    user = visitor("decide_approval")
    theirs = asked(by=user.user)
    Approval.objects.update(**others)
    row = Approval.objects.values().get()
    Approval.objects.bulk_create(Approval(**{**row, "id": None}) for _ in range(400))

    own = asked()

    assert handed(user) == url(own) != url(theirs)


@on_sqlite
def test_get_hands_out_nothing_and_post_needs_a_permission(database, root, visitor):
    approval, nobody = asked(), visitor()
    before = everything_stored()

    statuses = [root.open(one).status for one in (inbox_url("next"), inbox_url("bulk"))]
    statuses += [root.open(one).status for one in (url(approval), list_url(Approval))]
    statuses += [nobody.post(inbox_url(view)).status for view in ("next", "bulk")]

    assert (statuses, everything_stored()) == ([302, 302, 200, 200, 403, 403], before)


@on_sqlite
def test_another_tenant_is_handed_nothing_and_decides_nothing(database, visitor, configure):
    approval, user = asked(labels={"tenant": "a"}), visitor("decide_approval")
    configure(VISIBLE=lambda user: Q(labels__tenant="b"))
    refusal = rf"^No approval has the id {approval.pk}\.$"

    assert handed(user) == list_url(Approval)
    assert user.post(inbox_url("next"), after=approval.pk).status == 404
    report = user.post(inbox_url("bulk"), item=f"{approval.pk}:{approval.digest}", follow=True)
    assert ("1 no longer exists" in report.text, "deliver" in report.text) == (True, False)
    with pytest.raises(Conflict, match=refusal):
        durable_agent.approve(approval, user=user.user, digest=approval.digest)
    with pytest.raises(Conflict, match=refusal):
        durable_agent.reject(approval, user=user.user, note="No.")
    assert decided() == []
