"""Passes requests on to a provider, keeps what it answered, and loses an answer when told to."""

import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx

from durable_agent.senders.loopback import is_loopback

# These describe one connection or one encoding of the body, and the relay has others.
_NOT_PASSED_ON = {
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "host",
    "transfer-encoding",
}


@dataclass(repr=False)  # A failed assertion would print the key in the headers.
class Exchange:
    headers: Message
    answer: httpx.Response


class Relay(ThreadingHTTPServer):
    """Its `url` stands for the provider's, and `posts` are those that the provider answered."""

    def __init__(self, provider_url):
        address = urlsplit(provider_url)
        if address.scheme != "https" and not is_loopback(address.hostname or ""):
            raise ValueError(f"The key would travel to {address.hostname} in the clear. Use https.")
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"{address.scheme}://{address.netloc}"
        self.url = f"http://127.0.0.1:{self.server_port}{address.path}"
        self.posts = []
        #: How many of the next POSTs never reach the provider.
        self.requests_to_lose = 0
        #: How many of the next POSTs take effect, and then get no answer.
        self.answers_to_lose = 0
        #: A GET whose path begins with this gets no answer.
        self.unreadable = None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    """A method that returns without writing closes the connection, as a failing network would."""

    def do_GET(self):
        if not (self.server.unreadable and self.path.startswith(self.server.unreadable)):
            self._reply(self._forward(b""))

    def do_POST(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if relay.requests_to_lose:
            relay.requests_to_lose -= 1
            return
        answer = self._forward(body)
        relay.posts.append(Exchange(self.headers, answer))
        if relay.answers_to_lose:
            relay.answers_to_lose -= 1
            return
        self._reply(answer)

    def _forward(self, body):
        url, headers = self.server.origin + self.path, _passed_on(self.headers)
        return httpx.request(self.command, url, headers=headers, content=body, timeout=120)

    def _reply(self, answer):
        self.send_response_only(answer.status_code)
        for name, value in _passed_on(answer.headers):
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(answer.content)))
        self.end_headers()
        self.wfile.write(answer.content)

    def log_message(self, *_):
        pass


def _passed_on(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON]
