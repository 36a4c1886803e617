"""Which of an agent's requests viewers may watch."""

from typing import Any

from pydantic_ai import AgentRunResult, TextOutput
from pydantic_ai._run_context import _CURRENT_REQUEST_ATTEMPT
from pydantic_ai.capabilities import Hooks, WrapperCapability
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from durable_agent.integrations.agents import live_clients

# Each of these hooks is given an answer, and may reject it or put another in its place.
_CHECKING_HOOKS = (
    "after_model_request",
    "wrap_model_request",
    "before_output_process",
    "after_output_process",
    "wrap_output_process",
)


def is_own_request() -> bool:
    """A hook may ask the agent's model too, as `ctx.model`. Its request has no attempt number."""
    return _CURRENT_REQUEST_ATTEMPT.get(None) is not None


def asks_for_prose(offered: ModelRequestParameters) -> bool:
    """Otherwise the answer's text is structured output, or an attempt at it."""
    return offered.output_mode in ("text", "tool") and offered.allow_text_output


def is_prose(result: AgentRunResult[Any], output_types: list[Any]) -> bool:
    """Whether the output is the model's text. A function may make text of a call's arguments."""
    takes_text = any(one is str or isinstance(one, TextOutput) for one in output_types)
    return takes_text and result._output_tool_name is None


def checks_answers(capability: Any) -> bool:
    """Whether it shows the model's answers to the user's code, which may not let them through."""
    if isinstance(capability, WrapperCapability) and checks_answers(capability.wrapped):
        return True
    if isinstance(capability, Hooks) and any(map(capability._get, _CHECKING_HOOKS)):
        return True
    return _judges_responses(capability) or _overrides(capability, *_CHECKING_HOOKS)


def can_stream(model: Model) -> bool:
    """Whether `stream_answers` may be given the client of this model, or of those that it wraps.

    Not if the user has code of their own that may change or reject the answer.
    """
    if _overrides(model, "request", "request_stream"):
        return False
    if isinstance(model, FallbackModel | WrapperModel):
        return not _judges_responses(model)
    return live_clients.can_stream(getattr(model, "client", None))


def _overrides(instance: Any, *methods: str) -> bool:
    """Whether any of these methods is not pydantic-ai's own."""
    modules = (getattr(type(instance), name).__module__ for name in methods)
    return not all(module.startswith("pydantic_ai.") for module in modules)


def _judges_responses(fallback: Any) -> bool:
    """Whether its `fallback_on` or `retry_on` has a function that may reject a whole answer."""
    return bool(getattr(getattr(fallback, "_predicates", None), "response_handlers", None))
