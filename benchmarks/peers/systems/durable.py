"""This engine."""

import json
import os
import time
from functools import cache
from typing import Any

import django
from django.apps import apps
from django.contrib.auth import get_user_model
from django.core.management import call_command

import durable_agent
from benchmarks.peers import seat, work
from benchmarks.peers.work import BODIES, Job
from durable_agent import Budget, PaidTask, Review, SendTask, StepTask, WorkflowTask, parallel

os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.peers.systems.site"

from benchmarks.peers.systems import celery_app

FINISHED = """
    SELECT result_id, result_json FROM durable_agent_run
    WHERE result_id = ANY(%s) AND state = 'completed'
"""

_SEND = {"base": SendTask, "review": None}
_OPTIONS: dict[str, Any] = {"pay": {"base": PaidTask}, "send": _SEND, "send_and_stall": _SEND}

app, serve, decode = celery_app.app, celery_app.serve, json.loads

steps = {
    name: app.task(body, name=name, **_OPTIONS.get(name, {"base": StepTask}))
    for name, body in BODIES.items()
}
app.task(work.pay_slowly, name="pay_slowly", base=PaidTask)
app.task(work.pay_slowly_async, name="pay_slowly_async", base=PaidTask)
app.task(work.send_reviewed, name="send_reviewed", base=SendTask, review=Review())


@app.task(base=PaidTask)
def pay_and_report(number: int) -> int:
    answer = work.pay(number)
    durable_agent.current().spend(usd="0.001", tokens=100)
    return answer + 1


@app.task(base=WorkflowTask)
def workflow(shape: str, length: int, number: int) -> Any:
    job, value = Job(shape, length), number
    if job.fans_out:
        child = pay_and_report if shape == "paid-fan-out" else steps["add_one"]
        return steps["finish"](sum(parallel(map(child.s, job.children(number)))))
    for name in job.names():
        value = steps[name](value)
    return value


def install() -> None:
    _set_up()
    call_command("migrate", verbosity=0)


def start(job: Job, number: int, settings: seat.Settings) -> str:
    _set_up()
    is_chain = settings["form"] == "chain" and not job.fans_out
    signature = celery_app.chain_of(job, number) if is_chain else workflow.s(*job, number)
    if job.shape == "paid-fan-out":  # Ample, so that it is checked and charged but never blocks.
        budget = Budget(usd=job.steps, calls=2 * job.steps)
        return durable_agent.start(signature, budget=budget).result_id
    if settings["start"] == "delay":
        return str(signature.delay().id)
    return durable_agent.start(signature).result_id


def approve(id: str) -> bool:
    """Approve the run's send, if the run has stopped to wait for that."""
    pending = apps.get_model("durable_agent", "Approval").objects.filter(state="pending")
    if approval := pending.filter(run__result_id=id, run__state="waiting").first():
        time.sleep(0.1)  # No person is so quick that the worker is still ending its first pass.
        durable_agent.approve(approval, user=_reviewer(), digest=approval.digest)
    return approval is not None


@cache
def _reviewer() -> Any:
    return get_user_model().objects.get_or_create(username="reviewer", is_superuser=True)[0]


@cache
def _set_up() -> None:
    """For the client. In a worker, Celery sets Django up."""
    django.setup()
