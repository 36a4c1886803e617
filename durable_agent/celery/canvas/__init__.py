"""Celery's signatures, calls and messages, compiled into a plan."""

from durable_agent.celery.canvas.shapes import has_durable_task, is_called_inline
from durable_agent.celery.canvas.sources import (
    from_call,
    from_handover,
    from_message,
    from_signature,
)

__all__ = [
    "from_call",
    "from_handover",
    "from_message",
    "from_signature",
    "has_durable_task",
    "is_called_inline",
]
