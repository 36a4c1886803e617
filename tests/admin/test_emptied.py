"""An edit that empties text is refused wherever it is made, unless that text is optional."""

import pytest
from django.core import mail
from django.urls import reverse
from pydantic import BaseModel

from durable_agent import InvalidValue, Review, SendTask
from durable_agent.senders import Email, EmailTask, Sent, deliver_email, send_email
from tests.admin.pages import url
from tests.admin.reviews import decided
from tests.conftest import on_sqlite
from tests.support.provider import provider
from tests.support.world import approved, drain, pending, started

pytestmark = [on_sqlite, pytest.mark.usefixtures("database")]

EMAIL = {"to": "ada@example.com", "subject": "Refund", "body": "You get 500."}


class Post(BaseModel):
    words: str
    tag: str = ""
    link: str | None


def publish(post: Post, title: str, extra: dict, cc: str, footer: str = "") -> None:
    provider.call("publish", [post.tag, post.link, extra, cc, footer])


def notify(to: str, subject: str = "", body: str | None = None) -> None:
    provider.call("notify")


def test_both_pages_refuse_it_at_its_field_and_keep_what_was_typed(root):
    approval = pending(started(send_email.s(EMAIL)))
    typed = {"edit:email.subject": " ", "edit:email.body": "You get 50.", "note": "Too much."}
    outside = reverse("durable:approval", args=[approval.pk])

    for page in (
        root.do(approval, "approve", **typed),
        root.post(outside, decision="approve", digest=approval.digest, **typed),
    ):
        fields = page.response.context["edit_form"].fields
        assert (page.status, list(fields["email.body"].errors)) == (400, [])
        assert fields["email.subject"].errors[0].startswith("The edit leaves subject empty")
        assert "Give it text again or, to send nothing, reject this." in page.text
        assert any(typed.items() <= form.items() for form in page.forms.values())
    drain()
    assert (decided(), mail.outbox) == ([], [])


def test_an_email_keeps_its_subject_and_one_part(reviewer, task):
    plain, both = (started(send_email.s(EMAIL | more)) for more in ({}, {"html": "<p>500</p>"}))
    own = task(SendTask, notify, review=Review(editable=["subject", "body"]))
    optional = started(own.s(**EMAIL))

    for run, edits, field in [
        (plain, {"subject": ""}, "subject"),
        (plain, {"body": " \n\u200b"}, "body"),
        (both, {"body": "", "html": None}, "body"),
        (both, {"body": " "}, "body"),  # As a change of the words, it would drop the HTML.
        (optional, {"subject": ""}, "subject"),
        (optional, {"body": None}, "body"),
    ]:
        with pytest.raises(InvalidValue, match=f"leaves {field} empty"):
            approved(run, reviewer, edits=edits)
    assert (decided(), mail.outbox, provider.count("notify")) == ([], [], 0)

    approved(both, reviewer, edits={"html": None})
    assert [(one.body, one.alternatives) for one in mail.outbox] == [("You get 500.", [])]


def test_the_form_clears_a_cc(root, task):
    def reply(email: Email) -> Sent:
        return deliver_email(email)

    replying = task(EmailTask, reply, review=Review(editable=["cc"]))
    approval = pending(started(replying.s(EMAIL | {"cc": "bob@example.com"})))

    root.do(approval, "approve", **{"edit:email.cc": ""})
    drain()

    assert [one.recipients() for one in mail.outbox] == [["ada@example.com"]]


def test_other_text_may_be_emptied_only_if_it_is_optional(reviewer, task):
    review = Review(editable=["post", "title", "extra", "cc", "footer"])
    post = {"words": "Hello", "tag": "news", "link": "/a"}
    sending = task(SendTask, publish, review=review)
    run = started(sending.s(post, "Hi", {"lines": ["One"], "sign": "Ada"}, "bob", "Bye"))

    for edits, field in [
        ({"title": "\t"}, "title"),
        ({"post": post | {"words": ""}}, "post.words"),
        ({"extra.sign": None}, "extra.sign"),
        ({"extra.lines.0": ""}, "extra.lines.0"),
    ]:
        with pytest.raises(InvalidValue, match=f"leaves {field} empty"):
            approved(run, reviewer, edits=edits)

    cleared = {"post.tag": "", "post.link": None, "extra": {"lines": []}, "cc": "", "footer": ""}
    approved(run, reviewer, edits=cleared)
    assert provider.received["publish"] == [["", None, {"lines": []}, "", ""]]


def test_the_field_that_was_emptied_comes_back_empty(root):
    approval = pending(started(send_email.s(EMAIL)))

    page = root.do(approval, "approve", **{"edit:email.body": ""})

    assert (page.status, page.forms[url(approval, "approve")]["edit:email.body"]) == (400, "")
