"""The messages in a model call's stored arguments and result, known by their shape alone.

It reads OpenAI's chat messages and Responses items, Anthropic's messages, and those that the
integrations store for an agent.
"""

import json
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from durable_agent.codec import Tree
from durable_agent.codec.files import File

SYSTEM, USER, ASSISTANT, THINKING = "system", "user", "assistant", "thinking"
CALL, RESULT, HAND_OFF, OTHER = "tool call", "tool result", "hand-off", "other"

_ROLES = {"system": SYSTEM, "developer": SYSTEM, "user": USER, "assistant": ASSISTANT}
_INSTRUCTIONS = ("system", "instructions", "system_instructions")
_HAND_OFF = "transfer_to_"
_BYTES = re.compile(r'\{"\$bytes": "([A-Za-z0-9+/]*={0,2})"\}')


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    name: str = ""  # Of a tool.
    call_id: str = ""


def asked(arguments: Tree, depth: int = 2) -> list[Message]:
    """All that a request holds, or nothing if it is not one to a model."""
    if not isinstance(arguments, dict):
        return []
    options = arguments.get("options")
    given = {**options, **arguments} if isinstance(options, dict) else arguments
    system = [one for name in _INSTRUCTIONS for one in _content(SYSTEM, given.get(name))]
    for value in arguments.values():
        if isinstance(value, list) and value and _is_message(value[0]):
            return _named([*system, *_each(value)])
    prompt = arguments.get("input")
    if isinstance(prompt, str) and arguments.keys() & {"model", *_INSTRUCTIONS}:
        return [*system, Message(USER, prompt)]
    inner = (asked(value, depth - 1) for value in arguments.values() if depth)
    return next(filter(None, inner), [])


def answered(result: Tree) -> list[Message]:
    match result:
        case {"choices": [{"message": item}, *_]} | {"message": item} if _is_message(item):
            return _each([item])
        case {"output": [first, *_] as items} | ([first, *_] as items) if _is_message(first):
            return _each(items)
        case {"messages": [first, *_] as items} if _is_message(first):
            return _each(items)
        case {"content": _} | {"tool_calls": _} if _is_message(result):
            return _each([result])
        case {"tool": str(name), "arguments": given} | {"name": str(name), "arguments": given}:
            return [_call(name, given, result.get("id"))]
    return [Message(ASSISTANT, as_text(result))]


def as_text(value: Tree) -> str:
    if isinstance(value, str):
        return value
    return _BYTES.sub(_as_file, json.dumps(value, ensure_ascii=False))


def _as_file(found: re.Match[str]) -> str:
    try:
        return str(File(b64decode(found[1])))
    except ValueError:  # A model wrote it, and it only looks like stored bytes.
        return found[0]


def _is_message(item: Tree) -> bool:
    match item:
        case {"role": str(role)}:
            is_said = "content" in item or "tool_calls" in item
            return is_said and role in (*_ROLES, "tool", "function")
        case {"type": str(kind)}:
            return kind == "reasoning" or kind.endswith(("_call", "_call_output"))
    return False


def _each(items: list[Tree]) -> list[Message]:
    return [message for item in items for message in _item(item)]


def _named(messages: list[Message]) -> list[Message]:
    """Most formats name only the call that a result answers."""
    names: dict[str, str] = {}
    for place, one in enumerate(messages):
        if one.role in (CALL, HAND_OFF):
            names[one.call_id] = one.name
        elif one.role == RESULT and not one.name:
            messages[place] = Message(RESULT, one.text, names.get(one.call_id, ""), one.call_id)
    return messages


def _item(item: Tree) -> Iterator[Message]:
    match item:
        case {"role": "tool" | "function"}:
            yield _result(item.get("content"), item.get("tool_call_id"), item.get("name"))
        case {"role": str(role)}:
            for field in ("content", "refusal", "tool_calls"):
                yield from _content(_ROLES.get(role, OTHER), item.get(field))
        case _:
            yield from _content(OTHER, [item])


def _content(role: str, content: Tree) -> Iterator[Message]:
    for part in content if isinstance(content, list) else [content]:
        match part:
            case None | "":
                pass
            case {"function": {"name": name} as function}:
                yield _call(name, function.get("arguments"), part.get("id"))
            case {"type": "function_call" | "custom_tool_call", "name": name}:
                yield _call(name, part.get("arguments", part.get("input")), part.get("call_id"))
            case {"id": call_id, "name": name, "arguments": arguments}:
                yield _call(name, arguments, call_id)
            case {"type": "tool_use" | "server_tool_use", "name": name}:
                yield _call(name, part.get("input"), part.get("id"))
            case {"call_id": call_id, "output": output}:
                yield _result(output, call_id)
            case {"tool_use_id": call_id}:
                yield _result(part.get("content"), call_id)
            case {"thinking": thought} | {"type": "reasoning", "summary": thought}:
                yield from _content(THINKING, thought)
            case {"text": str(text)} | {"refusal": str(text)}:
                yield from _content(role, text)
            case {"type": str(kind)} | {"kind": str(kind)}:
                yield Message(role, f"[{kind}]")  # An image, a file, or a provider's own tool.
            case _:
                yield Message(role, as_text(part))


def _call(name: Tree, arguments: Tree, call_id: Tree) -> Message:
    """The arguments in one form, whether they came as JSON text or as data."""
    with suppress(RecursionError, TypeError, ValueError):
        arguments = as_text(json.loads(arguments))
    role = HAND_OFF if as_text(name).startswith(_HAND_OFF) else CALL
    return Message(role, as_text(arguments or {}), as_text(name), as_text(call_id or ""))


def _result(output: Tree, call_id: Tree, name: Tree = None) -> Message:
    match output:
        case [{"type": str(), "text": str()}, *_]:
            output = "\n".join(one.text for one in _content(RESULT, output))
    return Message(RESULT, as_text(output), as_text(name or ""), as_text(call_id or ""))
