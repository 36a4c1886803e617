"""The pages on runs and workflows."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.http import JsonResponse
from pydantic import BaseModel

from durable_agent import (
    Conflict,
    PaidTask,
    SendTask,
    StepTask,
    WorkflowTask,
    current,
    start,
    wait_for,
)
from durable_agent.models import Run
from tests.docs.conftest import Context, Reply
from tests.docs.pages import follows
from tests.site.models import Note


class Move(BaseModel):
    tool: str = ""
    args: dict = {}
    answer: str = ""


class Job(BaseModel):
    tenant: str


@follows("README.md")
def test_readme(page, durable, drained, task):
    page.run("# Free to repeat")
    durable.stub(page.gather, [Context(text="Where is my card?")] * 2)
    durable.stub(page.draft, [Reply(body="On its way.")])
    durable.stub(page.deliver, ["message-1"])
    assert (run := drained()).reason == "approval"
    assert durable.approve(run, page.user).result == "message-1"

    def think(history: list) -> Move:
        if len(history) > 1:
            return Move(answer=f"I was told: {history[-1]}")
        return Move(tool="reply", args={"reply": {"body": "No."}})

    page.given(think=task(PaidTask, think), TOOLS={"reply": page.deliver})
    page.run("def support_agent")
    run = durable.reject(start(page.support_agent.s(42)), page.user, note="Too curt.")
    assert run.result == "I was told: Too curt."
    assert len(durable.calls(page.deliver)) == 1


@follows("tasks.md")
def test_tasks(page, durable, drained):
    page.given(ask_model=str.upper, Ticket=Note)
    page.run("def summarize")
    page.run("def brief")
    assert durable.approve(start(page.brief.s("Hello")), page.user).result == "HELLO"

    page.run("class WithTicket")
    assert drained(start(page.read.s(Note.objects.create(text="Hello").pk))).result == "Hello"


@follows("runs.md")
def test_runs(page, durable, drained):
    page.run("by=request.user, labels=")
    first = page.names["run"]
    page.run("by=request.user, labels=")
    assert page.names["run"] == first
    assert drained(first).result == Reply(body="Re: Ticket 42")
    assert (first.labels, first.started_by) == ({"tenant": "acme"}, page.user)
    with pytest.raises(Conflict):
        start(page.gather.s(43) | page.draft.s(), key="ticket:42", labels=first.labels)

    page.given(Run=Run)
    page.run("Run.objects.about(")
    assert [run.title for run in page.names["theirs"]] == ["Where is my card?"]
    page.run("describe(title=")
    assert drained(start(page.identify.s("bob@example.com"))).title == "Mail from bob@example.com"

    async def auser():
        return page.user

    page.given(JsonResponse=JsonResponse)
    page.run("astart(")
    response = async_to_sync(page.ask)(SimpleNamespace(auser=auser), 7)
    run = drained(Run.objects.get(pk=json.loads(response.content)["run"]))
    assert (run.result, run.started_by) == (Reply(body="Re: Ticket 7"), page.user)

    page.given(Job=Job)
    page.run("Limit(")
    durable.stub(page.transcribe, lambda job: job.tenant)
    run = start(page.transcribe.s(Job(tenant="acme")))
    assert drained(run).result == "acme"


@follows("workflows.md")
def test_workflows(page, durable, drained, task):
    def amend(context: Context, note: str) -> Context:
        return Context(text=f"{context.text}, {note}")

    page.given(amend=task(StepTask, amend))
    page.run("def answer")
    run = durable.reject(drained(), page.user, note="kindly")
    assert durable.approve(run, page.user).result == "Sent Re: Ticket 42, kindly"
    Run.objects.update(key_hash=None)  # The next block means another run by the same key.

    def listen():
        return wait_for("message")

    run = drained(start(task(WorkflowTask, listen).s(), key="ticket:42"))
    page.run("notify(")
    assert drained(run).result == {"text": "Any news?"}

    def think(history: list) -> Move:
        return Move(tool="search") if len(history) < 5 else Move(answer="Found.")

    def summarize(page: str) -> str:
        return page[0]

    def fragments():
        page.run("history = [")
        page.run("parallel(")
        return [page.move.answer, len(page.history), page.summaries]

    page.given(think=task(PaidTask, think), use=lambda move: move.tool, ticket_id=42)
    page.given(summarize=task(StepTask, summarize), pages=["one", "two"])
    assert drained(start(task(WorkflowTask, fragments).s())).result == ["Found.", 5, ["o", "t"]]

    async def search(query):
        return query.upper()

    page.given(asyncio=asyncio, provider=SimpleNamespace(search=search))
    page.run("def research")
    assert drained(start(page.research.s(["a", "b"]))).result == ["A", "B"]


@follows("changes.md")
def test_changes(page, durable, drained, task):
    def answer(ticket_id: int) -> str:
        return page.deliver(page.draft(page.gather(ticket_id)))

    def enrich(context: Context) -> Context:
        return Context(text=f"{context.text}, enriched")

    old = drained(start(task(WorkflowTask, answer, version=1).s(1)))
    page.given(enrich=task(StepTask, enrich))
    page.run("version=2")
    new = start(page.answer.s(2))
    assert durable.approve(old, page.user).result == "Sent Re: Ticket 1"
    assert durable.approve(new, page.user).result == "Sent Re: Ticket 2, enriched"

    run = drained(start(page.gather.s(3) | page.draft.s()))
    page.given(run=run, corrected_ticket=4)
    for _ in page.statements("revise("):
        assert drained(run).result == Reply(body="Re: Ticket 4")
    assert durable.calls(page.gather) == [(1,), (2,), (3,), (4,)]
    assert len(durable.calls(page.draft)) == 5


@follows("testing.md")
def test_testing(page, durable, task):
    page.run("def test_a_reply")
    page.test_a_reply_waits_for_a_person(durable, page.user)

    refunds = {}

    def refund(order: str, usd: int) -> None:
        refunds[current().idempotency_key] = usd

    def support_agent(ticket_id: int) -> None:
        wait_for("message")
        page.refund("order-7", 15)

    key = page.ProviderKey("bank", retention=86_400)
    page.given(refund=task(SendTask, refund, provider_key=key), durable=durable)
    page.given(support_agent=task(WorkflowTask, support_agent))
    page.run("def test_a_refund")
    bank = SimpleNamespace(refunds=refunds, clear=refunds.clear)
    page.test_a_refund_survives_any_crash(durable, page.user, bank)

    durable.approve(start(page.refund.s("order-7", 15)), page.user)
    page.run("durable.calls(refund)")
