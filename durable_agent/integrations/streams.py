"""The streams of OpenAI's and Anthropic's APIs, put together as the whole reply would have been."""

from collections import Counter
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from durable_agent.integrations.model_calls import BrokenAnswer, Json, streamed

_OPENING_EVENTS = 3  # A stream announces its answer with up to this many.


def is_whole(response: Any) -> bool:
    """Whether this server has answered whole, although it was asked for a stream."""
    return "application/json" in response.headers.get("content-type", "")


class Reader:
    """Reads one stream, passes its text on as it arrives, and returns the reply's JSON.

    A stream that breaks off or ends early raises, so a part is never taken for the answer.
    """

    def __init__(self, *, passes_text_on: bool = True) -> None:
        self._passes_text_on = passes_text_on
        self._seen = 0
        self._reply: Json | None = None  # Set by the event that ends the stream, if there is one.

    def read(self, events: Iterable[Any]) -> Json:
        with self._reading():
            for event in events:
                if self._is_last(event):
                    break
        return self._whole()

    async def aread(self, events: AsyncIterable[Any]) -> Json:
        with self._reading():
            async for event in events:
                if self._is_last(event):
                    break
        return self._whole()

    def _add(self, event: Any) -> str | None:
        """Take an event in, and return what it adds to the answer's text."""
        raise NotImplementedError

    def _whole(self) -> Json:
        if self._reply is None:
            raise BrokenAnswer("The stream ended before the answer did.")
        return self._reply

    def _is_last(self, event: Any) -> bool:
        if getattr(event, "type", None) == "error":  # The Responses API's, which is not raised.
            raise BrokenAnswer(f"The stream said: {event.message}", {"code": event.code})
        self._seen += 1
        text = self._add(event)
        if self._reply is None:
            streamed(text if self._passes_text_on else None)
        return self._reply is not None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """An error once the answer has begun has lost what was made, and maybe paid for."""
        try:
            yield
        except Exception as error:
            if self._seen > _OPENING_EVENTS:
                what = f"{type(error).__name__}: {error}"
                raise BrokenAnswer(f"The stream broke off. {what}") from None
            raise


class ChatReader(Reader):
    def __init__(self, *, passes_text_on: bool = True) -> None:
        from openai.lib.streaming.chat import ChatCompletionStreamState

        super().__init__(passes_text_on=passes_text_on)
        self._state, self._has_begun = ChatCompletionStreamState(), False
        self._calls = Counter[int]()  # How many tool calls each choice has begun.

    def _add(self, event: Any) -> str | None:
        self._has_begun |= bool(event.choices)
        if self._has_begun:
            self._number_calls(event)
            self._state.handle_chunk(event)
        first = (one.delta.content for one in event.choices if one.index == 0 and one.delta)
        text = next(first, None)
        return text if isinstance(text, str) else None  # Mistral's reasoning is a list.

    def _number_calls(self, event: Any) -> None:
        """The SDK needs their numbers, which Gemini leaves out. An id then begins a new call."""
        for choice in event.choices:
            for call in (choice.delta and choice.delta.tool_calls) or ():
                self._calls[choice.index] += bool(call.id)
                if call.index is None:
                    call.index = max(self._calls[choice.index] - 1, 0)

    def _whole(self) -> Json:
        """No event ends this stream, since the usage comes after the reason why it finished."""
        whole = self._state.current_completion_snapshot if self._has_begun else None
        if whole and all(choice.finish_reason for choice in whole.choices):
            self._reply = whole.model_dump(mode="json", exclude_none=True, warnings=False)
            for choice in self._reply["choices"]:
                choice["message"]["role"] = "assistant"  # The SDK joins one that is repeated.
                for call in choice["message"].get("tool_calls", ()):
                    call.pop("index", None)
        return super()._whole()


class ResponsesReader(Reader):
    def _add(self, event: Any) -> str | None:
        if event.type in ("response.completed", "response.incomplete", "response.failed"):
            self._reply = event.response.to_dict(mode="json", warnings=False)
        return event.delta if event.type == "response.output_text.delta" else None


class MessagesReader(Reader):
    """For the events of Anthropic's `MessageStream`."""

    def _add(self, event: Any) -> str | None:
        if event.type == "message_stop":
            self._reply = event.message.to_dict(mode="json", warnings=False)
        return event.text if event.type == "text" else None
