"""What a tool is, kept in its metadata, where a prefix or a new name does not hide it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, ToolDefinition

from durable_agent.integrations.agents.steps import ToolKind
from durable_agent.rules.states import Kind
from durable_agent.tasks import SendTask

TASK_KIND = "durable_agent.task_kind"  # Of the task that `as_tool` was given.
_OWN_NAME = "durable_agent.own_name"


def with_own_names(ctx: RunContext[Any], tools: list[ToolDefinition]) -> list[ToolDefinition]:
    """The `prepare` function of each innermost toolset."""
    return [replace(one, metadata={**(one.metadata or {}), _OWN_NAME: one.name}) for one in tools]


def stated_name(tool: ToolDefinition, kinds: Mapping[str, ToolKind]) -> str | None:
    """The name in `tools=` that applies: the one that the model uses, or else the tool's own."""
    return next((name for name in names_of(tool) if name in kinds), None)


def names_of(tool: ToolDefinition) -> list[str]:
    marks = tool.metadata or {}
    has_own = _OWN_NAME in marks and TASK_KIND not in marks
    return [tool.name, marks[_OWN_NAME]] if has_own else [tool.name]


def is_a_send(tool: ToolDefinition, kinds: Mapping[str, ToolKind]) -> bool:
    if name := stated_name(tool, kinds):
        return kinds[name] is SendTask
    return (tool.metadata or {}).get(TASK_KIND) == Kind.SEND
