"""A graph's calls at the same time: all begin, and each gets its own result on a replay."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.runtime import get_runtime

from durable_agent.integrations.agents import steps
from durable_agent.steps import context
from durable_agent.steps.call import Suspend

_SECONDS_FOR_SIBLINGS = 1.0  # Other middleware may answer a call itself, which then never comes.


@dataclass
class _Pass:
    """What one pass of a workflow has seen of its graphs."""

    # Each node that has begun, and its number among a step's `Send`s, by its random namespace.
    nodes: dict[str, str] = field(default_factory=dict)
    calls: set[str | None] = field(default_factory=set)  # The ids of tool calls that have begun.
    news: threading.Condition = field(default_factory=threading.Condition)


_passes: WeakKeyDictionary[Any, _Pass] = WeakKeyDictionary()


def _this_pass() -> _Pass:
    return _passes.setdefault(context.flow(), _Pass())


def note_node(metadata: Mapping[str, Any]) -> None:
    if namespace := metadata.get("langgraph_checkpoint_ns"):
        _this_pass().nodes[namespace] = str(metadata.get("langgraph_path"))


def of_call(config: RunnableConfig, *more: Any) -> AbstractContextManager[None]:
    """Tell this call from others with the same input, which may reach the engine in any order.

    It is known by its place in the graph, and by whom the graph runs for: the ids and the like in
    its config, its context and `more`. Otherwise two customers who ask the same could swap answers.
    """
    namespace = config.get("metadata", {}).get("langgraph_checkpoint_ns", "")
    nodes = _this_pass().nodes
    place = [nodes.get(outer) for outer in accumulate(namespace.split("|"), "{}|{}".format)]
    given = config.get("configurable", {})
    facts = [{k: v for k, v in given.items() if not k.startswith(("_", "checkpoint_"))}, *more]
    with suppress(KeyError, RuntimeError):  # The model is called outside any graph.
        facts.append(getattr(get_runtime(), "context", None))
    return steps.branch(str([place, *map(_identifiers, facts)]))


def of_state(state: Any) -> AbstractContextManager[None]:
    """The same for an agent's state, which only middleware is shown."""
    return steps.branch(str(_identifiers(state)))


def _identifiers(value: Any) -> list[Any]:
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {"": value})
    found = ((str(name), getattr(one, "pk", one)) for name, one in fields.items())
    return sorted((name, str(one)) for name, one in found if isinstance(one, str | int | UUID))


@contextmanager
def letting_siblings_begin(request: ToolCallRequest) -> Iterator[None]:
    """Around a call on one of LangGraph's threads. If it must wait, it says so once all have begun.

    LangGraph drops the calls that have not, so an approved one would be held up by its sibling.
    """
    seen = _this_pass()
    with seen.news:
        seen.calls.add(request.tool_call["id"])
        seen.news.notify_all()
    try:
        yield
    except Suspend:
        turn = _unanswered_calls(request.state)
        with seen.news:
            seen.news.wait_for(lambda: turn <= seen.calls, _SECONDS_FOR_SIBLINGS)
        raise


def _unanswered_calls(state: Any) -> set[str | None]:
    messages = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", [])
    answered: set[str] = set()
    for message in reversed(messages or []):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            return {call["id"] for call in message.tool_calls} - answered
    return set()
