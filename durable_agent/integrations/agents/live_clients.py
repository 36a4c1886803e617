"""A client of OpenAI's or Anthropic's that streams an answer which its caller asked for whole.

The frameworks build another result from a stream than from a whole reply, and drop parts of its
usage. So the request becomes a stream beneath the SDK, where the reply is put together again. The
framework sees no difference, and a step stores the same answer and cost whether or not it is live.
"""

import json
from inspect import iscoroutinefunction
from typing import Any

from durable_agent.integrations.clients import packages_of, view_of
from durable_agent.integrations.model_calls import Json
from durable_agent.integrations.streams import (
    ChatReader,
    MessagesReader,
    Reader,
    ResponsesReader,
    is_whole,
)
from durable_agent.steps import live

# By the end of the request's path.
_READERS: dict[str, type[Reader]] = {
    "/chat/completions": ChatReader,
    "/responses": ResponsesReader,
    "/messages": MessagesReader,
}
# These describe the bytes of a body, and so do not hold for the one that replaces it.
_OF_THE_BODY = ("content-encoding", "content-length", "content-type", "transfer-encoding")


def can_stream(client: Any) -> bool:
    return bool(packages_of(client) & {"openai", "anthropic"})


def stream_answers(client: Any) -> None:
    """Change a client that `one_request` has made. That of any other SDK stays as it is."""
    if can_stream(client):
        mixin = _AsyncStreaming if iscoroutinefunction(client.close) else _Streaming
        client._client = view_of(client._client, mixin)
        client._client.sdk = client


class _Streaming:
    def send(self: Any, request: Any, **options: Any) -> Any:
        send = super().send  # type: ignore[misc]
        if not (reader := _reader_for(request)):
            return send(request, **options)
        response = send(_as_stream(request, reader), **options | {"stream": True})
        try:
            if not _is_stream(response):
                response.read()
                return response
            return _as_whole(response, reader.read(_events(response, reader, self.sdk)))
        finally:
            response.close()


class _AsyncStreaming:
    async def send(self: Any, request: Any, **options: Any) -> Any:
        send = super().send  # type: ignore[misc]
        if not (reader := _reader_for(request)):
            return await send(request, **options)
        response = await send(_as_stream(request, reader), **options | {"stream": True})
        try:
            if not _is_stream(response):
                await response.aread()
                return response
            return _as_whole(response, await reader.aread(_events(response, reader, self.sdk)))
        finally:
            await response.aclose()


def _reader_for(request: Any) -> Reader | None:
    """None for a request that must leave as it is. AWS signs the body, so that may not change."""
    reader = next((one for end, one in _READERS.items() if request.url.path.endswith(end)), None)
    is_signed = request.headers.get("authorization", "").startswith("AWS4")
    if reader is None or request.method != "POST" or is_signed:
        return None
    body = json.loads(request.content)
    if body.get("stream") or body.get("background"):
        return None
    return reader(passes_text_on=live.is_on())


def _as_stream(request: Any, reader: Reader) -> Any:
    body = json.loads(request.content) | {"stream": True}
    if isinstance(reader, ChatReader):
        body["stream_options"] = {"include_usage": True}
    kept = {"headers": _headers(request), "extensions": request.extensions}
    return type(request)(request.method, request.url, content=json.dumps(body), **kept)


def _is_stream(response: Any) -> bool:
    """It is not after an error, nor from a server that answers whole whatever it is asked."""
    return response.is_success and not is_whole(response)


def _events(response: Any, reader: Reader, sdk: Any) -> Any:
    """The response as the SDK's own stream, which raises the errors that the API sends in it."""
    is_async = iscoroutinefunction(sdk.close)
    event: Any
    if not isinstance(reader, MessagesReader):
        import openai
        from openai.types.chat import ChatCompletionChunk
        from openai.types.responses import ResponseStreamEvent

        event = ChatCompletionChunk if isinstance(reader, ChatReader) else ResponseStreamEvent
        stream: Any = openai.AsyncStream if is_async else openai.Stream
        return stream(cast_to=event, response=response, client=sdk)

    import anthropic
    from anthropic.types.beta import BetaRawMessageStreamEvent

    # The beta's classes know every kind of block, and read the stable API too.
    stream = anthropic.AsyncStream if is_async else anthropic.Stream
    adding_up: Any = anthropic.BetaAsyncMessageStream if is_async else anthropic.BetaMessageStream
    raw = stream(cast_to=BetaRawMessageStreamEvent, response=response, client=sdk)
    return adding_up(raw, output_format=anthropic.NOT_GIVEN)


def _as_whole(response: Any, reply: Json) -> Any:
    kept = {"headers": _headers(response), "request": response.request}
    return type(response)(response.status_code, content=json.dumps(reply), **kept)


def _headers(message: Any) -> list[tuple[str, str]]:
    """Those of this request or response, for one with another body, which is JSON."""
    kept = [pair for pair in message.headers.multi_items() if pair[0] not in _OF_THE_BODY]
    return [*kept, ("content-type", "application/json")]
