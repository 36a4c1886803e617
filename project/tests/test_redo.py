"""A person may redo any step, in review or afterwards. Nothing is then written or sent twice."""

import json
from collections.abc import Callable

import pytest
from django.contrib.auth.models import User
from django.core import mail

from durable_agent import Conflict, notify, revise, start
from durable_agent.integrations.model_calls import ToolCall
from durable_agent.integrations.openai import Answer, chat
from durable_agent.models import Run
from durable_agent.testing.kit import Durable
from project.agent.models import RefundRequest
from project.agent.tasks import support_agent
from project.chat.tasks import conversation
from project.desk.models import Ticket
from project.desk.schemas import Message
from project.desk.tasks import answer
from project.refunds.models import Refund
from project.refunds.schemas import Claim
from project.refunds.tasks import refund
from project.tests.fake_stripe import FakeStripe
from project.tests.script import CUSTOMER, MESSAGE


def redo_each_step(durable: Durable, run: Run, then: Callable[[str], None] | None = None) -> None:
    """One after another. Each redo must bring the run back to where it stood."""
    durable.drain()
    run.refresh_from_db()
    stood = run.state, run.reason
    for step in run.steps.current():
        if step.kind == "send" and step.state == "completed":
            with pytest.raises(Conflict, match="never sends again"):
                revise(run, redo=[step.name])
            continue
        revise(run, redo=[step.name])
        durable.drain()
        if then:
            then(step.name)
        run.refresh_from_db()
        assert (run.state, run.reason) == stood, f"{step.name}: {run.detail}"


def test_the_desk(durable: Durable, reviewer: User) -> None:
    redo_each_step(durable, run := start(answer(MESSAGE)))
    redo_each_step(durable, durable.approve(run, reviewer))

    assert (Ticket.objects.count(), len(mail.outbox)) == (1, 1)


def test_a_corrected_message_corrects_its_ticket(durable: Durable, reviewer: User) -> None:
    run = start(answer(MESSAGE))
    durable.drain()

    revise(run, input=Message(text="The mug is fine.", email="kim@example.org"))
    durable.approve(run, reviewer)

    assert (Ticket.objects.get().text, mail.outbox[0].to) == (
        "The mug is fine.",
        ["kim@example.org"],
    )


def test_a_refund(durable: Durable, stripe: FakeStripe, reviewer: User) -> None:
    claim = Claim.model_validate({"id": "1", "charge": "ch_usd", "amount": 5, "currency": "usd"})

    redo_each_step(durable, run := start(refund(claim)))
    redo_each_step(durable, durable.approve(run, reviewer))

    assert (stripe.refunded, Refund.objects.count()) == (["5.00"], 1)


def test_the_agent(durable: Durable, stripe: FakeStripe, reviewer: User) -> None:
    run = start(support_agent.s(Message(text="Please refund 25.00.", email=CUSTOMER)))

    def keep_the_refund(redone: str) -> None:
        """Stripe shows less to refund once it is paid, so the refund's input is another."""
        if Run.objects.get().reason == "input_changed":
            assert redone.startswith("agent.list_charges")
            revise(run, keep=["pay_request"])
            durable.drain()

    redo_each_step(durable, run)
    durable.approve(run, reviewer)
    redo_each_step(durable, durable.approve(run, reviewer), keep_the_refund)

    assert (stripe.refunded, len(mail.outbox)) == (["25.00"], 1)
    assert [table.objects.count() for table in (Ticket, RefundRequest, Refund)] == [1, 1, 1]


def test_the_chat(durable: Durable, stripe: FakeStripe, reviewer: User) -> None:
    def model(messages: list[dict[str, str]], **options: object) -> Answer:
        arguments = json.dumps({"charge": "ch_usd", "amount": "12.50"})
        call = ToolCall(id="1", name="refund", arguments=arguments)
        return Answer(tool_calls=[call]) if messages[-1]["role"] == "user" else Answer(text="Done.")

    def answer_again(redone: str) -> None:
        """To redo a question to the customer is to ask it again."""
        if redone == first:
            notify(run, "message", "The mug is chipped.")
            durable.drain()
        if run.approvals.filter(state="pending", permission="starter").exists():
            durable.approve(run, customer)

    durable.stub(chat, model)
    run = start(conversation.s(CUSTOMER), by=(customer := User.objects.create_user("jonas")))
    notify(run, "message", "The mug is chipped.")
    durable.approve(run, customer)
    first = run.steps.earliest("position").name

    redo_each_step(durable, run, answer_again)
    redo_each_step(durable, durable.approve(run, reviewer), answer_again)

    assert (stripe.refunded, Refund.objects.count()) == (["12.50"], 1)
