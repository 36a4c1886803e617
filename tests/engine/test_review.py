"""Scores, approvals bound to their digest, edits and rejections."""

from typing import Annotated

import pytest
from django.core.exceptions import PermissionDenied
from pydantic import AfterValidator

import durable_agent
from durable_agent import Conflict, InvalidValue, NotSent, Rejected, Review, SendTask
from durable_agent.models import Approval, Payload
from durable_agent.reports import verification
from tests.conftest import on_postgresql
from tests.site.tasks import Reply, deliver, main_job
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


def refund(order: int, amount: int = 10) -> None:
    provider.call("refund", (order, amount))


def test_the_reviewer_sees_every_argument_with_its_default(task):
    assert pending(started(task(SendTask, refund).s("7"))).content == {"order": 7, "amount": 10}


def test_a_wrong_digest_approves_nothing(reviewer):
    one, other = pending(started(main_job("a"))), pending(started(main_job("a")))
    with pytest.raises(Conflict, match="digest"):
        durable_agent.approve(one, user=reviewer, digest=other.digest)
    advance(60)
    assert provider.count("deliver") == 0


def test_repeating_an_approval_changes_nothing(reviewer):
    run = started(main_job())
    approval = pending(run)
    for _ in range(3):
        durable_agent.approve(approval, user=reviewer, digest=approval.digest)
        drain()
    assert (provider.count("deliver"), approval.decisions.count()) == (1, 1)


def test_deciding_needs_the_permission_and_an_active_account(staff, reviewer):
    approval = pending(started(main_job()))
    reviewer.is_active = False
    for user in (staff("viewer", "view_approval"), reviewer):
        with pytest.raises(PermissionDenied):
            durable_agent.approve(approval, user=user, digest=approval.digest)
        with pytest.raises(PermissionDenied):
            durable_agent.reject(approval, user=user, note="no")
    assert fresh(approval).state == "pending"


def test_a_rejection_ends_the_run_with_its_note(reviewer):
    result = main_job().delay()
    drain()
    approval = Approval.objects.get()
    with pytest.raises(InvalidValue, match="needs a note"):
        durable_agent.reject(approval, user=reviewer, note=" ")
    durable_agent.reject(approval, user=reviewer, note="Too curt.")
    drain()
    with pytest.raises(Rejected) as raised:
        result.get(timeout=1)
    assert raised.value.note == "Too curt."
    assert (fresh(approval.run).state, provider.count("deliver")) == ("rejected", 0)
    assert verification.problems(fresh(approval.run)) == []
    with pytest.raises(Conflict, match="already rejected"):
        durable_agent.approve(approval, user=reviewer, digest=approval.digest)


@pytest.mark.parametrize(
    ("score", "stored", "careful"),
    [
        (lambda order: 1, 1.0, False),
        (lambda order: 0.49, 0.49, True),
        (lambda order: 1 / 0, None, True),
        (lambda order: float("nan"), None, True),
        (lambda order: 7, None, True),
        (lambda order: None, None, True),
        (None, None, False),
        (lambda order: durable_agent.UNSCORED, None, False),
    ],
)
def test_a_low_or_failed_score_is_careful_and_no_score_approves(task, score, stored, careful):
    approval = pending(started(task(SendTask, refund, score=score).s(1)))
    assert (approval.score, approval.careful, provider.count("refund")) == (stored, careful, 0)


def test_careful_review_needs_a_note(reviewer):
    run = started(deliver.s(Reply(to="a@example.com", body="?", confidence=0.1)))
    with pytest.raises(InvalidValue, match="careful review"):
        approved(run, reviewer)
    assert approved(run, reviewer, note="Checked the account.").state == "completed"


def test_waived_review_sends_at_once_unless_the_score_is_low(task):
    send = task(SendTask, refund, review=None, score=lambda order: order / 10)
    assert (started(send.s(9)).state, started(send.s(1)).reason) == ("completed", "approval")


def test_an_edit_is_what_is_sent_and_the_old_digest_sends_nothing(staff, reviewer):
    run = started(main_job())
    opened = pending(run)
    edit = {"user": reviewer, "digest": opened.digest, "edits": {"reply.body": "Better."}}
    edited = durable_agent.approve(opened, **edit)
    with pytest.raises(Conflict, match="edited the content"):
        durable_agent.approve(opened, user=staff("late", "decide_approval"), digest=opened.digest)
    assert durable_agent.approve(opened, **edit) == edited
    drain()
    assert edited.digest != opened.digest
    assert [reply.body for reply in provider.received["deliver"]] == ["Better."]
    assert verification.problems(fresh(run)) == []


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"reply.to": "eve@example.com"}, "may not be edited"),
        ({"reply": {"to": "eve@example.com", "body": ""}}, "may not be edited"),
        ({"body": 7}, "does not fit its annotation"),
        ({"reply.body.x": ""}, "has no field"),
    ],
)
def test_a_bad_edit_changes_nothing(reviewer, edits, message):
    run = started(main_job())
    with pytest.raises(InvalidValue, match=message):
        approved(run, reviewer, edits=edits)
    assert run.approvals.get().state == "pending"


def test_a_quorum_counts_distinct_users_and_an_edit_resets_it(task, staff):
    ada, bob, cy = (staff(name, "decide_approval") for name in ("ada", "bob", "cy"))
    run = started(task(SendTask, refund, review=Review(quorum=2, editable=["amount"])).s(1))
    approved(run, ada)
    approved(run, ada)
    approved(run, bob, edits={"amount": 5})
    assert provider.count("refund") == 0
    approved(run, cy)
    assert provider.received["refund"] == [(1, 5)]


def test_an_edit_is_reviewed_under_the_rules_for_the_new_content(task, staff, reviewer):
    def review(order, amount):
        who = (lambda user, run: user.username == "finance") if amount > 500 else Review().who
        return Review(who=who, editable=["amount"])

    run = started(task(SendTask, refund, review=review).s(1))
    approved(run, reviewer, edits={"amount": 900})
    assert provider.count("refund") == 0
    with pytest.raises(PermissionDenied):
        approved(run, reviewer)
    approved(run, staff("finance"))
    assert provider.received["refund"] == [(1, 900)]


def test_the_starter_can_be_excluded(task, reviewer):
    run = started(task(SendTask, refund, review=Review(exclude_starter=True)).s(1), by=reviewer)
    with pytest.raises(PermissionDenied, match="started the run"):
        approved(run, reviewer)


def test_a_review_that_expires_rejects(task):
    run = started(task(SendTask, refund, review=Review(expires=100)).s(1))
    advance(99)
    assert fresh(run).state == "waiting"
    advance(2)
    assert (fresh(run).state, run.approvals.get().state) == ("rejected", "expired")


def test_a_change_in_what_preview_reads_reopens_review(task, reviewer):
    orders = {1: "10 USD to Ada"}
    run = started(task(SendTask, refund, preview=lambda order: orders[order]).s(1))
    opened = pending(run)
    orders[1] = "900 USD to Eve"

    approved(run, reviewer)

    assert (provider.count("refund"), fresh(opened).state) == (0, "void")
    assert pending(run).preview == "900 USD to Eve"
    assert approved(run, reviewer).state == "completed"


def test_a_payload_changed_in_the_database_is_not_sent(task, reviewer):
    run = started(task(SendTask, refund).s(1))
    Payload.objects.update(arguments_json='{"order":1,"amount":900}')
    assert (approved(run, reviewer).reason, provider.count("refund")) == ("input_changed", 0)


def test_an_attempted_payload_cannot_be_edited(task, reviewer):
    seen = ["first"]
    options = {"preview": lambda order: seen[0], "review": Review(editable=["amount"])}
    provider.before("refund", NotSent())
    run = approved(started(task(SendTask, refund, **options).s(1)), reviewer)
    seen[0] = "second"
    advance(2)
    with pytest.raises(Conflict, match="already attempted"):
        approved(run, reviewer, edits={"amount": 1})


def test_an_option_that_changes_its_arguments_does_not_change_the_send(task, reviewer):
    def send(lines: list[str]):
        provider.call("send", lines)

    run = started(task(SendTask, send, verify=lambda lines: lines.append("extra")).s(["approved"]))
    approved(run, reviewer)
    assert provider.received["send"] == [["approved"]]


def test_cancelling_voids_the_approval(reviewer):
    run = started(main_job())
    approval = pending(run)
    durable_agent.cancel(run)
    with pytest.raises(Conflict, match="cancelled"):
        durable_agent.approve(approval, user=reviewer, digest=approval.digest)
    assert fresh(approval.operation).state == "abandoned"


def test_a_validator_that_a_deploy_adds_cannot_change_what_was_approved(task, reviewer):
    def send(text: str, urgent: bool = False):
        provider.call("send", text)

    run = started(task(SendTask, send).s("Hello"))
    send.__annotations__["text"] = Annotated[str, AfterValidator(str.upper)]
    task(SendTask, send)
    assert "no longer read as it was" in approved(run, reviewer).detail
    assert provider.count("send") == 0
