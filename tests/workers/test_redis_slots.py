"""A message that Redis would not settle gives its prefetch slot back all the same."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from kombu.transport import redis

from durable_agent.worker.redis_outages import KeepListening


@pytest.mark.parametrize("settle", ["ack", "reject"])
def test_the_worker_can_take_another_message(settle):
    channel = Mock(conn_or_acquire=Mock(side_effect=ConnectionError), do_restore=False)
    qos = channel.qos = redis.QoS(channel, prefetch_count=1)
    connection = SimpleNamespace(transport=SimpleNamespace(driver_type="redis"))
    consumer = Mock(connection=connection, task_consumer=SimpleNamespace(channel=channel), hub=None)
    KeepListening(consumer).start(consumer)
    redis.virtual.QoS.append(qos, "a message", "its tag")
    assert not qos.can_consume()

    with pytest.raises(ConnectionError):
        getattr(qos, settle)("its tag")

    assert qos.can_consume()
