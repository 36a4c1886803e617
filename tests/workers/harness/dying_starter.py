"""Starts a run, and dies between the commit and the publish."""

import os
import signal

import django
from celery import signals


@signals.before_task_publish.connect(sender="durable_agent.wake")
def _die(**_):
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    django.setup()
    from tests.workers.tasks import add_one

    (add_one.s(1) | add_one.s()).delay()
