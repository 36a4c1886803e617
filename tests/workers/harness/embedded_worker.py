"""A project's test run that uses Celery's embedded worker, and then goes on to other tests."""

import signal

import django
from celery.contrib.testing.worker import start_worker
from django.db import connections

from tests.site import app

if __name__ == "__main__":
    django.setup()
    from durable_agent import start
    from tests.workers.database_tasks import count_notes
    from tests.workers.harness.waiting import reaches

    with start_worker(app, perform_ping_check=False):
        reaches(start(count_notes.s()), "completed")
    connections.close_all()
    print("The worker has stopped.", flush=True)
    signal.pause()
