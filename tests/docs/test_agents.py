"""The pages on models and agent frameworks, with the real SDKs and a model on loopback."""

import json
from decimal import Decimal
from types import SimpleNamespace

import agents
import pydantic_ai
from django.dispatch import receiver
from openai import OpenAI

from durable_agent import SendTask, StepTask, start
from durable_agent.integrations.openai import Answer
from durable_agent.models import Charge
from tests.docs.pages import follows
from tests.support.feeds import stored
from tests.support.model_server import Reply

agents.set_tracing_disabled(True)


def find_order(order: int) -> str:
    """Look an order up."""
    return f"Order {order} is lost."


def refund(order: int) -> str:
    """Pay an order back."""
    return f"Order {order} is refunded."


def finds_and_refunds(request):
    if len(request.results) < 2:
        return Reply(calls=[(["find_order", "refund"][len(request.results)], {"order": 7})])
    return " ".join(request.results)


def refunds_once_approved(page, durable, drained, server):
    server.requests.clear()
    run = drained(start(page.answer.s("Where is order 7?")))
    assert run.reason == "approval", run.detail
    assert durable.approve(run, page.user).result.endswith("Order 7 is refunded.")


def answers_live(page, drained, server):
    script, server.script = server.script, lambda request: "Hello there."
    page.run("with live():")
    run = drained(start(page.answer_live.s("Hello")))
    assert [entry.text for entry in run.feed_entries.all()] == ["Hello there."]
    server.script = script


@follows("model-calls.md")
def test_models(page, drained, server, task, request, monkeypatch):
    server.script = finds_and_refunds
    tools = [{"type": "function", "function": {"name": name}} for name in ("find_order", "refund")]
    page.given(TOOLS=tools, use=lambda call: call.name)
    page.run("def assistant")
    assert drained(start(page.assistant.s("Help"))).result == "find_order refund"

    def write_prompt(ticket_id: int) -> list[dict]:
        return [{"role": "user", "content": f"Ticket {ticket_id}"}]

    def file_answer(answer: Answer) -> str:
        return answer.text

    server.script = lambda request: "Hello there."
    page.given(write_prompt=task(StepTask, write_prompt), file_answer=task(StepTask, file_answer))
    page.run("write_prompt.s")
    assert drained().result == "Hello there."

    published, messages = [], write_prompt(42)
    redis = SimpleNamespace(publish=lambda channel, text: published.append(json.loads(text)[2]))
    page.given(receiver=receiver, json=json, redis=redis)
    page.run("text_streamed")
    request.addfinalizer(lambda: page.text_streamed.disconnect(page.show))
    monkeypatch.setattr("durable_agent.integrations.prices._own", {})
    page.run("set_price")
    run = drained(start(page.chat.s(messages, model="our-llama", stream=True)))
    assert "".join(published) == run.result.text == "Hello there."
    assert Charge.objects.get(run=run).usd == Decimal("0.000032")  # 100 tokens in, and 20 out.

    page.given(OpenAI=lambda base_url, api_key: OpenAI(base_url=server.openai_url, api_key=api_key))
    page.given(settings=SimpleNamespace(GROQ_KEY="key-for-tests"))
    page.run("def think")
    assert drained(start(page.think.s(messages))).result.text == "Hello there."


@follows("pydantic-ai.md")
def test_pydantic_ai(page, durable, drained, server, task):
    server.script = finds_and_refunds
    page.given(agent=pydantic_ai.Agent("openai:gpt-4o", name="support", tools=[find_order, refund]))
    page.run("support = durable(")
    refunds_once_approved(page, durable, drained, server)
    assert len(server.requests) == 3
    answers_live(page, drained, server)

    server.script = lambda request: (
        "".join(request.results) or Reply(calls=[("refund", {"order": 7})])
    )
    page.given(Agent=pydantic_ai.Agent, refund=task(SendTask, refund))
    page.run("as_tool(")
    page.given(support=page.durable(page.agent))
    refunds_once_approved(page, durable, drained, server)
    assert durable.calls(page.refund) == [(7,)]


@follows("openai-agents.md")
def test_openai_agents(page, durable, drained, server, task, tmp_path, monkeypatch):
    server.script = finds_and_refunds
    tools = [agents.function_tool(find_order), agents.function_tool(refund)]
    page.given(triage_agent=agents.Agent(name="triage", tools=tools), Runner=agents.Runner)
    page.run("support = durable(")
    refunds_once_approved(page, durable, drained, server)
    assert len(server.requests) == 3
    answers_live(page, drained, server)

    page.given(refund=task(SendTask, refund), find_order=task(StepTask, find_order))
    page.given(Agent=agents.Agent)
    page.run("as_tool(")
    page.given(support=page.durable(page.billing))
    refunds_once_approved(page, durable, drained, server)
    assert durable.calls(page.refund) == [(7,)]

    monkeypatch.chdir(tmp_path)
    server.script = lambda request: f"{len(request.body['input'])} so far."
    page.given(SQLiteSession=agents.SQLiteSession)
    page.run("session=session")
    assert drained(start(page.reply.s("ada", "Hello"))).result == "1 so far."
    assert drained(start(page.reply.s("ada", "Again"))).result == "3 so far."


@follows("feed.md")
def test_feed(page, drained, server, task):
    def search(question: str) -> list[str]:
        return ["Cards take a week."]

    page.given(search=task(StepTask, search))
    page.run("def answer")
    events = [("searching", None), ("found", {"articles": 1}), ("answer", "Hello there.")]
    assert stored(drained(start(page.answer.s("Where is my card?")))) == events
    page.run("def explain")
    assert stored(drained(start(page.explain.s("Cards")))) == events[2:]
