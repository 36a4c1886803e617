"""What the ready-made calls to OpenAI and Anthropic share. It needs neither SDK."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from inspect import iscoroutinefunction
from typing import Any, Literal, Self, TypeAlias

from django.conf import settings
from django.dispatch import Signal
from django.utils.functional import cached_property
from pydantic import BaseModel, model_validator
from pydantic_core import to_json

from durable_agent.errors import InvalidValue, ProviderFailed, Refused, Unsupported
from durable_agent.integrations.clients import sending_once
from durable_agent.rules.conversations import Conversation
from durable_agent.rules.model_apis import LOST_ANSWERS_BOUGHT_AGAIN, model_errors
from durable_agent.steps import context, live
from durable_agent.steps.spec import StepSpec
from durable_agent.tasks import PaidTask

Json: TypeAlias = dict[str, Any]
Api: TypeAlias = Literal["chat", "responses", "messages"]

text_streamed = Signal()
"""A signal that a piece of a streamed answer has arrived. The sender is `Answer`.

Its arguments are `run_id`, `step`, `attempt` and `text`, and a new `attempt` starts the text again.
It is sent in the worker, and never on a replay. A receiver's error is logged, and the stream goes
on.
"""

_THE_CLIENTS_OWN = {"api_key", "base_url", "client", "extra_headers", "extra_query", "timeout"}


class BrokenAnswer(ProviderFailed):
    """The provider took the request, and no whole answer came. `body` is its own error."""

    def __init__(self, message: str, body: Json | None = None) -> None:
        super().__init__(message)
        self.body = body


class ToolCall(BaseModel):
    """A model's request to call one tool."""

    id: str
    """The provider's id for the call."""

    name: str
    """The tool's name."""

    arguments: str
    """The arguments as the model wrote them. The text is meant to be JSON, and may not be."""


class Answer(BaseModel):
    """A model's answer, in one form for every provider.

    It is no SDK's type, so it takes what compatible servers send, and outlasts an upgrade.
    """

    api: Api = "chat"
    """Which API answered: `"chat"`, `"responses"` or `"messages"`."""

    text: str = ""
    """What the model wrote."""

    tool_calls: list[ToolCall] = []
    """A list with a `ToolCall` for each tool that the model wants called."""

    stop_reason: str | None = None
    """Why it stopped, in the provider's words. An answer that was cut off is a result too."""

    model: str | None = None
    """The name of the model that answered."""

    request_id: str | None = None
    """The provider's id for the request, by which the ledger names the effect."""

    messages: list[Json] = []
    """The answer as the next request quotes it. By default it follows from the text and calls."""

    details: Json = {}
    """The rest of the provider's reply, such as its usage."""

    @model_validator(mode="after")
    def _quote_if_written_by_hand(self) -> Self:
        """An answer that is given no `messages`, as in a test, has those that a model would."""
        if "messages" not in self.model_fields_set and (self.text or self.tool_calls):
            self.messages = _QUOTES[self.api](self.text, self.tool_calls)
        return self

    def with_results(self, results: Sequence[Any]) -> list[Json]:
        """Return the messages to add to the conversation: this answer, and its tools' results.

        Give one result for each of `tool_calls`, in order. What is not text becomes JSON.
        """
        if isinstance(results, str) or len(results) != len(self.tool_calls):
            raise InvalidValue(
                f"The model made {len(self.tool_calls)} tool call(s). "
                "Give a list with one result for each, in their order."
            )
        pairs = [(call.id, _text(it)) for call, it in zip(self.tool_calls, results, strict=True)]
        added: list[Json]
        if self.api == "chat":
            added = [{"role": "tool", "tool_call_id": id, "content": it} for id, it in pairs]
        elif self.api == "responses":
            kind = "function_call_output"
            added = [{"type": kind, "call_id": id, "output": it} for id, it in pairs]
        else:
            blocks = [{"type": "tool_result", "tool_use_id": id, "content": it} for id, it in pairs]
            added = [{"role": "user", "content": blocks}] if blocks else []
        return self.messages + added


def _as_chat(text: str, calls: list[ToolCall]) -> list[Json]:
    quoted = [
        {"id": it.id, "type": "function", "function": {"name": it.name, "arguments": it.arguments}}
        for it in calls
    ]
    said: Json = {"role": "assistant", "content": text or None}
    return [{**said, "tool_calls": quoted} if calls else said]


def _as_response(text: str, calls: list[ToolCall]) -> list[Json]:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said: list[Json] = [{"type": "message", "role": "assistant", "content": content}]
    quoted = [
        {"type": "function_call", "call_id": it.id, "name": it.name, "arguments": it.arguments}
        for it in calls
    ]
    return said + quoted if text else [*quoted]


def _as_message(text: str, calls: list[ToolCall]) -> list[Json]:
    blocks: list[Json] = [{"type": "text", "text": text}] if text else []
    for it in calls:
        try:
            given = json.loads(it.arguments)
        except ValueError:  # A test of what the workflow makes of bad arguments.
            given = it.arguments
        blocks.append({"type": "tool_use", "id": it.id, "name": it.name, "input": given})
    return [{"role": "assistant", "content": blocks}]


_QUOTES = {"chat": _as_chat, "responses": _as_response, "messages": _as_message}


def _text(result: Any) -> str:
    return result if isinstance(result, str) else to_json(result).decode()


def _ref(answer: Answer) -> str | None:
    """With neither id, as from a test's stub, the effect stays unnamed."""
    given = answer.request_id or answer.details.get("id")
    return None if given is None else str(given)


def _text_of(result: Any) -> str:
    """A task of the project's own may return just the text."""
    text = result.text if isinstance(result, Answer) else result
    return text if isinstance(text, str) else ""


class ModelTask(PaidTask):
    """A `PaidTask` that makes one request to a model, and returns its `Answer`.

    Nobody can recover an answer that was lost, so `repeat_unknown` is 1 and it is bought once more.
    System messages, and the arguments in `volatile`, may change under a run.
    """

    errors = staticmethod(model_errors)
    repeat_unknown = LOST_ANSWERS_BOUGHT_AGAIN
    ref = staticmethod(_ref)
    _conversation = Conversation()

    @cached_property
    def step_spec(self) -> StepSpec:
        return replace(super().step_spec, conversation=self._conversation, text_of=_text_of)


class ApiTask(ModelTask):
    """The base of the ready-made tasks, whose arguments are the fields of the request."""

    api: Api
    _conversation = Conversation(takes_fields=True)

    def from_stub(self, result: Any) -> Any:
        """The test kit calls this. An `Answer` that names no API is put in this task's format."""
        if not isinstance(result, Answer) or "api" in result.model_fields_set:
            return result
        given = {name: getattr(result, name) for name in result.model_fields_set}
        if result.messages == _as_chat(result.text, result.tool_calls):
            del given["messages"]
        return Answer(api=self.api, **given)


def configured(name: str) -> str | None:
    """The Django setting of this name, or else the environment variable."""
    return str(getattr(settings, name, None) or os.environ.get(name, "")).strip() or None


def body_of(options: Json, **required: Any) -> Json:
    """Every option is a field of the request's JSON, so none can say where the key goes."""
    if misplaced := sorted(_THE_CLIENTS_OWN & options.keys()):
        raise Refused(
            f"{misplaced[0]}= belongs to the client, which no argument may change. "
            "Put it in the settings, or give a task of your own another client."
        )
    try:
        fields = {**options, **options.get("extra_body", {}), **required}
        fields.pop("extra_body", None)
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise Refused(f"The request is not JSON ({error}). Give plain data.") from None
    return fields


@contextmanager
def requesting(client: Any, body: Json) -> Iterator[None]:
    """Around the request. What is wrong before it is `Refused`, and no error quotes the key."""
    step = context.active()
    if step is None or not step.is_body or step.remaining is None:
        raise Unsupported(
            f"{body['model']} was called outside a paid call, which would go around the ledger. "
            "Call it in the body of a task with base=ModelTask."
        )
    if iscoroutinefunction(client.close):
        raise Refused(f"{type(client).__name__} is an async client. Give the plain one.")
    with sending_once(client):
        yield


def json_of(response: Any, holding: str) -> Json:
    """The reply, if it is one: a proxy's page or a gateway's error may come with a 200 too."""
    response.read()
    try:
        reply: Json = response.json()
        if isinstance(reply[holding], list):
            return reply
    except (KeyError, TypeError, ValueError):
        pass
    raise BrokenAnswer(f"The reply has no {holding}. Check the base URL. It is: {response.text}")


def streamed(text: str | None) -> None:
    """Call it for each event: the client's timeout bounds only the pause between two."""
    step = context.active()
    assert step is not None
    if text:
        where = {"run_id": step.run_id, "step": step.step, "attempt": step.attempt}
        text_streamed.send_robust(Answer, text=text, **where)
        live.write(text)
    if not step.remaining:
        raise BrokenAnswer("The stream was still going at the deadline. Raise timeout=.")
