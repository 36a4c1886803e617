"""Whatever is at the broker's address, a start returns in time with its run stored."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
from celery import group, signals
from django.db import connections
from kombu.transport import memory

from durable_agent import cancel, start
from durable_agent.celery import publisher
from durable_agent.models import Run
from tests.workers.harness.brokers import Broker
from tests.workers.harness.relay import Relay
from tests.workers.harness.site import Site
from tests.workers.harness.stacks import RABBITMQ, USUAL, runs_on
from tests.workers.harness.waiting import eventually, in_time, start_in_time
from tests.workers.tasks import add_one


@pytest.fixture
def dead():
    """A port of our own that refuses connections or, once it listens, never answers them."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port


def address(scheme, port):
    return f"{scheme}://127.0.0.1:{port.getsockname()[1]}/"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("fault", ["refuses", "never answers"])
@pytest.mark.parametrize(
    ("scheme", "backend"), [("amqp", "django-db"), ("amqp", "rpc://"), ("redis", "django-db")]
)
def test_threads_start_runs_at_a_dead_address(dead, scheme, backend, fault, provider, tmp_path):
    def start_one(number):
        site.app.set_current()
        try:
            start_in_time(add_one.s(number))
        finally:
            connections.close_all()

    if fault == "never answers":
        dead.listen()
    broker = Broker(address(scheme, dead))
    with Site("default", broker, provider, tmp_path) as site, ThreadPoolExecutor(4) as threads:
        site.configure(result_backend=backend)
        list(threads.map(start_one, range(8)))

    assert Run.objects.filter(state="queued").count() == 8


@pytest.mark.django_db(transaction=True)
def test_delay_returns_while_sqs_is_silent(dead, provider, tmp_path, monkeypatch):
    """The queue is predefined, so the first request that SQS gets is the publish itself."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    import_module("kombu.transport.SQS")  # Loading boto3 is no wait for the broker.
    dead.listen()
    broker = Broker(address("sqs", dead).replace("//", "//dummy:dummy@"))
    queue = {
        "url": f"{address('http', dead)}0/q",
        "access_key_id": "a",
        "secret_access_key": "b",
    }
    options = {"is_secure": False, "region": "us-east-1", "predefined_queues": {"q": queue}}
    options["client-config"] = {"proxies": {}, "retries": {"total_max_attempts": 1}}
    with Site("default", broker, provider, tmp_path) as site:
        site.configure(broker_transport_options=options, task_default_queue="q")

        for work in (add_one.s(1), add_one.s(1) | add_one.s(), group(add_one.s(1), add_one.s(2))):
            with in_time():
                work.delay()

        dead.settimeout(60)
        with dead.accept()[0] as request:
            assert request.recv(4) == b"POST"
    assert Run.objects.filter(state="queued").count() == 4


@pytest.fixture
def in_memory(transactional_db, provider, tmp_path, monkeypatch):
    """A transport with no timeouts, which calls `site.before_put` for each message."""

    def put(channel, queue, message, **_):
        site.before_put()
        site.received.append(message["headers"]["argsrepr"])

    monkeypatch.setattr(memory.Channel, "_put", put)
    with Site("default", Broker("memory://"), provider, tmp_path) as site:
        site.received, site.before_put = [], lambda: None
        yield site


def is_announced(site, run):
    return any(str(run.id) in message for message in site.received)


def test_a_publish_that_never_ends_holds_nobody_and_its_connection_is_replaced(
    in_memory, monkeypatch
):
    monkeypatch.setattr(publisher, "_STUCK", 0.5)
    ends, entered = threading.Event(), []
    in_memory.before_put = lambda: entered.append(1) or ends.wait()
    try:
        start_in_time(add_one.s(0))
        eventually(lambda: entered, "the publish to begin")
        in_memory.before_put = lambda: None

        def is_heard():
            cancel(start_in_time(add_one.s(1)))
            return in_memory.received

        assert eventually(is_heard, "a wake-up")
    finally:
        ends.set()


def test_callers_do_not_queue_up_behind_a_slow_broker_which_gets_every_message(in_memory):
    def start_one(queue):
        in_memory.app.set_current()
        try:
            return start_in_time(add_one.s(1).set(queue=queue))
        finally:
            connections.close_all()

    in_memory.before_put = lambda: time.sleep(0.35)
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(start_one, "abcdefgh"))
    in_memory.before_put = lambda: None

    assert eventually(lambda: all(is_announced(in_memory, run) for run in runs), "the wake-ups")


def test_receivers_hear_of_a_wake_up_on_the_callers_thread(in_memory):
    """On another, one that uses the ORM would leave a connection open."""
    threads = set()

    def receive(**_):
        threads.add(threading.current_thread())

    signals.before_task_publish.connect(receive, sender="durable_agent.wake", weak=False)
    try:
        run = start(add_one.s(1))
    finally:
        signals.before_task_publish.disconnect(receive, sender="durable_agent.wake")

    assert threads == {threading.current_thread()}
    assert eventually(lambda: is_announced(in_memory, run), "the wake-up")


@runs_on(RABBITMQ)
@pytest.mark.parametrize("backend", ["django-db", "rpc://"])
def test_runs_start_while_a_connected_amqp_broker_is_silent(site, backend):
    with Relay(site.broker.url) as relay:
        site.configure(broker_url=relay.url, result_backend=backend)
        start(add_one.s(0))
        eventually(site.broker.backlog, "the first wake-up")

        relay.is_frozen = True
        for queue in site.broker.queues:
            start_in_time(add_one.s(1).set(queue=queue))

    assert Run.objects.filter(state="queued").count() == 4


@runs_on(USUAL, RABBITMQ)
def test_a_slow_name_server_delays_no_start_and_is_outlasted(site, monkeypatch):
    answered, look_up = threading.Event(), socket.getaddrinfo

    def slowly(host, port, *args, **kwargs):
        if f":{port}" in site.broker.url:
            answered.wait()
        return look_up(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    try:
        start_in_time(add_one.s(0))
    finally:
        answered.set()

    def is_heard():
        cancel(start(add_one.s(1)))  # Or a backlog would form, which needs no more wake-ups.
        return site.broker.backlog()

    assert eventually(is_heard, "a wake-up")


@runs_on(RABBITMQ)
def test_a_wake_up_goes_to_the_next_address_when_the_first_is_dead(site, dead):
    site.configure(broker_url=f"{address('amqp', dead)};{site.broker.url}")

    assert eventually(lambda: start(add_one.s(1)) and site.broker.backlog(), "a wake-up")
