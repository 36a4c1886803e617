"""Paid calls to OpenAI, or to any endpoint that speaks its Chat Completions or its Responses."""

import json
from typing import Any

from openai import DefaultHttpxClient, OpenAI

from durable_agent.errors import Refused
from durable_agent.integrations import model_calls, prices
from durable_agent.integrations.clients import one_request, tls_context
from durable_agent.integrations.model_calls import (
    Answer,
    ApiTask,
    BrokenAnswer,
    Json,
    ModelTask,
    ToolCall,
)
from durable_agent.integrations.streams import ChatReader, Reader, ResponsesReader, is_whole
from durable_agent.steps import live

__all__ = ["Answer", "ModelTask", "chat", "request_chat", "request_response", "respond"]


class _ChatTask(ApiTask):
    api = "chat"


class _ResponsesTask(ApiTask):
    api = "responses"


@_ChatTask.task(name="durable_agent.openai.chat", channel="openai")
def chat(messages: list[Json], *, model: str, stream: bool = False, **options: Any) -> Answer:
    """A paid call to the Chat Completions API, on the channel `openai`.

    `options` are the request's other JSON fields, such as `tools`. Those of the client, such as
    `base_url`, `api_key` and `timeout`, fail the step. A streamed request asks for its usage: give
    `stream_options=None` if your server refuses that.
    """
    with default_client() as client:
        return request_chat(client, messages, model=model, stream=stream, **options)


@_ResponsesTask.task(name="durable_agent.openai.respond", channel="openai")
def respond(input: str | list[Json], *, model: str, stream: bool = False, **options: Any) -> Answer:
    """A paid call to the Responses API. It takes `options` as `chat` does, but no `background`."""
    with default_client() as client:
        return request_response(client, input, model=model, stream=stream, **options)


def default_client() -> OpenAI:
    """Return a new client for `OPENAI_API_KEY` and `OPENAI_BASE_URL`.

    Each is a Django setting or an environment variable. Use a new client for each call, since a
    kept connection that the server has closed makes an outcome unknown.
    """
    key, url = model_calls.configured("OPENAI_API_KEY"), model_calls.configured("OPENAI_BASE_URL")
    if not key and not url:
        raise Refused("OPENAI_API_KEY is not set. Put it in the worker's environment or settings.")
    url, http = url or "https://api.openai.com/v1", DefaultHttpxClient(verify=tls_context())
    return OpenAI(api_key=key or "none", base_url=url, http_client=http)


def request_chat(
    client: OpenAI, /, messages: list[Json], *, model: str, stream: bool = False, **options: Any
) -> Answer:
    """The body of `chat`, for a `ModelTask` of your own."""
    if stream := stream or live.is_on():
        options.setdefault("stream_options", {"include_usage": True})
    body = model_calls.body_of(options, messages=messages, model=model, stream=stream)
    with model_calls.requesting(client, body):
        api = one_request(client).chat.completions.with_raw_response
        raw = api.create(messages=[], model=model, stream=stream, extra_body=body)
        reply = _reply(raw, ChatReader() if stream else None, holding="choices")
    prices.record_reply(reply, model, url=client.base_url)
    if not reply["choices"]:
        raise BrokenAnswer("The reply's list of choices is empty.")
    choice = reply["choices"][0]
    said = {name: it for name, it in choice.pop("message").items() if it not in (None, [])}
    calls = said.get("tool_calls", [])
    for call in calls:
        call.pop("index", None)
    return Answer(
        api="chat",
        text=_text_of(said.get("content", "")),
        tool_calls=[_call(it.get("id"), it.get("function") or it["custom"]) for it in calls],
        stop_reason=choice.get("finish_reason"),
        model=reply.get("model"),
        request_id=raw.request_id,
        messages=[{"content": None if calls else "", **said, "role": "assistant"}],
        details=reply,
    )


def request_response(
    client: OpenAI, /, input: str | list[Json], *, model: str, stream: bool = False, **options: Any
) -> Answer:
    """The body of `respond`, for a `ModelTask` of your own."""
    stream = stream or live.is_on()
    body = model_calls.body_of(options, input=input, model=model, stream=stream)
    if body.get("background"):
        raise Refused("background= would return before there is an answer. Use stream=True.")
    with model_calls.requesting(client, body):
        api = one_request(client).responses.with_raw_response
        raw = api.create(model=model, stream=stream, extra_body=body)
        reply = _reply(raw, ResponsesReader() if stream else None, holding="output")
        prices.record_reply(reply, model, url=client.base_url)
        if (status := reply.get("status")) not in ("completed", "incomplete", None):
            error = reply.get("error")
            raise BrokenAnswer(f"The response is {status}: {error}", error)
    items = reply.pop("output")
    calls = [it for it in items if it["type"] in ("function_call", "custom_tool_call")]
    return Answer(
        api="responses",
        text="".join(_text_of(it["content"]) for it in items if it["type"] == "message"),
        tool_calls=[_call(it["call_id"], it) for it in calls],
        stop_reason=(reply.get("incomplete_details") or {}).get("reason", status),
        model=reply.get("model"),
        request_id=raw.request_id,
        messages=items,
        details={name: it for name, it in reply.items() if name not in ("instructions", "tools")},
    )


def _reply(raw: Any, reader: Reader | None, *, holding: str) -> Json:
    if reader is None or is_whole(raw.http_response):
        return model_calls.json_of(raw.http_response, holding)
    with raw.parse() as events:
        return reader.read(events)


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(it.get("text", "") for it in content)


def _call(id: str | None, tool: Json) -> ToolCall:
    """Some compatible servers give no id, and the arguments as an object."""
    given = tool.get("arguments", tool.get("input")) or "{}"
    arguments = given if isinstance(given, str) else json.dumps(given)
    return ToolCall(id=id or "", name=tool.get("name") or "", arguments=arguments)
