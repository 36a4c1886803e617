"""The page on watching a run."""

from asgiref.sync import async_to_sync

from durable_agent import WorkflowTask, approval, emit, live
from durable_agent.integrations.openai import chat
from tests.docs.pages import follows


@follows("watching.md")
def test_watching(page, durable, server, task, capsys):
    def answer(question: str) -> None:
        emit("searching")
        with live():
            chat([{"role": "user", "content": question}], model="gpt-4o")
        approval(40, title="Refund")
        emit("refunded")

    page.given(answer=task(WorkflowTask, answer))
    page.run("urlpatterns")
    run = page.names["run"]
    durable.drain()
    page.run("in follow(")
    assert capsys.readouterr().out == "Hello there.\nPlease decide: Refund\n"

    durable.approve(run, page.user)
    page.run("def progress_since")
    assert async_to_sync(page.progress_since)(run, page.cursor) == ["refunded"]
