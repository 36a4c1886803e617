"""An agent that a tool's body runs: each of its requests is made once, and charged to the tool.

The tool and that agent may be of different frameworks. So every framework marks its tool calls
here, and every framework that the project imports is patched to look for that mark.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType

from durable_agent import extras
from durable_agent.integrations.agents.steps import in_workflow
from durable_agent.runs.imports import when_imported

log = logging.getLogger(__name__)

# For each framework, a name that it exports, our module whose import patches it, and its extra.
_FRAMEWORKS = {
    "agents": (
        "set_default_openai_client",
        "durable_agent.integrations.openai_agents",
        "openai-agents",
    ),
    "pydantic_ai": ("Agent", "durable_agent.integrations.pydantic_ai.delegates", "pydantic-ai"),
}

_is_calling: ContextVar[bool] = ContextVar("durable_agent.agents.is_calling", default=False)


@contextmanager
def calling_a_tool() -> Iterator[None]:
    token = _is_calling.set(True)
    try:
        yield
    finally:
        _is_calling.reset(token)


def in_a_tools_step() -> bool:
    return _is_calling.get() and not in_workflow()


@cache
def install() -> None:
    """Called as a durable agent starts. It imports no framework, but a tool's body may do so."""
    when_imported(set(_FRAMEWORKS), _patch)


def _patch(framework: ModuleType) -> None:
    export, ours, extra = _FRAMEWORKS[framework.__name__]
    if not hasattr(framework, export):  # A project may have an app of its own named `agents`.
        return
    try:
        import_module(ours)
    except (AttributeError, ImportError) as error:
        log.warning(
            "This version of %s is not supported (%s), so its agents in a tool keep their retries "
            "and are not charged. %s",
            framework.__name__,
            error,
            extras.how_to_install(extra),
        )
