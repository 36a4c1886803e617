"""A provider over HTTP, with one path for each kind of call. Its record is the judge."""

import json
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmarks.chaos.processes import HOST

_ERROR = {"error": {"type": "server_error", "message": "Something went wrong."}}
_ANSWER = {
    "id": "chatcmpl-1",
    "model": "gpt-4o",
    "choices": [{"message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 2},
}


class Record:
    def __init__(self) -> None:
        self.is_away = True
        self.failed: Counter[str] = Counter()  # Requests, by their kind.
        self.effects: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.applied_at: defaultdict[str, list[float]] = defaultdict(list)
        self._keys: set[str] = set()
        self._guard = threading.Lock()

    def take(self, kind: str, what: str, key: str | None) -> bool:
        """False in the outage, when it answers 500."""
        with self._guard:
            if self.is_away:
                self.failed[kind] += 1
            elif key not in self._keys:
                self._keys.update(filter(None, [key]))
                self.effects[kind][what] += 1
                self.applied_at[kind].append(time.monotonic())
            return not self.is_away


class Provider(ThreadingHTTPServer):
    """It has its port from the start, and refuses connections until it is told to `listen`."""

    request_queue_size = 128

    def __init__(self, record: Record) -> None:
        super().__init__((HOST, 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.record, self.url = record, f"http://{HOST}:{self.server_port}"

    def listen(self) -> None:
        self.server_activate()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        kind, key = self.path.split("/")[1], self.headers["Idempotency-Key"]
        is_applied = self.server.record.take(kind, body, key)
        content = json.dumps(_ANSWER if is_applied else _ERROR).encode()
        self.send_response(200 if is_applied else 500)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass
