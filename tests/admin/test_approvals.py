"""The queue, and deciding."""

from contextlib import suppress

import pytest

import durable_agent
from durable_agent import Rejected, Review, SendTask, WorkflowTask
from durable_agent.models import Approval, Decision
from tests.admin.pages import list_url, url
from tests.admin.reviews import asked, decided, send
from tests.conftest import on_sqlite
from tests.site.tasks import Reply, deliver, main_job
from tests.support.world import advance, drain, fresh, pending, started


@pytest.fixture
def asked_with(task):
    def ask(by=None, **options):
        return pending(started(task(SendTask, send, **options).s("Hello"), by=by))

    return ask


@pytest.mark.usefixtures("database")
def test_a_reviewer_reads_approves_and_is_taken_to_the_next(visitor, provider):
    user = visitor("decide_approval")
    first, second = pending(started(main_job("Where is my card?"))), asked()

    page = user.open(url(first))
    assert "To ada@example.com Re: Where is my card? confidence 0.9" in page.text
    assert "Score 0.90" in page.text
    assert "Steps that led to it gather completed" in page.text
    assert page.forms[url(first, "approve")]["digest"] == first.digest

    following = user.press(page, first, "approve", note="Fine.\r\nReally.")
    drain()

    assert following.response.redirect_chain == [(url(second), 302)]
    assert provider.count("deliver") == 1
    assert Decision.objects.get().note == "Fine.\nReally."
    assert "Decisions so far user1 approve" in user.open(url(first)).text


@pytest.mark.usefixtures("database")
def test_the_queue_holds_what_is_pending_with_careful_review_first(root):
    done, old, doubtful, new = asked(), asked("Old"), asked(confidence=0.2), asked()
    following = root.do(done, "approve")
    queue = root.open(list_url(Approval))

    assert following.response.redirect_chain == [(url(doubtful), 302)]
    assert queue.rows == [doubtful, old, new]
    assert "ada@example.com · Old · 0.9" in queue.text
    assert root.open(list_url(Approval), state="approved").rows == [done]
    assert len(root.open(list_url(Approval), state="all").rows) == 4
    assert root.open(list_url(Approval), careful__exact="1").rows == [doubtful]
    assert root.open(list_url(Approval), q=str(old.run_id)).rows == [old]


@on_sqlite
def test_rejecting_needs_a_note_and_ends_at_the_empty_queue(database, root, provider):
    approval = asked()

    refused = root.do(approval, "reject", note="  ")
    assert (refused.status, fresh(approval).state, decided()) == (400, "pending", [])
    assert "needs a note" in refused.text

    queue = root.press(refused, approval, "reject", note="Wrong customer.")
    drain()
    assert queue.response.redirect_chain == [(list_url(Approval), 302)]
    assert (fresh(approval.run).state, provider.count("deliver")) == ("rejected", 0)


@on_sqlite
def test_careful_review_needs_a_note(database, root):
    approval = asked(confidence=0.2)
    assert "Careful review. The score is only 0.20" in root.open(url(approval)).text

    assert "Add a note that says what you checked" in root.do(approval, "approve").text
    assert fresh(approval).state == "pending"

    root.do(approval, "approve", note="I checked the account.")
    assert fresh(approval).state == "approved"


@on_sqlite
def test_a_failed_score_and_a_preview_are_shown(database, root, asked_with):
    approval = asked_with(score=lambda text: 1 / 0, preview=lambda text: {"customer": "Ada"})

    page = root.open(url(approval))

    assert "The score could not be worked out" in page.text
    assert "Preview customer Ada" in page.text


@on_sqlite
@pytest.mark.parametrize(
    ("typed", "status", "finding"),
    [
        ({"digest": "0" * 64, "note": "Mine."}, 409, "may not be what you saw"),
        ({"digest": "", "note": "Mine."}, 409, "may not be what you saw"),
        ({"note": "x" * 10_001}, 400, "limit of 10,000 characters"),
    ],
)
def test_a_refusal_says_why_and_keeps_the_note(database, root, typed, status, finding):
    approval = asked()

    page = root.do(approval, "approve", **typed)

    assert (page.status, fresh(approval).state, decided()) == (status, "pending", [])
    assert finding in page.text
    assert page.forms[url(approval, "approve")]["note"] == typed["note"]


@on_sqlite
@pytest.mark.parametrize("action", ["approve", "reject"])
def test_a_stale_page_decides_nothing_and_links_to_the_successor(database, root, reviewer, action):
    approval = asked()
    stale = root.open(url(approval))
    edits = {"reply.body": "Other words"}
    successor = durable_agent.approve(approval, user=reviewer, digest=approval.digest, edits=edits)

    page = root.press(stale, approval, action, note="My long note.")

    assert page.status == 409
    assert "reviewer edited the content. This page approves nothing." in page.text
    assert "What you typed was not saved My long note." in page.text
    assert url(successor) in page.links
    assert url(approval, "approve") not in page.forms
    assert not Decision.objects.filter(username="admin").exists()


@on_sqlite
def test_the_page_of_a_cancelled_run_approves_nothing(database, root):
    approval = asked()
    stale = root.open(url(approval))
    durable_agent.cancel(approval.run)

    assert "The run was cancelled." in root.press(stale, approval, "approve").text
    assert fresh(approval).state == "void"


@pytest.mark.usefixtures("database")
def test_a_review_is_shown_as_expired_before_any_worker_says_so(root, asked_with, monkeypatch):
    approval, other = asked_with(review=Review(expires=60)), asked()
    stale = root.open(url(approval))
    monkeypatch.setattr("tests.support.world.drain", lambda: None)
    advance(61)

    page = root.press(stale, approval, "approve")

    assert (page.status, fresh(approval).state) == (409, "pending")
    assert "Nobody decided by" in page.text
    assert url(approval, "approve") not in page.forms
    assert root.do(other, "approve").response.redirect_chain == [(list_url(Approval), 302)]


@on_sqlite
def test_a_double_click_is_one_decision(database, root):
    approval = asked()
    page = root.open(url(approval))

    statuses = [root.press(page, approval, "approve").status for _ in range(2)]

    assert (statuses, decided()) == ([200, 200], ["admin approve"])


@on_sqlite
@pytest.mark.parametrize("action", ["approve", "reject"])
def test_the_slower_of_two_reviewers_is_told_so(database, root, visitor, action):
    approval = asked()
    page = root.open(url(approval))
    visitor("decide_approval").do(approval, action, note="First.")

    page = root.press(page, approval, action, note="Second.")

    assert "Someone else has already" in page.text
    assert "What you typed was not saved Second." in page.text
    assert decided() == [f"user1 {action}"]
    assert f"This content was {fresh(approval).state} by user1 at" in page.text


@on_sqlite
def test_a_quorum_counts_people(database, visitor, asked_with):
    approval = asked_with(review=Review(quorum=2))
    first, second = visitor("decide_approval"), visitor("decide_approval")

    queue = first.do(approval, "approve")
    assert queue.response.redirect_chain == [(list_url(Approval), 302)]
    assert "It waits for 1 more to approve." in queue.text
    again = first.open(url(approval))
    assert "1 of the 2 needed" in again.text
    assert url(approval, "approve") not in again.forms

    second.do(approval, "approve")
    assert fresh(approval).state == "approved"


@on_sqlite
def test_the_review_says_who_decides(database, visitor, asked_with):
    named, other = visitor("view_approval"), visitor("decide_approval")
    approval = asked_with(review=Review(who=lambda user, run: user == named.user))

    assert (
        "You may not decide this: its review names other people." in other.open(url(approval)).text
    )
    assert other.do(asked(), "approve").response.redirect_chain == [(list_url(Approval), 302)]
    refused = other.post(url(approval, "approve"), digest=approval.digest, note="Let me.")
    assert (refused.status, "Let me." in refused.text) == (403, True)

    named.do(approval, "approve")
    assert fresh(approval).state == "approved"


@on_sqlite
def test_the_starter_is_told_why_they_may_not_decide(database, root, asked_with):
    approval = asked_with(by=root.user, review=Review(exclude_starter=True))

    assert "whoever started the run is excluded" in root.open(url(approval)).text


@on_sqlite
def test_a_review_whose_code_raises_lets_nobody_decide(database, root, asked_with, caplog):
    approval = asked_with(review=Review(who=lambda user, run: run.labels["team"]))

    page = root.post(url(approval, "approve"), digest=approval.digest)

    assert (page.status, fresh(approval).state) == (403, "pending")
    assert "the code of its review raised KeyError" in page.text
    assert "KeyError: 'team'" in caplog.text


@on_sqlite
def test_a_stale_page_shows_what_changed_and_keeps_the_edit(database, root, reviewer):
    approval = asked("Refund 10 pounds today")
    stale = root.open(url(approval))
    edits = {"body": "Refund 99 pounds today"}
    successor = durable_agent.approve(approval, user=reviewer, digest=approval.digest, edits=edits)

    page = root.press(stale, approval, "approve", **{"edit:reply.body": "My own words"})

    difference = "Refund <del>10</del><ins>99</ins> pounds today"
    assert (page.status, difference in page.html) == (409, True)
    assert "Your changes were not saved reply.body My own words" in page.text
    assert difference in root.open(url(successor)).html
    assert decided() == ["reviewer edit", "reviewer approve"]


@on_sqlite
def test_a_changed_preview_is_compared(database, root, asked_with):
    balance = [30]
    approval = asked_with(preview=lambda text: {"balance": balance[0]})
    balance[0] = 5
    root.do(approval, "approve")
    drain()

    page = root.open(url(pending(approval.run)))

    assert "Preview balance" in page.text
    assert "<del>30</del><ins>5</ins>" in page.html


@on_sqlite
def test_a_revision_is_compared_with_the_rejected_draft(database, root):
    first = pending(started(main_job("my card")))
    root.do(first, "reject", note="It is about a loan.")
    drain()
    durable_agent.revise(first.run, input="my loan")
    drain()

    page = root.open(url(second := pending(first.run)))

    assert "admin rejected it: It is about a loan." in page.text
    assert "my <del>card</del><ins>loan</ins>" in page.html
    assert url(second) in root.open(url(first)).links


@on_sqlite
def test_a_workflow_s_redraft_is_compared_with_the_rejected_draft(database, root, task):
    def agent():
        for body in ("Go away", "Go well"):
            with suppress(Rejected):
                deliver(Reply(to="ada@example.com", body=body))

    run = started(task(WorkflowTask, agent).s())
    root.do(pending(run), "reject", note="Rude.")
    drain()

    assert "Go <del>away</del><ins>well</ins>" in root.open(url(pending(run))).html


@on_sqlite
@pytest.mark.parametrize(
    ("codenames", "sees_content", "sees_results"),
    [
        (["view_approval"], False, False),
        (["decide_approval"], True, False),
        (["view_approval", "view_payload"], True, True),
    ],
)
def test_who_sees_the_content(database, visitor, reviewer, codenames, sees_content, sees_results):
    first = pending(started(main_job("Private")))
    options = {"edits": {"body": "Edited words"}, "note": "Quoted words"}
    second = durable_agent.approve(first, user=reviewer, digest=first.digest, **options)
    user = visitor(*codenames)

    pages = [user.open(url(first)), user.open(url(second))]
    listed = user.open(list_url(Approval), state="all")

    for page in (*pages, listed):
        assert ("Private" in page.html, "Edited words" in page.html) == (sees_content,) * 2
    assert ("Quoted words" in pages[0].html, first.digest in pages[0].html) == (sees_content,) * 2
    assert ("text Private" in pages[1].text) == sees_results


@on_sqlite
def test_those_whom_the_review_refuses_see_no_content(database, visitor, asked_with):
    user = visitor("decide_approval")
    reviews = [Review(exclude_starter=True), Review("auth.add_user"), Review(lambda *_: False)]

    for review in reviews:
        page = user.open(url(asked_with(by=user.user, review=review)))
        assert (page.status, "Hello" in page.html) == (200, False)
    assert "Hello" not in user.open(list_url(Approval)).html


@on_sqlite
def test_no_comparison_shows_a_version_that_is_for_other_reviewers(database, visitor, asked_with):
    user = visitor("decide_approval")
    approval = asked_with(
        review=lambda text: (
            Review(editable=["text"]) if text == "Hello" else Review("auth.add_user")
        )
    )

    done = user.do(approval, "approve", **{"edit:text": "Elsewhere"})

    assert "which someone else must approve" in done.text
    assert "Elsewhere" not in user.open(url(approval)).html


@on_sqlite
def test_an_erased_run_breaks_no_page(database, root, reviewer):
    first = asked("Private")
    second = durable_agent.approve(first, user=reviewer, digest=first.digest, edits={"body": "x"})
    stale = root.open(url(last := asked("Private")))
    durable_agent.cancel(last.run)
    drain()
    for approval in (first, last):
        durable_agent.erase(approval.run)

    pages = [root.open(url(one)) for one in (first, second)]
    pages += [
        root.open(list_url(Approval), state="all"),
        root.press(stale, last, "reject", note="x"),
    ]

    assert [page.status for page in pages] == [200, 200, 200, 409]
    assert all("erased" in page.text for page in pages)
    assert not any("Private" in page.html for page in pages[:3])


@pytest.mark.usefixtures("database")
def test_the_list_quotes_encrypted_content(root, configure):
    configure(ENCRYPTION_KEYS=["k" * 40])
    asked("Short words"), asked("Long words " * 10_000)

    text = root.open(list_url(Approval)).text

    assert ("Short words" in text, "Large content" in text) == (True, True)
