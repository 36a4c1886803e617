"""How each of the SDK's models is kept from repeating a request."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from sys import modules
from typing import Any

from agents import ModelSettings
from agents.models._retry_runtime import provider_managed_retries_disabled

from durable_agent.errors import Refused
from durable_agent.integrations import clients


def model_without_retries(model: Any, settings: ModelSettings) -> tuple[Any, Any]:
    """A copy of the model, and its client if it shows one.

    A class of the user's own that holds no client that we know is returned as it is.
    """
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if "LitellmModel" in kinds:
        _refuse_litellms_repeats(model, settings)
        return copy(model), None
    if "AnyLLMModel" in kinds:
        return _any_llm(model)
    held = {name: one for name, one in vars(model).items() if clients.can_copy(one)}
    if not held:
        return model, None
    twin = copy(model)
    vars(twin).update({name: clients.one_request(one) for name, one in held.items()})
    return twin, getattr(twin, next(iter(held)))


@contextmanager
def sending(client: Any) -> Iterator[None]:
    """Around a request. The SDK's own switch also reaches a model that another one wraps."""
    with provider_managed_retries_disabled(True), clients.sending_once(client):
        yield


def _refuse_litellms_repeats(model: Any, settings: ModelSettings) -> None:
    """The SDK's switch sets `num_retries` and `max_retries`, and these would overrule it."""
    given = {"model_fallbacks": modules["litellm"].model_fallbacks, **(settings.extra_args or {})}
    for name in ("fallbacks", "model_fallbacks", "model_list", "retry_policy"):
        if given.get(name):
            raise Refused(
                f"With LiteLLM's {name}, {model.model} may be paid twice for one request. "
                "Leave it out: the run retries a request that provably was not applied."
            )


def _any_llm(model: Any) -> tuple[Any, Any]:
    """any-llm hands each provider to its maker's SDK."""
    provider = copy(model._get_provider())
    client = getattr(provider, "client", None)
    if clients.can_copy(client):
        provider.client = clients.one_request(client)
    elif "mistralai" not in clients.packages_of(client):  # It retries only when it is told to.
        fix = "Reach this provider with LitellmModel, or at an OpenAI-compatible address."
        raise clients.could_pay_twice(model.model, fix)
    twin = copy(model)
    twin._get_provider = lambda: provider
    return twin, provider.client
