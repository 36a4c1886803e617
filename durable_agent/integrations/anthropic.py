"""Paid calls to Anthropic's Messages API."""

import json
from typing import Any

from anthropic import Anthropic, DefaultHttpxClient

from durable_agent.errors import Refused
from durable_agent.integrations import model_calls, prices
from durable_agent.integrations.clients import one_request, tls_context
from durable_agent.integrations.model_calls import Answer, ApiTask, Json, ModelTask, ToolCall
from durable_agent.integrations.streams import MessagesReader, is_whole
from durable_agent.steps import live

__all__ = ["Answer", "ModelTask", "message", "request_message"]


class _MessagesTask(ApiTask):
    api = "messages"


@_MessagesTask.task(name="durable_agent.anthropic.message", channel="anthropic")
def message(
    messages: list[Json], *, model: str, max_tokens: int, stream: bool = False, **options: Any
) -> Answer:
    """A paid call to the Messages API, on the channel `anthropic`.

    `options` are the request's other JSON fields, such as `system` and `tools`. Those of the
    client, such as `base_url`, `api_key` and `timeout`, fail the step.
    """
    with default_client() as client:
        return request_message(
            client, messages, model=model, max_tokens=max_tokens, stream=stream, **options
        )


def default_client() -> Anthropic:
    """Return a new client for `ANTHROPIC_API_KEY` and `ANTHROPIC_BASE_URL`.

    Each is a Django setting or an environment variable. Use a new client for each call, since a
    kept connection that the server has closed makes an outcome unknown.
    """
    key = model_calls.configured("ANTHROPIC_API_KEY")
    url = model_calls.configured("ANTHROPIC_BASE_URL")
    if not key and not url:
        raise Refused(
            "ANTHROPIC_API_KEY is not set. Put it in the worker's environment or settings."
        )
    url, http = url or "https://api.anthropic.com", DefaultHttpxClient(verify=tls_context())
    return Anthropic(api_key=key or "none", base_url=url, http_client=http)


def request_message(
    client: Anthropic,
    /,
    messages: list[Json],
    *,
    model: str,
    max_tokens: int,
    stream: bool = False,
    **options: Any,
) -> Answer:
    """The body of `message`, for a `ModelTask` of your own."""
    required: Json = {"messages": messages, "model": model, "max_tokens": max_tokens}
    stream = stream or live.is_on()
    body = model_calls.body_of(options, **required, stream=stream)
    with model_calls.requesting(client, body):
        api = one_request(client).messages
        if stream:
            with api.stream(**required, extra_body=body) as events:
                if is_whole(events.response):
                    reply = model_calls.json_of(events.response, "content")
                else:
                    reply = MessagesReader().read(events)
                request_id = events.request_id
        else:
            raw = api.with_raw_response.create(**required, extra_body=body)
            reply, request_id = model_calls.json_of(raw.http_response, "content"), raw.request_id
    prices.record_reply(reply, model, url=client.base_url)
    blocks = reply.pop("content")
    return Answer(
        api="messages",
        text="".join(it["text"] for it in blocks if it["type"] == "text"),
        tool_calls=[
            ToolCall(id=it["id"], name=it["name"], arguments=json.dumps(it["input"]))
            for it in blocks
            if it["type"] == "tool_use"
        ],
        stop_reason=reply.get("stop_reason"),
        model=reply.get("model"),
        request_id=request_id,
        messages=[{"role": "assistant", "content": blocks}],
        details=reply,
    )
