"""A tool's output as it is stored, so that a replay gives the graph an equal one.

Mere text is stored as itself, so that a person can read it, and supply one. The stored values name
the classes below, so these must keep their names and their module.
"""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.types import Command, Send

from durable_agent.codec import Types


@dataclass
class StoredOutput:
    """Inside a dataclass, the codec gives back each value as its own class, or refuses it."""

    output: Any = None
    invalid_arguments: str | None = None  # The `Failure` that kept the tool from being called.


@dataclass
class StoredCommand:
    graph: Any
    update: Any
    resume: Any
    goto: Any


@dataclass
class StoredSend:
    node: str
    arg: Any
    timeout: Any


def _signature(tool: str, arguments: Any) -> StoredOutput | Any:
    """That of the tasks that run tools, with a result that may be a `StoredOutput`."""


@cache
def types_for(task: str) -> Types:
    return Types(task, _signature)


def stored(output: Any, tool: str, call_id: str) -> Any:
    text = getattr(output, "content", None)
    if isinstance(text, str) and output == restored(text, tool, call_id):
        return text
    return StoredOutput(_packed(output))


def restored(result: Any, tool: str, call_id: str) -> Any:
    if isinstance(result, StoredOutput):
        return _unpacked(result.output)
    # Anything but text is from a person who has resolved an unknown outcome.
    if not isinstance(result, str):
        result = "Done." if result is None else json.dumps(result, ensure_ascii=False, default=str)
    return ToolMessage(result, name=tool, tool_call_id=call_id)


def _packed(value: Any) -> Any:
    if isinstance(value, Command):
        return StoredCommand(value.graph, value.update, value.resume, _packed(value.goto))
    if isinstance(value, Send):
        return StoredSend(value.node, value.arg, value.timeout)
    return type(value)(map(_packed, value)) if type(value) in (list, tuple) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, StoredCommand):
        return Command(**vars(value) | {"goto": _unpacked(value.goto)})
    if isinstance(value, StoredSend):
        return Send(value.node, value.arg, timeout=value.timeout)
    return type(value)(map(_unpacked, value)) if type(value) in (list, tuple) else value
