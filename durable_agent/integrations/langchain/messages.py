"""LangChain's messages as a stored conversation: what the model is told, with no random ids."""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from pydantic import BaseModel

from durable_agent.integrations.agents.conversation import Answer, Message, settings_to_store

_FILE_KEYS = ("base64", "data", "file_data")


def conversation(messages: Sequence[BaseMessage]) -> tuple[list[Message], str]:
    """The messages, and apart from them the system prompt, which a deploy may change."""
    told = [_told(one) for one in messages if not isinstance(one, SystemMessage)]
    return told, "\n\n".join(one.text for one in messages if isinstance(one, SystemMessage))


def answer(message: AIMessage) -> Answer:
    usage: Mapping[str, Any] = message.usage_metadata or {}
    native = message.model_dump()
    if isinstance(message.additional_kwargs.get("parsed"), BaseModel):
        # `with_structured_output` builds its schema from this, which needs the fields' aliases.
        native["additional_kwargs"]["parsed"] = json.loads(message.text)
    return {
        "id": message.response_metadata.get("id") or message.id,
        "model": message.response_metadata.get("model_name"),
        "message": _told(message),
        "usage": {
            "input_tokens": usage.get("input_tokens", 0),
            "output_tokens": usage.get("output_tokens", 0),
        },
        "native": native,
    }


def restored(answer: Answer) -> AIMessage:
    return AIMessage(**answer["native"])


def tools(offered: Sequence[Any] | None) -> list[Any]:
    """Only what the model reads of each. A provider's own tool may hold a secret besides."""
    described = [one.get("function", one) for one in offered or () if isinstance(one, dict)]
    return [
        {
            "name": one.get("name") or one.get("type"),
            "description": one.get("description"),
            "parameters": one.get("parameters") or one.get("input_schema"),
        }
        for one in described
    ]


def settings(model: BaseModel, given: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {name: getattr(model, name, None) for name in sorted(model.model_fields_set)}
    return settings_to_store({**chosen, **given})


def _told(message: BaseMessage) -> Message:
    content = _content(message.content)
    if isinstance(message, ToolMessage):
        call, tool = message.tool_call_id, message.name or ""
        return {"role": "tool", "content": content, "name": tool, "tool_call_id": call}
    if not isinstance(message, AIMessage):
        asked: Message = {"role": "user", "content": content}
        return asked | {"name": message.name} if message.name else asked
    said: Message = {"role": "assistant", "content": content}
    if message.tool_calls:
        said["tool_calls"] = [
            {"id": call["id"] or "", "name": call["name"], "arguments": call["args"]}
            for call in message.tool_calls
        ]
    return said


def _content(content: str | list[Any]) -> Any:
    blocks = content if isinstance(content, list) else [content]
    kept = [_block(one) if isinstance(one, dict) else one for one in blocks]
    # Middleware for prompt caching turns the last message's text into a block, to mark that.
    if len(kept) == 1 and isinstance(kept[0], dict) and kept[0].keys() == {"type", "text"}:
        return kept[0]["text"]
    return kept if isinstance(content, list) else content


def _block(block: dict[str, Any]) -> dict[str, Any]:
    """A file is stored as its hash. LangChain makes up ids that begin with `lc_` on each replay."""
    kept: dict[str, Any] = {}
    for key, value in block.items():
        if key == "cache_control" or (key == "id" and str(value).startswith("lc_")):
            continue
        if isinstance(value, dict):
            value = _block(value)
        elif isinstance(value, str) and (key in _FILE_KEYS or value.startswith("data:")):
            value = {"sha256": sha256(value.encode(errors="replace")).hexdigest()}
        kept[key] = value
    return kept
