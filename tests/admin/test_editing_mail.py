"""What a reviewer is told when an edit leaves one part of an e-mail behind."""

import pytest
from django.core import mail
from playwright.sync_api import expect

from durable_agent import Review, SendTask
from durable_agent.senders import send_email
from tests.admin.pages import url
from tests.admin.reviews import decided
from tests.conftest import on_sqlite
from tests.support.world import drain, pending, started

EMAIL = {"to": "ada@example.com", "subject": "Refund", "body": "You get 500."}
HTML = "<p>You get <b>500</b>.</p>"


@pytest.mark.parametrize(
    ("field", "lost", "parts"), [("body", "HTML", ("New", 0)), ("html", "plain text", ("", 1))]
)
def test_the_page_says_so_before_and_after(browse, reviewer, field, lost, parts):
    page = browse(reviewer, url(pending(started(send_email.s(EMAIL | {"html": HTML})))))

    page.get_by_text("Edit before approving").click()
    page.get_by_label(field).fill("New")
    expect(page.get_by_text("If you change only one, the other is dropped")).to_be_visible()
    page.get_by_role("button", name="Approve with changes").click()

    expect(page.locator(".messagelist")).to_contain_text(f"The e-mail's {lost} was dropped")
    drain()
    assert [(one.body, len(one.alternatives)) for one in mail.outbox] == [parts]


@on_sqlite
def test_a_mail_with_one_part_needs_no_warning(database, root):
    approval = pending(started(send_email.s(EMAIL)))

    assert "Readers see either" not in root.open(url(approval)).text
    assert "dropped" not in root.do(approval, "approve", **{"edit:email.body": "New"}).text


@on_sqlite
def test_where_no_part_can_be_dropped_the_edit_is_refused_and_kept(database, root, task):
    def notify(to: str, body: str, html: str) -> None:
        """Never called."""

    notifying = task(SendTask, notify, review=Review(editable=["body", "html"]))
    approval = pending(started(notifying.s("ada@example.com", "Old", HTML)))
    assert "change the other too" in root.open(url(approval)).text

    page = root.do(approval, "approve", **{"edit:body": "New"})

    assert (page.status, decided(), "Change html too" in page.text) == (400, [], True)
    assert page.forms[url(approval, "approve")]["edit:body"] == "New"
