"""Clients of model SDKs that make one request for each call."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from inspect import iscoroutinefunction
from operator import attrgetter
from ssl import SSLContext, get_default_verify_paths
from sys import modules
from typing import Any, TypeVar

from durable_agent.errors import Refused
from durable_agent.rules.http import http_errors
from durable_agent.steps import context

Client = TypeVar("Client")

CONNECT_SECONDS = 5.0  # As the SDKs have it. A failure to connect in time is safe to retry.
BOTOCORE_CONFIG = 'Config(retries={"total_max_attempts": 1})'

# Where each SDK keeps its httpx client: OpenAI, Anthropic and Groq; Cohere; Mistral; Google;
# TypeSafe.
_HTTP_CLIENTS = (
    "_client",
    "_client_wrapper.httpx_client.httpx_client",
    "sdk_configuration.async_client",
    "_api_client._async_httpx_client",
    "_http_client",
)

_begun: ContextVar[list[str] | None] = ContextVar("durable_agent.sending_once", default=None)


class RepeatPrevented(Exception):
    """A request that may have been paid for was about to be sent again. Its outcome is unknown."""


def one_request(client: Client) -> Client:
    """A copy of this client, sync or async, that neither retries nor follows a redirect.

    Made inside a paid call, it also times out with the attempt. It shares the original's
    connections and settings, and leaves that as it was.
    """
    original: Any = client
    options = {"max_retries": 0, "http_client": _without_redirects(original._client)}
    if (step := context.active()) and (seconds := step.remaining) is not None:
        opening = min(CONNECT_SECONDS, seconds / 2)
        # Each SDK takes the Timeout of the library that it is built on.
        httpx = modules["httpx2" if "httpx2" in packages_of(original._client) else "httpx"]
        options["timeout"] = httpx.Timeout(seconds, connect=opening, pool=seconds / 2)
    if iscoroutinefunction(original.close):
        # Each pass of a workflow has its own event loop, and a connection dies with its loop.
        options["default_headers"] = {"Connection": "close"}
    copy: Client = original.with_options(**options)
    return copy


def tls_context() -> SSLContext:
    """The SDKs' usual one, kept: loading its certificates is nearly all that a new client costs.

    It holds no connection, cookie or key, so threads and forked processes may share it. It is
    loaded again when the environment names other certificates, or their file changes.
    """
    file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    path, changed_at = file or folder or get_default_verify_paths().openssl_cafile, None
    with suppress(OSError):
        changed_at = os.stat(path).st_mtime_ns
    return _tls_context(file, folder, changed_at)


@lru_cache(maxsize=1)
def _tls_context(*_cache_key: object) -> SSLContext:
    from httpx2 import create_ssl_context  # It comes with either SDK.

    return create_ssl_context()


def packages_of(client: Any) -> set[str]:
    """Clients are known by their packages' names, so that none needs to be installed."""
    return {kind.__module__.partition(".")[0] for kind in type(client).__mro__}


def can_copy(client: Any) -> bool:
    """Whether `one_request` takes this client."""
    return not packages_of(client).isdisjoint({"openai", "anthropic", "groq"})


def status_proves(status: int) -> Any:
    """What `http_errors` makes of this status alone."""
    answer = Exception()
    vars(answer)["http_status"] = status
    return http_errors(answer)


def botocore_retries(client: Any) -> bool:
    """Whether this client of botocore's may repeat a request. `BOTOCORE_CONFIG` stops that."""
    return bool(client.meta.config.retries.get("total_max_attempts") != 1)


def could_pay_twice(model: str, fix: str) -> Refused:
    """The error for a model whose retries cannot be turned off from here."""
    return Refused(f"The client of {model} may repeat a request by itself, and pay twice. {fix}")


@contextmanager
def sending_once(client: Any) -> Iterator[list[str]]:
    """Around a request, to stop what repeats it beneath the SDK: a redirect, or a transport.

    It leaves a hook on the client's httpx client, which does nothing outside this block. The
    list that it gives gets the method of each request which that client begins. An error that
    leaves the block no longer quotes the client's API key.
    """
    with _hiding_keys(client), _watching_requests(client) as begun:
        yield begun


@contextmanager
def _watching_requests(client: Any) -> Iterator[list[str]]:
    found = [client]
    for path in _HTTP_CLIENTS:
        with suppress(AttributeError):
            found.append(attrgetter(path)(client))
    for http in found:
        if packages_of(http) & {"httpx", "httpx2"}:
            hook = _awatch if hasattr(http, "aclose") else _watch
            if hook not in http.event_hooks["request"]:
                http.event_hooks["request"].append(hook)
    begun: list[str] = []
    token = _begun.set(begun)
    try:
        yield begun
    finally:
        _begun.reset(token)


class _Trace:
    """httpcore reports here each time that it sends one request, whoever asked it to."""

    def __init__(self) -> None:
        self.is_in_doubt = False

    def note(self, event: str, facts: dict[str, Any]) -> None:
        stage = event.partition(".")[2]
        if self.is_in_doubt and stage in ("connect_tcp.started", "send_request_headers.started"):
            raise RepeatPrevented(
                "The HTTP client tried to repeat a request that may have been paid for, after a "
                "redirect or by its transport's retries. Check the base URL and the provider."
            )
        if stage == "send_request_headers.started":
            self.is_in_doubt = facts["request"].method == b"POST"  # Not a proxy's CONNECT.
        elif stage == "receive_response_headers.complete":
            status = next(one for one in facts["return_value"] if isinstance(one, int))
            self.is_in_doubt &= not status_proves(status)

    async def anote(self, event: str, facts: dict[str, Any]) -> None:
        self.note(event, facts)


def _watch(request: Any) -> None:
    # A redirect's request inherits the extensions, and with them the first one's trace.
    if (begun := _begun.get()) is not None:
        begun.append(request.method)
        request.extensions.setdefault("trace", _Trace().note)


async def _awatch(request: Any) -> None:
    if (begun := _begun.get()) is not None:
        begun.append(request.method)
        request.extensions.setdefault("trace", _Trace().anote)


@contextmanager
def _hiding_keys(client: Any) -> Iterator[None]:
    """Errors are stored with their causes, and any of them may quote the key."""
    held = (getattr(client, name, None) for name in ("api_key", "auth_token"))
    keys = [key for key in held if isinstance(key, str)]
    if not all(key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise Refused("The API key holds a character that no header may. Copy it again.")
    try:
        yield
    except Exception as error:
        for key in keys:
            if len(key) >= 8:  # A shorter one is a placeholder, and may be any word.
                _hide(key, error, set())
        raise


def _hide(key: str, error: BaseException | None, seen: set[int]) -> None:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = _without(key, error.args)
        vars(error).update(_without(key, vars(error)))
        _hide(key, error.__cause__ or error.__context__, seen)


def _without(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without(key, item) for item in value]
    return value.replace(key, "[key]") if isinstance(value, str) else value


def _without_redirects(http: Any) -> Any:
    return view_of(http) if http.follow_redirects else http


def view_of(http: Any, *mixins: type) -> Any:
    """This httpx client, but following no redirect, and with the methods of these mixins.

    A new client would lose the proxy, certificates and hooks that this one was given.
    """
    view = object.__new__(_view_class(http.__class__, *mixins))
    view.__dict__, view.owner = vars(http), http
    return view


@cache
def _view_class(kind: Any, *mixins: Any) -> Any:
    class View(*mixins, kind):  # type: ignore[misc]
        __slots__ = ("owner", "sdk")  # Any other attribute would be set on the owner too.

        @property
        def follow_redirects(self) -> bool:
            return False

        def __del__(self) -> None:
            """The SDKs close the connections here, which are the owner's."""

    return View
