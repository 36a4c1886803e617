"""Calling Slack's Web API, and checking that a request came from Slack."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from durable_agent import conf, extras, hooks
from durable_agent.errors import DurableError, NotSent

SETTINGS = (conf.SLACK_BOT_TOKEN, conf.SLACK_SIGNING_SECRET, conf.SLACK_WORKSPACE)
_TIMEOUT_SECONDS = 10

# The errors that last until somebody mends the Slack app or the review.
_FIXES = {
    **dict.fromkeys(
        ["channel_not_found", "not_in_channel", "is_archived", "restricted_action"],
        "Check the review's channel, and invite the app to it",
    ),
    **dict.fromkeys(
        ["invalid_auth", "not_authed", "token_revoked", "token_expired", "account_inactive"],
        "Check DURABLE_AGENT['SLACK_BOT_TOKEN']",
    ),
    "missing_scope": "Give the app the scopes chat:write, users:read and users:read.email",
}


class SlackError(DurableError):
    """Slack answered with an error. `code` is its name for that, such as "invalid_blocks"."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class SlackMisconfigured(SlackError, ImproperlyConfigured):
    pass


def is_configured() -> bool:
    return any(setting() for setting in SETTINGS)


def is_held_back() -> bool:
    """Whether this is a test with Slack's real URL, which must not post to real channels."""
    return hooks.active.is_test and conf.SLACK_API_URL() == conf.SLACK_API_URL.default


def check() -> None:
    """Raise if Slack cannot be used."""
    if missing := [setting.name for setting in SETTINGS if not setting()]:
        raise ImproperlyConfigured(
            f"Slack cannot be used, since DURABLE_AGENT has no {' and no '.join(missing)}. "
            "Copy that from the Slack app's settings."
        )
    if not find_spec("slack_sdk"):
        raise ImproperlyConfigured(
            f"Slack cannot be used, since slack_sdk is missing. {extras.how_to_install('slack')}"
        )


def call(method: str, **arguments: Any) -> Mapping[str, Any]:
    """Make one request. slack_sdk's retries are off, since they could post twice."""
    check()
    from slack_sdk import WebClient
    from slack_sdk.errors import SlackApiError

    token, url = conf.SLACK_BOT_TOKEN(), conf.SLACK_API_URL()
    client = WebClient(token, url, timeout=_TIMEOUT_SECONDS, retry_handlers=[])
    try:
        answer: Mapping[str, Any] = getattr(client, method.replace(".", "_"))(**arguments).data
    except SlackApiError as error:
        response = error.response
        code = str(response.get("error"))[:60]
        finding = f"Slack answered {method} with {code}"
        if response.status_code == 429 or code in ("ratelimited", "rate_limited"):
            wait = str(response.headers.get("Retry-After"))
            raise NotSent(finding, retry_after=int(wait) if wait.isdecimal() else 30) from None
        if code in _FIXES:
            raise SlackMisconfigured(f"{finding}. {_FIXES[code]}.", code) from None
        raise SlackError(f"{finding}.", code) from None
    return answer


def is_signed(body: bytes, headers: Mapping[str, str]) -> bool:
    """Whether Slack signed this request, within five minutes of now."""
    check()
    from slack_sdk.signature import SignatureVerifier

    try:
        return SignatureVerifier(str(conf.SLACK_SIGNING_SECRET())).is_valid_request(body, headers)
    except (OverflowError, TypeError, ValueError):  # It lets these through for malformed headers.
        return False
