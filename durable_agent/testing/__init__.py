"""The pytest fixture `durable`.

pytest loads this module in every project that has the app installed, with or without Django
settings, so the kit itself is imported only when a test asks for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from durable_agent.testing.kit import Durable

__all__ = ["durable"]


@pytest.fixture
def durable(db: None, settings: Any) -> Iterator[Durable]:
    """A pytest fixture that gives a `Durable`: a worker, a sweeper and a clock in this process.

    It needs pytest-django, and implies its `db` fixture. With plugin autoloading off, import it in
    `conftest.py`.
    """
    from durable_agent.testing.kit import Durable

    kit = Durable(settings)
    with kit.installed():
        yield kit
