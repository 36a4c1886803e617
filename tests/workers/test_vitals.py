"""Real workers show signs of life, and stop showing them."""

import os
import signal
from datetime import timedelta

import pytest

from durable_agent import start
from durable_agent.models import Run, Worker
from durable_agent.reports.liveness import liveness
from durable_agent.testing import clock
from tests.support import services
from tests.workers.harness.relay import Relay
from tests.workers.harness.stacks import RABBITMQ, SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import elsewhere, gather, plain
from tests.workers.test_broker_outages import server  # noqa: F401

pytestmark = pytest.mark.slow


def becomes_well():
    eventually(lambda: not liveness().problems, "every problem to end")


def complains(words):
    eventually(lambda: words in " ".join(liveness().problems), repr(words))


@runs_on(SERVERLESS)
def test_a_killed_worker_is_missed_and_its_row_goes_away(site):
    first = site.worker(name="first")
    becomes_well()
    assert list(Worker.objects.values_list("hostname", "queues")) == [
        ("first@test", [site.broker.main])
    ]

    first.kill()
    complains("No worker is alive")
    complains("No sweeper is alive")

    site.worker(name="second")
    eventually(lambda: [str(one) for one in Worker.objects.all()] == ["second@test"], "one row")


@runs_on(RABBITMQ)
def test_a_queue_that_nobody_consumes_is_named_until_somebody_does(site):
    worker = site.worker()
    run = start(elsewhere.s(1))
    complains(f"{site.broker.other!r}, which no live worker consumes")

    site.app.control.add_consumer(site.broker.other)
    reaches(run, "completed")
    both = [[site.broker.main, site.broker.other]]
    eventually(lambda: [one.queues for one in liveness().fleet.workers] == both, "both queues")

    Worker.objects.all().delete()
    os.kill(*worker.sweepers(), signal.SIGKILL)
    eventually(lambda: [one.queues for one in liveness().fleet.workers] == both, "the next sweeper")


@runs_on(USUAL)
def test_a_worker_that_loses_its_broker_is_not_well(site, server):  # noqa: F811
    site.configure(broker_url=server.url)
    site.worker()
    becomes_well()

    server.stop()

    complains("No worker is connected to the broker")


@runs_on(USUAL)
def test_a_stuck_pool_shows_as_a_backlog_and_a_shutdown_as_no_consumer(site, provider):
    gathering = provider.hold("gather")
    worker = site.worker()
    start(gather.s("first"))
    gathering.reached()
    behind = start(gather.s("second"))
    becomes_well()

    clock.age(Run.objects.filter(pk=behind.pk), 301)
    complains(f"The next run in the queue {site.broker.main!r} has waited 0:05:")

    worker.shut_down()
    complains("No worker is connected")
    gathering.release()


@runs_on(USUAL)
def test_workers_that_are_busy_are_told_from_one_that_hears_nothing(site, provider):
    holds = [provider.hold("gather"), provider.hold("plain")]
    with Relay(services.url("redis")) as relay:
        site.settings["CELERY_BROKER_URL"] = relay.url
        site.worker("--pool=gevent", name="in-a-run")
        site.worker("--pool=solo", name="in-a-task", queue=site.broker.other)
        start(gather.s("first"))
        plain.apply_async([1], queue=site.broker.other)
        for hold in holds:
            hold.reached()
        relay.is_frozen = True
        start(gather.s("second"))
        start(elsewhere.s(1))
        clock.age(Run.objects.filter(state="queued"), 61)

        later = Worker.objects.earliest("alive_until").alive_until + timedelta(seconds=4)
        eventually(lambda: Worker.objects.filter(alive_until__gt=later).count() == 2, "reports")
        assert liveness().problems == []

        holds[1].release()
        complains(f"{site.broker.other!r} has waited 0:01:")
        assert len(liveness().problems) == 1
