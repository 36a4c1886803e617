"""What an exchange proves. No error here is chained to the client's, which may quote a secret."""

import ssl
from contextlib import suppress

import httpx

from durable_agent.api import current
from durable_agent.errors import DurableError, KeyConflict, NotSent, ProviderFailed, Refused
from durable_agent.rules.http import http_errors, retry_after
from durable_agent.senders.http import credentials, headers, urls
from durable_agent.senders.http.checks import Route
from durable_agent.senders.http.config import Host
from durable_agent.senders.http.exchange import Exchange
from durable_agent.senders.http.messages import HttpReply
from durable_agent.text import storable

_EXCERPT = 300


def conclude(exchange: Exchange, route: Route) -> HttpReply:
    """Return the reply if its status is 2xx, or raise the error that says what is known.

    A body that is too long, too slow or broken does not undo a success.
    """
    host = urls.authority(route.url)
    if exchange.response is None:
        raise _no_answer(exchange, host)
    reply = _read(exchange, exchange.response, route)
    if not exchange.response.is_success:
        raise _no_success(reply, exchange.request, route, host)
    ref = _ref(reply, route.host)
    # A receiver that merely echoes our webhook-id would give every delivery the same name.
    reply.ref = ref if route.key or ref != current().idempotency_key else None
    return reply


def _read(exchange: Exchange, response: httpx.Response, route: Route) -> HttpReply:
    body, is_complete = exchange.body()
    text = body.decode(errors="replace")
    return HttpReply(
        status=response.status_code,
        headers={
            credentials.scrub(name, route.secrets): credentials.scrub(value, route.secrets)
            for name, value in response.headers.items()
            if not headers.is_credential(name)
        },
        text=credentials.scrub(text, route.secrets, is_cut=not is_complete),
        is_complete=is_complete,
    )


def _ref(reply: HttpReply, host: Host) -> str | None:
    if host.ref:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            found = reply.data()
            for part in host.ref.split("."):
                found = found[int(part) if isinstance(found, list) else part]
            if type(found) in (str, int) and found != "":
                return storable(str(found))
    return reply.headers.get(host.ref_header.lower()) if host.ref_header else None


def _no_answer(exchange: Exchange, host: str) -> DurableError:
    error = exchange.error
    if exchange.may_have_left:
        return ProviderFailed(
            f"{host} gave no answer ({type(error).__name__}), and may have applied the request. "
            "Check its records."
        )
    finding = f"No request reached {host} ({error!r})."
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return Refused(f"{finding} Mend its certificate, or point SSL_CERT_FILE at its authority.")
    return NotSent(finding)


def _no_success(reply: HttpReply, request: httpx.Request, route: Route, host: str) -> DurableError:
    names = ("retry-after", "retry-after-ms")
    asked_to_wait = {name.encode(): reply.headers.get(name, "").encode() for name in names}
    response = httpx.Response(reply.status, headers=asked_to_wait, text=reply.text)
    error = httpx.HTTPStatusError("", request=request, response=response)
    kind = http_errors(error)
    # A provider that turns a credential down tends to quote a part of it.
    words = "" if reply.status in (401, 403) else " ".join(reply.text.split())[:_EXCERPT]
    finding = f"{host} answered {reply.status}" + (f" ({words})." if words else ".")
    if kind is KeyConflict or (route.key and _is_mismatch(reply)):
        return KeyConflict(f"{finding} It may know this key with other content: check its records.")
    if kind is NotSent:
        return NotSent(finding, retry_after=retry_after(error))
    if kind is Refused:
        return Refused(f"{finding} Mend the request or its secret.")
    # `Unavailable` is not raised as it is, or a body's `except NotSent` would take it as proof.
    advice = "It may have applied the request: check its records."
    if 300 <= reply.status < 400:
        return DurableError(f"{finding} Redirects are not followed. {advice}")
    return ProviderFailed(f"{finding} {advice}")


def _is_mismatch(reply: HttpReply) -> bool:
    """Whether a 422 means that the provider knows this idempotency key with other content.

    That is its meaning in the IETF draft, but it is also a common answer to bad input. On a first
    attempt the key is new, so it means bad input unless the body mentions idempotency.
    """
    return reply.status == 422 and (current().attempt > 1 or "idempoten" in reply.text.lower())
