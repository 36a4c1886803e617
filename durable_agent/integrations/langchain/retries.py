"""How each of LangChain's chat models is kept from repeating a request. Any other is refused."""

from typing import Any

from durable_agent.integrations.clients import (
    BOTOCORE_CONFIG,
    botocore_retries,
    can_copy,
    could_pay_twice,
    one_request,
    packages_of,
)


def turn_off(model: Any, *, is_async: bool) -> Any:
    """Give this copy of a model a client that makes one request, and return that client.

    Setting `max_retries` on a copy is not enough, as it shares the client that the original built.
    """
    packages, fields = packages_of(model), vars(model)
    prefix = "async_" if is_async else ""
    if "langchain_openai" in packages and can_copy(root := fields[f"root_{prefix}client"]):
        client = fields[f"root_{prefix}client"] = one_request(root)
        fields[f"{prefix}client"] = client.chat.completions
        return client
    if "langchain_anthropic" in packages:
        # It builds its client on first use, and has no public name for that.
        client = fields[f"_{prefix}client"] = one_request(getattr(model, f"_{prefix}client"))
        return client
    client = getattr(model, f"{prefix}client", None) or getattr(model, "client", None)
    _require_no_retries(model, client)
    return client


def _require_no_retries(model: Any, client: Any) -> None:
    """A model with no `max_retries` is like a task's body, and is trusted to make one request."""
    if "botocore" in packages_of(client):
        may_retry, option = botocore_retries(client), f"config={BOTOCORE_CONFIG}"
    else:
        # Google's number counts the first request too, and its 0 stands for the default.
        none = 1 if "langchain_google_genai" in packages_of(model) else 0
        may_retry, option = getattr(model, "max_retries", none) != none, f"max_retries={none}"
    if may_retry:
        raise could_pay_twice(type(model).__name__, f"Construct it with {option}.")
