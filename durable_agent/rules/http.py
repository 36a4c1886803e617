"""What an HTTP client's exception proves about the request.

Two questions decide it: what became of the client's last request, and whether the client made
another before that one. Classes are matched by name, so none of the clients needs to be installed.
"""

import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeAlias

from durable_agent.errors import KeyConflict, NotSent, Refused, Unavailable
from durable_agent.rules.inspection import calls, causes, is_a
from durable_agent.rules.policies import seconds

Finding: TypeAlias = type[NotSent] | type[Refused] | None

_LONGEST_RETRY_AFTER = 86_400.0

_NEVER_CONNECTED = (
    *(
        f"{client}.{name}"
        for client in ("httpx", "httpx2")
        for name in ("ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol")
    ),
    "requests.ConnectTimeout",
    "aiohttp.ClientConnectorError",
    "aiohttp.ConnectionTimeoutError",
    "botocore.EndpointConnectionError",
    "botocore.ConnectTimeoutError",
)
_NEVER_BUILT = ("botocore.ParamValidationError", "botocore.NoCredentialsError")

# The attribute that holds the status, for the clients whose errors carry no response object.
_STATUS_ATTRIBUTES = {
    "aiohttp.ClientResponseError": "status",
    "python_http_client.HTTPError": "status_code",  # SendGrid's client.
    "twilio.TwilioRestException": "status",
    "twilio.TwilioServiceException": "status",
    "urllib.HTTPError": "code",
}

# Slack answers 200 with one of these. Its other errors, such as "fatal_error", may have been
# applied in part.
_SLACK_ERRORS: dict[str, Finding] = {
    "ratelimited": NotSent,
    "rate_limited": NotSent,
    "channel_not_found": Refused,
    "invalid_auth": Refused,
    "invalid_blocks": Refused,
    "is_archived": Refused,
    "missing_scope": Refused,
    "msg_too_long": Refused,
    "no_text": Refused,
    "not_authed": Refused,
    "not_in_channel": Refused,
    "restricted_action": Refused,
    "token_revoked": Refused,
}

# The errors of AWS whose status misleads. Most services throttle with a 400, for example.
_AWS_ERRORS: dict[str, Finding] = {
    "BandwidthLimitExceeded": NotSent,
    "EC2ThrottledException": NotSent,
    "LimitExceededException": NotSent,
    "ProvisionedThroughputExceededException": NotSent,
    "RequestLimitExceeded": NotSent,
    "RequestThrottled": NotSent,
    "RequestThrottledException": NotSent,
    "SlowDown": NotSent,
    "ThrottledException": NotSent,
    "Throttling": NotSent,
    "ThrottlingException": NotSent,
    "TooManyRequestsException": NotSent,
    "IdempotentParameterMismatch": KeyConflict,
    "PriorRequestNotComplete": None,
    "RequestTimeout": None,
    "RequestTimeoutException": None,
    "TransactionInProgressException": None,
}

# A failure to connect does not say what came before it, but the client's own loop does. These are
# the functions that hold such a loop, each with a test of its local variables.
_Loops: TypeAlias = dict[str, Callable[[Mapping[str, Any]], object]]
_REDIRECT_LOOPS: _Loops = {
    "aiohttp._request": lambda local: local.get("history"),
    "httpx._send_handling_redirects": lambda local: local.get("history"),
    "httpx2._send_handling_redirects": lambda local: local.get("history"),
    "requests.resolve_redirects": lambda local: True,
    "urllib.http_error_302": lambda local: True,  # It handles every kind of redirect.
}
_RETRY_LOOPS: _Loops = {
    "aiohttp._request": lambda local: (
        _aiohttp_repeats(local.get("method")) and not local.get("retry_persistent_connection")
    ),
    "botocore._send_request": lambda local: local.get("attempts", 1) > 1,
    "slack_sdk._perform_urllib_http_request": lambda local: local.get("counter_for_safety", 1) > 1,
    "slack_sdk._request_with_session": lambda local: local.get("counter_for_safety", 1) > 1,
    "stripe._request_with_retries_internal": lambda local: local.get("num_retries"),
    "stripe._request_with_retries_internal_async": lambda local: local.get("num_retries"),
    "urllib3.urlopen": lambda local: _urllib3_resent(local.get("retries")),
}
_STRIPE_REQUESTS = ("stripe.request", "stripe.request_async")


def http_errors(error: BaseException) -> Finding:
    """Say what the error of an HTTP client, or of an SDK built on one, proves.

    - `NotSent`: a failure to connect, a 425 or 429, a 503 or 529 with `Retry-After`, or throttling
      at AWS or Slack. The retry waits as long as `Retry-After` says.
    - `Unavailable`: a 503 or 529 without `Retry-After`, and any 503 of Twilio's.
    - `KeyConflict`: Stripe's `idempotency_error`, or AWS's `IdempotentParameterMismatch`.
    - `Refused`: any other 4xx but 408, 409 and 499, a refusal from Slack, or bad parameters or
      missing credentials in botocore.
    - `None`, for an unknown outcome: everything else, such as a read timeout.

    It is sound only for a body that makes one call to the client. If that client followed a
    redirect or tried again by itself, an earlier request may have been applied. So an error after a
    redirect is unknown. After a retry, `Refused` becomes unknown and `NotSent` becomes
    `Unavailable`.

    The errors of slack_sdk, aiohttp and stripe do not show a retry, so one is assumed wherever the
    client could have made it. Stripe's `Refused` stands, since its tries share one key.
    """
    chain = list(causes(error))
    finding = _last_request(chain)
    if finding is None or finding is KeyConflict:
        return finding
    if any(map(_was_redirected, chain)):
        return None
    if any(map(_may_have_retried, chain)):
        # A paid call may go on with the tries that its own client began. A send may not.
        return Unavailable if issubclass(finding, NotSent) else None
    if finding is NotSent and any(map(_stripe_may_have_retried, chain)):
        return Unavailable
    return finding


def retry_after(error: BaseException) -> float:
    """The seconds that the provider asked us to wait, up to a day."""
    for cause in causes(error):
        wait = _requested_wait(cause)
        if isinstance(cause, NotSent) and cause.retry_after is not None:
            with suppress(TypeError, ValueError):
                wait = seconds(cause.retry_after)
        if wait is not None:
            return min(wait, _LONGEST_RETRY_AFTER)
    return 0.0


# What became of the last request.


def _last_request(chain: list[BaseException]) -> Finding:
    if any(is_a(cause, "aiohttp.HttpProcessingError") for cause in chain):
        return None  # aiohttp reports an answer that it cannot parse as a 400.
    for cause in chain:
        if _never_connected(cause):
            return NotSent
        if is_a(cause, *_NEVER_BUILT):
            return Refused
        if (status := status_of(cause)) is not None:
            return _answer(cause, status)
    return None


def _never_connected(error: Any) -> bool:
    # requests and urllib raise these same classes after the server has read the request.
    if is_a(error, "requests.ConnectionError") and error.args:
        reason = getattr(error.args[0], "reason", None)
        if is_a(reason, "urllib3.NewConnectionError"):
            return True
    if is_a(error, "urllib.URLError"):
        early = ConnectionRefusedError | socket.gaierror | ssl.SSLCertVerificationError
        return isinstance(error.reason, early)
    return is_a(error, *_NEVER_CONNECTED)


def _answer(error: Any, status: int) -> Finding:
    if is_a(error, "slack_sdk.SlackApiError") and status == 200:
        return _SLACK_ERRORS.get(str(_at(error, "response", "data", "error")))
    if (code := str(_at(error, "response", "Error", "Code"))) in _AWS_ERRORS:
        return _AWS_ERRORS[code]
    if status == 400 and _is_stripes_mismatch(error):
        return KeyConflict
    if status in (425, 429):
        return NotSent
    if status in (503, 529):
        # A router answers so after a timeout, while the application behind it works on. Only a
        # server that turned the request away on purpose says when to come back.
        return Unavailable if _requested_wait(error) is None else NotSent
    # 408 and 499 tell of a request that was cut off, and 409 of one that may still be running.
    return Refused if 400 <= status < 500 and status not in (408, 409, 499) else None


def status_of(error: BaseException) -> int | None:
    found = [
        *(_at(error, name) for kind, name in _STATUS_ATTRIBUTES.items() if is_a(error, kind)),
        _at(error, "response", "status_code"),
        _at(error, "response", "ResponseMetadata", "HTTPStatusCode"),
        _at(error, "http_status"),
    ]
    return next((status for status in found if isinstance(status, int)), None)


def _is_stripes_mismatch(error: Any) -> bool:
    with suppress(Exception):
        body = getattr(error, "json_body", None) or error.response.json()
        return bool(body["error"]["type"] == "idempotency_error")
    return False


# Whether the client made another request before it.


def _was_redirected(error: BaseException) -> bool:
    history = _at(error, "response", "history") or _at(error, "history")
    return bool(history) or _went_round(error, _REDIRECT_LOOPS)


def _may_have_retried(error: Any) -> bool:
    # The answers of these two do not show whether there was a retry, only whether there can be.
    if is_a(error, "aiohttp.ClientResponseError"):
        return _aiohttp_repeats(_at(error, "request_info", "method"))
    if is_a(error, "slack_sdk.SlackApiError"):
        harmless = (
            "slack_sdk.RateLimitErrorRetryHandler",
            "slack_sdk.AsyncRateLimitErrorRetryHandler",
        )
        handlers = _at(error, "response", "_client", "retry_handlers") or ()
        return not all(is_a(handler, *harmless) for handler in handlers)
    return bool(
        _at(error, "response", "ResponseMetadata", "RetryAttempts")  # botocore
        or _urllib3_resent(_at(error, "response", "raw", "retries"))  # requests
        or _at(error, "request", "headers", "x-stainless-retry-count") not in (None, "0")  # OpenAI
        or _went_round(error, _RETRY_LOOPS)
    )


def _stripe_may_have_retried(error: BaseException) -> bool:
    """Its answers do not show a retry, only whether there can be one.

    A refusal stands all the same, since every try has the same key and gets the first answer. But
    Stripe's rate limiter answers before the key is looked up.
    """
    local = next((one for name, one in calls(error) if name in _STRIPE_REQUESTS), None)
    if local is None or status_of(error) is None:
        return False
    retries = _at(local, "options", "max_network_retries")
    return bool(
        _at(local, "self", "_options", "max_network_retries") if retries is None else retries
    )


def _went_round(error: BaseException, loops: _Loops) -> bool:
    if is_a(error, "python_http_client.HTTPError", "requests.ConnectionError"):
        # These stand in for an error of urllib or urllib3, which holds the rest of the traceback.
        frames = [*calls(error), *calls(error.__context__ or error)]
    else:
        frames = list(calls(error))
    return any(name in loops and loops[name](local) for name, local in frames)


def _aiohttp_repeats(method: object) -> bool:
    """After a dropped connection, aiohttp sends an idempotent request again."""
    return method not in ("POST", "PATCH")


def _urllib3_resent(retries: object) -> bool:
    """urllib3 lists its earlier tries, so those that were plainly turned away need not count."""
    return any(
        tried.status != 429 and not is_a(tried.error, "urllib3.ConnectTimeoutError")
        for tried in _at(retries, "history") or ()
    )


# How long the provider asked us to wait.


def _requested_wait(error: BaseException) -> float | None:
    """In seconds. None if the answer has no such header, or one that cannot be read."""
    headers = (
        _at(error, "response", "headers")
        or _at(error, "response", "ResponseMetadata", "HTTPHeaders")
        or _at(error, "headers")
    )
    with suppress(AttributeError, TypeError):
        named = {name.lower(): str(value).strip() for name, value in headers.items()}
        for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                if (wait := float(named[name])) >= 0:
                    return wait / per_second
        return _seconds_until(named.get("retry-after", ""))
    return None


def _seconds_until(date: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            moment = parse(date)
            moment = moment.replace(tzinfo=moment.tzinfo or UTC)  # The asctime form has no zone.
            return max((moment - datetime.now(UTC)).total_seconds(), 0.0)
    return None


def _at(value: Any, *path: str) -> Any:
    """The value at a path of attributes and keys, or None if there is none."""
    with suppress(Exception):
        for name in path:
            value = value[name] if isinstance(value, Mapping) else getattr(value, name)
        return value
    return None
