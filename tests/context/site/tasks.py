import asyncio

import sentry_sdk
import structlog
from asgiref.sync import sync_to_async
from celery import shared_task
from django.core.mail.backends.base import BaseEmailBackend
from django.dispatch import receiver
from django_guid import get_guid
from django_tenants.utils import schema_context
from opentelemetry import trace

from durable_agent import Backoff, Review, SendTask, StepTask, WorkflowTask, parallel, sleep, start
from durable_agent.signals import erasing, run_ended
from tests.context.site.celery import note
from tests.context.site.shop.models import Shop
from tests.support.slack import CHANNEL


def context():
    return {
        "shop": Shop.objects.get().name,
        "guid": get_guid(),
        "structlog": structlog.contextvars.get_contextvars().get("request_id"),
        "sentry": sentry_sdk.get_traceparent().partition("-")[0],
        "otel": trace.get_current_span().get_span_context().trace_id,
    }


def look(where):
    note("seen", {"where": where, **context()})
    return True


plain = shared_task(name="plain")(look)
step = shared_task(name="step", base=StepTask)(look)


@shared_task(base=StepTask)
async def async_step(where):
    await sync_to_async(look)(where)


@shared_task(base=StepTask)
def starter():
    step.delay("started by a step")


@shared_task(base=SendTask, review=None, precondition=lambda: look("precondition"))
def send():
    look("send")


@shared_task(base=SendTask, review=None, precondition=lambda: look("a branch's precondition"))
async def async_send():
    pass


@shared_task(base=WorkflowTask)
async def child():
    await step("child workflow")
    await asyncio.gather(async_step("a branch"), async_send())


@shared_task(base=WorkflowTask)
def flow():
    step("first step")
    look("workflow, after a step")
    sleep(0.2)
    look("workflow, replayed")
    async_step("async step")
    parallel([step.s("parallel")])
    child()
    start(step.s("started by a workflow"))
    starter()
    send()


@shared_task(base=StepTask, retries=Backoff(attempts=1))
def broken():
    raise LookupError("No such parcel.")


@shared_task
def on_error(request, error, traceback):
    look("errback")


@receiver(run_ended)
def on_end(run, **_):
    if run.task == broken.name:
        note("ended in", Shop.objects.get().name)


@receiver(erasing)
def on_erasing(runs, about, **_):
    note("erased in", [Shop.objects.get().name, len(runs), len(about)])


def _review(invoice, who):
    return Review(who if who == "starter" else lambda user, run: user.username == who)


@shared_task(base=SendTask, review=_review)
def mail_invoice(invoice: bytes, who: str) -> None:
    pass


def site_url(run):
    return f"https://{Shop.objects.get().name}.example.com"


class MailToTheNotes(BaseEmailBackend):
    def send_messages(self, messages):
        note("mailed", [*messages[0].to, messages[0].body.split()[-1].split("/")[2]])
        return 1


@shared_task(base=SendTask, review=Review(mail=True, slack=lambda run: CHANNEL))
def refund(order: str) -> None:
    pass


@shared_task(base=SendTask, review=None, key=lambda invoice: invoice)
def bill(invoice: str) -> str:
    note("billed", [shop := Shop.objects.get().name, invoice])
    return shop


@shared_task(base=WorkflowTask)
def bill_everyone(invoice: str) -> list[str]:
    shops = []
    for schema in ("north", "south"):
        with schema_context(schema):
            shops += [bill(invoice), *parallel([bill.s(f"{invoice}, child")])]
    return shops
