"""The ready-made senders and model tasks, and agents in the middle of their work."""

import json
from dataclasses import dataclass

from agents import Agent as OpenAIAgent
from agents import RunContextWrapper, Runner, function_tool, set_tracing_disabled
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai import ModelRetry, RunContext

from durable_agent import (
    PaidTask,
    Refused,
    SendTask,
    StepTask,
    WorkflowTask,
    cancel,
    notify,
    reject,
    wait_for,
)
from durable_agent.integrations import openai_agents, pydantic_ai
from durable_agent.integrations.anthropic import message
from durable_agent.integrations.openai import chat, respond
from durable_agent.senders import (
    Email,
    EmailTask,
    HttpRequest,
    Sent,
    Webhook,
    deliver_email,
    send_email,
    send_http,
    send_webhook,
)
from tests.upgrade.outside import HOST, provider
from tests.upgrade.site import Case
from tests.upgrade.v0_1_0.tasks import reviewed, step, task
from tests.upgrade.v0_1_0.values import ORDER, Change, Order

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


@task(EmailTask, key=lambda email: f"mail:{email.subject}")
def mail_once(email: Email) -> Sent:
    return deliver_email(email)


class EmailsWithBusinessKeys(Case):
    """`Email` has gained fields since. A message that does not use them is the same work."""

    def before(self, old):
        old.leave(mail_once.s(email(old.ref)), "approval")
        old.approve()
        old.reaches("completed")
        old.leave(mail_once.s(email(f"{old.ref}/2")), "approval", "pending")

    def after(self, new):
        sent, waiting = email(new.ref), new.operation("pending")
        new.start(mail_once.s(sent), "same")
        new.start(mail_once.s(dict(sent, attachments=[], headers={})), "empty")
        for name in ("same", "empty"):
            new.completes(new.run().result, name=name)
        for more in ({"attachments": [("a.pdf", b"%PDF")]}, {"headers": {"X-Ticket": "7"}}):
            new.start(mail_once.s(dict(sent, **more)), "other")
            cancel(new.reaches("key_conflict", "other"))

        new.start(mail_once.s(email(f"{new.ref}/2")), "joined")
        new.approve("pending")
        new.reaches("completed", "pending")
        new.advance(60)
        new.completes(new.run("pending").result, "mail/2", name="joined")
        assert new.operation("pending").payload_hash == waiting.payload_hash
        message_id = new.received("mail", "/2").message()["Message-ID"]
        assert message_id == f"<{waiting.pk}@example.com>"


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


class EmailWithOnlyItsBodyEdited(Case):
    """The release left `html` as it was, and the reviewer approved the two together."""

    def before(self, old):
        old.leave(send_email.s(email(old.ref)), "approval")

    def last(self, old):
        old.approve(edits={"body": "Tomorrow."})

    def after(self, new):
        new.reaches("completed")
        new.has_called("mail")
        assert new.received("mail").body == "Tomorrow."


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


@dataclass
class Notes:
    """An agent's own state, which a tool changes and a replay must change again."""

    address: Change | None = None


def look_up(ref: str) -> Order:
    provider.call("step", ref)
    return ORDER


def count(ref: str, amount: int) -> int:
    """The model leaves `amount` out, and is told so."""
    return amount


def decline(ref: str) -> str:
    raise Refused("No such order.")


def refund(ref: str, change: Change) -> str:
    return provider.call("send", ref, change)


def take_note(context: RunContext[Notes], ref: str) -> Change:
    context.deps.address = Change(city="Bruges")
    return context.deps.address


def hesitate(ref: str) -> str:
    provider.call("step", f"{ref}/hesitated")
    raise ModelRetry("Ask the customer first.")


@function_tool(name_override="take_note")
def take_note_in_context(context: RunContextWrapper[Notes], ref: str) -> Change:
    context.context.address = Change(city="Bruges")
    return context.context.address


@function_tool(name_override="hesitate")
def fail(ref: str) -> str:
    provider.call("step", f"{ref}/hesitated")
    raise KeyError("customer")


TOOLS = [look_up, count, decline, refund]
KINDS = {"look_up": StepTask, "hesitate": StepTask, "decline": PaidTask, "refund": SendTask}

with_pydantic_ai = pydantic_ai.durable(
    PydanticAgent(
        "openai-chat:gpt-4o",
        name="v0_1_0",
        instructions="Be brief.",
        deps_type=Notes,
        tools=[take_note, hesitate, *TOOLS],
        defer_model_check=True,
    ),
    tools=KINDS,
)
with_openai_agents = openai_agents.durable(
    OpenAIAgent(
        name="v0_1_0 clerk",
        instructions="Be brief.",
        model="gpt-4o-mini",
        tools=[take_note_in_context, fail, *map(function_tool, TOOLS)],
    ),
    tools=KINDS,
)


@task(WorkflowTask)
async def pydantic_agent(ref: str) -> str:
    result = await with_pydantic_ai.run(ref, deps=(notes := Notes()))
    await wait_for(notes.address.city)
    return result.output


@task(WorkflowTask)
async def openai_agent(ref: str) -> str:
    result = await Runner.run(with_openai_agents, ref, context=(notes := Notes()))
    await wait_for(notes.address.city)
    return result.final_output


_WITH_ANOTHER_MODEL = set()  # The refs for which a deploy has changed how the model is asked.


@task(WorkflowTask)
def own_loop(ref: str, api: str) -> str:
    model, options = {
        "chat": (chat, {"model": "gpt-4o"}),
        "respond": (respond, {"model": "gpt-4o"}),
        "message": (message, {"model": "claude-sonnet-4-5", "max_tokens": 100}),
    }[api]
    history = [{"role": "user", "content": ref}]
    if ref in _WITH_ANOTHER_MODEL:
        options |= {"model": "newer", "temperature": 0}
        history.insert(0, {"role": "system", "content": "Be kind."})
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
        notify(new.run(), "Bruges")
        assert new.reaches("completed").result.endswith(f" | send:{new.ref}")
        new.has_called("send", "model 3")


class _RedeployedLoop(_Agent):
    def after(self, new):
        _WITH_ANOTHER_MODEL.add(new.ref)
        try:
            super().after(new)
        finally:
            _WITH_ANOTHER_MODEL.clear()


class _FinishedAgent(_Agent):
    """A replay must tell the model of the send, or its rejection, in the words that are stored."""

    def before(self, old):
        old.leave(self.workflow.s(old.ref), "approval")
        old.approve()
        run = old.leave(self.workflow.s(f"{old.ref}/2"), "approval", "rejected")
        reject(run.approvals.get(), user=old.ada, note="Too much.")
        old.reaches("event", "rejected")

    def after(self, new):
        notify(new.run(), "Bruges")
        notify(new.run("rejected"), "Bruges")
        assert new.reaches("completed").result.endswith(f" | send:{new.ref}")
        assert "Too much." in new.reaches("completed", "rejected").result
        new.has_called()


MORE_CASES = {
    "PydanticAI": _Agent(pydantic_agent),
    "FinishedPydanticAI": _FinishedAgent(pydantic_agent),
    "OpenAIAgents": _Agent(openai_agent),
    "FinishedOpenAIAgents": _FinishedAgent(openai_agent),
    "Chat": _RedeployedLoop(own_loop, "chat"),
    "Respond": _Agent(own_loop, "respond"),
    "Message": _RedeployedLoop(own_loop, "message"),
}
