"""Celery chains that store nothing, and so have no fan-out: a chord needs stored results."""

import os

from asgiref.sync import async_to_sync

from benchmarks.peers import seat, work
from benchmarks.peers.work import BODIES, Job

if seat.mine().settings.get("django"):
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.peers.systems.site"

from benchmarks.peers.systems import celery_app

FINISHED = None

serve = celery_app.serve

for _name, _body in (BODIES | {"pay_slowly": work.pay_slowly}).items():
    celery_app.app.task(_body, name=_name)


@celery_app.app.task(name="pay_slowly_async")
def pay_slowly_async(number: int) -> int:
    return async_to_sync(work.pay_slowly_async)(number)


def install() -> None:
    """It has no tables."""


def start(job: Job, number: int, settings: seat.Settings) -> str:
    return str(celery_app.chain_of(job, number).delay().id)
