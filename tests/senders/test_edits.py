"""An edit of an e-mail's plain text or HTML never lets the old words out in the other."""

from dataclasses import dataclass

import pytest
from django.core import mail
from pydantic import BaseModel, model_validator

import durable_agent
from durable_agent import InvalidValue, Review, SendTask, WorkflowTask
from durable_agent.senders import Email, EmailTask, Sent, deliver_email, send_email
from tests.senders.conftest import EMAIL
from tests.support.world import approved, pending, started

pytestmark = pytest.mark.usefixtures("database")

BOTH = EMAIL | {"body": "You get 500.", "html": "<p>You get 500.</p>"}
TEXT, HTML = "You get 50.", "<p>You get 50.</p>"


def sent():
    return [(one.body, *(html for html, _ in one.alternatives)) for one in mail.outbox]


@pytest.mark.parametrize(
    ("edits", "parts"),
    [
        ({"body": TEXT}, {"plain": TEXT}),
        ({"body": TEXT, "html": BOTH["html"] + "\n"}, {"plain": TEXT}),
        ({"html": HTML}, {"html": HTML}),
        ({"body": TEXT, "html": HTML}, {"plain": TEXT, "html": HTML}),
        ({"html": None}, {"plain": BOTH["body"]}),
        ({"body": ""}, {"html": BOTH["html"]}),
        ({"subject": "New"}, {"plain": BOTH["body"], "html": BOTH["html"]}),
        ({"body": BOTH["body"] + "\n"}, {"plain": BOTH["body"], "html": BOTH["html"]}),
    ],
)
def test_the_server_gets_no_part_that_an_edit_left_behind(server, reviewer, edits, parts):
    approved(started(send_email.s(BOTH)), reviewer, edits=edits)

    [message] = server.messages
    leaves = [part for part in message.walk() if not part.is_multipart()]
    assert {part.get_content_subtype(): part.get_content().strip() for part in leaves} == parts


def test_a_second_approver_is_shown_the_message_without_it(task, reviewer, staff):
    def notice(email: Email) -> Sent:
        return deliver_email(email)

    run = started(task(EmailTask, notice, review=Review(quorum=2, editable=["body"])).s(BOTH))
    approved(run, reviewer, edits={"body": TEXT})
    assert (pending(run).content["email"]["html"], sent()) == (None, [])

    approved(run, staff("second", "decide_approval"))
    assert sent() == [(TEXT,)]


@dataclass(slots=True)
class Letter:
    mail: Email


class Campaign(BaseModel):
    letters: list[Letter]


OTHER = BOTH | {"body": "Hello."}  # It shares its HTML with the first.


@pytest.mark.parametrize(
    ("edits", "parts"),
    [
        ({"campaign.letters.1.mail.body": TEXT}, [(BOTH["body"], BOTH["html"]), (TEXT,)]),
        ({"campaign.letters": [{"mail": BOTH | {"html": HTML}}]}, [("", HTML)]),
        ({"campaign.letters": [{"mail": OTHER}]}, [("Hello.", BOTH["html"])]),
    ],
    ids=["one field", "the whole list", "one message less"],
)
def test_an_email_may_be_anywhere_in_the_arguments(task, reviewer, edits, parts):
    def post(ticket: int, campaign: Campaign) -> None:
        for letter in campaign.letters:
            deliver_email(letter.mail)

    posting = task(SendTask, post, review=Review(editable=["campaign"]))
    run = started(posting.s(7, {"letters": [{"mail": BOTH}, {"mail": OTHER}]}))

    approved(run, reviewer, edits=edits)

    assert sent() == parts


def test_html_that_a_subclass_derives_is_derived_again(task, reviewer):
    class Branded(Email):
        @model_validator(mode="after")
        def _render(self):
            self.html = self.html or f"<p>{self.body}</p>"
            return self

    def notice(email: Branded) -> Sent:
        return deliver_email(email)

    run = started(task(EmailTask, notice).s(BOTH | {"html": None}))

    approved(run, reviewer, edits={"body": TEXT})

    assert sent() == [(TEXT, HTML)]


def test_a_mail_in_a_shape_of_ones_own_needs_both_changed(task, reviewer):
    def notify(to: str, message: str, html_message: str) -> int:
        return mail.send_mail("Hi", message, None, [to], html_message=html_message)

    notifying = task(SendTask, notify, review=Review(editable=["message", "html_message"]))
    run = started(notifying.s("ada@example.com", BOTH["body"], BOTH["html"]))

    for edits in ({"message": TEXT}, {"html_message": HTML}):
        with pytest.raises(InvalidValue, match="would get the old words"):
            approved(run, reviewer, edits=edits)
    approved(run, reviewer, edits={"message": TEXT, "html_message": HTML})

    assert sent() == [(TEXT, HTML)]


def test_what_is_addressed_to_nobody_is_no_mail(task, reviewer, provider):
    def publish(text: str, html: str) -> int:
        return provider.call("publish", (text, html))

    run = started(task(SendTask, publish, review=Review(editable=["text"])).s("Old", HTML))

    approved(run, reviewer, edits={"text": "New"})

    assert provider.received["publish"] == [("New", HTML)]


def test_the_same_holds_for_a_workflows_approval(task, reviewer):
    def flow() -> Email:
        return durable_agent.approval(Email(**BOTH), title="Mail", review=Review(editable=["body"]))

    run = approved(started(task(WorkflowTask, flow).s()), reviewer, edits={"body": TEXT})

    assert (run.result.body, run.result.html) == (TEXT, None)
