"""Keeping a worker listening after Redis has failed to take its acknowledgements."""

from typing import Any

from celery import bootsteps
from kombu.transport import virtual


class FreePrefetchSlots(bootsteps.StartStopStep):
    """kombu goes on counting a message as prefetched if its acknowledgement raises.

    A busy worker can lose every slot that way in one outage. It then never reads its queues again,
    so with remote control off, nothing tells it that it has to reconnect.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, consumer: Any) -> None:
        if consumer.connection.transport.driver_type != "redis":
            return
        qos = consumer.task_consumer.channel.qos
        ack = qos.ack

        def ack_or_forget(delivery_tag: str) -> None:
            try:
                ack(delivery_tag)
            except Exception:
                virtual.QoS.ack(qos, delivery_tag)  # The part that needs no server.
                raise

        qos.ack = ack_or_forget
