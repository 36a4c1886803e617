"""Whatever arrives under the name of a wake-up, the worker lives and runs only its own steps."""

from uuid import uuid4

import pytest

from durable_agent import start
from durable_agent.celery.names import REPORT, WAKE
from tests.workers.harness.stacks import RABBITMQ, SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import reaches
from tests.workers.tasks import add_one, elsewhere


def publish(site, body, **headers):
    with site.app.producer_or_acquire() as producer:
        producer.publish(
            body,
            routing_key=site.broker.main,
            headers=headers,
            content_type="application/json",
            content_encoding="utf-8",
        )


@runs_on(USUAL, RABBITMQ, SERVERLESS)
@pytest.mark.slow
def test_truncated_and_foreign_messages_harm_neither_the_worker_nor_the_run(site, provider):
    run = start(add_one.s(1) | add_one.s())
    (genuine,) = site.take_messages(site.broker.main)
    for length in (0, 1, 20, len(genuine.body) - 1):
        publish(site, genuine.body[:length], **genuine.headers)
    for misshapen in (b"7", b"[]", b"[7, 8, 9]", b'{"args": 7}'):
        publish(site, misshapen, **genuine.headers)
    for foreign in (b'{"event": "order.paid"}', b"[]", b"Hello", b"\xff\xfe"):
        publish(site, foreign)
    for name in (WAKE, REPORT):
        for args in (
            [],
            [None],
            [str(uuid4()), "0123456789abcdef"],
            [str(run.id)[:20], run.lane],
            [str(run.id), "\0"],
            [{"id": 7}, [8], 9],
        ):
            site.app.send_task(name, args, {"surplus": True}, ignore_result=True)
    last = start(add_one.s(10).set(time_limit=60))  # In a lane of its own, behind all of that.

    worker = site.worker()

    assert reaches(last, "completed").result == 11
    assert reaches(run, "completed").result == 3
    assert sorted(provider.values("add_one")) == [1, 2, 10]
    assert len({call.pid for call in provider.calls["add_one"]}) == 1
    assert worker.leader.poll() is None


@runs_on(USUAL)
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_entries_of_a_redis_queue_that_are_not_messages_are_dropped(site, provider, pool):
    run = start(add_one.s(1))
    redis, queue = site.broker.client, site.broker.key(site.broker.main)
    genuine = redis.rpop(queue)
    redis.lpush(queue, genuine[:100], b"", b"\xff", b"[]", b'{"event": "order.paid"}', genuine)

    worker = site.worker(f"--pool={pool}")

    assert reaches(run, "completed").result == 2
    assert worker.log.count("Dropped a message that cannot be read") == 5
    assert provider.counts() == {"add_one": 1}


@runs_on(USUAL)
def test_a_wake_up_that_lost_its_lane_does_not_take_the_steps_of_another_queue(site, provider):
    run = start(elsewhere.s(1))
    for lane in ([], [None], [""], [0]):
        site.app.send_task(WAKE, [str(run.id), *lane], ignore_result=True)

    site.worker()

    assert reaches(start(add_one.s(1)), "completed").result == 2
    assert provider.counts() == {"add_one": 1}
