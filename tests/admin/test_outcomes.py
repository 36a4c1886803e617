"""What became of an approval: on its page, in the list, outside the admin and in the commands."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from django.contrib.auth.models import User
from django.db import connections
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from playwright.sync_api import expect

import durable_agent
from durable_agent import Backoff, NotSent, Refused, Rejected, Review, SendTask, WorkflowTask
from durable_agent.models import Approval, Run
from durable_agent.reports.operation_record import when
from durable_agent.senders import Sent, send_email
from tests.admin.browser import PHONE
from tests.admin.pages import Visitor, list_url, url
from tests.admin.reviews import asked, send
from tests.admin.test_plans import multiply, scans
from tests.commands.conftest import manage  # noqa: F401
from tests.conftest import on_sqlite, only_on_postgresql
from tests.senders.conftest import EMAIL, mail_settings, serve  # noqa: F401
from tests.site.tasks import deliver
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, pending, started

SECRET = "Card 4242 is frozen."


@pytest.fixture
def reader(visitor):
    return visitor("decide_approval", "view_payload")


@pytest.fixture
def approve(reviewer, task):
    """Starts a send with these options and approves it. Returns the approval."""

    def approve(**options):
        approval = pending(run := started(task(SendTask, send, **options).s("Hello")))
        approved(run, reviewer)
        return approval

    return approve


def said(user, approval):
    """The state and the words on its page. Its row in the list must begin with the same words."""
    page = user.open(url(approval))
    send = page.response.context["outcome"].send
    assert str(send) in page.text
    assert str(send)[:100] in user.open(list_url(Approval), state="all").text
    assert ("da-status da-good" in page.html) == (send.state == "sent")
    return send.state, str(send)


def unsent(user):
    return set(user.open(list_url(Approval), state="unsent").rows)


def resolve(approval, user, **how):
    advance(600)
    durable_agent.resolve(fresh(approval.operation), attempt=1, user=user, note="Looked.", **how)
    drain()


def work():
    """Playwright's event loop is in this thread, where a workflow would take it for its own."""
    with ThreadPoolExecutor(1) as worker:
        worker.submit(drain).result()
        worker.submit(connections.close_all)


def test_a_reviewer_learns_what_became_of_each_reply(browse, staff, serve, task):  # noqa: F811
    def support(address: str) -> str:
        for body in ("First try.", "Second try."):
            try:
                send_email(EMAIL | {"to": address.split(), "body": body})
                return "Answered."
            except Rejected:
                continue
            except Refused:
                break
        return "Left to a person: the reply did not get through."

    (server := serve({})).refusals["gone@example.com"] = "550 No such user here"
    supporting = task(WorkflowTask, support)
    addresses = ("ada@example.com", "gone@example.com", "bob@example.com gone@example.com")
    runs = [durable_agent.start(supporting.s(to)) for to in addresses]
    work()
    good, bad, half = map(pending, runs)
    page = browse(staff("rae", "decide_approval", "view_payload"), url(good))
    status = page.locator(".da-status")

    page.get_by_label("Note").fill("Too curt.")
    page.get_by_role("button", name="Reject").click()
    for following in (bad, half):
        page.wait_for_url(f"**{url(following)}")
        page.get_by_role("button", name="Approve", exact=True).click()
    page.wait_for_url(f"**{list_url(Approval)}")
    page.goto(url(bad))
    expect(status).to_contain_text("Not sent yet: It waits for a worker.")
    work()
    page.goto(url(good))
    page.get_by_role("link", name="Open the next draft").click()
    expect(page.locator(".da-content")).to_contain_text("Second try.")
    second = page.url
    page.get_by_text("Edit before approving").click()
    page.get_by_label("subject").fill(" ")
    page.get_by_role("button", name="Approve with changes").click()
    expect(page.locator(".da-field .errorlist")).to_contain_text("The edit leaves subject empty")
    page.get_by_label("subject").fill(EMAIL["subject"])
    page.get_by_role("button", name="Approve").click()
    page.wait_for_url(f"**{list_url(Approval)}")
    work()

    page.goto(second)
    expect(status).to_contain_text("Sent at 20")
    page.goto(url(bad))
    expect(status).to_contain_text("Not sent: ")
    expect(status).to_contain_text("550 No such user here")
    expect(page.locator(".da-good")).to_have_count(0)
    expect(page.locator(".da-afterwards")).to_contain_text("Left to a person: the reply did not")
    page.goto(list_url(Approval) + "?state=all")
    rows = page.locator("#result_list tbody .field-status")
    expect(rows).to_contain_text(["Partly sent at", "Not sent: ", "Sent at", "Open the next draft"])
    expect(rows.first).to_contain_text("gone@example.com: 550 No such user here")
    page.get_by_role("link", name="approved, not sent").click()
    expect(rows).to_contain_text(["Partly sent at", "Left to a person"])
    expect(rows).to_have_count(2)
    page.set_viewport_size({"width": PHONE, "height": 800})
    assert page.locator("#result_list").bounding_box()["width"] <= PHONE
    assert [one.rcpt_tos for one in server.stored] == [["bob@example.com"], ["ada@example.com"]]


@on_sqlite
@pytest.mark.usefixtures("database")
class TestWords:
    def test_sent_names_the_time_and_a_refusal_its_reason(self, reader, visitor, approve):
        sent = approve()
        provider.before("send", Refused(SECRET))
        refused = approve()

        at = when(sent.operation.observations.get().observed_at)
        assert said(reader, sent) == ("sent", f"Sent at {at}.")
        assert said(reader, refused) == ("not_sent", f"Not sent: {SECRET}")
        assert "The run has failed." in reader.open(url(refused)).text
        without_payloads = visitor("decide_approval")
        assert said(without_payloads, refused) == ("not_sent", "Not sent: It was refused.")
        assert SECRET not in without_payloads.open(url(refused)).html
        durable_agent.erase(refused.run)
        assert said(reader, refused) == ("not_sent", "Not sent: It was refused.")

    def test_what_waits_says_why_until_it_is_cancelled(self, reader, approve, configure, reviewer):
        provider.before("send", NotSent("No route."))
        waiting = {"The last try: No route.": approve()}
        waiting["held until its verify check passes"] = approve(verify=lambda: False)
        durable_agent.pause("post")
        waiting["The channel post is paused."] = approve(channel="post")
        configure(SEND_ENABLED=False)
        waiting["Sending is closed"] = last = approve()

        for why, approval in waiting.items():
            state, words = said(reader, approval)
            assert (state, words.startswith("Not sent yet: ")) == ("not_sent_yet", True)
            assert why in words
        durable_agent.cancel(last.run, user=reviewer)
        assert said(reader, last)[1] == "Not sent: The run was cancelled. Cancelled by reviewer."
        assert (unsent(reader), provider.count("send")) == (set(waiting.values()), 0)

    def test_an_outage_and_a_duplicate(self, reader, approve):
        twice = approve(ref=str)
        durable_agent.observe(twice.operation_id, durable_agent.Found("another"))
        provider.before("send", *[NotSent("No route.")] * 5)
        *_, held = [approve() for _ in range(6)]

        assert said(reader, twice)[1].startswith("Sent more than once.")
        assert "holds its calls until its provider answers again" in said(reader, held)[1]

    def test_a_caught_error_is_not_sent_while_the_run_goes_on(self, reader, reviewer, task):
        def support() -> dict:
            try:
                sending("Hello")
            except NotSent:
                durable_agent.wait_for("taken_over")
            return {"left_to": "Bob"}

        sending = task(SendTask, send, retries=Backoff(attempts=1))
        provider.before("send", NotSent("No route."))
        approval = pending(run := started(task(WorkflowTask, support).s()))
        approved(run, reviewer)

        assert said(reader, approval) == ("not_sent", "Not sent: No route.")
        assert "The run goes on. The workflow waits for the" in reader.open(url(approval)).text
        durable_agent.notify(run, "taken_over")
        drain()
        assert said(reader, approval) == ("not_sent", "Not sent: No route.")
        assert "has completed. Its result: left_to: Bob" in reader.open(url(approval)).text
        assert "Bob" not in Visitor(Client(), reviewer).open(url(approval)).html
        assert unsent(reader) == {approval}

    def test_an_unknown_outcome_is_neither_until_it_is_settled(self, reader, approve, reviewer):
        provider.after("send", TimeoutError(), TimeoutError())
        found, lost = approve(), approve()
        assert said(reader, found)[1].startswith("Nobody knows whether it was sent. Somebody must")

        resolve(found, reviewer, happened="message-1")
        resolve(lost, reviewer, abandon=True)

        assert said(reader, found)[1].startswith("Sent. reviewer confirmed that at 20")
        state, words = said(reader, lost)
        assert (state, words.startswith("Given up by reviewer at 20")) == ("given_up", True)
        assert words.endswith("It may have been sent all the same.")

    def test_a_call_in_flight_and_an_answer_that_says_no(self, reader, reviewer, task):
        def refund() -> dict:
            during.append(said(reader, approval)[0])
            return {"status": "failed"}

        during, succeeded = [], lambda answer: answer["status"] == "succeeded"
        approval = pending(run := started(task(SendTask, refund, outcome=succeeded).s()))
        approved(run, reviewer)

        state, words = said(reader, approval)
        assert (during, state, unsent(reader)) == (["sending"], "disputed", {approval})
        assert (words[:14], words[-14:]) == ("Not confirmed:", "status: failed")

        resolve(approval, reviewer, happened=fresh(approval.operation).effects[0])
        assert said(reader, approval)[1].endswith("The provider's answer was: status: failed")

    def test_a_call_whose_worker_died_is_not_being_sent(self, reader, root, approve):
        provider.after("send", Crash())
        approval = approve()
        Run.objects.update(holder="on another host")

        state, words = said(reader, approval)
        assert (state, "No worker is alive" in words) == ("unknown", True)
        assert "No worker is alive" in root.open(url(approval.operation)).text

    def test_it_is_undone_only_once_its_compensation_has_left(
        self, reader, approve, reviewer, task
    ):
        def undo(effect: str) -> None:
            provider.call("undo")

        approval = approve(ref=str, compensate=task(SendTask, undo))
        undoing = durable_agent.compensate(approval.operation, effect="1", user=reviewer, note="No")
        drain()
        assert said(reader, approval)[1].endswith("to undo it, which is not known to be done.")

        approved(undoing, reviewer)

        state, words = said(reader, approval)
        assert (state, ", and then undone. reviewer asked" in words) == ("undone", True)

    def test_a_replaced_version_does_not_claim_its_successors_send(self, reader, reviewer, task):
        price = ["5"]
        run = started(task(SendTask, send, preview=lambda: price[0]).s("Hello"))
        first, price[0] = pending(run), "6"
        second = pending(approved(run, reviewer))
        durable_agent.pause()
        approved(run, reviewer)
        assert unsent(reader) == {second}
        durable_agent.unpause()
        advance(0)

        assert (said(reader, first)[0], said(reader, second)[0]) == ("not_sent", "sent")
        assert url(second) in reader.open(url(first)).links

    def test_a_workflows_approval_sends_nothing(self, reader, reviewer, task):
        def plan() -> None:
            durable_agent.approval("A plan", title="The plan")
            deliver({"to": "ada@example.com", "body": "Hello"})

        approval = pending(run := started(task(WorkflowTask, plan).s()))
        following = pending(approved(run, reviewer))

        for page in (reader.open(url(approval)), reader.open(list_url(Approval), state="approved")):
            assert ("Sent" in page.text, "da-good" in page.html) == (False, False)
            assert ("Open the next approval" in page.text, url(following) in page.links) == (1, 1)
        durable_agent.reject(following, user=reviewer, note="No.")
        drain()
        assert unsent(reader) == set()

    def test_a_customer_learns_only_whether_it_was_carried_out(self, task):
        ada = Visitor(Client(), User.objects.create_user("ada"))
        paying = task(SendTask, send, review=Review(who="starter"))
        for error, words in [
            (None, "Approved. It was carried out on"),
            (Refused(SECRET), "Approved. It has not been carried out. You"),
            (NotSent(SECRET), "Approved. It has not been carried out yet."),
            (TimeoutError(SECRET), "Approved. It is not certain that it was carried out"),
        ]:
            provider.before("send", error)
            approval = pending(run := started(paying.s("Hello"), by=ada.user))
            approved(run, ada.user)

            page = ada.open(reverse("durable:approval", args=[approval.pk]))
            assert (words in page.text, "da-notice da-good" in page.html) == (True, error is None)
            assert SECRET not in page.html

    def test_the_commands_say_the_same(self, approve, manage, reviewer):  # noqa: F811
        provider.before("send", Refused(SECRET))
        approval, _ = approve(), asked()

        assert f"Not sent: {SECRET}" in manage("list", "approvals").out
        assert f"Not sent: {SECRET}" in manage("show", str(approval.run_id)).out
        listed = json.loads(manage("list", "approvals", "--json", "--user", "reviewer").out)
        assert [one["send"] for one in listed["approvals"]] == [
            None,
            {"state": "not_sent", "at": None, "detail": "Not sent: It was refused."},
        ]

    def test_a_row_has_its_votes_and_its_previews_sentence(self, reader, visitor, approve):
        approve(review=Review(quorum=2), preview=lambda text: "Refund 12.50 <b>USD</b>.")

        assert "1 of 2 approvals" in (text := reader.open(list_url(Approval)).text)
        assert "Refund 12.50 <b>USD</b>. Hello" in text
        assert "12.50" not in visitor("view_approval").open(list_url(Approval)).html


def test_a_mail_is_still_partly_sent_once_it_is_erased(database, reader, reviewer, task):
    def mail() -> Sent:
        return Sent(message_id="<1@example.com>", refused={"gone@example.com": "550 Gone"})

    approval = pending(run := started(task(SendTask, mail).s()))
    durable_agent.erase(approved(run, reviewer))

    state, words = said(reader, approval)
    assert (state, "gone@" in words, unsent(reader)) == ("partly_sent", False, {approval})


def test_the_list_makes_no_query_for_each_row(database, reader, approve):
    def count(state):
        with CaptureQueriesContext(connections[database]) as queries:
            rows = reader.open(list_url(Approval), state=state).rows
        return len(queries), len(rows)

    def add_rows():
        provider.before("send", None, Refused(SECRET), NotSent(SECRET))
        return [approve() for _ in range(3)]

    add_rows()
    (all_queries, _), (unsent_queries, _) = count("all"), count("unsent")
    add_rows()

    assert (count("all"), count("unsent")) == ((all_queries, 6), (unsent_queries, 4))


@only_on_postgresql
def test_the_filter_finds_its_few_rows_by_indexes(database, reader, approve):
    sent = fresh(approve())
    provider.before("send", Refused(SECRET))
    refused = approve()
    multiply(sent.operation, id="md5(n::text)::uuid")
    multiply(sent, operation_id="md5(n::text)::uuid")

    assert unsent(reader) == {refused}
    assert "Seq Scan" not in scans(partial(unsent, reader), "approval")
    found = scans(partial(unsent, reader), "operation")
    assert ("durable_operation_state" in found, "Seq Scan" in found) == (True, False)
