"""pydantic-ai's messages as a stored conversation: what the model is told, with no times or ids."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from pydantic_ai import ToolDefinition
from pydantic_ai.durable_exec import JSON_CODEC, ModelRequestParams
from pydantic_ai.messages import (
    BinaryContent,
    ModelRequestPart,
    ModelResponse,
    RetryPromptPart,
    SystemPromptPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import to_jsonable_python

from durable_agent.integrations.agents.conversation import Answer, Message, settings_to_store


def plain(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings")


def conversation(params: ModelRequestParams) -> tuple[list[Message], str]:
    """The messages, and apart from them the system prompts and the computed instructions."""
    parts = params.model_request_parameters.instruction_parts or ()
    fixed = "\n\n".join(part.content for part in parts if not part.dynamic)
    computed = [part.content for part in parts if part.dynamic]
    told: list[Message] = [{"role": "system", "content": fixed}] if fixed else []
    for message in params.messages:
        if isinstance(message, ModelResponse):
            told.append(_said(message))
            continue
        for part in message.parts:
            if isinstance(part, SystemPromptPart):
                computed.append(part.content)
            else:
                told.append(_asked(part))
    return told, "\n\n".join(computed)


def answer(native: dict[str, Any]) -> Answer:
    """A streamed response may come wrapped."""
    response: ModelResponse = JSON_CODEC.load(ModelResponse, native.get("response", native))
    usage = response.usage
    return {
        "id": response.provider_response_id,
        "model": response.model_name,
        "message": _said(response),
        "usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens},
        "native": native,
    }


def tools(offered: Sequence[ToolDefinition]) -> list[Any]:
    return [
        {"name": one.name, "description": one.description, "parameters": one.parameters_json_schema}
        for one in offered
    ]


def settings(given: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: plain(one) for name, one in settings_to_store(given or {}).items()}


def _said(response: ModelResponse) -> Message:
    message: Message = {"role": "assistant", "content": response.text}
    if calls := response.tool_calls:
        message["tool_calls"] = [
            {"id": call.tool_call_id, "name": call.tool_name, "arguments": plain(call.args)}
            for call in calls
        ]
    return message


def _asked(part: ModelRequestPart) -> Message:
    if isinstance(part, ToolReturnPart | RetryPromptPart):
        content = part.model_response() if isinstance(part, RetryPromptPart) else part.content
        if not part.tool_name:  # With an id that is new on each replay.
            return {"role": "user", "content": content}
        call, content = part.tool_call_id, _content(content)
        return {"role": "tool", "content": content, "name": part.tool_name, "tool_call_id": call}
    if isinstance(part, UserPromptPart):
        return {"role": "user", "content": _content(part.content)}
    # A system prompt, or the framework's own note. Their other fields are bookkeeping.
    return {"role": "system", "content": _content(getattr(part, "content", part.part_kind))}


def _content(content: Any) -> Any:
    if isinstance(content, BinaryContent):
        return {"media_type": content.media_type, "sha256": sha256(content.data).hexdigest()}
    if isinstance(content, list | tuple):
        return [_content(item) for item in content]
    return plain(content)
