"""What reviewers are told while a draft is redone, and when a send is withdrawn."""

import pytest
from playwright.sync_api import expect

import durable_agent
from durable_agent import PaidTask, Refused, SendTask, Stale, WorkflowTask, feed, follow, revise
from durable_agent.models import Approval, Decision
from tests.admin.browser import PHONE, fits
from tests.admin.pages import list_url, url
from tests.admin.test_browser import press, says
from tests.commands.conftest import manage
from tests.conftest import on_sqlite
from tests.support.provider import provider
from tests.support.world import drain, fresh, pending, started
from tests.web.test_approval_page import address, submit
from tests.workflows.conftest import post

__all__ = ["manage"]

HELD = "is being revised, so it cannot be decided for now"
SAME = "came out the same"


@pytest.fixture
def words():
    """What the next drafts will say."""
    return ["Hello."]


@pytest.fixture
def reasons():
    """Once it has one, the precondition raises or returns that."""
    return []


@pytest.fixture
def reply(task, words, reasons):
    def draft() -> str:
        return words[-1]

    def is_wanted():
        if reasons and isinstance(reasons[0], Exception):
            raise reasons[0]
        return reasons[0] if reasons else True

    return task(PaidTask, draft).s() | task(SendTask, post, precondition=is_wanted).s()


def test_a_reviewer_sees_a_redo_through_and_then_a_withdrawal(
    browse, admin_user, staff, reply, reasons
):
    run = started(reply)
    page = browse(staff("ada", "decide_approval"), url(pending(run)), width=PHONE)
    operator = browse(admin_user, url(run))
    operator.locator("#revise summary").click()
    operator.get_by_label("draft").check()
    press(operator, "Revise the run")
    says(operator, "Revised the run")

    press(page, "Approve")
    says(page, HELD)
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    assert fits(page)

    drain()
    page.get_by_role("link", name="Look again").click()
    operator.reload()
    for one in (page, operator):
        expect(one.get_by_text(SAME)).to_be_visible()

    reasons.append(Stale("the customer wrote again"))
    durable_agent.notify(run, "follow_up")
    drain()
    press(page, "Approve")
    says(page, "This was withdrawn, because the customer wrote again.")
    assert (provider.count("post"), Decision.objects.count()) == (0, 0)


@on_sqlite
def test_every_face_agrees_that_it_is_held(database, root, admin_user, manage, reply):
    approval = pending(run := started(reply))
    outside, last = root.open(address(approval)), next(follow(run, user=admin_user))

    revise(run, redo=["draft"])

    item = f"{approval.pk}:{approval.digest}"
    bulk = root.client.post(
        f"{list_url(Approval)}bulk/", {"item": item, **token(root)}, follow=True
    )
    refused = manage("approve", str(approval.pk), "--user", "admin", "--digest", approval.digest)
    shown = manage("show", str(run.pk))
    texts = [submit(root, outside).text, bulk.text, refused.err, shown.words]
    assert [HELD in one for one in texts] == [True] * 4
    assert url(approval) not in root.open(list_url(Approval)).links
    assert next(follow(run, last.cursor, user=admin_user)) == feed.ApprovalClosed(approval.pk)
    assert (fresh(approval).state, Decision.objects.count()) == ("held", 0)


@on_sqlite
def test_an_operator_brings_back_the_draft_whose_redo_failed(database, root, task):
    def draft() -> str:
        provider.call("draft")
        return "Hello."

    def reply():
        return durable_agent.parallel([send.s(write())])

    write, send = task(PaidTask, draft), task(SendTask, post)
    run, approval = started(task(WorkflowTask, reply).s()), Approval.objects.get()
    provider.before("draft", Refused("No credit."))
    revise(run, redo=["draft"])
    drain()
    assert "a run above this one is being revised" in root.open(url(approval.run)).text

    page = root.open(url(run))
    assert "Bring back the result that draft had" in page.text
    root.press(page, run, "revise", **{f"step-{run.steps.get(state='failed').position}": "keep"})
    drain()

    assert (fresh(approval).state, provider.count("draft")) == ("pending", 1)


def token(visitor):
    return {"csrfmiddlewaretoken": visitor.client.cookies["csrftoken"].value}


@on_sqlite
@pytest.mark.parametrize(
    ("again", "keep", "is_same"),
    [("Hello.", [], True), ("Good day.", [], False), ("Good day.", ["post"], False)],
)
def test_pages_say_only_of_the_same_result_that_it_is(
    database, root, reply, words, again, keep, is_same
):
    run = started(reply)
    words.append(again)

    revise(run, redo=["draft"], keep=keep)
    drain()

    pages = [url(run), url(pending(run)), address(pending(run))]
    assert [SAME in root.open(one).text for one in pages] == [is_same] * 3


@on_sqlite
@pytest.mark.parametrize(
    ("reason", "said"),
    [
        (False, "This was withdrawn, because it is no longer needed."),
        (Stale(), "This was withdrawn, because it is no longer needed."),
        (Stale("<b>Kim</b> wrote again"), "This was withdrawn, because <b>Kim</b> wrote again."),
        (Stale("Kim has left."), "Kim has left."),
    ],
)
def test_the_reason_is_for_those_who_may_read_it(database, visitor, reply, reasons, reason, said):
    approval = pending(run := started(reply))
    reasons.append(reason)
    durable_agent.notify(run, "follow_up")
    drain()

    reviewer, onlooker = visitor("decide_approval"), visitor("view_approval", "view_run")
    assert [said in reviewer.open(one(approval)).text for one in (url, address)] == [True, True]
    assert ["Kim" in onlooker.open(url(one)).html for one in (approval, run)] == [False, False]
    assert (fresh(run).state, fresh(run).error.name) == ("cancelled", "Stale")


@on_sqlite
def test_a_precondition_that_returns_text_lets_the_send_go_on(database, reply, reasons):
    reasons.append("the customer wrote again")

    assert started(reply).reason == "approval"
