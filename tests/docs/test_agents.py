"""The pages on models and agent frameworks, with the real SDKs and a model on loopback."""

import sys
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import Mock

from durable_agent import start
from durable_agent.models import Charge
from tests.docs.pages import follows
from tests.support.model_server import Reply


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


def open_the_shop(server, monkeypatch):
    """The reader's own tools, and a model that calls both."""
    tools = SimpleNamespace(find_order=find_order, refund=refund)
    monkeypatch.setitem(sys.modules, "shop.tools", tools)
    server.script = finds_and_refunds


def refunds_once_approved(page, durable, drained, server, requests=3):
    server.requests.clear()
    run = drained(start(page.answer.s("Where is order 7?")))
    assert run.reason == "approval", run.detail
    assert durable.approve(run, page.user).result.endswith("Order 7 is refunded.")
    assert len(server.requests) == requests


@follows("model-calls.md")
def test_models(page, drained, server, settings, monkeypatch):
    page.run("def summarize")
    assert drained(start(page.summarize.s("A long letter"))).result == "Hello there."

    settings.LLAMA_URL, settings.LLAMA_KEY = server.openai_url, "key-for-tests"
    monkeypatch.setattr("durable_agent.integrations.prices._own", {})
    page.run("set_price")
    page.run("def think")
    run = drained(start(page.think.s([{"role": "user", "content": "Hello"}])))
    assert run.result.text == "Hello there."
    assert Charge.objects.get(run=run).usd == Decimal("0.000032")  # 100 tokens in, and 20 out.


@follows("agents.md")
def test_agents(page, durable, drained, server):
    server.script = lambda request: (
        "".join(request.results) or Reply(calls=[("refund", {"order": 7})])
    )
    page.given(payments=Mock(refund=Mock(side_effect=refund)))
    page.run("as_tool(")
    refunds_once_approved(page, durable, drained, server, requests=2)
    page.payments.refund.assert_called_once_with(7)


@follows("pydantic-ai.md")
def test_pydantic_ai(page, durable, drained, server, monkeypatch):
    open_the_shop(server, monkeypatch)
    page.run("support = durable(")
    refunds_once_approved(page, durable, drained, server)


@follows("openai-agents.md")
def test_openai_agents(page, durable, drained, server, monkeypatch):
    open_the_shop(server, monkeypatch)
    page.run("support = durable(")
    refunds_once_approved(page, durable, drained, server)
