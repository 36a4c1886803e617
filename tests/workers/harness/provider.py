"""The outside world: an HTTP server that counts calls, and can keep a caller waiting."""

import json
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tests.workers.harness.waiting import eventually


@dataclass
class Call:
    value: Any
    worker: str
    pid: int
    key: str | None = None  # A second call with the same key has no effect.
    at: float = field(default_factory=time.monotonic)


class Hold:
    """A call that has had its effect, but gets no reply until it is released."""

    def __init__(self, name):
        self.name, self.call, self.released = name, None, threading.Event()

    def reached(self):
        return eventually(lambda: self.call, f"a call of {self.name}")

    def release(self):
        self.released.set()


class Provider(ThreadingHTTPServer):
    request_queue_size = 128  # Or it would reset some of many callers who come at once.

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self._guard = threading.Lock()
        self._holds = []
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reset(self):
        for hold in self._holds:
            hold.release()
        self.calls, self._holds, self._next_holds = defaultdict(list), [], defaultdict(deque)
        self.repeats = []

    def hold(self, name):
        """Keep back the reply to the next call of this name."""
        self._holds.append(hold := Hold(name))
        self._next_holds[name].append(hold)
        return hold

    def counts(self):
        with self._guard:
            return {name: len(calls) for name, calls in self.calls.items() if calls}

    def values(self, name):
        return [call.value for call in self.calls[name]]

    def apply(self, name, call):
        """Returns how many calls of this name have had an effect."""
        with self._guard:
            keys = [earlier.key for earlier in self.calls[name]]
            if call.key and call.key in keys:
                self.repeats.append(call)
                return keys.index(call.key) + 1
            self.calls[name].append(call)
            count, waiting = len(self.calls[name]), self._next_holds[name]
            hold = waiting.popleft() if waiting else None
        if hold:
            hold.call = call
            hold.released.wait()
        return count


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(self.server.values(self.path.lstrip("/")))

    def do_POST(self):
        call = Call(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self._answer(self.server.apply(self.path.lstrip("/"), call))

    def _answer(self, value):
        with suppress(OSError):  # The caller may have been killed meanwhile.
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass
