"""Tasks that fail in each way, in a worker with Sentry's Celery and default integrations."""

import json
from pathlib import Path

import sentry_sdk
from celery import shared_task
from django.conf import settings
from sentry_sdk.integrations.celery import CeleryIntegration

from durable_agent import Backoff, SendTask, StepTask, WorkflowTask, sleep, wait_for

_QUICKER = {"auto_enabling_integrations": False, "integrations": [CeleryIntegration()]}
TWICE = Backoff(attempts=2, first=0.01)


class ToAFile(sentry_sdk.Transport):
    """Nothing is sent. The worker is another process, so the test reads its events from a file."""

    def capture_envelope(self, envelope):
        with Path(settings.SENTRY_FILE).open("a") as file:
            for item in envelope.items:
                file.write(json.dumps([item.type, json.loads(item.get_bytes())]) + "\n")


if hasattr(settings, "SENTRY_FILE"):
    sentry_sdk.init("http://key@127.0.0.1/1", transport=ToAFile, **_QUICKER, traces_sample_rate=1)


@shared_task(name="fails", base=StepTask, retries=TWICE)
def fails(text):
    sentry_sdk.set_tag("set_by", "fails")
    raise LookupError(text)


@shared_task(name="fails_async", base=StepTask, retries=TWICE)
async def fails_async(text):
    raise LookupError(text)


@shared_task(name="expects", base=StepTask, retries=TWICE, throws=(LookupError,))
def expects(text):
    raise LookupError(text)


@shared_task(name="recovers", base=StepTask, retries=TWICE, bind=True)
def recovers(self, text):
    if not self.request.retries:
        raise LookupError(text)


@shared_task(name="unknown", base=SendTask, review=None)
def unknown(text):
    raise LookupError(text)


@shared_task(name="plain_fails")
def plain_fails(text):
    raise LookupError(text)


@shared_task(name="remarks", base=StepTask)
def remarks(text):
    sentry_sdk.capture_message(text)
    plain_fails.apply(["applied in a step"])


@shared_task(name="passes_on", base=WorkflowTask)
def passes_on(text):
    fails(text)


@shared_task(name="own_error", base=WorkflowTask)
def own_error(text):
    try:
        fails("caught")
    except LookupError:
        sleep(0.01)
    raise LookupError(text)


@shared_task(name="own_async_error", base=WorkflowTask)
async def own_async_error(text):
    await recovers("a first try")
    await sleep(0.01)
    raise LookupError(text)


@shared_task(name="times_out", base=WorkflowTask)
def times_out(text):
    wait_for(text, timeout=0.01)


@shared_task(name="waits", base=WorkflowTask)
def waits():
    sleep(0.01)


@shared_task(name="flush")
def flush():
    sentry_sdk.flush()
    sentry_sdk.capture_message("flushed")
