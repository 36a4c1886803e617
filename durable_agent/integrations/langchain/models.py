"""A chat model whose every call is a paid step, which makes one request and records its cost."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from asgiref.sync import sync_to_async
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import RunnableBinding, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs
from langgraph.constants import TAG_NOSTREAM

from durable_agent.errors import InvalidValue, Refused
from durable_agent.integrations import prices
from durable_agent.integrations.agents import live_clients, steps
from durable_agent.integrations.agents.conversation import Answer
from durable_agent.integrations.clients import can_copy, sending_once
from durable_agent.integrations.langchain import (
    branches,
    copies,
    costs,
    guard,
    live_text,
    messages,
    retries,
)
from durable_agent.rules.http import Finding
from durable_agent.rules.inspection import is_a
from durable_agent.rules.model_apis import model_errors
from durable_agent.steps import context, live

# OpenAI's SDK raises these when a whole answer does not fit the schema that was asked for.
_UNFIT_ANSWERS = (
    "openai.ContentFilterFinishReasonError",
    "openai.LengthFinishReasonError",
    "pydantic_core.ValidationError",
)
_NEVER_ASKED = "_never_asked"  # An attribute of an error that came before any request.


@dataclass(frozen=True)
class Options:
    agent: str | None  # What begins the names of the steps, if the user has chosen that.
    of_step: Mapping[str, Any]


def agent_name(chosen: str | None, config: RunnableConfig) -> str:
    return chosen or config.get("metadata", {}).get("lc_agent_name") or "agent"


def as_steps(model: Any, options: Options) -> Any:
    """A model that is durable already keeps its own options."""
    if isinstance(model, _DurableModel):
        return model
    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": as_steps(model.bound, options)})
    if not isinstance(model, BaseChatModel):
        raise InvalidValue(
            f"Durable was given a {type(model).__name__} as a model. Give the chat model itself, "
            "and add structured output, retries or fallbacks to what Durable's model() returns."
        )
    return copies.with_mixin(model, _DurableModel, options)


class _DurableModel:
    """LangChain's other ways to ask a model go through these, or else the guard refuses them."""

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> AIMessage:
        request = _Request(self, input, config, kwargs)
        if _is_in_a_body():
            return request.send()
        guard.require_no_event_loop()
        return messages.restored(request.as_step(sync_to_async(request.send)))

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> AIMessage:
        request = _Request(self, input, config, kwargs)
        if _is_in_a_body():
            return await request.asend()
        return messages.restored(await request.as_step(request.asend))

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Iterator[AIMessage]:
        """The answer is stored first and then comes in one piece, as it does on a replay."""
        yield self.invoke(input, config, **kwargs)

    async def astream(
        self, input: Any, config: Any = None, **kwargs: Any
    ) -> AsyncIterator[AIMessage]:
        yield await self.ainvoke(input, config, **kwargs)


def _is_in_a_body() -> bool:
    """There a call is no step of its own, and is charged to the step that makes it."""
    step = context.active()
    return step is not None and step.is_body and not step.flow


class _Request:
    def __init__(self, model: Any, input: Any, config: Any, kwargs: dict[str, Any]) -> None:
        self.model, self.kwargs, self.is_live = model, kwargs, False
        self.messages, self.config = _messages_in(input), ensure_config(config)
        keys = ("model_name", "model", "model_id", "deployment_name")
        names = (getattr(model, key, None) for key in keys)
        self.name = next((n for n in names if n and isinstance(n, str)), type(model).__name__)

    def as_step(self, send: Any) -> Any:
        async def body() -> Answer:
            return messages.answer(await send())

        guard.require_workflow(self.config)
        options: Options = self.model._durable
        told, instructions = messages.conversation(self.messages)
        # Nodes often differ only in their system prompt, which a deploy may change. Under one name,
        # a node that a deploy adds would be given the stored answer of another.
        node = self.config.get("metadata", {}).get("langgraph_node", "model")
        self.is_live = live.is_on() and live_text.may_be_shown(self.model, self.config, self.kwargs)
        with branches.of_call(self.config), live.switched(on=self.is_live):
            return steps.call_model(
                f"{agent_name(options.agent, self.config)}:{node}"[:200],
                body,
                model=self.name,
                computed=instructions,
                messages=told,
                tools=messages.tools(self.kwargs.get("tools")),
                settings=messages.settings(self.model, self.kwargs),
                errors=_errors,
                **options.of_step,
            )

    def send(self) -> AIMessage:
        with self._sending(is_async=False) as (model, config, url):
            message: AIMessage = model.invoke(self.messages, config, **self.kwargs)
        costs.record(message, self.name, url)
        return message

    async def asend(self) -> AIMessage:
        with self._sending(is_async=True) as (model, config, url):
            message: AIMessage = await model.ainvoke(self.messages, config, **self.kwargs)
        costs.record(message, self.name, url)
        return message

    @contextmanager
    def _sending(self, *, is_async: bool) -> Iterator[tuple[Any, RunnableConfig, object]]:
        model, progress = copies.without_mixin(self.model), _Progress(self.is_live)
        client = retries.turn_off(model, is_async=is_async)
        url = getattr(client, "base_url", None)
        if self.is_live and live_text.can_stream(model, self.kwargs):
            live_clients.stream_answers(client)
        self._choose_streaming(model)
        # The graph's stream gets the answer from the node, once it is stored, and not from here.
        ours: RunnableConfig = {"tags": [TAG_NOSTREAM, guard.CHARGED], "callbacks": [progress]}
        begun = None
        try:
            with sending_once(client) as begun:
                yield model, merge_configs(self.config, ours), url
        except Exception as error:
            if begun == [] and can_copy(client):  # Any other client may not have been watched.
                vars(error)[_NEVER_ASKED] = True
            elif is_a(error, *_UNFIT_ANSWERS):
                with suppress(AttributeError, ValueError):
                    response: Any = vars(error).pop("response", None)  # LangChain puts it there.
                    prices.record_reply(response.json(), self.name, url=url)
            elif progress.has_begun:  # What was made by then is lost, and may have been paid for.
                raise ConnectionError(f"The stream from {self.name} broke off: {error}") from None
            raise

    def _choose_streaming(self, model: Any) -> None:
        """LangChain streams only if the user has asked for that, and must get the whole answer."""
        if not (getattr(model, "streaming", False) or self.kwargs.get("stream")):
            model.disable_streaming = True
        for option in ("stream_usage", "require_finish_signal"):  # Both are off behind a gateway.
            if getattr(model, option, False) is None:
                setattr(model, option, True)


class _Progress(BaseCallbackHandler):
    run_inline = True

    def __init__(self, is_live: bool) -> None:
        self.is_live, self.has_begun = is_live, False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        message = getattr(chunk, "message", None)
        self.has_begun |= bool(token or getattr(message, "tool_call_chunks", None))
        if self.is_live and message:  # Its text leaves out the reasoning that a token may hold.
            live.write(str(message.text))


def _errors(error: BaseException) -> Finding:
    """As `model_errors`. A request that cannot be built, or a whole answer that does not fit its
    schema, needs a fix and leaves nothing in doubt.
    """
    needs_a_fix = _NEVER_ASKED in vars(error) or is_a(error, *_UNFIT_ANSWERS)
    return model_errors(error) or (Refused if needs_a_fix else None)


def _messages_in(input: Any) -> list[BaseMessage]:
    if isinstance(input, PromptValue):
        return input.to_messages()
    return [HumanMessage(input)] if isinstance(input, str) else convert_to_messages(input)
