"""Inside a paid step, a model makes one request, and its cost is recorded."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any

from pydantic_ai import ModelResponse
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, ModelHTTPError, UserError
from pydantic_ai.models import CompletedStreamedResponse, Model, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel, ResponseRejected
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AdvisorTool

from durable_agent.errors import NotSent, Refused, Unavailable
from durable_agent.integrations import prices
from durable_agent.integrations.agents import live_clients
from durable_agent.integrations.clients import packages_of, sending_once, status_proves
from durable_agent.integrations.pydantic_ai import live_text, retries
from durable_agent.rules.model_apis import model_errors
from durable_agent.steps import live


@dataclass
class _Attempt:
    has_begun: bool = False
    doubt: Exception | None = None  # Of a request that may have been paid for.


_attempt: ContextVar[_Attempt] = ContextVar("durable_agent.model_attempt")


@contextmanager
def around_attempt() -> Iterator[None]:
    """Around one attempt of a paid step."""
    token = _attempt.set(attempt := _Attempt())
    try:
        yield
    except ModelAPIError as error:
        if not attempt.has_begun and not error.__context__ and type(error) is ModelAPIError:
            raise error from Refused("A wrapper raised this before it asked its model.")
        raise
    finally:
        _attempt.reset(token)


def errors(error: BaseException) -> type[NotSent] | type[Refused] | None:
    """As `model_errors`. A fallback chain is unknown if any of its requests is."""
    if isinstance(error, FallbackExceptionGroup):
        findings = set(map(errors, error.exceptions))
        return next((kind for kind in (None, Unavailable, NotSent) if kind in findings), Refused)
    # These come before any request, or after one that was answered in full.
    if isinstance(error, UserError | ResponseRejected) or isinstance(error.__cause__, Refused):
        return Refused
    if isinstance(error, ModelHTTPError) and not error.in_stream:
        # Not every provider's SDK shows its response.
        return model_errors(error) or status_proves(error.status_code)
    return model_errors(error)


class OneRequest(WrapperModel):
    """Wraps a model so that each call makes one request, and records its cost.

    It works on copies, so the model stays as it is for whoever else uses it.
    """

    async def request(
        self, messages: Any, model_settings: Any, model_request_parameters: Any
    ) -> ModelResponse:
        return await self._request(messages, model_settings, model_request_parameters)

    async def _request(
        self, messages: Any, given: Any, parameters: Any, *, as_stream: bool = False
    ) -> ModelResponse:
        with self._sending() as model:
            settings = self._settings_without_retries(given)
            if self._can_stream_beneath_the_sdk:
                long_limit = _long_default_limit(model, settings)
                if as_stream or long_limit or live.is_on():
                    live_clients.stream_answers(model.client)
                    settings = (settings or {}) | long_limit
            # The user's own model is left as it is. One with an OpenAI client is always a copy.
            reported = _capture_usage(model) if model is not self.wrapped else []
            response: ModelResponse = await model.request(messages, settings, parameters)
        self._record(response, parameters, reported)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: Any,
        run_context: Any = None,
    ) -> AsyncIterator[StreamedResponse]:
        if self._can_stream_beneath_the_sdk:  # The agent gets only a whole answer anyway.
            request = messages, model_settings, model_request_parameters
            yield CompletedStreamedResponse(
                await self._request(*request, as_stream=True),
                model_request_parameters=model_request_parameters,
                replay_events=True,
            )
            return
        with self._sending() as model:
            settings = self._settings_without_retries(model_settings)
            async with model.request_stream(
                messages, settings, model_request_parameters, run_context
            ) as stream:
                reported = _capture_usage(stream) if self._is_innermost else []
                try:
                    yield stream
                except ModelAPIError as error:
                    if not stream.get().parts:
                        raise
                    # What was made by then is lost, and may have been paid for.
                    raise ConnectionError(f"The stream broke off: {error}") from None
            if self._is_innermost and _has_stopped_short(stream.get(), model):
                raise ConnectionError(f"The stream from {self.model_name} ended before its answer.")
        self._record(stream.get(), model_request_parameters, reported)

    @property
    def _can_stream_beneath_the_sdk(self) -> bool:
        """Unlike pydantic-ai's own stream, that one also takes an answer that comes whole."""
        is_a_step = _attempt.get(None) is not None  # It is not for an agent in a tool's body.
        return is_a_step and self._is_innermost and live_text.can_stream(self.wrapped)

    @property
    def _is_innermost(self) -> bool:
        return not isinstance(self.wrapped, FallbackModel | WrapperModel)

    def _settings_without_retries(self, given: Any) -> Any:
        return (
            retries.settings_without_retries(self.wrapped, given) if self._is_innermost else given
        )

    @contextmanager
    def _sending(self) -> Iterator[Any]:
        attempt = _attempt.get(_Attempt())  # Counting tokens, say, is no attempt.
        if attempt.doubt:  # So a fallback chain goes no further.
            raise attempt.doubt
        model = self._model_without_retries()
        attempt.has_begun |= self._is_innermost
        client = getattr(model, "client", None)
        # A model that this one wraps is live only if this one may be.
        is_live = live.is_on() and live_text.can_stream(self.wrapped)
        try:
            with sending_once(client), live.switched(on=is_live):
                yield model
        except BaseException as error:
            if isinstance(error, ModelHTTPError):
                error.headers = None  # They would be stored with it, cookies and all.
            if self._is_innermost and errors(error) is None:
                cut_off = TimeoutError(f"The request to {self.model_name} was cut off.")
                attempt.doubt = error if isinstance(error, Exception) else cut_off
            raise

    def _model_without_retries(self) -> Model:
        model = self.wrapped
        if isinstance(model, FallbackModel):
            model = copy(model)
            model.models = [OneRequest(one) for one in model.models]
        elif isinstance(model, WrapperModel):
            model = copy(model)
            model.wrapped = OneRequest(model.wrapped)
        else:
            model = retries.model_without_retries(model)
        return model

    def _record(self, response: ModelResponse, parameters: Any, reported: list[Any]) -> None:
        if not self._is_innermost:
            return
        # pydantic-ai has let genai-prices read the usage, and keeps it under that library's keys.
        counts = vars(response.usage).copy()
        for name in ("details", "cost", "unmeasured_requests"):
            counts.pop(name, None)
        prices.record_usage(
            prices.with_all_reasoning(counts, reported[-1]) if reported else counts,
            [response.model_name, self.model_name],
            url=None if response.pricing_provider else response.provider_url,
            provider=response.pricing_provider or response.provider_name,
            terms=response.provider_details or {},
            billed=response.usage.cost,
        )
        if response.usage.cost is None:
            _record_advice(response, parameters)


def _long_default_limit(model: Any, settings: Any) -> dict[str, int]:
    """Anthropic's default `max_tokens` as a setting, if that is too long for a whole answer.

    pydantic-ai opens a stream of its own for such a default, but not for a limit that is stated.
    """
    is_stated = "max_tokens" in {**(model.settings or {}), **(settings or {})}
    if is_stated or "anthropic" not in packages_of(model.client):
        return {}
    from anthropic import AsyncAnthropic, omit
    from pydantic_ai.models.anthropic import _request_params as theirs

    limit = theirs.default_max_tokens(omit, model.profile)
    # The clients for Bedrock and Vertex are of other classes, and are not streamed beneath the SDK.
    is_long = limit > theirs.MAX_NON_STREAMING_TOKENS and isinstance(model.client, AsyncAnthropic)
    return {"max_tokens": limit} if is_long else {}


def _capture_usage(reader: Any) -> list[Any]:
    """A list that gets each usage that this model or stream reads. pydantic-ai drops the total."""
    reported: list[Any] = []
    if read := getattr(reader, "_map_usage", None):

        def keeping(reply: Any, *args: Any, **kwargs: Any) -> Any:
            if usage := getattr(reply, "usage", None):
                reported.append(usage)
            return read(reply, *args, **kwargs)

        reader._map_usage = keeping
    return reported


def _record_advice(response: ModelResponse, parameters: Any) -> None:
    """An advisor is another model, so pydantic-ai keeps its tokens out of the response's own."""
    details = response.usage.details.items()
    usage = {name.removeprefix("advisor_"): n for name, n in details if name.startswith("advisor_")}
    if usage:
        advisors = (one.model for one in parameters.native_tools if isinstance(one, AdvisorTool))
        prices.record_reply({"usage": usage}, next(advisors, None), url=response.provider_url)


def _has_stopped_short(response: ModelResponse, model: Model) -> bool:
    """For Chat Completions, pydantic-ai assumes "stop" when the stream never said why it ended."""
    is_stated = "finish_reason" in (response.provider_details or {})
    if response.finish_reason == "stop" and "openai" in packages_of(getattr(model, "client", None)):
        return not is_stated
    return response.state == "incomplete" and not is_stated
