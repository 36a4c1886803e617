"""A file of messages, read as `manage.py durable start --each` reads it."""

from itertools import islice

from durable_agent.bulk.records import read_inputs
from project.desk.schemas import Message
from project.desk.tasks import gather


def read(path: str, limit: int | None = None) -> tuple[list[Message], int]:
    """The first `limit` messages, and how many there are. A bad record anywhere raises."""
    messages = read_inputs(path, gather.name)
    first = list(islice(messages, limit))
    return first, len(first) + sum(1 for _ in messages)
