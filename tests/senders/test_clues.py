"""A send of unknown outcome says what to look for, and is resolved without writing JSON."""

import re
from datetime import date
from decimal import Decimal
from html import unescape
from io import StringIO
from typing import Annotated, Literal

import pytest
from django.core.management import call_command
from django.test import Client
from pydantic import BaseModel, Field

from durable_agent import ProviderKey, SendTask, StepTask
from durable_agent.senders import Email, EmailTask, HttpReply, Sent, deliver_email
from tests.admin.pages import Visitor, url
from tests.senders.conftest import EMAIL
from tests.senders.server import DROP
from tests.support.provider import provider
from tests.support.world import approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


class Refund(BaseModel):
    id: str
    amount: Decimal
    status: Literal["paid", "open"]
    days: list[date]


def go_on(result):
    return "went on"


@pytest.fixture
def operator(staff):
    return Visitor(Client(), staff("bo", "resolve_operation", "view_payload"))


@pytest.fixture
def lose(task):
    """The operation of a send with this result type, whose result the next step needs."""

    def lose(returns, **options):
        def send(customer: str):
            provider.call("send")

        send.__annotations__["return"] = returns
        provider.after("send", TimeoutError())
        following = task(StepTask, go_on)
        sending = task(SendTask, send, review=None, **options)
        return started(sending.s("cus_7") | following.s()).operations.get()

    return lose


def test_a_mail_is_found_by_what_its_page_shows(server, task, reviewer, operator, staff):
    def reply(email: Email) -> Sent:
        return deliver_email(email)

    def note(sent: Sent) -> str:
        return sent.message_id

    server.faults["verdict"].append(DROP)
    run = approved(started(task(EmailTask, reply).s(EMAIL) | task(StepTask, note).s()), reviewer)
    operation, [stored] = run.operations.get(), server.messages
    message_id = stored["Message-ID"]

    page = operator.open(url(operation))
    discreet = Visitor(Client(), staff("cy", "resolve_operation")).open(url(operation))
    assert f"Message-ID {message_id} To {stored['To']}" in page.text
    assert (message_id in discreet.text, "ada@" in discreet.html) == (True, False)
    for user, is_shown in {"bo": True, "cy": False}.items():
        call_command("durable", "show", str(run.pk), "--user", user, stdout=(out := StringIO()))
        assert f"--happened '{message_id}'" in out.getvalue()
        assert ("To: " in out.getvalue()) == is_shown

    assert "result" not in page.forms[url(operation, "happened")]
    operator.press(page, operation, "happened", note="In the log.")
    drain()
    assert (fresh(run).result, operation.effects) == (message_id, [message_id])
    assert len(server.stored) == 1


@pytest.mark.parametrize("returns", [str, int, Refund, Sent, HttpReply, tuple[int, date]], ids=str)
def test_the_example_on_the_page_and_in_each_error_is_accepted(operator, lose, returns):
    operation = lose(returns)
    page = operator.open(url(operation))
    example = unescape(re.search(r'id="result-example">(.*?)</code>', page.html)[1])

    for wrong in ("", '"unclosed', *([] if returns is str else ['"msg-42"'])):
        refused = operator.press(page, operation, "happened", ref="r", note="Seen.", result=wrong)
        fitting = f'"{example}"' if returns is str else example
        assert (refused.status, f"One that fits is {fitting}." in refused.text) == (400, True)

    operator.press(page, operation, "happened", ref="r", note="Seen.", result=example)
    drain()
    assert fresh(operation.run).result == "went on"


def test_no_example_is_given_that_would_be_refused_and_no_needless_result_asked(operator, lose):
    assert "For example" not in operator.open(url(lose(Annotated[str, Field(pattern="^re_")]))).text
    operation = lose(None)
    assert "result" not in operator.open(url(operation)).forms[url(operation, "happened")]


def test_a_task_of_your_own_says_what_to_look_for(operator, lose, staff):
    key = {"provider_key": ProviderKey("account", 1)}
    operation = lose(str, look_for=lambda customer: {"Customer": customer}, **key)
    assert f"Idempotency key {operation.pk} Customer cus_7" in operator.open(url(operation)).text
    assert "cus_7" not in Visitor(Client(), staff("cy", "view_operation")).open(url(operation)).html

    broken = lose(str, look_for=lambda customer: 1 / 0)
    assert url(broken, "happened") in operator.open(url(broken)).forms
