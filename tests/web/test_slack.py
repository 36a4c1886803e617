"""Approvals in Slack, against a stand-in: what the message shows, and what a click may do."""

import json
import subprocess
import sys
from functools import partial

import pytest
from django.contrib.auth.models import User
from django.db import connections
from django.test import Client
from django.urls import reverse

import durable_agent
from durable_agent import Review, SendTask, WorkflowTask, cli, conf
from durable_agent.models import Activity, Decision, Notice, Receipt
from durable_agent.reports.statements import unverified
from durable_agent.senders import Attachment, Email, EmailTask
from durable_agent.slack import client as slack_client
from durable_agent.slack import posting
from durable_agent.store import transitions
from durable_agent.store.loaded import locked
from durable_agent.sweeper import sweeps
from tests.commands.conftest import manage
from tests.conftest import on_postgresql, on_sqlite
from tests.site import app
from tests.support import slack as stand_in
from tests.support import tenants
from tests.support.slack import CHANNEL, LOST, OTHER_CHANNEL, buttons, shown, signed, texts
from tests.support.world import advance, approved, drain, fresh, pending, started

__all__ = ["manage"]

FORM = "application/x-www-form-urlencoded"
in_a_transaction = pytest.mark.parametrize(
    "database", [pytest.param("default", marks=pytest.mark.django_db)]
)


@pytest.fixture(scope="module")
def server():
    yield (server := stand_in.Slack())
    server.close()


@pytest.fixture
def slack(server, database, configure):
    configure(SITE_URL="https://example.com", **server.settings)
    server.reset()
    return server


@pytest.fixture
def ask(slack, task, provider):
    """Starts a refund that asks in Slack, and sweeps."""

    def refund(details: dict) -> None:
        provider.call("refund", details)

    def ask(details=None, options=None, labels=None, **review):
        review = Review(**{"slack": CHANNEL, **review})
        sender = task(SendTask, refund, review=review, **options or {})
        run = started(sender.s(details or {"order": "A-17"}), labels=labels)
        sweeps.sweep()
        return run

    return ask


@pytest.fixture
def manager(slack, staff):
    """Makes a user who may decide, and gives their id in Slack."""

    def make(name="ada", *, permissions=("decide_approval",), **in_slack):
        User.objects.filter(pk=staff(name, *permissions).pk).update(email=f"{name}@example.com")
        return slack.member(**{"email": f"{name.title()}@Example.com", **in_slack})

    return make


def post(body, headers=None):
    client = Client(enforce_csrf_checks=True)
    headers = signed(body) if headers is None else headers
    return client.post(reverse("durable:slack"), body, FORM, headers=headers)


@pytest.fixture
def press(slack):
    def press(action, member, message=None, **options):
        body = slack.click(message or slack.messages[-1], action, member, **options)
        assert post(body).status_code == 200
        sweeps.sweep()
        drain()

    return press


# The message


def test_a_click_approves_once_and_the_message_says_so(slack, ask, manager, provider):
    run, ada = ask(options={"preview": lambda details: "Ada gets $12.50"}), manager()
    [message] = slack.messages
    assert "details / order\nA-17\nPreview\nAda gets $12.50" in shown(message)
    assert f"<https://example.com/durable/approvals/{pending(run).pk}/|" in shown(message)

    body, calls = slack.click(message, "approve", ada), len(slack.calls)
    for one in (body, body, slack.click(message, "approve", ada)):
        assert post(one).status_code == 200
    assert len(slack.calls) == calls, "The answer must not wait for Slack."
    advance(0)

    assert (fresh(run).state, provider.count("refund")) == ("completed", 1)
    [message] = slack.messages
    assert "Approved by ada.\ndetails / order" in shown(message)
    assert (buttons(message), slack.private, slack.calls.count("users.info")) == ({}, [], 2)
    [receipt] = Receipt.objects.filter(kind="decision")
    via = unverified(receipt.envelope)["predicate"]["via"]
    assert via == {"service": "slack", "workspace": stand_in.WORKSPACE, "user": ada}


@on_sqlite
def test_its_receipt_verifies_live_and_offline(ask, manager, press, manage, tmp_path):
    ask()
    press("approve", manager())
    assert manage("verify").code == 0
    for name in ("receipts", "keys"):
        (tmp_path / name).write_text(manage("export", name).out)
    assert cli.main(["verify", str(tmp_path / "receipts"), "--keys", str(tmp_path / "keys")]) == 0
    assert Receipt.objects.filter(kind="decision").count() == 1


@in_a_transaction
def test_content_stays_text_and_mentions_nobody(slack, ask):
    hostile = "<!channel> <@U1> *bold* :tada: <https://evil.example|your bank> &lt; \nAmount\n$1"
    long = "<&é" * 700
    ask({hostile: hostile, "long": long, "nothing": [""]})
    [message] = slack.messages
    *plain, link = texts(message)
    assert {(one["type"], one["emoji"]) for one in plain} == {("plain_text", False)}
    assert not {"<", ">"} & set("".join(one["text"] for one in plain) + message["text"])
    assert (link["verbatim"], "evil" in link["text"]) == (True, False)
    assert [message[key] for key in ("unfurl_links", "unfurl_media")] == [False, False]
    assert f"details / {hostile}\n{hostile}" in shown(message)
    assert long in shown(message).replace("\n", "")
    assert all(one.get("expand") for one in message["blocks"] if one["type"] == "section")
    assert buttons(message).keys() == {"approve", "reject"}


@in_a_transaction
def test_what_cannot_be_shown_whole_gets_only_a_link(slack, ask):
    mail = {"to": "ada@example.com", "body": "Secret"}
    cases = [
        ("is too long", {"details": {"text": "Secret" * 2_000}}),
        ("is too long", {"details": {"text": "Secret" + "&" * 2_500}}),
        ("is too long", {"details": {"rows": ["Secret"] * 30}}),
        ("is too long", {"options": {"preview": lambda details: "Secret" * 2_000}}),
        ("has HTML", {"details": {**mail, "html": "<b>Secret</b>"}}),
        ("has a file", {"details": {"name": "Secret", "pdf": b"%PDF"}}),
        ("has characters that cannot be seen", {"details": {"to": "Secret\u202e"}}),
        ("is in careful review", {"details": mail, "options": {"score": lambda details: 0.1}}),
    ]
    for why, case in cases:
        ask(**case)
        message = slack.messages.pop()
        assert (f"It {why}" in shown(message), buttons(message)) == (True, {}), why
        assert "Secret" not in json.dumps(message)
        assert "/durable/approvals/" in shown(message)


@in_a_transaction
def test_an_email_is_shown_with_every_header_unless_it_has_a_file(slack, task):
    def notice(email: Email) -> None: ...

    sender = task(EmailTask, notice, review=Review(slack=CHANNEL))
    email = partial(Email, to="ada@example.com", subject="Hi", body="Text", bcc="eve@example.com")
    started(sender.s(email(headers={"In-Reply-To": "<1@example.com>"})))
    started(sender.s(email(attachments=[Attachment(filename="a.txt", content=b"Secret")])))
    sweeps.sweep()
    plain, with_file = slack.messages
    for field in ["Subject\nHi", "Bcc\neve@", "Body\nText", "In-Reply-To\n<1@example.com>"]:
        assert field in shown(plain)
    assert (len(buttons(plain)), buttons(with_file)) == (2, {})
    assert "It has a file" in shown(with_file)


@in_a_transaction
def test_a_tenants_content_goes_only_where_the_review_chooses(slack, ask, reviewer):
    def outcome(**options):
        approved(ask(**options), reviewer)
        sweeps.sweep()
        found = [slack.messages.pop() for _ in list(slack.messages)]
        return [(one["channel"], "A-17" in shown(one), "reviewer" in shown(one)) for one in found]

    acme = {"tenant": "acme"}
    own = {"acme": OTHER_CHANNEL}
    assert outcome(labels=acme) == outcome(slack_content=False) == [(CHANNEL, False, False)]
    assert outcome(labels=acme, slack_content=True) == [(CHANNEL, True, True)]
    chosen = {"slack": lambda run: own.get(run.labels["tenant"])}
    assert outcome(labels=acme, **chosen) == [(OTHER_CHANNEL, True, True)]
    assert outcome(labels={"tenant": "globex"}, **chosen) == outcome(slack=None) == []


@on_postgresql
def test_the_message_follows_what_happens_elsewhere(slack, ask, reviewer):
    def status(place=-1):
        sweeps.sweep()
        message = slack.messages[place]
        return shown(message).splitlines()[1], bool(buttons(message))

    run = ask(quorum=2, editable=["details.order"])
    assert status() == ("Waits for a decision, with 0 of 2 approvals.", True)
    approved(run, reviewer)
    assert status() == ("Waits for a decision, with 1 of 2 approvals by reviewer.", True)
    approved(run, reviewer, edits={"details.order": "B-18"})
    assert status(0) == ("Edited by reviewer. A new version has replaced this one.", False)
    assert ("B-18" in shown(slack.messages[1]), status(1)[1]) == (True, True)
    durable_agent.cancel(run)
    assert status() == ("Withdrawn. This version no longer counts.", False)

    ask(expires=60)
    advance(61)
    assert status() == ("Expired. Nobody decided in time.", False)


@on_postgresql
def test_an_update_that_is_overtaken_is_made_again(slack, ask, reviewer):
    def reject_and_update():
        durable_agent.reject(pending(run), user=reviewer, note="No.")
        sweeps.sweep()
        connections.close_all()

    approved(run := ask(quorum=2), reviewer)
    slack.faults["chat.update"].append(reject_and_update)
    sweeps.sweep()
    assert "Rejected by reviewer." in shown(slack.messages[0])


@on_sqlite
def test_erasing_takes_the_content_out_of_slack(slack, ask, manager, press):
    run, ada = ask(), manager()
    message = slack.messages[0]
    press("reject", ada, note="Not ours.")
    post(slack.click(message, "reject", ada, note="A private note."))
    slack.faults["chat.update"].append("internal_error")
    durable_agent.erase(run)
    assert not Notice.objects.exclude(click=None).exists()
    advance(0)
    assert "A-17" in shown(slack.messages[0])
    advance(10)
    assert "A-17" not in json.dumps(slack.messages)
    assert "Rejected.\nIts content has been erased." in shown(slack.messages[0])


@on_postgresql
def test_a_failed_runs_message_loses_its_buttons_when_it_expires(slack, task):
    def plan() -> None:
        if is_broken:
            raise ValueError("A deploy broke it.")
        durable_agent.approval("A plan", title="Plan", review=Review(slack=CHANNEL, expires=60))

    is_broken = False
    run = started(task(WorkflowTask, plan).s())
    is_broken = True
    with locked(run.pk) as loaded:
        transitions.wake(loaded)
    drain()
    advance(0)
    assert (fresh(run).state, bool(buttons(slack.messages[0]))) == ("failed", True)

    advance(61)

    assert "Expired." in shown(slack.messages[0])
    assert not buttons(slack.messages[0])


@on_sqlite
def test_pruning_a_failed_run_closes_its_message(slack, task, manage):
    def plan() -> None:
        if is_broken:
            raise ValueError("A deploy broke it.")
        review = Review(slack=CHANNEL, slack_content=False)
        durable_agent.approval("A plan", title="The plan", review=review)

    is_broken = False
    run = started(task(WorkflowTask, plan).s())
    sweeps.sweep()
    is_broken = True
    with locked(run.pk) as loaded:
        transitions.wake(loaded)
    advance(0)
    assert (fresh(run).state, "Waits" in shown(slack.messages[0])) == ("failed", True)
    assert manage("prune", "--older-than", "0s", "--failed").code == 0
    assert fresh(run).pruned_at
    sweeps.sweep()
    assert "Withdrawn." in shown(slack.messages[0])


@in_a_transaction
def test_a_burst_ends_in_one_summary(slack, ask, monkeypatch):
    monkeypatch.setattr(posting, "MAX_A_MINUTE", 2)
    runs = [ask() for _ in range(7)]
    assert len(slack.messages) == 3
    durable_agent.cancel(runs[3])
    advance(301)
    assert "3 more wait" in shown(slack.messages[3])
    assert f"approvals/{pending(runs[-1]).pk}/" in shown(slack.messages[3])
    ask()
    assert (len(slack.messages), len(buttons(slack.messages[-1]))) == (5, 2)


# When Slack fails


@in_a_transaction
def test_a_failure_is_retried_and_holds_up_nothing_else(slack, ask, manager, mailoutbox):
    manager()
    slack.faults["chat.postMessage"] += ["internal_error"] * 2
    ask(mail=True)
    durable_agent.cancel(ask())
    lost = ask(slack="C0GONE")
    assert (len(mailoutbox), slack.messages) == (1, [])
    assert "invite the app" in Activity.objects.get(run_id=lost.pk, action="error").subject
    advance(5)
    advance(900)
    assert (len(mailoutbox), len(slack.messages)) == (1, 1)


@in_a_transaction
def test_an_error_in_the_choice_of_a_channel_shows_on_the_run(slack, ask):
    ask(slack=lambda run: run.labels["team"])
    said = Activity.objects.get(action="error").subject
    assert "slack= of a review raised KeyError at test_slack.py" in said


@in_a_transaction
def test_it_waits_as_long_as_slack_asks(slack, ask):
    slack.faults["chat.postMessage"].append("ratelimited")
    ask()
    advance(50)
    assert slack.calls == ["chat.postMessage"]
    advance(11)
    assert len(slack.messages) == 1


@in_a_transaction
def test_a_lost_answer_leaves_a_copy_with_no_content(slack, ask):
    slack.faults["chat.postMessage"].append(LOST)
    slack.faults["chat.update"].append(LOST)
    ask()
    assert len(slack.messages) == 1
    advance(5)
    advance(10)
    copy, message = slack.messages
    assert ("A-17" in shown(copy), buttons(copy), len(buttons(message))) == (False, {}, 2)


@in_a_transaction
@pytest.mark.parametrize("error", ["invalid_blocks", "message_not_found", "edit_window_closed"])
def test_an_update_that_slack_will_never_take_is_not_retried(slack, ask, error):
    slack.faults["chat.update"].append(error)
    ask()
    assert (buttons(slack.messages[0]), Notice.objects.count()) == ({}, 0)


# Clicks


@in_a_transaction
def test_only_a_fresh_request_that_slack_signed_counts(slack, ask, manager, configure, client):
    ask()
    body = slack.click(slack.messages[0], "approve", manager())
    for headers in [
        {},
        signed(body, secret="another-secret-of-some-length"),
        signed(body, age=310),
        signed(body, age=-310),
        signed(body + "&"),
        {**signed(body), "X-Slack-Request-Timestamp": "9" * 400},
        {**signed(body), "X-Slack-Signature": "é"},
    ]:
        assert post(body, headers).status_code == 403
    elsewhere = slack.click({**slack.messages[0], "ts": "1.1"}, "approve", manager("bob"))
    for other in ["", "payload=[]", "payload={", elsewhere]:
        assert post(other).status_code == 200
    assert client.get(reverse("durable:slack")).status_code == 405
    configure(**dict.fromkeys(setting.name for setting in slack_client.SETTINGS))
    assert post(body).status_code == 404
    assert not Notice.objects.exists()


@in_a_transaction
def test_a_refused_click_is_explained_to_that_person_alone(slack, ask, manager, press, configure):
    configure(VISIBLE=tenants.visible)
    run = ask(labels={"tenant": "acme"}, slack_content=True)
    before, inactive, twin = slack.messages[0], manager("left"), manager("twin")
    User.objects.filter(username="left").update(is_active=False)
    User.objects.create(username="other", email="TWIN@example.com")
    ada = manager()
    for member, options, said in [
        (ada, {"team": "T0THEIRS"}, "own Slack workspace"),
        (manager("guest", team_id="T0THEIRS"), {}, "own Slack workspace"),
        (manager("bot", is_bot=True), {}, "own Slack workspace"),
        (manager("new", is_email_confirmed=False), {}, "no confirmed e-mail"),
        (slack.member("nobody@example.com"), {}, "no active user"),
        (inactive, {}, "no active user"),
        (twin, {}, "Several users"),
        (manager("clerk", permissions=()), {}, "clerk, may not decide"),
        (manager("globex-boss"), {}, "may not decide"),
        (ada, {"value": f"{pending(run).pk}:{'0' * 64}"}, "cannot be decided here"),
    ]:
        press("approve", member, **options)
        told, text = slack.private.pop()
        assert (told, said in text) == (member, True), text
    assert (Decision.objects.count(), slack.messages) == (0, [before])


@in_a_transaction
def test_rejecting_takes_the_note_from_the_message(slack, task, manager, press, configure):
    configure(ENCRYPTION_KEYS=["k" * 32])

    def plan() -> str:
        review = Review(lambda user, run: user.username == "ada", slack=CHANNEL)
        try:
            return durable_agent.approval("A plan", title="The plan", review=review)
        except durable_agent.Rejected as rejected:
            return rejected.note

    run, ada = started(task(WorkflowTask, plan).s()), manager(permissions=())
    sweeps.sweep()
    [message] = slack.messages
    press("reject", ada, note=" ")
    assert "needs a note" in slack.private.pop()[1]

    post(slack.click(message, "reject", ada, note="Too dear."))
    with connections["default"].cursor() as cursor:
        cursor.execute("SELECT click FROM durable_agent_notice")
        assert "dear" not in str(cursor.fetchall())
    advance(0)
    assert fresh(run).result == "Too dear."
    press("approve", manager("bob"), message)
    assert "too late. Rejected." in slack.private.pop()[1]


@in_a_transaction
def test_a_site_can_map_its_own_users(slack, ask, reviewer, press, configure):
    known = slack.member(None)
    configure(SLACK_USER=lambda member: reviewer if member["id"] == known else None)
    run = ask()
    press("approve", slack.member(None))
    assert fresh(run).state == "waiting"
    press("approve", known)
    assert fresh(run).state == "completed"


@in_a_transaction
@pytest.mark.parametrize(("failures", "state"), [(3, "completed"), (4, "waiting")])
def test_a_click_outlasts_a_short_outage(slack, ask, manager, press, failures, state):
    run = ask()
    slack.faults["users.info"] += ["internal_error"] * failures
    press("approve", manager())
    for _ in range(5):
        advance(16)
    assert fresh(run).state == state
    assert ["Press again" in text for _, text in slack.private] == [True] * (state == "waiting")


@on_sqlite
def test_in_eager_mode_a_click_decides_at_once(slack, ask, manager, monkeypatch):
    run = ask()
    monkeypatch.setitem(app.conf.changes, "task_always_eager", True)
    post(slack.click(slack.messages[0], "approve", manager()))
    assert (fresh(run).state, buttons(slack.messages[0])) == ("completed", {})


# Where it is not wanted


@in_a_transaction
def test_the_test_kit_does_not_call_the_real_slack(durable, ask, configure, monkeypatch):
    monkeypatch.setattr(slack_client, "call", lambda *_, **__: pytest.fail("Slack was called."))
    configure(SLACK_API_URL=conf.SLACK_API_URL.default)
    assert (ask().state, Notice.objects.count()) == ("waiting", 0)


def test_a_site_without_slack_never_imports_its_sdk():
    program = (
        "import sys, django; django.setup(); from django.core import checks; checks.run_checks(); "
        "sys.exit('slack_sdk' in sys.modules or 'durable_agent.web.slack' not in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@on_sqlite
def test_a_held_approval_has_no_buttons_until_it_stands_again(slack, ask, manager, provider):
    run, ada = ask(), manager()
    click = slack.click(slack.messages[0], "approve", ada)

    durable_agent.revise(run)
    post(click)
    sweeps.sweep()
    assert ("On hold." in shown(slack.messages[0]), buttons(slack.messages[0])) == (True, {})
    assert ("is being revised" in str(slack.private), Decision.objects.count()) == (True, 0)

    drain()
    sweeps.sweep()
    assert set(buttons(slack.messages[0])) == {"approve", "reject"}


@on_sqlite
@pytest.mark.parametrize("with_content", [True, False])
def test_why_it_was_withdrawn_is_shown_only_beside_its_content(slack, ask, with_content):
    reasons = []

    def is_wanted():
        if reasons:
            raise durable_agent.Stale(*reasons)
        return True

    run = ask(options={"precondition": is_wanted}, slack_content=with_content)
    reasons.append("the order was returned")
    durable_agent.notify(run, "news")
    drain()
    sweeps.sweep()

    said = shown(slack.messages[0])
    assert ("Withdrawn." in said, "because the order was returned" in said) == (True, with_content)
