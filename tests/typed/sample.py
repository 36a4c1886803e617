"""Users' code, which `make lint` checks with mypy and pyright. It is never executed.

Each wrong use has a `type: ignore`, and both tools fail on one that silences nothing. Those with
`unused-ignore` are wrong uses that mypy sees only with celery-types.
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

from celery import shared_task

from durable_agent import (
    Backoff,
    PaidTask,
    Review,
    SendTask,
    StepTask,
    TypedTask,
    WorkflowTask,
    aapproval,
    aapprove,
    acancel,
    anotify,
    approval,
    areject,
    astart,
    http_errors,
    parallel,
    sleep,
    start,
    wait_for,
)
from durable_agent.integrations.anthropic import message
from durable_agent.integrations.openai import Answer, chat, respond
from durable_agent.models import Approval, Run
from durable_agent.senders import (
    Email,
    EmailTask,
    HttpReply,
    HttpRequest,
    Sent,
    Webhook,
    deliver_email,
    send_email,
    send_http,
    send_webhook,
)


@dataclass
class Reply:
    body: str


@StepTask.task
def gather(ticket_id: int, *, deep: bool = False) -> str:
    return str(ticket_id)


@PaidTask.task(timeout=timedelta(minutes=2), errors=http_errors, max_retries=2)
async def draft(context: str) -> Reply:
    return Reply(context)


@SendTask.task()
def recall(message_id: str) -> None: ...


@SendTask.task(bind=True, review=Review(), key=lambda reply: reply.body, compensate=recall)
def deliver(self: SendTask, reply: Reply) -> int:
    return len(reply.body)


class Billing(StepTask):
    retries = Backoff(attempts=3)

    def account(self) -> str:
        return "billing"


class Recallable(SendTask):
    compensate = recall


@Billing.task(bind=True, atomic=True)
async def bill(self: Billing, cents: int) -> str:
    return self.account()


@EmailTask.task(name="desk.reply")
def reply_by_mail(email: Email) -> Sent:
    return deliver_email(email)


@StepTask.task
def anything(ticket_id: int) -> Any: ...


@PaidTask.task
async def think(messages: list[dict[str, Any]], **options: Any) -> dict[str, Any] | None: ...


@shared_task(base=StepTask)
def moved_over(ticket_id: int) -> str:
    return str(ticket_id)


@WorkflowTask.task(version=2, deadline=3600)
def answer(ticket_id: int) -> int:
    context = assert_type(gather(ticket_id, deep=True), str)
    assert_type(gather.named("again")(ticket_id), str)
    assert_type(gather.call(ticket_id), str)
    reply = assert_type(draft.call(context), Reply)
    assert_type(draft.named("second").call(context), Reply)
    assert_type(bill.call(5), str)
    assert_type(approval(reply, title="Reply"), Reply)
    sleep(5)
    wait_for("message")
    parallel(gather.s(one) for one in range(3))
    moved_over(ticket_id)

    gather("42")  # type: ignore[arg-type]
    gather()  # type: ignore[call-arg]
    gather(42, depp=True)  # type: ignore[call-arg]
    gather.named("again")("42")  # type: ignore[arg-type]
    draft.call(42)  # type: ignore[call-overload]
    deliver(context)  # type: ignore[arg-type]
    anything("42")  # type: ignore[arg-type]
    deliver(approval(context, title="Reply"))  # type: ignore[arg-type]
    return deliver(reply)


@WorkflowTask.task
async def answer_at_once(ticket_id: int) -> int:
    context = assert_type(await gather.acall(ticket_id), str)
    assert_type(await gather.named("again").acall(ticket_id), str)
    first, second = await asyncio.gather(draft(context), draft.acall(context))
    assert_type(first, Reply)
    assert_type(second, Reply)
    async with asyncio.TaskGroup() as group:
        billed = group.create_task(bill(5))
        child = group.create_task(answer.acall(ticket_id))
    assert_type(billed.result(), str)
    assert_type(child.result(), int)
    assert_type(await aapproval(first, title="Reply"), Reply)
    messages: list[dict[str, Any]] = []
    assert_type(await think.acall(messages, model="small"), dict[str, Any] | None)
    assert_type(await anything.acall(42), Any)
    await sleep(5)
    await wait_for("message")
    await parallel([gather.s(1)])

    await draft(42)  # type: ignore[arg-type]
    await gather.acall("42")  # type: ignore[arg-type]
    await deliver.acall(draft(context))  # type: ignore[arg-type]
    return await deliver.acall(first)


def start_some() -> None:
    assert_type(gather.delay(42).get(), str)
    assert_type(draft.delay("Hello").get(timeout=5), Reply)
    assert_type(bill.apply_async((5,), countdown=3).get(), str)
    assert_type(deliver.apply((Reply("Hello"),)).get(), int)
    assert_type(answer_at_once.delay(42).get(), int)
    assert_type(start(gather.s(42) | draft.s() | deliver.s()), Run)
    gather.delay(42).revoke()
    (gather.si(42) | draft.s() | deliver.s()).delay()

    gather.delay("42")  # type: ignore[arg-type]
    anything.delay("42")  # type: ignore[call-overload]
    bill.delay()  # type: ignore[call-overload]
    gather.si("42")  # type: ignore[arg-type]
    gather.delay_on_commit("42")  # type: ignore[arg-type]


async def view(pending: Approval, user: Any) -> None:
    run = assert_type(await astart(answer.s(42), key="ticket:42"), Run)
    assert_type(await anotify(run, "message"), bool)
    assert_type(await aapprove(pending, user=user, digest=pending.digest), Approval)
    assert_type(await areject(pending, user=user, note="No."), Approval)
    assert_type(await acancel(run), Run)

    await astart(answer.s(42), key=42)  # type: ignore[arg-type]


def ready_made(email: Email, request: HttpRequest, webhook: Webhook) -> None:
    assert_type(send_email(email), Sent | None)
    assert_type(reply_by_mail(email), Sent)
    assert_type(send_http(request), HttpReply | None)
    assert_type(send_webhook.delay(webhook).get(), HttpReply | None)

    send_email("ada@example.com")  # type: ignore[arg-type]
    send_http(webhook)  # type: ignore[arg-type]


async def models(messages: list[dict[str, Any]]) -> None:
    assert_type(chat(messages, model="small", temperature=0), Answer)
    assert_type(await respond.acall("Hello", model="small"), Answer)
    assert_type(await message.acall(messages, model="small", max_tokens=9), Answer)

    chat(messages)  # type: ignore[call-arg]
    message(messages, model="small", max_tokens="9")  # type: ignore[arg-type]


TOOLS: dict[str, TypedTask[..., str]] = {"gather": gather}
WRONG_TOOL: TypedTask[..., str] = deliver  # type: ignore[assignment, unused-ignore]


def bound(self: Billing, cents: int) -> None: ...


StepTask.task(atomc=True)  # type: ignore[call-overload]
StepTask.task(review=None)  # type: ignore[call-overload]
StepTask.task(retries=3)  # type: ignore[call-overload]
StepTask.task(base=Billing)  # type: ignore[call-overload]
Billing.task(timeout=5)  # type: ignore[call-overload]
PaidTask.task(atomic=True)  # type: ignore[call-overload]
PaidTask.task(timeout="5")  # type: ignore[call-overload]
EmailTask.task(repeat_unknown=1)  # type: ignore[call-overload]
WorkflowTask.task(max_retries=1)  # type: ignore[call-overload]
PaidTask.task(bind=True)(bound)  # type: ignore[arg-type, unused-ignore]
