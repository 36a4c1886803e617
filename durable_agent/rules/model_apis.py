"""What an error of a model's API proves about the request.

A model call changes nothing in the world. So where `http_errors` must allow that a server's error
came after the effect, the only question here is whether an answer was made and then lost.
"""

from collections.abc import Mapping

from durable_agent.errors import Unavailable
from durable_agent.rules.http import Finding, http_errors, status_of
from durable_agent.rules.inspection import causes

#: The `repeat_unknown` of the ready-made model calls and of agents.
LOST_ANSWERS_BOUGHT_AGAIN = 1

# A proxy in front of the API gives these when it stops waiting, while the model may work on.
_GATEWAY_STATUSES = (502, 504, *range(520, 528))
# The `type` or `code` of an error that OpenAI's or Anthropic's API sends after its 200.
_SERVER_ERRORS = (
    "api_error",
    "overloaded_error",
    "rate_limit_error",
    "rate_limit_exceeded",
    "server_error",
    "server_is_overloaded",
    "service_unavailable_error",
    "timeout_error",
)


def model_errors(error: BaseException) -> Finding:
    """As `http_errors`, and an error that the API itself has answered is worth another try."""
    return http_errors(error) or (Unavailable if any(map(_is_the_apis, causes(error))) else None)


def _is_the_apis(error: BaseException) -> bool:
    """The SDKs keep the answer as `body`, which is parsed if it was JSON. A proxy's is a page."""
    body = getattr(error, "body", None)
    said = body.get("error", body) if isinstance(body, Mapping) else None
    status = status_of(error) or getattr(error, "status_code", 200)
    if isinstance(status, int) and status >= 500:
        return status not in _GATEWAY_STATUSES or isinstance(said, Mapping)
    names = [said.get("type"), said.get("code")] if isinstance(said, Mapping) else []
    return status == 200 and any(name in _SERVER_ERRORS for name in names)
