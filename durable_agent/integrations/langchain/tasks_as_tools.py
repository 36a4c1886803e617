"""A durable task as a LangChain tool. The task is the step, and has its own options."""

import inspect
from functools import wraps
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool

from durable_agent.integrations.agents.tools import REFUSALS, function_of, refusal_for_model
from durable_agent.integrations.langchain import guard


def as_tool(task: Any, *, name: str | None = None, description: str | None = None) -> BaseTool:
    """A task as a tool, with its own name, docstring, parameters and options."""
    acall = function_of(task)

    @wraps(acall)
    def call(**arguments: Any) -> Any:
        guard.require_no_event_loop()
        try:
            return task(**arguments)
        except REFUSALS as refusal:
            return refusal_for_model(refusal)

    return StructuredTool.from_function(
        call,
        acall,
        name=name,
        description=description or inspect.getdoc(acall) or "",
        metadata={"durable": False},
    )
