from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from durable_agent import PaidTask, SendTask, StepTask
from durable_agent.models import Run
from tests.docs.pages import Page
from tests.support.model_server import ModelServer


class Context(BaseModel):
    address: str = "ada@example.com"
    text: str


class Reply(BaseModel):
    to: str = "ada@example.com"
    body: str
    ticket_id: int = 42
    confidence: float = 0.9


@pytest.fixture
def page(request, configure, task, durable, admin_user, monkeypatch):
    """The page that `follows` names, with the support desk that most pages take for granted."""

    def shared_task(*, base, **options):
        """Celery's own would leave the task behind for other tests."""
        return lambda function: task(base, function, **options)

    monkeypatch.setattr("durable_agent.tasks.shared_task", shared_task)

    @StepTask.task
    def gather(ticket_id: int) -> Context:
        return Context(text=f"Ticket {ticket_id}")

    @PaidTask.task
    def draft(context: Context) -> Reply:
        return Reply(body=f"Re: {context.text}")

    @SendTask.task
    def deliver(reply: Reply) -> str:
        return f"Sent {reply.body}"

    page = Page(request.param, configure, shared_task)
    page.given(Context=Context, Reply=Reply, gather=gather, draft=draft, deliver=deliver)
    page.given(user=admin_user, request=SimpleNamespace(user=admin_user))
    return page


@pytest.fixture
def drained(durable):
    """Drains, and gives the run afresh: by default, the latest that has no parent."""

    def drain(run=None):
        durable.drain()
        runs = Run.objects.filter(pk=run.pk) if run else Run.objects.filter(parent=None)
        return runs.latest("created_at", "id")

    return drain


@pytest.fixture
def server(monkeypatch):
    with ModelServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
