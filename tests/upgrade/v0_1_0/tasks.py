"""The site's tasks. The first argument of each is the `ref` under which the provider counts it."""

from datetime import timedelta
from decimal import Decimal

from durable_agent import (
    Backoff,
    PaidTask,
    ProviderKey,
    Review,
    SendTask,
    StepTask,
    current,
)
from tests.site import app
from tests.upgrade.outside import provider

TASKS = {}

# The refs for which a check fails, or a deploy has changed the code. It is empty after the upgrade.
FAULTY = set()

SLOWLY = Backoff(first=1200, max=1200)
KEYED = ProviderKey("payments:live", retention=timedelta(hours=24))


def task(base, **options):
    """Defines a task that Celery knows only during the upgrade's test."""

    def define(function):
        name = f"v0_1_0.{function.__name__}"
        app.task(function, name=name, base=base, shared=False, lazy=False, **options)
        TASKS[name] = app.tasks.pop(name)
        return TASKS[name]

    return define


def own_channel(ref, *args, **kwargs):
    """So that a pause, or a row of unknown outcomes, stops no other case."""
    return ref.partition("/")[0]


def send_task(**options):
    usual = {"review": None, "channel": own_channel, "ref": str, "retries": SLOWLY}
    return task(SendTask, **usual | options)


@task(StepTask, retries=SLOWLY)
def step(ref: str, value=None) -> str:
    provider.call("step", ref, value)
    return ref


@task(PaidTask, channel=own_channel, retries=SLOWLY)
def paid(ref: str, value=None) -> str:
    provider.call("paid", ref, value)
    current().spend(usd="0.25", tokens=100)
    return ref


@send_task()
def send(ref: str, text: str = "Hello.") -> str:
    return provider.call("send", ref, text)


@send_task(
    review=Review(editable=["text"]),
    score=lambda ref, text: 0.2 if "?" in text else 0.9,
    preview=lambda ref, text: {"total": Decimal("24.90"), "text": text},
    precondition=lambda ref, text: ref not in FAULTY,
)
def reviewed(ref: str, text: str = "Hello.") -> str:
    return provider.call("send", ref, text)


def job(ref, last=reviewed):
    return step.s(ref) | paid.s() | last.s()
