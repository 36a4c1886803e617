"""How each of pydantic-ai's clients is kept from repeating a request. Any other is refused."""

from copy import copy
from functools import cache
from typing import Any

from pydantic_ai.models import Model

from durable_agent.integrations.clients import (
    BOTOCORE_CONFIG,
    botocore_retries,
    can_copy,
    could_pay_twice,
    one_request,
    packages_of,
)

# These obey pydantic-ai's `max_retries` setting, unless their model declares that it is ignored.
_BY_SETTING = {"cohere", "google", "mistralai", "typesafe_sdk"}
_NEVER_RETRY = {"httpx", "httpx2", "huggingface_hub"}


def settings_without_retries(model: Model, given: Any) -> Any:
    """The setting wins over the client's own count, so a user's value must not get through."""
    if getattr(model, "client", None) is None or "max_retries" in model.unsupported_settings:
        return given
    return {**(given or {}), "max_retries": 0}


def model_without_retries(model: Model) -> Model:
    """The model, or a copy with another client. One with no client is the user's own code."""
    client: Any = getattr(model, "client", None)
    packages = packages_of(client)
    if can_copy(client):
        model = copy(model)
        model.__class__ = _with_own_client(model.__class__)
        vars(model)["client"] = one_request(client)
        return model
    if "xai_sdk" in packages:
        return _xai_without_retries(model)
    if client is None or packages & _NEVER_RETRY or getattr(client, "max_retries", None) == 0:
        return model
    if packages & _BY_SETTING and "max_retries" not in model.unsupported_settings:
        return model
    if "botocore" in packages:
        if not botocore_retries(client):
            return model
        fix = f"Give the provider one that was made with {BOTOCORE_CONFIG}."
    elif "google" in packages:  # The Interactions API, which has no option for one request.
        if getattr(client._api_client._http_options.retry_options, "attempts", None) == 1:
            return model
        fix = "Give the provider retry_options=HttpRetryOptions(attempts=1)."
    else:
        fix = "Turn its retries off, and say so by giving it the attribute max_retries = 0."
    raise could_pay_twice(model.model_name, fix)


def _xai_without_retries(model: Any) -> Model:
    """A gRPC channel takes its retries when it is opened, and does not show them afterwards."""
    if (lazy := model._provider._lazy_client) is None:
        raise could_pay_twice(model.model_name, "Give XaiProvider api_key= instead of xai_client=.")
    if "without_retries" not in vars(lazy):  # It opens a channel for each event loop, and keeps it.
        options = [("grpc.enable_retries", 0)]
        lazy.without_retries = type(lazy)(**lazy._kwargs, channel_options=options)
    provider = copy(model._provider)
    provider._lazy_client = lazy.without_retries
    twin: Model = copy(model)
    vars(twin)["_provider"] = provider
    return twin


@cache
def _with_own_client(kind: Any) -> Any:
    """A model's `client` is a property that reads its provider's."""
    return type(kind.__name__, (kind,), {"client": None})
