"""A broker that stops or freezes delays no start, and loses no run."""

import shutil
import sys

import kombu
import pytest

from durable_agent import start
from tests.conftest import only_on_postgresql
from tests.workers.harness import brokers
from tests.workers.harness.redis_server import RedisServer
from tests.workers.harness.waiting import eventually, reaches, start_in_time
from tests.workers.tasks import add_one, gather, polish, send

pytestmark = [pytest.mark.slow, only_on_postgresql]


@pytest.fixture
def server(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def broker(server):
    broker = brokers.Redis(server.url)
    broker.clean_up = broker.client.close  # The rest goes with its server.
    return broker


def replace_if_kombu_gave_up(site, worker):
    """As a process supervisor would. Closing a lost Redis connection sometimes ends the worker."""
    fatal = "Unrecoverable error: AttributeError(\"'NoneType' object has no attribute 'hostname'"
    eventually(lambda: fatal in worker.log or worker.log.count("Connected to") > 1, "a reconnect")
    if fatal in worker.log:
        site.worker()


def test_runs_outlive_a_broker_that_stops_and_comes_back_empty(site, server, provider):
    gathering = provider.hold("gather")
    worker = site.worker(LEASE_SECONDS=60)
    midway = start(gather.s("Hello") | polish.s().set(time_limit=60))
    gathering.reached()
    lost = start(add_one.s(0).set(priority=9))

    server.stop()
    meanwhile = [start_in_time(add_one.s(number)) for number in range(1, 21)]
    gathering.release()
    reaches(midway, "queued")
    server.start()
    replace_if_kombu_gave_up(site, worker)

    assert reaches(midway, "completed").result == "Hello!"
    assert [reaches(run, "completed").result for run in [lost, *meanwhile]] == list(range(1, 22))
    assert provider.counts() == {"gather": 1, "polish": 1, "add_one": 21}


def test_a_worker_whose_prefetched_messages_met_the_outage_listens_again(site, server, provider):
    gathering = provider.hold("gather")
    site.configure(worker_enable_remote_control=False)
    worker = site.worker("--prefetch-multiplier=1", LEASE_SECONDS=60)
    start(gather.s("Hello"))
    gathering.reached()
    start(add_one.s(0))
    eventually(lambda: site.broker.client.hlen(site.broker.key("unacked")), "a prefetch")

    server.stop()
    gathering.release()
    eventually(lambda: "Couldn't ack" in worker.log, "a failed acknowledgement")
    server.start()
    replace_if_kombu_gave_up(site, worker)

    assert reaches(start(add_one.s(1)), "completed").result == 2


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has epoll.")
def test_a_worker_stops_watching_a_closed_socket_that_its_pool_has_inherited(site, provider):
    """It would take that socket's events for the next one's, and wait for a reply for ever."""
    redis, gathering = site.broker.client, provider.hold("gather")
    site.configure(worker_enable_remote_control=False)
    worker = site.worker("--prefetch-multiplier=1", "--max-tasks-per-child=1", LEASE_SECONDS=60)
    inherited_nothing = set(worker.ready().pool())
    reaches(start(add_one.s(0)), "completed")
    eventually(lambda: set(worker.pool()) - inherited_nothing, "a new pool process")
    start(gather.s("Hello"))
    gathering.reached()
    waiting = start(add_one.s(1))
    eventually(lambda: redis.hlen(site.broker.key("unacked")), "a prefetch")
    sockets = worker.open_files() & worker.watched_files()

    redis.client_kill_filter(_type="normal")

    if kombu.VERSION >= (5, 7):  # Older releases leave it open until the worker has a free slot.
        eventually(lambda: sockets - worker.open_files(), "the worker to close its socket")
    assert worker.watched_files() <= worker.open_files()
    gathering.release()
    assert [reaches(run, "completed").result for run in (waiting, start(add_one.s(2)))] == [2, 3]


@pytest.mark.parametrize("was_connected", [True, False], ids=["connected", "connecting"])
def test_runs_start_in_time_while_the_broker_is_frozen(site, server, provider, was_connected):
    runs = [start(add_one.s(0))] if was_connected else []

    server.process.freeze()
    runs += [start_in_time(add_one.s(number)) for number in range(len(runs), 5)]
    server.process.thaw()
    site.worker()

    assert [reaches(run, "completed").result for run in runs] == [1, 2, 3, 4, 5]
    assert provider.counts() == {"add_one": 5}


def test_the_first_wake_up_after_a_restart_of_the_broker_is_not_lost(site, server):
    start(add_one.s(1))
    server.stop()
    server.start()

    start(add_one.s(2))

    assert site.broker.backlog() == 1


def test_the_sweeper_of_a_worker_that_never_reached_the_broker_does_its_work(
    site, server, provider
):
    sending = provider.hold("send")
    doomed = site.worker()
    run = start(send.s("Hello"))
    sending.reached()
    doomed.kill()
    server.stop()

    worker = site.worker()

    reaches(run, "blocked", "unknown_outcome")
    assert " ready." not in worker.log
