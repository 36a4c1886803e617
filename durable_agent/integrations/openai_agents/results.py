"""What a tool gave, in a form that a replay can restore."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from agents import FunctionTool, ItemHelpers, Usage
from agents.tool_context import ToolContext
from agents.usage import _usage_delta
from pydantic import TypeAdapter

from durable_agent import codec
from durable_agent.errors import InvalidValue
from durable_agent.integrations.agents.state import typed

USAGE = TypeAdapter(Usage)


class Meter:
    """A tool may add to the run's usage, as with that of an agent which it ran."""

    def __init__(self, usage: Usage) -> None:
        # Not all of the entries, of which a long conversation has many.
        self.usage, self.entries = usage, len(usage.request_usage_entries)
        self.before = deepcopy(replace(usage, request_usage_entries=[]))
        self.own = deepcopy(self.before)
        self.own.request_usage_entries = list(usage.request_usage_entries)

    def added(self) -> Any:
        added = _usage_delta(self.before, self.own)
        added.request_usage_entries = self.own.request_usage_entries[self.entries :]
        is_any = added.requests or added.input_tokens or added.output_tokens or added.total_tokens
        return USAGE.dump_python(added, mode="json") if is_any else None

    def add(self, added: Any) -> None:
        self.usage.add(USAGE.validate_python(added))


def stored(tool: FunctionTool, call: ToolContext[Any], output: Any) -> Any:
    """The value if it comes back alike. Otherwise, what the SDK would tell the model of it."""
    with suppress(InvalidValue):
        tree = codec.encode(output)
        again = restored(tool, codec.decode(tree))
        if repr(again) == repr(output) and '{"$set":' not in codec.canonical(tree):
            return output
    assert call.tool_call
    told = ItemHelpers.tool_call_output_item(
        call.tool_call,
        output,
        output_json_schema=tool.output_json_schema,
        output_type_adapter=tool._output_type_adapter,
    )["output"]
    if isinstance(told, str):
        return told
    return [{**part, "type": part["type"].removeprefix("input_")} for part in told]


def restored(tool: FunctionTool, output: Any) -> Any:
    function = getattr(tool, "__wrapped__", None)
    return output if isinstance(output, str) else typed(output, function, "return")
