"""The pages on telling reviewers."""

from unittest.mock import Mock

from django.contrib.auth.models import Group, User

from durable_agent import start
from durable_agent.signals import person_decided, run_ended
from tests.docs.pages import follows
from tests.support import slack as stand_in


@follows("notifying.md")
def test_notifying(page, durable, mailoutbox, request):
    page.given(helpdesk=Mock())
    page.run("DURABLE_AGENT")
    page.run("def publish")
    page.run("def close_ticket")
    request.addfinalizer(lambda: run_ended.disconnect(page.close_ticket))
    request.addfinalizer(lambda: person_decided.disconnect(page.log_decision))

    ada = User.objects.create_user("ada", "ada@example.com")
    ada.groups.add(Group.objects.create(name="press"))
    start(page.deliver.s(page.Reply(body="Hello")))
    run = start(page.publish.s("News"), labels={"team": "press", "ticket": 42})
    durable.drain()
    assert sorted(one.to for one in mailoutbox) == [[ada.email], [page.user.email]]

    durable.approve(run, ada)
    page.helpdesk.comment.assert_called_once_with(42, "ada: approve")
    page.helpdesk.close.assert_called_once_with(42)


@follows("slack.md")
def test_slack(page, drained, configure, monkeypatch, client, request):
    request.addfinalizer((slack := stand_in.Slack()).close)
    for name in ("SLACK_BOT_TOKEN", "SLACK_SIGNING_SECRET"):
        monkeypatch.setenv(name, slack.settings[name])
    ada = slack.member(None)
    page.given(SLACK_IDS={ada: page.user.username})
    for text in ("SLACK_WORKSPACE", "def user_of", "def refund"):
        page.run(text)
    configure(SLACK_API_URL=slack.settings["SLACK_API_URL"], SLACK_USER=page.user_of)

    run = drained(start(page.refund.s("A-17", 1250)))
    assert [one["channel"] for one in slack.messages] == ["C0123ABCD"]
    body = slack.click(slack.messages[0], "approve", ada)
    form = "application/x-www-form-urlencoded"
    client.post("/durable/slack/", body, form, headers=stand_in.signed(body))
    assert drained(run).state == "completed"
