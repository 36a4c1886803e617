"""Tasks for tests of time limits, versions and backlogs."""

import re
import time
from collections import Counter
from urllib.request import urlopen

from celery import shared_task
from celery.exceptions import SoftTimeLimitExceeded
from django.conf import settings

from durable_agent import PaidTask, StepTask, WorkflowTask, current
from tests.workers.tasks import call

passes = Counter()


@shared_task(base=PaidTask)
def answer(seconds: float) -> int:
    time.sleep(seconds)
    return call("answer")


@shared_task(base=WorkflowTask)
def converse(turns: int, seconds: float) -> dict:
    passes[current().run_id] += 1
    for _ in range(turns):
        answer(seconds)
    return {"passes": passes[current().run_id]}


@shared_task(base=StepTask)
def hang_once() -> int:
    """It ignores the soft limit, and holds the GIL, so no thread of its process could stop it."""
    if (count := call("hang")) == 1:
        try:
            re.match("(a+)+b", "a" * 64)
        except SoftTimeLimitExceeded:
            call("warned")
            re.match("(a+)+b", "a" * 64)
    return count


@shared_task(base=WorkflowTask, version="birch" if getattr(settings, "RELEASE", 1) > 1 else "oak")
def named() -> str:
    return current().version


@shared_task(base=StepTask)
def slow_until_plain() -> None:
    with urlopen(f"http://127.0.0.1:{settings.PROVIDER_PORT}/plain") as calls:
        if calls.read() == b"[]":
            call("slow")
            time.sleep(0.25)
