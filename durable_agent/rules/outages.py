"""Which errors say that a service is away, as opposed to a mistake in what was asked of it.

Waiting mends these, so they do not use up a task's tries. This says nothing on whether a call took
effect: `failures.outcome_of` does. Classes are matched by name, so no client needs to be installed.
"""

import errno
import smtplib
import socket
import ssl
from typing import Any

from durable_agent.errors import NotSent, ProviderFailed
from durable_agent.rules import smtp
from durable_agent.rules.failures import leaves
from durable_agent.rules.http import http_errors, status_of
from durable_agent.rules.inspection import causes, is_a

_AWAY = (NotSent, ProviderFailed, ConnectionError, TimeoutError, socket.gaierror, ssl.SSLEOFError)
_NO_ROUTE = (errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH)
# Clients' errors for a connection that failed or timed out, which derive from none of the above.
_AWAY_BY_NAME = (
    *(
        f"{client}.{name}"
        for client in ("httpx", "httpx2")
        for name in ("NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException")
    ),
    *("aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError"),
    *("anthropic.APIConnectionError", "openai.APIConnectionError", "stripe.APIConnectionError"),
    *("botocore.ConnectionError", "botocore.HTTPClientError"),
    *("django.InterfaceError", "kombu.OperationalError"),
    *("google.ServerError", "google.TooManyRequests"),
    "http.IncompleteRead",
    *("redis.ConnectionError", "redis.ReadOnlyError", "redis.TimeoutError"),
    *("requests.ChunkedEncodingError", "requests.ConnectionError", "requests.Timeout"),
    "requests.RetryError",
    *("urllib3.MaxRetryError", "urllib3.ProtocolError", "urllib3.TimeoutError"),
)
_GRPC_CODES = ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAVAILABLE")
# A failed connection, no room for another, a shutdown, and a node that is read-only.
_POSTGRESQL_STATES = ("08", "53300", "57P", "25006")
_MYSQL_CODES = (1040, 1053, 1290, 1836, 1927, 2002, 2003, 2006, 2013)


def says_away(error: BaseException) -> bool:
    """Whether the error says that a service is away. In a group, every member must say so."""
    return all(map(_says_away, leaves(error)))


def _says_away(error: BaseException) -> bool:
    if (finding := http_errors(error)) and issubclass(finding, NotSent):
        return True  # It knows the clients that throttle with a 200 or a 400.
    for cause in causes(error):
        if isinstance(cause, _AWAY) or is_a(cause, *_AWAY_BY_NAME) or _is_database_away(cause):
            return True
        if isinstance(status := status_of(cause) or getattr(cause, "status_code", None), int):
            return status in (408, 429) or status >= 500
        if isinstance(cause, smtplib.SMTPException):
            return smtp.may_pass(cause)
        if _has_no_route(cause) or _is_grpc_away(cause):
            return True
    return False


def _has_no_route(error: Any) -> bool:
    if is_a(error, "urllib.URLError"):
        return isinstance(error.reason, OSError) and _says_away(error.reason)
    return isinstance(error, OSError) and error.errno in _NO_ROUTE


def _is_grpc_away(error: Any) -> bool:
    return (
        is_a(error, "grpc.RpcError") and hasattr(error, "code") and error.code().name in _GRPC_CODES
    )


def _is_database_away(error: Any) -> bool:
    """The drivers raise the same classes for a wrong query, so their codes decide."""
    if is_a(error, "psycopg.Error", "psycopg2.Error"):
        if state := error.diag.sqlstate:
            return bool(state.startswith(_POSTGRESQL_STATES))
        return is_a(error, "psycopg.OperationalError", "psycopg2.OperationalError")
    if is_a(error, "pymysql.OperationalError", "MySQLdb.OperationalError"):
        return bool(error.args) and error.args[0] in _MYSQL_CODES
    return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")
