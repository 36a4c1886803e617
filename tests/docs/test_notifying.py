"""The pages on telling reviewers."""

from unittest.mock import Mock

from durable_agent import start
from durable_agent.signals import run_ended
from tests.docs.pages import follows
from tests.support import slack as stand_in


@follows("notifying.md")
def test_notifying(page, durable, mailoutbox, request):
    page.given(helpdesk=Mock())
    page.run("DURABLE_AGENT")
    page.run("def close_ticket")
    request.addfinalizer(lambda: run_ended.disconnect(page.close_ticket))

    run = start(page.deliver.s(page.Reply(body="Hello")), labels={"ticket": 42})
    durable.drain()
    assert [one.to for one in mailoutbox] == [[page.user.email]]

    durable.approve(run, page.user)
    page.helpdesk.close.assert_called_once_with(42)


@follows("slack.md")
def test_slack(page, drained, configure, monkeypatch, client, request):
    request.addfinalizer((slack := stand_in.Slack()).close)
    for name in ("SLACK_BOT_TOKEN", "SLACK_SIGNING_SECRET"):
        monkeypatch.setenv(name, slack.settings[name])
    ada = slack.member(None)
    for text in ("SLACK_WORKSPACE", "def refund"):
        page.run(text)
    configure(
        SLACK_API_URL=slack.settings["SLACK_API_URL"],
        SLACK_USER=lambda member: {ada: page.user}.get(member["id"]),
    )

    run = drained(start(page.refund.s("A-17", 1250)))
    assert [one["channel"] for one in slack.messages] == ["C0123ABCD"]
    body = slack.click(slack.messages[0], "approve", ada)
    form = "application/x-www-form-urlencoded"
    client.post("/durable/slack/", body, form, headers=stand_in.signed(body))
    assert drained(run).state == "completed"
