"""A side effect in a workflow's own function fails the test, where a worker would hold the run.

The kit also watches sockets, so it catches reads, and clients that a worker does not know.
"""

import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

from durable_agent import hooks
from durable_agent.runs import side_effects


@contextmanager
def failing_the_test() -> Iterator[None]:
    side_effects.install()  # Before the test can put mocks in place of what it wraps.
    with ExitStack() as stack:
        for owner, method, describe in [
            (socket.socket, "connect", _connection),
            (socket.socket, "connect_ex", _connection),
            (socket.socket, "send", _use),
            (socket.socket, "sendall", _use),
            (ssl.SSLSocket, "send", _use),
            (ssl.SSLSocket, "write", _use),
        ]:
            guarded = side_effects.guarded(getattr(owner, method), partial(_in_the_kit, describe))
            stack.enter_context(patch.object(owner, method, guarded))
        yield


def _in_the_kit(describe: side_effects.Describe, *args: Any, **kwargs: Any) -> str | None:
    """Describe the side effect, but only while the fixture is active.

    A guard can outlive its test, if `monkeypatch` replaces it and later puts it back.
    """
    return describe(*args, **kwargs) if hooks.active.is_test else None


def _connection(sock: socket.socket, address: Any) -> str | None:
    """Describe a new connection. Datagrams are allowed, since statsd and syslog report by them."""
    if sock.type != socket.SOCK_STREAM:
        return None
    return f"connect to {_named(address)}"


def _use(sock: socket.socket, *_: Any, **__: Any) -> str | None:
    """Describe a write to an open connection, such as one that was kept alive.

    The pair of sockets that wakes asyncio has no address, and so is allowed.
    """
    with suppress(OSError):
        if sock.type == socket.SOCK_STREAM and (peer := sock.getpeername()):
            return f"use a connection to {_named(peer)}"
    return None


def _named(address: Any) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else str(address)
