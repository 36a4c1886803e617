"""A workflow that goes through stored sets, for workers with different hash seeds."""

from celery import shared_task, signals
from django.conf import settings
from pydantic import BaseModel

from durable_agent import StepTask, WorkflowTask, parallel, wait_for
from durable_agent.codec.sets import SetOrder
from tests.workers.tasks import draft, polish, send

NAMES = [f"{letter}@example.com" for letter in "abcdefghijkl"]


@signals.worker_init.connect
def _be_version_0_1_0(**_):
    if settings.RELEASE == 0:  # It gave a workflow plain sets.
        SetOrder.of = lambda order, plain: plain


class Audience(BaseModel):
    members: frozenset[str]


@shared_task(base=StepTask)
def audience() -> Audience:
    return Audience(members=NAMES)


@shared_task(base=WorkflowTask)
def campaign(label: str, opted_out: set[str]) -> dict:
    members, sent = audience().members, {}
    draft(f"{label} without {', '.join(opted_out)}")
    polished = dict(zip(opted_out, parallel(polish.s(one) for one in opted_out), strict=True))
    for name in list(members - opted_out):
        sent[name] = send(f"{label} {name}")
        if len(sent) % 3 == 0:
            wait_for("go")
    return {"polished": polished, "sent": sent}
