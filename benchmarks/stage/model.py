"""A stand-in model on loopback, which speaks Chat Completions and takes its time."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar

Server = TypeVar("Server", bound=ThreadingHTTPServer)


class Model(ThreadingHTTPServer):
    """It calls the tool `look_up` with the numbers from 0, and then repeats what that said."""

    request_queue_size = 1_024

    def __init__(self, tools: int, seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tools, self.seconds = tools, seconds
        self.requests = self.most_at_once = self._open = 0
        self._guard = threading.Lock()

    def answer(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        with self._guard:
            self.requests, self._open = self.requests + 1, self._open + 1
            self.most_at_once, number = max(self.most_at_once, self._open), self.requests
        time.sleep(self.seconds)
        with self._guard:
            self._open -= 1
        said: dict[str, Any] = {"role": "assistant", "content": None}
        if results := [one["content"] for one in messages if one["role"] == "tool"]:
            said["content"] = " ".join([messages[0]["content"], *results])
        else:
            said["tool_calls"] = [_call(one) for one in range(self.tools)]
        reason = "stop" if results else "tool_calls"
        return {
            "id": f"chatcmpl-{number}",
            "object": "chat.completion",
            "created": 1,
            "model": "gpt-4o",
            "choices": [{"index": 0, "message": said, "finish_reason": reason}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120},
        }

    def last_words(self, question: str) -> str:
        """What a conversation ends with if each tool call got its own result."""
        return " ".join([question, *(f"item-{number}" for number in range(self.tools))])


def _call(number: int) -> dict[str, Any]:
    function = {"name": "look_up", "arguments": json.dumps({"number": number})}
    return {"id": f"call_{number}", "type": "function", "function": function}


class _Handler(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = json.dumps(self.server.answer(request["messages"])).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass


def stand_in(*, tools: int, seconds: float = 0) -> AbstractContextManager[Model]:
    return serving(Model(tools, seconds))


@contextmanager
def serving(model: Server) -> Iterator[Server]:
    """Workers that start in this block find the model in their environment."""
    with model:
        url = f"http://127.0.0.1:{model.server_port}/v1"
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="none", no_proxy="127.0.0.1")
        threading.Thread(target=model.serve_forever, daemon=True).start()
        try:
            yield model
        finally:
            model.shutdown()
