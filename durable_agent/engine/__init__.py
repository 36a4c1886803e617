"""The only code that calls users' code or publishes messages."""

from typing import TYPE_CHECKING

from durable_agent.lazy import submodules

if TYPE_CHECKING:
    from durable_agent.engine import (
        access,
        aftermath,
        calling,
        decisions,
        headers,
        lookups,
        rehearsal,
        resolving,
        results,
        retention,
        runner,
        starting,
        steering,
        sweeper,
    )

    __all__ = [
        "access",
        "aftermath",
        "calling",
        "decisions",
        "headers",
        "lookups",
        "rehearsal",
        "resolving",
        "results",
        "retention",
        "runner",
        "starting",
        "steering",
        "sweeper",
    ]
else:
    __getattr__ = submodules(__name__)
