"""Whether a model call is live, and where it writes. `streaming.py` takes the text to the feed.

The ready-made model calls import this before Django may be set up, so it imports no models.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from durable_agent.errors import Unsupported
from durable_agent.steps import context
from durable_agent.steps.context import Current

# The workflow or the body that has switched it on. Any other, such as a tool's, is not live,
# although it inherits this variable.
_asked_by: ContextVar[Current | None] = ContextVar("durable_agent.live", default=None)


@contextmanager
def block() -> Iterator[None]:
    """What `live()` returns."""
    if not ((step := context.active()) and (step.flow or step.stream)):
        raise Unsupported(
            "live() was used where no model call can be made. Use it in a workflow's own function, "
            "or in the body of a task with base=ModelTask."
        )
    with switched(on=True):
        yield


@contextmanager
def switched(*, on: bool) -> Iterator[None]:
    token = _asked_by.set(context.active() if on else None)
    try:
        yield
    finally:
        _asked_by.reset(token)


def is_on() -> bool:
    """In the body of a model call: whether to ask the model for a stream, and `write` its text."""
    step = context.active()
    return step is not None and step is _asked_by.get()


def write(text: str) -> None:
    """Add a piece of the answer, if this call is live."""
    if text and is_on() and (stream := context.active().stream):  # type: ignore[union-attr]
        stream.write(text)
