"""The page on LangChain, with the real client and a model on loopback."""

from tests.docs.pages import follows
from tests.docs.test_agents import open_the_shop, refunds_once_approved


@follows("langchain.md")
def test_langchain(page, durable, drained, server, monkeypatch):
    open_the_shop(server, monkeypatch)
    for block in ("def answer(", "StateGraph("):
        page.run(block)
        refunds_once_approved(page, durable, drained, server)
