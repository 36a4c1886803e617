"""A model's request and answer as they are stored, whichever framework made them."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: Any


class Message(TypedDict):
    """All that the model is told, and nothing that differs between replays, such as a time."""

    role: Literal["system", "user", "assistant", "tool"]
    content: Any  # Text, or plain data.
    tool_calls: NotRequired[list[ToolCall]]  # An assistant's.
    tool_call_id: NotRequired[str]  # A tool's, as is the name.
    name: NotRequired[str]


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int


class Answer(TypedDict):
    id: str | None  # The provider's.
    model: str | None
    message: Message
    usage: Usage
    native: Any  # What the framework needs to rebuild its own response.


def settings_to_store(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Only numbers and switches. Text and nested settings may hold a secret."""
    return {name: one for name, one in settings.items() if isinstance(one, int | float)}


def text_in(message: Message) -> str:
    """What the message says. Reasoning and calls of tools are blocks of other types."""
    content = message["content"] or ""
    blocks = [content] if isinstance(content, str) else content
    return "".join(
        one if isinstance(one, str) else one["text"] if one.get("type") == "text" else ""
        for one in blocks
    )
