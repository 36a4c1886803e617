"""One request on one connection, within a deadline.

It goes straight to httpx's transport, below the client that follows redirects, reads proxies and
`.netrc` from the environment, and logs each URL. The transport's timeouts start anew with every
byte and do not cover DNS, so it works in a thread, which the caller cuts off at the deadline.
"""

import logging
import socket
import threading
import zlib
from contextlib import closing, suppress
from typing import Any

import httpx

MAX_BODY = 1_000_000

_THREAD = "durable_agent.http"


class Exchange:
    """After `run`, there is a `response` or an `error`, or both if the body broke off."""

    def __init__(self, request: httpx.Request) -> None:
        self.request = request
        self.response: httpx.Response | None = None
        self.error: Exception | None = None
        self.may_have_left = False
        self._raw = bytearray()
        self._is_whole = False
        self._is_over = False
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()

    def run(self, seconds: float) -> None:
        self.request.extensions = {
            "timeout": httpx.Timeout(seconds).as_dict(),
            "trace": self._on_trace_event,
        }
        thread = threading.Thread(target=self._send_and_read, name=_THREAD, daemon=True)
        try:
            thread.start()
            thread.join(seconds)
        finally:
            self._cut_off()

    def body(self) -> tuple[bytes, bool]:
        """At most `MAX_BODY` bytes, decompressed, and whether they are all that there is."""
        assert self.response is not None
        body, is_whole = bytes(self._raw), self._is_whole
        encoding = self.response.headers.get("Content-Encoding", "").lower()
        if body and encoding not in ("", "identity"):
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either gzip or deflate.
            try:
                body = inflater.decompress(body, MAX_BODY + 1)
            except zlib.error:
                return b"", False
            is_whole = is_whole and inflater.eof and not inflater.unused_data
        return body[:MAX_BODY], is_whole and len(body) <= MAX_BODY

    def _send_and_read(self) -> None:
        try:
            with (
                httpx.HTTPTransport(verify=True, retries=0) as transport,
                closing(transport.handle_request(self.request)) as response,
            ):
                self._record(response=response)
                for chunk in response.iter_raw():
                    self._raw += chunk
                    if len(self._raw) > MAX_BODY:
                        return
                self._record(_is_whole=True)
        except Exception as error:
            self._record(error=error)

    def _record(self, **findings: Any) -> None:
        """Set these attributes, unless the exchange was cut off, which may have caused them."""
        with self._lock:
            if not self._is_over:
                vars(self).update(findings)

    def _on_trace_event(self, event: str, details: dict[str, Any]) -> None:
        """Keep the socket for `_cut_off`, and note when the request starts to leave.

        The transport calls this at each stage. After the cut it raises, so that nothing is sent
        late.
        """
        with self._lock:
            if event == "connection.connect_tcp.complete" and not self._is_over:
                # A copy, since the TLS handshake takes the original over.
                self._socket = details["return_value"].get_extra_info("socket").dup()
            elif event.endswith("send_request_headers.started"):
                if self._is_over:
                    raise TimeoutError
                self.may_have_left = True

    def _cut_off(self) -> None:
        with self._lock:
            self._is_over = True
            if not (self._is_whole or self.error):
                self.error = TimeoutError()
            if self._socket:
                with self._socket, suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return threading.current_thread().name != _THREAD


# At DEBUG, these quote the response's headers and whatever a server sent that was not HTTP.
logging.getLogger("httpcore.connection").addFilter(_is_not_ours)
logging.getLogger("httpcore.http11").addFilter(_is_not_ours)
