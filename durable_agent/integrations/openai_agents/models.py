"""A model whose every request is a paid step."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    Handoff,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    OpenAIResponsesWSModel,
)
from openai.types.responses import Response
from pydantic_core import to_jsonable_python

from durable_agent.api import current
from durable_agent.errors import Unsupported
from durable_agent.integrations import prices
from durable_agent.integrations.agents import live_clients, live_text, steps
from durable_agent.integrations.agents.conversation import Answer, Message
from durable_agent.integrations.openai_agents import approvals, retries
from durable_agent.integrations.openai_agents.messages import answer_of, messages_of
from durable_agent.integrations.openai_agents.results import USAGE
from durable_agent.integrations.openai_agents.scope import scope
from durable_agent.steps import live

_KEPT = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")
_TIMEOUT = "durable_agent_timeout"


def as_steps(model: Any) -> Any:
    """A name is left for the provider, since the SDK chooses default settings by it."""
    is_bare = isinstance(model, Model) and not isinstance(model, StepModel)
    return StepModel(model) if is_bare else model


def with_timeout_in_step(settings: ModelSettings) -> ModelSettings:
    """The SDK's timeout would cancel the step from outside. Carry it in, as the attempt's."""
    if settings.timeout is None:
        return settings
    extra = {**(settings.extra_args or {}), _TIMEOUT: settings.timeout}
    return replace(settings, timeout=None, extra_args=extra)


class StepProvider(ModelProvider):
    def __init__(self, inner: ModelProvider) -> None:
        self.inner = inner

    def get_model(self, model_name: str | None) -> Model:
        return StepModel(self.inner.get_model(model_name))


class StepModel(Model):
    def __init__(self, inner: Any) -> None:
        is_hosted_team = "hosted_multi_agent" in type(inner).__module__
        if isinstance(inner, OpenAIResponsesWSModel) or is_hosted_team:
            raise Unsupported(
                f"{inner.model} is reached by websocket, which does not outlast a workflow's wait. "
                "Use the SDK's HTTP transport, which is its default."
            )
        self.inner = inner
        self.model = str(getattr(inner, "model", None) or type(inner).__name__)

    def get_default_model_settings(self) -> Any:
        return self.inner.get_default_model_settings()

    def _get_request_settings(self, settings: ModelSettings, **facts: Any) -> Any:
        return self.inner._get_request_settings(settings, **facts)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """For an agent that a tool's body streams. The runner refuses a stream in a workflow."""
        if steps.in_workflow():
            raise Unsupported(f"{self.model} cannot stream as a step. Use Runner.run().")
        settings = next(one for one in (*args, *kwargs.values()) if isinstance(one, ModelSettings))
        model, client = retries.model_without_retries(self.inner, settings)
        async with aclosing(model.stream_response(*args, **kwargs)) as events:
            while True:
                # For each event, as a generator may be closed in another context than it ran in.
                with retries.sending(client):
                    event = await anext(events, None)
                if event is None:
                    return
                if event.type in ("response.completed", "response.incomplete", "response.failed"):
                    self._record(event.response, client)
                yield event

    async def get_response(self, **request: Any) -> ModelResponse:  # type: ignore[override]
        settings = request["model_settings"]
        extra = dict(settings.extra_args or {})
        timeout = extra.pop(_TIMEOUT, None)
        if self._takes_a_cache_key(settings):  # The SDK's own would be new at each replay.
            extra.setdefault("prompt_cache_key", f"run:{current().run_id}")
        request["model_settings"] = replace(settings, extra_args=extra or None)
        if not steps.in_workflow():
            async with asyncio.timeout(timeout):
                with live.switched(on=False):
                    return _response(await self._ask_once(request))
        run, told = scope.get(), request["system_instructions"] or ""
        is_prose = request["output_schema"] is None or request["output_schema"].is_plain_text()
        with live_text.own_request(may_be_shown=is_prose and not run.checks_output):
            answer = await steps.call_model(
                f"{run.agent}:model",
                partial(self._ask_once, request),
                model=self.model,
                computed=told if run.computes_instructions else "",
                messages=_conversation("" if run.computes_instructions else told, request),
                tools=list(map(_described, [*request["tools"], *request["handoffs"]])),
                settings={k: v for k, v in settings.to_traceable_dict().items() if v is not None},
                **({"timeout": timeout} if timeout else {}) | run.options.model,
            )
        calls = answer["message"].get("tool_calls", ())
        run.holds_an_answer = is_prose and run.checks_output and not calls
        run.has_asked_at_interruption = approvals.has_asked_at_interruption(calls)
        return _response(answer)

    def _takes_a_cache_key(self, settings: ModelSettings) -> bool:
        is_supported = getattr(self.inner, "_supports_default_prompt_cache_key", bool)()
        body: Any = settings.extra_body or {}
        return is_supported and "prompt_cache_key" not in body

    async def _ask_once(self, request: dict[str, Any]) -> Answer:
        model, client = retries.model_without_retries(self.inner, request["model_settings"])
        replies = _capture_replies(model) if model is not self.inner else []
        if live.is_on() and _can_stream(model, request["model_settings"]):
            live_clients.stream_answers(client)
        native: dict[str, Any] = {}
        try:
            with retries.sending(client):
                response = await model.get_response(**request)
        except ModelBehaviorError as error:
            if error._terminal_usage is None:
                raise
            # Answered and paid for, though of no use: cut short, say. That is a known outcome.
            response, native["error"] = ModelResponse([], error._terminal_usage, None), str(error)
        usage = response.usage
        counted = {"usage": response.raw_usage or USAGE.dump_python(usage)}
        self._record(replies[-1] if replies else counted, client)
        output = to_jsonable_python(response.to_input_items())
        native |= {"output": output, "usage": USAGE.dump_python(usage, mode="json")}
        native |= {name: value for name in _KEPT if (value := getattr(response, name)) is not None}
        completion_ids = (item.get("provider_data", {}).get("response_id") for item in output)
        return Answer(
            id=response.request_id or response.response_id or next(completion_ids, None),
            model=self.model,
            message=answer_of(output),
            usage={"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens},
            native=native,
        )

    def _record(self, reply: Any, client: Any) -> None:
        url = getattr(client, "base_url", None) or getattr(self.inner, "base_url", None)
        prices.record_reply(reply, self.model, url=url)


def _can_stream(model: Any, settings: ModelSettings) -> bool:
    """Not with a `get_response` of the user's own, which may change the answer, or ask twice."""
    is_the_sdks = type(model).get_response.__module__.startswith("agents.")
    return is_the_sdks and settings.include_usage is not False


def _capture_replies(model: Any) -> list[Any]:
    """A list that gets this model's replies. The SDK drops their tier, audio and searches."""
    replies = []

    async def keeping(fetch: Any, *args: Any, **kwargs: Any) -> Any:
        replies.append(reply := await fetch(*args, **kwargs))
        return reply

    for name in ("_fetch_response", "_fetch_chat_response", "_fetch_responses_response"):
        if hasattr(model, name):
            setattr(model, name, partial(keeping, getattr(model, name)))
    return replies


def _conversation(instructions: str, request: dict[str, Any]) -> list[Message]:
    told = [instructions, to_jsonable_python(request["prompt"])]
    items = request["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    return [Message(role="system", content=one) for one in told if one] + messages_of(items)


def _described(tool: Any) -> dict[str, Any]:
    if isinstance(tool, Handoff):
        facts = tool.tool_name, tool.tool_description, tool.input_json_schema
    elif isinstance(tool, FunctionTool):
        facts = tool.qualified_name, tool.description, tool.params_json_schema
    else:
        facts = tool.name, "", {}
    return dict(zip(("name", "description", "parameters"), facts, strict=True))


def _response(answer: Answer) -> ModelResponse:
    """Built without validation, as the client does, since servers depart from the schema."""
    native = answer["native"]
    if "error" in native:
        raise ModelBehaviorError(native["error"])
    return ModelResponse._from_provider_output(
        output=Response.construct(output=native["output"]).output,
        usage=USAGE.validate_python(native["usage"]),
        **{name: native.get(name) for name in _KEPT},
    )
