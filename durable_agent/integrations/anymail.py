"""Anymail's tracking events as evidence of a send. Connected whenever Anymail is installed."""

from typing import Any

from anymail.signals import EventType, tracking  # type: ignore[import-untyped]
from django.dispatch import receiver

from durable_agent import registry
from durable_agent.api import observe
from durable_agent.models import Identifier, Observation, Operation
from durable_agent.rules.policies import Found
from durable_agent.senders import EmailTask
from durable_agent.senders.email import repeats
from durable_agent.senders.email.origin import Origin
from durable_agent.store import identifiers
from durable_agent.store.loaded import locked

# What can happen only to a message that the provider took on. A rejection or a failure says
# nothing of the message's other recipients, so it does not prove an absence either.
_ACCEPTED = {
    EventType.QUEUED,
    EventType.SENT,
    EventType.DEFERRED,
    EventType.DELIVERED,
    EventType.BOUNCED,
    EventType.OPENED,
    EventType.CLICKED,
    EventType.COMPLAINED,
}


@receiver(tracking, dispatch_uid=__name__)
def observe_event(event: Any, **_: Any) -> None:
    """Record this copy of the message as one effect of its operation.

    The provider's own id cannot name it: some give each recipient another.
    """
    origin = Origin.from_metadata(event.metadata)
    if origin is None or event.event_type not in _ACCEPTED:
        return
    operation = Operation.objects.filter(pk=origin.operation_id).first()
    if operation is None or not _is_named_by_its_message(operation):
        return
    observe(operation.id, Found(_name_of(origin, operation), origin.as_sent()))
    if event.message_id:
        _make_findable(operation, str(event.message_id))


def _make_findable(operation: Operation, message_id: str) -> None:
    """The worker has stored this id already, unless it lost the provider's answer."""
    known = Identifier.objects.filter(run=operation.run_id, operation_id=operation.id)
    if not known.filter(**Identifier.hashed(message_id)).exists():
        with locked(operation.run_id) as run:
            identifiers.add_provider_ids(run, operation.id, [message_id])


def _name_of(origin: Origin, operation: Operation) -> str:
    """A person or a lookup that settled this copy's attempt may have called it by another name."""
    sent = origin.as_sent()
    for seen in operation.observations.filter(kind=Observation.EFFECT):
        is_this_copy = repeats.number_of(origin.operation_id, seen.attempt_number) == origin.repeat
        if is_this_copy and not seen.ref.startswith(sent.message_id):
            return seen.ref
    return sent.ref


def _is_named_by_its_message(operation: Operation) -> bool:
    """Under another `ref=`, the worker's report of the same message would read as a duplicate."""
    task = registry.find_task(operation.task)
    return isinstance(task, EmailTask) and task.ref is EmailTask.ref
