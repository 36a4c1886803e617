"""What staff read in the admin about the agent and the chat."""

from django.contrib.auth.models import User
from django.test import Client
from django.urls import reverse

from durable_agent import notify, start
from durable_agent.integrations.openai import Answer, chat
from durable_agent.models import Run
from durable_agent.testing.kit import Durable
from project.agent.conversation import follow_up
from project.chat.tasks import conversation
from project.tests.script import CUSTOMER, MESSAGE, play, refund, reply, waiting


def said(client: Client, run: Run) -> list[tuple[str, str, str]]:
    tab = reverse("admin:durable_agent_run_conversation", args=[run.pk])
    assert tab in client.get(reverse("admin:durable_agent_run_change", args=[run.pk])).text
    turns = client.get(tab).context["turns"].rows
    messages = [one for turn in turns for one in (*turn.asked, *turn.answered)]
    return [(one.role, one.name, one.text.splitlines()[-1]) for one in messages[1:]]


def test_the_agent(durable: Durable, admin_client: Client, reviewer: User) -> None:
    run = play(durable, refund("12.50"), reply("Send it back."), reply("Keep it."))
    old = waiting(run)
    follow_up(run.pk, "I have glued it.")
    durable.approve(run, reviewer)

    assert said(admin_client, run) == [
        ("user", "", f"Message: {MESSAGE.text}"),
        ("tool call", "refund", '{"charge": "ch_usd", "amount": "12.50"}'),
        ("tool result", "refund", "Refunded 12.50 USD."),
        ("tool call", "reply", '{"body": "Send it back."}'),
        ("tool result", "reply", "Not sent: the customer has written again. Write a new reply."),
        ("user", "", "I have glued it."),
        ("tool call", "reply", '{"body": "Keep it."}'),
    ]
    page = admin_client.get(reverse("admin:durable_agent_approval_change", args=[old.pk]))
    assert "This reply was withdrawn, because the customer wrote again." in page.text


def test_the_chat(durable: Durable, admin_client: Client) -> None:
    durable.stub(chat, [Answer(text="Hello, Jonas.")])
    notify(run := start(conversation.s(CUSTOMER)), "message", "Hello")
    durable.drain()

    assert said(admin_client, run) == [("user", "", "Hello"), ("assistant", "", "Hello, Jonas.")]
