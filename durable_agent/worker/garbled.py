"""Messages that cannot be read. Celery lets some of them end the worker, again at each restart."""

import logging
from collections.abc import Callable
from queue import Empty
from typing import Any

from celery import bootsteps
from celery.exceptions import InvalidTaskError
from celery.worker import strategy

from durable_agent.celery import private

log = logging.getLogger(__name__)

# What taking apart a message of the wrong shape raises. No error of a connection is among them.
_UNREADABLE = (AttributeError, KeyError, TypeError, ValueError)


def rejecting_strategy(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Celery's own way to receive a task, except that a body of the wrong shape is rejected."""
    receive = strategy.default(*args, **kwargs)

    def receive_or_reject(*message: Any, **options: Any) -> Any:
        try:
            return receive(*message, **options)
        except _UNREADABLE as error:
            raise InvalidTaskError(f"The message is not a task: {error!r}") from error

    return receive_or_reject


class DropUnreadableEnvelopes(bootsteps.StartStopStep):
    """On Redis, kombu parses an entry of the queue before anyone knows which task it is for."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, consumer: Any) -> None:
        private.wrap_redis_reader(consumer.task_consumer.channel, _dropping_unreadable)


def _dropping_unreadable(read: Callable[..., Any]) -> Callable[..., Any]:
    def read_or_drop(**options: Any) -> Any:
        try:
            return read(**options)
        except _UNREADABLE as error:
            log.warning("Dropped a message that cannot be read (%s).", type(error).__name__)
            raise Empty from None

    return read_or_drop
