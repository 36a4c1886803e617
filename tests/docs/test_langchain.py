"""The page on LangChain, with the real client and a model on loopback."""

from langchain_openai import ChatOpenAI

from durable_agent import SendTask
from tests.docs.pages import follows
from tests.docs.test_agents import (
    answers_live,
    find_order,
    finds_and_refunds,
    refund,
    refunds_once_approved,
)
from tests.support.model_server import Reply


@follows("langchain.md")
def test_langchain(page, durable, drained, server, task):
    server.script = finds_and_refunds
    page.given(find_order=find_order, refund=refund, ChatOpenAI=ChatOpenAI)
    for block in ("def answer(", "StateGraph("):
        page.run(block)
        refunds_once_approved(page, durable, drained, server)
        assert len(server.requests) == 3
    answers_live(page, drained, server)

    server.script = lambda request: (
        "".join(request.results) or Reply(calls=[("refund", {"order": 7})])
    )
    page.given(refund=task(SendTask, refund))
    page.run("as_tool(")
    refunds_once_approved(page, durable, drained, server)
    assert durable.calls(page.refund) == [(7,)]
