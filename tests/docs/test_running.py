"""The README, and the pages on tasks, runs and workflows."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from celery import Task

from durable_agent import (
    Conflict,
    ProviderKey,
    SendTask,
    StepTask,
    WorkflowTask,
    current,
    start,
)
from durable_agent.models import Run
from tests.docs.conftest import Context, Reply
from tests.docs.pages import follows
from tests.site.models import Note


@pytest.fixture(autouse=True)
def desk(page, monkeypatch):
    """The reader's own modules, from which a page imports what its test has given it."""

    class Module:
        pass

    module = Module()
    module.__dict__ = page.names
    for name in ("desk.models", "desk.services", "desk.tasks"):
        monkeypatch.setitem(sys.modules, name, module)
    page.given(Ticket=Note, ask_model=str.upper)


@follows("README.md")
def test_readme(page, durable, drained):
    page.run("# Free to repeat")
    durable.stub(page.gather, [Context(text="Where is my card?")])
    durable.stub(page.draft, [Reply(body="On its way.")])
    durable.stub(page.deliver, ["message-1"])
    assert (run := drained()).reason == "approval"
    assert durable.approve(run, page.user).result == "message-1"


@follows("install.md")
def test_install(page):
    page.given(INSTALLED_APPS=[])
    page.run("INSTALLED_APPS")
    assert page.INSTALLED_APPS == ["durable_agent"]


@follows("migrating.md")
def test_migrating(page, drained, mailoutbox):
    tickets = Mock()
    tickets.objects.values().get.return_value = {"email": "ada@example.com", "text": "Hello"}
    page.given(Ticket=tickets)
    page.run("def load")
    assert drained().state == "completed"
    assert [(one.to, one.body) for one in mailoutbox] == [(["ada@example.com"], "HELLO")]


@follows("tasks.md")
def test_tasks(page, durable, drained):
    Note.objects.create(pk=42, text="Hello")
    page.given(send_text=Mock(return_value=None))
    page.run("def summarize")
    assert durable.approve(drained(), page.user).state == "completed"
    page.send_text.assert_called_once_with("+15550100", "HELLO")

    page.run("def open_ticket")
    durable.crash(page.open_ticket)
    assert drained(start(page.open_ticket.s("New"))).result == Note.objects.get(text="New").pk

    send = Mock(side_effect=[BlockingIOError, "sms-1", LookupError])
    page.given(sms=Mock(send=send, RateLimited=BlockingIOError, InvalidNumber=LookupError))
    page.run("def text_customer")
    run = durable.approve(start(page.text_customer.s("1", "Hello")), page.user)
    durable.advance(60)
    assert drained(run).result == "sms-1"
    assert durable.approve(start(page.text_customer.s("0", "Hello")), page.user).state == "failed"


@follows("base-class.md")
def test_base_class(page, durable, drained, task, caplog):
    page.given(send_text=Mock(side_effect=page.Refused))
    page.run("class AlertingTask")
    assert durable.approve(start(page.remind.s("1")), page.user).state == "failed"
    assert "Tell the billing team." in caplog.text

    page.run("class WithTicket")
    assert drained(start(page.read.s(Note.objects.create(text="Hello").pk))).result == "Hello"

    published = []

    class Counting(Task):
        def apply_async(self, *args, **options):
            published.append(self.name)
            return super().apply_async(*args, **options)

    class CountingStep(Counting, StepTask): ...

    def work() -> None: ...

    first, second = (task(CountingStep, work, name=name) for name in ("first", "second"))
    assert drained(start(first.si() | second.si())).state == "completed"
    assert published == ["first"]


@follows("runs.md")
def test_runs(page, drained):
    page.run("by=request.user, labels=")
    first = page.names["run"]
    page.run("by=request.user, labels=")
    assert page.names["run"] == first
    assert drained(first).result == Reply(body="Re: Ticket 42")
    assert (first.labels, first.started_by) == ({"tenant": "acme"}, page.user)
    with pytest.raises(Conflict):
        start(page.gather.s(43) | page.draft.s(), key="ticket:42", labels=first.labels)

    page.run("Run.objects.about(")
    assert [run.title for run in page.theirs] == ["Where is my card?"]


@follows("workflows.md")
def test_workflows(page, durable, drained, task):
    def amend(context: Context, note: str) -> Context:
        return Context(text=f"{context.text}, {note}")

    page.given(amend=task(StepTask, amend))
    page.run("def answer")
    run = durable.reject(drained(), page.user, note="kindly")
    assert durable.approve(run, page.user).result == "Sent Re: Ticket 42, kindly"
    Run.objects.update(key_hash=None)  # The next block means another run by the same key.

    page.run("def follow_up")
    run = drained(start(page.follow_up.s(42), key="ticket:42"))
    page.run("notify(")
    durable.advance(300)
    assert durable.approve(run, page.user).result == "Reopen ticket 42: Any news?"

    async def search(query):
        return query.upper()

    page.given(provider=SimpleNamespace(search=search))
    page.run("def research")
    assert drained(start(page.research.s(["a", "b"]))).result == ["A", "B"]


@follows("concurrency.md")
def test_concurrency(page, drained):
    page.run("def classify_all")
    assert drained(start(page.classify_all.s(["a", "b"]))).result == ["A", "B"]


@follows("changes.md")
def test_changes(page, durable, drained, task):
    def answer(ticket_id: int) -> str:
        return page.deliver(page.draft(page.gather(ticket_id)))

    def enrich(context: Context) -> Context:
        return Context(text=f"{context.text}, enriched")

    old = drained(start(task(WorkflowTask, answer).s(1)))
    page.given(enrich=task(StepTask, enrich))
    page.run("version=2")
    new = start(page.answer.s(2))
    assert durable.approve(old, page.user).result == "Sent Re: Ticket 1"
    assert durable.approve(new, page.user).result == "Sent Re: Ticket 2, enriched"

    run = durable.approve(start(page.gather.s(3) | page.draft.s() | page.deliver.s()), page.user)
    page.given(run=run, corrected_ticket_id=4)
    assert [drained(run).reason for _ in page.statements("redo=")][1:] == ["input_changed"] * 2
    assert durable.calls(page.gather) == [(1,), (2,), (3,), (4,)]
    assert len(durable.calls(page.draft)) == 5

    choices = page.statements("resend=")
    next(choices)
    assert drained(run).result == "Sent Re: Ticket 3"
    list(choices)
    assert durable.approve(run, page.user).result == "Sent Re: Ticket 4"


@follows("testing.md")
def test_testing(page, durable, task):
    page.run("def test_a_reply")
    page.test_a_reply_waits_for_a_person(durable, page.user)

    refunds = {}

    def refund(order: str, usd: int) -> None:
        refunds[current().idempotency_key] = usd

    page.given(refund=task(SendTask, refund, provider_key=ProviderKey("bank", retention=86_400)))
    page.run("def test_a_refund")
    bank = SimpleNamespace(refunds=refunds, clear=refunds.clear)
    page.test_a_refund_survives_any_crash(durable, page.user, bank)
