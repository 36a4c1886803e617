"""One run of each sort, made by the engine. The rest of the rows are copies of these."""

from typing import Any

from celery import Celery, chain

import durable_agent
from durable_agent import PaidTask, SendTask, StepTask
from durable_agent.models import Run
from durable_agent.testing import draining

app = Celery("console")
app.config_from_object("django.conf:settings", namespace="CELERY")


def _pass_on(text: str) -> str:
    return text


def _break(text: str) -> str:
    raise KeyError("customer")


def _time_out(text: str) -> str:
    raise TimeoutError("The provider did not answer.")


def _task(name: str, base: type = StepTask, body: Any = _pass_on, **options: Any) -> Any:
    return app.task(body, name=f"desk.{name}", base=base, **options)


index, gather, audit, think = map(_task, ["index", "gather", "audit", "think"])
parse = _task("parse", body=_break)
draft = _task("draft", PaidTask, channel="model")
deliver = _task("deliver", SendTask, channel="mail")
doubt = _task("deliver_in_doubt", SendTask, channel="mail", score=lambda text: 0.1)
refund = _task("refund", SendTask, _time_out, channel="payments", review=None)


def make(reviewer: Any) -> dict[str, Run]:
    """Each has ten steps, once it has gone all the way."""

    def start(first: Any, *last: Any, **options: Any) -> Run:
        tasks = [*[think] * (9 - len(last)), *last]
        work = chain(first.s("Where is my card? " * 5).set(**options), *(t.s() for t in tasks))
        return durable_agent.start(work, labels={"tenant": "original"})

    runs = {
        "plain": start(index),
        "rare": start(audit),
        "failed": start(index, parse),
        "timer": start(index, countdown=86_400),
        "unknown": start(gather, draft, refund),
        "careful": start(gather, draft, doubt),
        **{sort: start(gather, draft, deliver) for sort in ("sent", "rejected", "review")},
    }
    _drain()
    asked = runs["sent"].approvals.get()
    durable_agent.approve(asked, user=reviewer, digest=asked.digest)
    durable_agent.reject(runs["rejected"].approvals.get(), user=reviewer, note="Too curt.")
    _drain()
    return {**runs, "queued": start(index)}


def _drain() -> None:
    draining.work_off_queue(draining.StepLimit(10_000), draining.drive)
