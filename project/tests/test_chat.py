"""The chat's rules, through its page and its feed."""

import json
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission, User
from django.core.exceptions import PermissionDenied
from django.test import Client
from django.urls import reverse
from pytest_django import Settings

from durable_agent import feed, follow
from durable_agent.integrations.model_calls import ToolCall
from durable_agent.integrations.openai import Answer, chat
from durable_agent.models import Run
from durable_agent.testing.kit import Durable
from project.refunds.stripe_api import list_charges
from project.tests.fake_stripe import FakeStripe
from project.tests.script import CUSTOMER, waiting


@pytest.fixture
def customer(client: Client) -> User:
    client.force_login(user := User.objects.create_user("jonas", CUSTOMER))
    return user


def write(client: Client, text: str, key: str = "a") -> Run:
    assert client.post("/chat/", {"text": text, "key": key}).status_code == 302
    return Run.objects.latest("pk")


def ask_for_a_refund(durable: Durable, client: Client, charge: str = "ch_usd") -> Run:
    arguments = json.dumps({"charge": charge, "amount": "12.50"})
    call = ToolCall(id="1", name="refund", arguments=arguments)
    durable.stub(chat, [Answer(tool_calls=[call]), Answer(text="That is all.")])
    run = write(client, "The mug is chipped.")
    durable.drain()
    return run


def shown(run: Run) -> list[str]:
    said = (one for one in follow(run) if isinstance(one, feed.Answer | feed.Progress))
    return [one.text if isinstance(one, feed.Answer) else one.data for one in said]


def told(durable: Durable) -> str:
    return str(durable.calls(chat)[-1].messages[-1]["content"])


def test_a_double_submit_is_one_message(durable: Durable, client: Client, customer: User) -> None:
    durable.stub(chat, [Answer(text="One"), Answer(text="Two")])

    for key in ("a", "a", "b"):
        run = write(client, "Hello", key)
    durable.drain()

    assert shown(run) == ["Hello", "Hello", "One", "Two"]
    keys = {client.get("/chat/").context["form"]["key"].value() for _ in range(2)}
    assert len(keys) == 2


def test_a_message_after_a_quiet_day_begins_a_new_conversation(
    durable: Durable, client: Client, customer: User
) -> None:
    durable.stub(chat, [Answer(text="One"), Answer(text="Two")])
    first = write(client, "Hello")
    durable.advance(timedelta(days=1, seconds=1))

    second = write(client, "Me again")
    durable.drain()

    assert (shown(first), shown(second)) == (["Hello", "One"], ["Me again", "Two"])
    assert str(second.id) in client.get("/chat/").text


def test_only_the_customer_confirms_and_only_somebody_else_approves(
    durable: Durable, client: Client, customer: User, reviewer: User, stripe: FakeStripe
) -> None:
    customer.user_permissions.add(Permission.objects.get(codename="decide_approval"))
    run = ask_for_a_refund(durable, client)

    for wrong, right in [(reviewer, customer), (customer, reviewer)]:
        assert stripe.refunded == []
        with pytest.raises(PermissionDenied):
            durable.approve(run, wrong)
        durable.approve(run, right)

    assert (stripe.refunded, told(durable)) == (["12.50"], "Refunded 12.50 USD.")


def test_a_managers_note_reaches_neither_the_customer_nor_the_model(
    durable: Durable, client: Client, customer: User, reviewer: User, stripe: FakeStripe
) -> None:
    run = durable.approve(ask_for_a_refund(durable, client), customer)

    durable.reject(run, reviewer, note="Looks like fraud.")

    assert shown(run)[-2:] == ["The refund was not approved.", "That is all."]
    assert "fraud" not in f"{shown(run)} {durable.calls(chat)}"
    assert stripe.refunded == []


def test_another_customer_gets_no_charge_no_feed_and_no_approval(
    durable: Durable, client: Client, customer: User
) -> None:
    run = ask_for_a_refund(durable, client)
    theirs = [
        reverse("durable:events", args=[run.id]),
        reverse("durable:approval", args=[waiting(run).pk]),
    ]
    assert [client.head(url).status_code for url in theirs] == [204, 200]

    client.force_login(User.objects.create_user("mallory", "mallory@example.org"))

    assert [client.get(url).status_code for url in theirs] == [404, 404]
    assert str(run.id) not in client.get("/chat/").text
    assert not ask_for_a_refund(durable, client).approvals.exists()
    assert told(durable).startswith("Refused: This customer has no charge")


def test_stripe_is_not_asked_about_a_user_with_no_address(settings: Settings) -> None:
    settings.STRIPE_API_KEY = ""  # So any request would raise.

    assert list_charges("") == []


@pytest.mark.parametrize("text", [" ", "x" * 2_001, "\x00"], ids=["empty", "long", "null"])
def test_a_bad_message_starts_nothing(client: Client, customer: User, text: str) -> None:
    assert "errorlist" in client.post("/chat/", {"text": text, "key": "a"}).text
    assert not Run.objects.exists()
