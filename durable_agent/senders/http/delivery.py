"""The bodies of the sends: one request each."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from django.views.decorators.debug import sensitive_variables

from durable_agent.api import current
from durable_agent.errors import NotSent
from durable_agent.senders.http import checks, credentials
from durable_agent.senders.http.checks import Route
from durable_agent.senders.http.messages import HttpReply, HttpRequest, Message, Webhook

if TYPE_CHECKING:
    import httpx

# The exchange may use this share of the time left, so that its outcome is stored in time.
_SHARE = 0.9
_SECONDS_WITH_NO_DEADLINE = 60.0


def deliver_http(request: HttpRequest) -> HttpReply:
    """Make one request. Call it once, in the body of a `SendTask`.

    `NotSent` and `Refused` mean that the request was not applied. After any other error, it may
    have been.
    """
    return _deliver(request, request.method)


def deliver_webhook(webhook: Webhook) -> HttpReply:
    """Sign and post one webhook, as `deliver_http` does. Its id is the idempotency key."""
    return _deliver(webhook, "POST")


def _deliver(message: Message, method: str) -> HttpReply:
    step = current()
    try:
        route = checks.route_of(message)  # Again, so that no task can leave the checks out.
        request = _compose(message, method, route, step.idempotency_key)
    except Exception as error:
        raise NotSent(str(error)) from error

    from durable_agent.senders.http import exchange, replies  # These need the extra.

    remaining = step.remaining
    only = exchange.Exchange(request)
    only.run(_SECONDS_WITH_NO_DEADLINE if remaining is None else remaining * _SHARE)
    return replies.conclude(only, route)


@sensitive_variables()
def _compose(message: Message, method: str, route: Route, key: str) -> "httpx.Request":
    import httpx

    body, media_type = message.content()
    headers = httpx.Headers({"User-Agent": "django-durable-agent", "Accept-Encoding": "identity"})
    if media_type:
        headers["Content-Type"] = media_type
    headers.update(message.headers)
    if route.signer:
        headers.update(credentials.signed(route.signer, key, datetime.now(UTC), body))
    elif route.key:
        headers["Idempotency-Key"] = f'"{key}"' if route.host.quote_key else key
    if route.auth and route.auth.header:
        headers[route.auth.header] = route.auth.prefix + route.auth.reveal()
    return httpx.Request(method, route.url, headers=headers, content=body)
