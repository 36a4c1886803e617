"""Which model calls stream their text to the run's feed: those in `with live():`, and no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_on: ContextVar[bool] = ContextVar("durable_agent.live", default=False)


@contextmanager
def switched(*, on: bool) -> Iterator[None]:
    token = _is_on.set(on)
    try:
        yield
    finally:
        _is_on.reset(token)


def is_on() -> bool:
    """In the body of a model call: whether to ask the model for a stream, and `write` its text."""
    return _is_on.get()
