"""LangChain and LangGraph in a workflow: model calls are paid steps, and tools are steps."""

from durable_agent.integrations.langchain.middleware import Durable
from durable_agent.integrations.langchain.tasks_as_tools import as_tool

__all__ = ["Durable", "as_tool"]
