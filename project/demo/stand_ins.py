"""What the chat talks to when no model or no Stripe key is configured: two servers on loopback.

Each speaks just enough of the real protocol for the real SDK, so the site's code is the same.
"""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

from project.agent.stand_in import ASKS_FOR_REFUND, CHARGE_ID
from project.demo.mailserver import HOST

Json = dict[str, Any]

CUSTOMER = "ada@example.org"
INTRODUCTION = (
    "I am a stand-in for a model, and follow a few fixed rules. Write “refund 12.50”, or any other "
    "amount, and I will ask you to confirm a refund from your latest order."
)


class _Server(ThreadingHTTPServer):
    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def handle(self) -> None:
        with suppress(ConnectionError):  # A worker may be killed in mid-request.
            super().handle()

    def body(self) -> str:
        return self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()

    def begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


# The model


class Model(_Server):
    """It streams Chat Completions, a word at a time."""

    def __init__(self) -> None:
        super().__init__((HOST, 0), _ModelHandler)

    @property
    def environment(self) -> dict[str, str]:
        return {"OPENAI_BASE_URL": self.url, "OPENAI_MODEL": "stand-in", "OPENAI_API_KEY": "none"}

    def words(self, text: str) -> Iterator[str]:
        for word in re.findall(r"\S+\s*", text):
            time.sleep(0.08)
            yield word


def _next_move(messages: list[Json]) -> tuple[str, Json | None]:
    """What to say, and which tool to call. It refunds from the newest charge."""
    start = max(number for number, one in enumerate(messages) if one["role"] == "user")
    asked = ASKS_FOR_REFUND.search(messages[start]["content"])
    results = [one["content"] for one in messages[start:] if one["role"] == "tool"]
    if not asked:
        return INTRODUCTION, None
    if not results:
        return "Let me look up your orders.", {"name": "look_up_charges", "arguments": "{}"}
    if newest := CHARGE_ID.match(results[-1]):
        arguments = json.dumps({"charge": newest[0], "amount": asked[1]})
        return "", {"name": "refund", "arguments": arguments}
    if results[-1].startswith("Refunded"):
        return "Your refund is on its way. Is there anything else that I can do for you?", None
    return f"I am sorry. {results[-1].removeprefix('Refused: ')}", None


class _ModelHandler(_Handler):
    server: Model

    def do_POST(self) -> None:
        text, tool = _next_move(json.loads(self.body())["messages"])
        self.begin(200, "text/event-stream")
        self._id = f"chatcmpl-{uuid4().hex}"
        self._send({"role": "assistant"})
        for word in self.server.words(text):
            self._send({"content": word})
        if tool:
            call = {"index": 0, "id": f"call_{uuid4().hex}", "type": "function", "function": tool}
            self._send({"tool_calls": [call]})
        self._send({}, "tool_calls" if tool else "stop")
        self.wfile.write(b"data: [DONE]\n\n")

    def _send(self, delta: Json, finish_reason: str | None = None) -> None:
        chunk = {
            "id": self._id,
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": "stand-in",
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        }
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


# The payment provider


class Payments(_Server):
    """It has one customer with one charge. It ignores idempotency keys, so any repeat shows."""

    def __init__(self) -> None:
        super().__init__((HOST, 0), _PaymentsHandler)
        self.refunds: list[Json] = []

    @property
    def environment(self) -> dict[str, str]:
        return {"STRIPE_API_BASE": self.url, "STRIPE_API_KEY": "sk_test_stand_in"}

    @property
    def charge(self) -> Json:
        return {
            "id": "ch_teapot",
            "description": "A teapot and two mugs",
            "amount": 6_000,
            "amount_refunded": sum(one["amount"] for one in self.refunds),
            "currency": "eur",
            "captured": True,
            "livemode": False,
        }

    def answer(self, method: str, path: str, fields: dict[str, str]) -> Json | None:
        match method, path.removeprefix("/v1/").split("/"):
            case "GET", ["customers"]:
                return _list([{"id": "cus_ada"}] if fields.get("email") == CUSTOMER else [])
            case "GET", ["charges"]:
                return _list([self.charge])
            case "GET", ["charges", "ch_teapot"]:
                return self.charge
            case "GET", ["refunds"]:
                return _list(self.refunds)
            case "POST", ["refunds"]:
                refund = {
                    "id": f"re_{uuid4().hex}",
                    "amount": int(fields["amount"]),
                    "status": "succeeded",
                    "metadata": {"operation": fields["metadata[operation]"]},
                }
                self.refunds.append(refund)
                return refund
        return None


def _list(items: list[Json]) -> Json:
    return {"object": "list", "data": items, "has_more": False}


class _PaymentsHandler(_Handler):
    server: Payments

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        fields = dict(parse_qsl(address.query or self.body()))
        answer = self.server.answer(self.command, address.path, fields)
        self.begin(200 if answer else 404, "application/json")
        unknown = {"error": {"message": "The stand-in for Stripe has no such thing."}}
        self.wfile.write(json.dumps(answer or unknown).encode())

    do_POST = do_GET
