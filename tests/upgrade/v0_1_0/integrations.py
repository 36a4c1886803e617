"""The ready-made senders and model tasks, and agents in the middle of their work."""

import json

from agents import Agent as OpenAIAgent
from agents import Runner, function_tool, set_tracing_disabled
from pydantic_ai import Agent as PydanticAgent

from durable_agent import Budget, SendTask, StepTask, WorkflowTask, set_budget
from durable_agent.integrations import openai_agents, pydantic_ai
from durable_agent.integrations.anthropic import message
from durable_agent.integrations.openai import chat, respond
from durable_agent.senders import Email, HttpRequest, Webhook, send_email, send_http, send_webhook
from tests.upgrade.outside import HOST, provider
from tests.upgrade.site import Case
from tests.upgrade.v0_1_0.tasks import reviewed, step, task
from tests.upgrade.v0_1_0.values import Change

set_tracing_disabled(True)


def email(ref):
    return Email(to="Ada <ada@example.com>", subject=ref, body="Today.", html="<p>Today.</p>")


def webhook(ref):
    return Webhook(url=f"https://{HOST}/{ref}", payload={"type": "paid"}, secret="hooks")


def request(ref):
    return HttpRequest(url=f"https://{HOST}/{ref}", form={"charge": "ch_1"})


@task(WorkflowTask)
def announcing(ref: str) -> list:
    replies = [send_webhook(webhook(f"{ref}/1")), send_http(request(f"{ref}/2"))]
    step(ref, [*replies, send_email(email(f"{ref}/3"))])
    send_email(email(f"{ref}/4"))
    return [reply.status for reply in replies]


class PendingEmail(Case):
    def before(self, old):
        old.leave(send_email.s(email(old.ref)), "approval", key=old.ref)

    def after(self, new):
        new.approve()
        assert new.reaches("completed").result.message_id.endswith("@example.com>")
        new.has_called("mail")
        sent = new.received("mail")
        assert (sent.to, sent.body) == (["Ada <ada@example.com>"], "Today.")
        assert sent.alternatives[0].content == "<p>Today.</p>"
        assert new.start(send_email.s(email(new.ref)), "again", key=new.ref) == new.run()


class EditedEmail(Case):
    def before(self, old):
        old.leave(send_email.s(email(old.ref)), "approval")

    def last(self, old):
        old.approve(edits={"body": "Tomorrow.", "html": "<p>Tomorrow.</p>"})

    def after(self, new):
        new.reaches("completed")
        new.has_called("mail")
        sent = new.received("mail")
        assert (sent.body, sent.alternatives[0].content) == ("Tomorrow.", "<p>Tomorrow.</p>")


class PendingRequests(Case):
    def before(self, old):
        old.leave(send_webhook.s(webhook(old.ref)), "approval")
        old.leave(send_http.s(request(f"{old.ref}/2")), "approval", "request")

    def after(self, new):
        new.approve()
        new.approve("request")
        assert new.reaches("completed").result.ref == f"http:{new.ref}"
        new.has_called("http", "http/2")
        assert json.loads(new.received("http").body) == {"type": "paid"}
        assert new.received("http").headers["webhook-id"] == str(new.operation().pk)
        assert new.received("http", "/2").body == b"charge=ch_1"


class SendersInAWorkflow(Case):
    def before(self, old):
        old.leave(announcing.s(old.ref), "approval")
        for _ in range(3):
            old.approve()
            old.reaches("approval")

    def after(self, new):
        new.approve()
        new.completes([200, 200], "mail/4")


def look_up(ref: str) -> Change:
    """Look the customer up."""
    provider.call("step", ref)
    return Change(city="Bruges")


def refund(ref: str, change: Change) -> str:
    """Refund the order."""
    return provider.call("send", ref, change)


KINDS = {"look_up": StepTask, "refund": SendTask}

with_pydantic_ai = pydantic_ai.durable(
    PydanticAgent(
        "openai-chat:gpt-4o",
        name="v0_1_0",
        instructions="Be brief.",
        tools=[look_up, refund],
        defer_model_check=True,
    ),
    tools=KINDS,
)
with_openai_agents = openai_agents.durable(
    OpenAIAgent(
        name="v0_1_0 clerk",
        instructions="Be brief.",
        model="gpt-4o-mini",
        tools=[function_tool(look_up), function_tool(refund)],
    ),
    tools=KINDS,
)


@task(WorkflowTask)
async def pydantic_agent(ref: str) -> str:
    return (await with_pydantic_ai.run(ref)).output


@task(WorkflowTask)
async def openai_agent(ref: str) -> str:
    return (await Runner.run(with_openai_agents, ref)).final_output


@task(WorkflowTask)
def own_loop(ref: str, api: str) -> str:
    model, options = {
        "chat": (chat, {"model": "gpt-4o"}),
        "respond": (respond, {"model": "gpt-4o"}),
        "message": (message, {"model": "claude-sonnet-4-5", "max_tokens": 100}),
    }[api]
    history = [{"role": "user", "content": ref}]
    while (answer := model(history, **options)).tool_calls:
        [call] = answer.tool_calls
        history += answer.with_results([{"look_up": step, "refund": reviewed}[call.name](ref)])
    return answer.text


class _Agent(Case):
    """Two turns are paid for, and the second one's send waits for approval."""

    def __init__(self, workflow, *arguments):
        self.workflow, self.arguments = workflow, arguments

    def before(self, old):
        old.leave(self.workflow.s(old.ref, *self.arguments), "approval")

    def after(self, new):
        new.approve()
        assert new.reaches("completed").result.endswith(f" | send:{new.ref}")
        new.has_called("send", "model 3")


class _AgentAtItsLastTurn(_Agent):
    """Its send is done and its budget used up, so the model is told of stored results."""

    def before(self, old):
        old.leave(self.workflow.s(old.ref, *self.arguments), "approval", budget=Budget(calls=2))
        old.approve()
        old.reaches("budget")

    def after(self, new):
        set_budget(new.run(), Budget(calls=3))
        assert new.reaches("completed").result.endswith(f" | send:{new.ref}")
        new.has_called("model 3")


MORE_CASES = {
    "PydanticAI": _Agent(pydantic_agent),
    "PydanticAIAtItsLastTurn": _AgentAtItsLastTurn(pydantic_agent),
    "OpenAIAgents": _Agent(openai_agent),
    "OpenAIAgentsAtItsLastTurn": _AgentAtItsLastTurn(openai_agent),
    "Chat": _Agent(own_loop, "chat"),
    "Respond": _Agent(own_loop, "respond"),
    "Message": _Agent(own_loop, "message"),
}
