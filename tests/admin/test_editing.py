"""Editing before approving."""

from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field, model_validator

import durable_agent
from durable_agent import Review, SendTask, WorkflowTask
from tests.admin.pages import url
from tests.admin.reviews import asked, decided, send
from tests.conftest import on_sqlite
from tests.support.world import drain, fresh, pending, started

pytestmark = [on_sqlite, pytest.mark.usefixtures("database")]


class Refund(BaseModel):
    cents: int = Field(default=500, le=1_000)
    fee: Decimal = Decimal("1.50")
    due: date = date(2030, 1, 2)
    at: datetime = datetime(2030, 1, 2, tzinfo=UTC)
    way: Literal["card", "bank"] = "card"
    urgent: bool = False
    limit: int | None = None
    tags: list[str] = ["a"]
    extra: dict[str, int] = {"n": 1}

    @model_validator(mode="after")
    def _covers_the_fee(self):
        if self.fee > self.cents:
            raise ValueError("the fee is more than the refund")
        return self


@pytest.fixture
def refund(task, provider):
    def pay(refund: Refund, account: str = "main") -> int:
        return provider.call("pay", refund)

    paying = task(SendTask, pay, review=Review(editable=["refund", "refund.fee", "refund.gone"]))
    return pending(started(paying.s(Refund())))


def typed(**fields):
    return {f"edit:refund.{name}": text for name, text in fields.items()}


def test_each_value_has_a_fitting_control_and_keeps_its_type(root, refund, provider):
    page = root.open(url(refund))
    controls = {
        one.label: one.control for one in page.response.context["edit_form"].fields.values()
    }
    kinds = ["text", "text", "date", "text", "select", "select", "text", "textarea", "textarea"]
    assert controls == {
        f"refund.{n}": kind for n, kind in zip(Refund.model_fields, kinds, strict=True)
    }

    edits = {"cents": "700", "fee": "2.10", "due": "2031-05-06", "way": "bank", "urgent": "true"}
    edits |= {"limit": "3", "tags": "x\r\ny\r\n", "extra": '{"m": 2}'}
    for _ in range(2):
        done = root.press(page, refund, "approve", **typed(**edits))
        drain()
        assert "with your changes" in done.text

    expected = Refund(**{**edits, "tags": ["x", "y"], "extra": {"m": 2}})
    assert provider.received["pay"] == [expected]


@pytest.mark.parametrize(
    ("name", "text", "finding"),
    [
        ("cents", "1.5", "Enter a whole number."),
        ("cents", "5000", "Input should be less than or equal to 1000"),
        ("fee", "NaN", "Enter a number."),
        ("at", "soon", "Enter a date and time"),
        ("extra", "{<blink>", "Enter valid JSON. Expecting property name"),
        ("extra", '{"n": "x"}', "n: Input should be a valid integer"),
    ],
)
def test_an_error_stands_at_its_field_and_nothing_typed_is_lost(root, refund, name, text, finding):
    fields = {**typed(limit="7", **{name: text}), "note": "Mine."}

    page = root.do(refund, "approve", **fields)

    shown = page.response.context["edit_form"].fields
    assert [path for path, one in shown.items() if one.errors] == [f"refund.{name}"]
    assert (page.status, finding in page.text, decided()) == (400, True, [])
    assert fields.items() <= page.forms[url(refund, "approve")].items()
    assert "blink" not in page.tags


def test_an_error_of_the_whole_is_shown(root, refund):
    assert "the fee is more than the refund" in root.do(refund, "approve", **typed(fee="600")).text


def test_what_is_not_editable_is_refused_and_kept(root, refund):
    page = root.do(refund, "approve", **{"edit:account": "mine"})

    assert (page.status, decided()) == (400, [])
    assert "Your changes were not saved account mine" in page.text


def test_an_edit_that_the_preview_cannot_take_is_refused_and_kept(root, task):
    options = {"review": Review(editable=["text"]), "preview": lambda text: {"1": "Ada"}[text]}
    approval = pending(started(task(SendTask, send, **options).s("1")))

    page = root.do(approval, "approve", **{"edit:text": "2"})

    assert (page.status, "raised KeyError" in page.text) == (400, True)
    assert page.forms[url(approval, "approve")]["edit:text"] == "2"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_browser_s_line_endings_are_no_edit_and_are_not_sent(root, provider, ending):
    same, edited = asked(f"One{ending}two"), asked(f"One{ending}two")

    root.do(same, "approve", **{"edit:reply.body": "One\r\ntwo"})
    root.do(edited, "approve", **{"edit:reply.body": "One\r\nthree"})
    drain()

    assert fresh(same).state == "approved"
    bodies = [reply.body for reply in provider.received["deliver"]]
    assert bodies == [f"One{ending}two", f"One{ending}three"]


def test_a_text_too_long_to_send_back_can_still_be_approved(root):
    approval = asked("é" * 500_000)
    page = root.open(url(approval))

    assert "reply.body is too long to edit here" in page.text
    root.press(page, approval, "approve")
    assert decided() == ["admin approve"]


def test_a_workflow_s_plain_data_keeps_its_types(root, task):
    def plan():
        content = {"amount": 30, "why": "Late"}
        return durable_agent.approval(content, title="<blink>", review=Review(editable=["amount"]))

    run = started(task(WorkflowTask, plan).s())
    page = root.do(pending(run), "approve", **{"edit:content.amount": "25"})
    drain()

    assert (fresh(run).result, "blink" in page.tags) == ({"amount": 25, "why": "Late"}, False)


def test_an_edit_does_not_approve_a_preview_that_changed_unseen(task, provider, visitor):
    row = {"body": "Seen."}

    def post(pk: int, subject: str) -> int:
        return provider.call("post", (subject, row["body"]))

    review = Review(editable=["subject"])
    post = task(SendTask, post, preview=lambda pk, subject: row["body"], review=review)
    run, reviewer = started(post.s(1, "Hi")), visitor("decide_approval")
    page = reviewer.open(url(approval := pending(run)))
    row["body"] = "Never seen."
    told = reviewer.press(page, approval, "approve", **{"edit:subject": "Hello"})
    drain()
    assert provider.count("post") == 0
    assert ("approved nothing" in told.text, "Never seen." in told.text) == (True, True)

    reviewer.do(pending(run), "approve")
    drain()
    assert provider.received["post"] == [("Hello", "Never seen.")]


@pytest.mark.parametrize("is_on_the_page", [True, False])
def test_an_edit_that_changes_the_preview_needs_a_second_look(root, task, is_on_the_page):
    people = {"1": "Ada", "2": "Grace"}
    options = {"review": Review(editable=["text"]), "preview": lambda text: people[text]}
    approval = pending(run := started(task(SendTask, send, **options).s("1")))
    asked("Another, which is now ahead of it in the queue.")

    if is_on_the_page:
        page = root.do(approval, "approve", **{"edit:text": "2"})
        assert decided() == ["admin edit"]
        assert ("approved nothing" in page.text, "Grace" in page.text) == (True, True)
        root.press(page, pending(run), "approve")
    else:
        durable_agent.approve(approval, user=root.user, digest=approval.digest, edits={"text": "2"})

    assert decided() == ["admin edit", "admin approve"]
