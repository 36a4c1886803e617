"""Keeping a worker listening after Redis has been away, or has hung up on it."""

from collections.abc import Callable
from typing import Any

from celery import bootsteps
from kombu.transport import virtual

from durable_agent.celery import private


class KeepListening(bootsteps.StartStopStep):
    """Mends two faults of kombu, either of which stops a worker for good and logs nothing."""

    # Remote control opens the last channel. It is a step even where it is switched off.
    requires = ("celery.worker.consumer.control:Control",)

    def start(self, consumer: Any) -> None:
        transport = consumer.connection.transport
        if transport.driver_type != "redis":
            return
        qos = consumer.task_consumer.channel.qos
        qos.ack, qos.reject = _freeing_its_slot(qos, qos.ack), _freeing_its_slot(qos, qos.reject)
        if consumer.hub:
            # kombu takes a socket out of the event loop only once it is closed, when epoll no
            # longer finds it. If a pool process has inherited it, epoll goes on reporting it under
            # a number that the next socket gets, and the worker waits for a reply that nobody owes.
            for channel in transport.channels:
                private.before_closing_a_redis_socket(channel, consumer.hub.remove)


def _freeing_its_slot(qos: Any, settle: Callable[..., None]) -> Callable[..., None]:
    """kombu goes on counting a message as prefetched if acknowledging or rejecting it raises.

    A busy worker can lose every slot that way in one outage. It then never reads its queues again,
    so with remote control off, nothing tells it that it has to reconnect.
    """

    def settle_or_forget(delivery_tag: str, **options: Any) -> None:
        try:
            settle(delivery_tag, **options)
        except Exception:
            virtual.QoS.ack(qos, delivery_tag)  # The part that needs no server.
            raise

    return settle_or_forget
