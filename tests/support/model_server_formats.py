"""How each of the three APIs spells a reply, whole and as a stream, and a tool's result."""

import json
import re


def _pieces(text):
    return re.findall(r"\S+\s*|\s+", text)


def _calls(request, reply):
    """Each call's id, name and arguments as JSON. Arguments given as text are left as they are."""
    for index, (name, arguments) in enumerate(reply.calls):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield f"call_{request.number}_{index}", name, text


def _text(content):
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _openai_usage(reply, read, written):
    if reply.input_tokens is None:
        return None
    return {
        f"{read}_tokens": reply.input_tokens,
        f"{read}_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        f"{written}_tokens": reply.output_tokens,
        f"{written}_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }


class Chat:
    id_header = "x-request-id"

    def results(self, body):
        return [_text(one["content"]) for one in body["messages"] if one["role"] == "tool"]

    def whole(self, request, reply):
        message = {"role": "assistant", "content": reply.text or None}
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        if reply.calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in _calls(request, reply)
            ]
        reason = "tool_calls" if reply.calls else "stop"
        return {
            "id": f"chatcmpl-{request.number}",
            "object": "chat.completion",
            "created": 1_700_000_000,
            "model": request.body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": _openai_usage(reply, "prompt", "completion"),
        }

    def events(self, request, whole):
        [choice] = whole["choices"]
        head = whole | {"object": "chat.completion.chunk", "usage": None}

        def chunk(reason=None, **delta):
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        yield chunk(role="assistant")
        for piece in _pieces(choice["message"].get("reasoning_content", "")):
            yield chunk(reasoning_content=piece)
        yield from (chunk(content=piece) for piece in _pieces(choice["message"]["content"] or ""))
        for index, call in enumerate(choice["message"].get("tool_calls", [])):
            opening = call | {"index": index, "function": call["function"] | {"arguments": ""}}
            yield chunk(tool_calls=[opening])
            for piece in _pieces(call["function"]["arguments"]):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
        yield chunk(choice["finish_reason"])
        if (request.body.get("stream_options") or {}).get("include_usage"):
            yield head | {"choices": [], "usage": whole["usage"]}
        yield "[DONE]"


class Responses:
    id_header = "x-request-id"

    def results(self, body):
        items = [] if isinstance(body["input"], str) else body["input"]
        return [_text(one["output"]) for one in items if one.get("type") == "function_call_output"]

    def whole(self, request, reply):
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        said = {"type": "message", "role": "assistant", "content": [part]}
        summary = [{"type": "summary_text", "text": reply.thinking}]
        items = [{"type": "reasoning", "summary": summary}] * bool(reply.thinking)
        items += [said] * bool(reply.text) + [
            {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}
            for id, name, arguments in _calls(request, reply)
        ]
        return {
            "id": f"resp_{request.number}",
            "object": "response",
            "created_at": 1_700_000_000,
            "model": request.body["model"],
            "status": "completed",
            "output": [
                item | {"id": f"item_{request.number}_{index}", "status": "completed"}
                for index, item in enumerate(items)
            ],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": _openai_usage(reply, "input", "output"),
        }

    def events(self, request, whole):
        for number, (kind, event) in enumerate(self._events(whole)):
            yield {"type": f"response.{kind}", "sequence_number": number, **event}

    def _events(self, whole):
        begun = whole | {"status": "in_progress", "output": [], "usage": None}
        yield "created", {"response": begun}
        for index, item in enumerate(whole["output"]):
            is_text = item["type"] == "message"
            blank = {"message": {"content": []}, "reasoning": {"summary": []}}
            empty = item | blank.get(item["type"], {"arguments": ""})
            yield "output_item.added", {"output_index": index, "item": empty}
            at = {"output_index": index, "item_id": item["id"]}
            if is_text:
                [part], at = item["content"], at | {"content_index": 0}
                yield "content_part.added", at | {"part": part | {"text": ""}}
                for piece in _pieces(part["text"]):
                    yield "output_text.delta", at | {"delta": piece, "logprobs": []}
                yield "output_text.done", at | {"text": part["text"], "logprobs": []}
                yield "content_part.done", at | {"part": part}
            elif item["type"] == "reasoning":
                for piece in _pieces(item["summary"][0]["text"]):
                    yield "reasoning_summary_text.delta", at | {"delta": piece, "summary_index": 0}
            else:
                for piece in _pieces(item["arguments"]):
                    yield "function_call_arguments.delta", at | {"delta": piece}
                done = {"name": item["name"], "arguments": item["arguments"]}
                yield "function_call_arguments.done", at | done
            yield "output_item.done", {"output_index": index, "item": item}
        yield "completed", {"response": whole}


class Messages:
    id_header = "request-id"

    def results(self, body):
        lists = [one["content"] for one in body["messages"] if isinstance(one["content"], list)]
        blocks = [block for content in lists for block in content]
        return [_text(one["content"]) for one in blocks if one["type"] == "tool_result"]

    def whole(self, request, reply):
        thought = {"type": "thinking", "thinking": reply.thinking, "signature": "signed"}
        content = [thought] * bool(reply.thinking)
        content += [{"type": "text", "text": reply.text}] * bool(reply.text) + [
            {"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)}
            for id, name, arguments in _calls(request, reply)
        ]
        usage = reply.input_tokens and {
            "input_tokens": reply.input_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.output_tokens,
        }
        return {
            "id": f"msg_{request.number}",
            "type": "message",
            "role": "assistant",
            "model": request.body["model"],
            "content": content,
            "stop_reason": "tool_use" if reply.calls else "end_turn",
            "stop_sequence": None,
            "usage": usage,
        }

    def events(self, request, whole):
        usage = whole["usage"]
        begun = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
        yield {"type": "message_start", "message": whole | begun}
        for index, block in enumerate(whole["content"]):
            if (key := block["type"]) in ("text", "thinking"):
                empty, kind, text = {key: ""}, f"{key}_delta", block[key]
            else:
                empty, kind, key = {"input": {}}, "input_json_delta", "partial_json"
                text = json.dumps(block["input"])
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            for piece in _pieces(text):
                delta = {"type": kind, key: piece}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": whole["stop_reason"], "stop_sequence": None},
            "usage": {"output_tokens": usage["output_tokens"]},
        }
        yield {"type": "message_stop"}


# By the last part of the path.
FORMATS = {"completions": Chat(), "responses": Responses(), "messages": Messages()}
