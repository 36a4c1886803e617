"""A model on loopback, for the real SDKs: Chat Completions, Responses and Anthropic's Messages.

    with ModelServer(lambda request: "Done." if request.results else Reply(calls=[...])) as server:
        OpenAI(base_url=server.openai_url, api_key="k")

The script sees only the request, so a repeated request gets the same answer under new ids.
"""

import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tests.support.model_server_formats import FORMATS


@dataclass
class Reply:
    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)  # Each tool's name and arguments.
    input_tokens: int | None = 100  # The cached ones included. None leaves usage out.
    output_tokens: int = 20
    cached_tokens: int = 0
    thinking: str = ""
    fields: dict[str, Any] = field(default_factory=dict)  # Replace the reply's, such as `usage`.
    status: int = 200  # A 307 leads back to this server.
    headers: dict[str, str | None] = field(default_factory=dict)
    # "hang": no answer until `release`. "drop": the connection closes with no answer. "cut": it
    # closes half way. "short": a stream ends half way, in good order. "error": with an error event.
    # "page": the status comes with a proxy's page. "early error": a stream has only the error.
    # "pause": a stream stops half way, until `release`.
    fault: str | None = None


@dataclass
class Request:
    number: int  # From 1. Its ids are req_N, and msg_N, resp_N or chatcmpl-N.
    path: str
    headers: Any
    body: dict[str, Any]

    @property
    def format(self):
        """Any other API gets Chat Completions' replies, which will do for a fault."""
        return FORMATS.get(self.path.partition("?")[0].rpartition("/")[2], FORMATS["completions"])

    @property
    def results(self):
        """What the tools have answered so far, as text, oldest first."""
        return self.format.results(self.body)

    @property
    def tools(self):
        return [tool.get("function", tool).get("name") for tool in self.body.get("tools") or []]


class ModelServer(ThreadingHTTPServer):
    def __init__(self, script=lambda request: "Hello there."):
        """`script` gives a `Reply`, or its text. It may be replaced at any time."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.requests = []
        self.faults = deque()
        self.hanging = threading.Event()
        self._released = threading.Event()
        self._guard = threading.Lock()
        self.anthropic_url = f"http://127.0.0.1:{self.server_port}"
        self.openai_url = f"{self.anthropic_url}/v1"
        self.environment = {
            "OPENAI_BASE_URL": self.openai_url,
            "OPENAI_API_KEY": "key-for-tests",
            "ANTHROPIC_BASE_URL": self.anthropic_url,
            "ANTHROPIC_API_KEY": "key-for-tests",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.release()
        self.shutdown()
        self.server_close()

    def fail_next(self, **changes):
        """Change the next reply, such as with `status=429` or `fault="cut"`. Calls queue up."""
        self.faults.append(changes)

    def release(self):
        """Answer the requests that hang."""
        released, self._released = self._released, threading.Event()
        self.hanging.clear()
        released.set()

    def answer(self, path, headers, body):
        with self._guard:
            self.requests.append(request := Request(len(self.requests) + 1, path, headers, body))
            changes = self.faults.popleft() if self.faults else {}
        reply = self.script(request)
        reply = replace(Reply(reply) if isinstance(reply, str) else reply, **changes)
        if reply.fault == "hang":
            self.hang()
        return request, reply

    def hang(self):
        released = self._released
        self.hanging.set()
        released.wait()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request, reply = self.server.answer(self.path, self.headers, body)
        self.close_connection = True
        if reply.fault != "drop":
            with suppress(OSError):  # The caller may have been killed meanwhile.
                self._send(request, reply, *_content(request, reply))

    def _send(self, request, reply, kind, content):
        self.send_response(reply.status)
        headers = {
            "Content-Type": kind,
            "Content-Length": str(len(content)),
            "Connection": "close",
            "Location": self.path if reply.status == 307 else None,
            request.format.id_header: f"req_{request.number}",
        }
        for name, value in (headers | reply.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        half = len(content) // 2
        if reply.fault == "pause":
            self.wfile.write(content[:half])
            self.server.hang()
            content = content[half:]
        self.wfile.write(content[:half] if reply.fault == "cut" else content)

    def log_message(self, *_):
        pass


def _content(request, reply):
    error = {"type": "error", "error": {"type": "api_error", "message": reply.text or "Failed."}}
    if reply.fault == "page":
        return "text/html", b"<h1>Gateway time-out</h1>"
    if reply.status != 200:
        return "application/json", json.dumps(error).encode()
    whole = request.format.whole(request, reply) | reply.fields
    if not request.body.get("stream"):
        return "application/json", json.dumps(whole).encode()
    events = list(request.format.events(request, whole))
    if reply.fault in ("short", "error"):
        events = events[: len(events) // 2] + [error] * (reply.fault == "error")
    if reply.fault == "early error":
        events = [error]
    return "text/event-stream", "".join(map(_frame, events)).encode()


def _frame(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
