"""A stand-in model that streams Chat Completions. Each piece is the time at which it was sent."""

import json
import time
from http.server import BaseHTTPRequestHandler
from typing import Any

PIECE_SECONDS = 0.03


class Clock(BaseHTTPRequestHandler):
    """The request's one message says how many pieces it wants."""

    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pieces = int(request["messages"][0]["content"])
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for _ in range(pieces):
            time.sleep(PIECE_SECONDS)
            self._send({"role": "assistant", "content": f"{time.time() * 1000:.0f} "})
        usage = {"prompt_tokens": 1, "completion_tokens": pieces, "total_tokens": pieces + 1}
        self._send({}, "stop", usage=usage)
        self.wfile.write(b"data: [DONE]\n\n")

    def _send(self, delta: dict[str, str], finish_reason: str | None = None, **more: Any) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        about = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
        self.wfile.write(f"data: {json.dumps({**about, 'choices': [choice], **more})}\n\n".encode())

    def log_message(self, *_: Any) -> None:
        pass
