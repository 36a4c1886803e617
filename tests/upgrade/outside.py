"""The outside world. It remembers, across the upgrade, every call that had an effect on it."""

import socket
import ssl
from collections import defaultdict, deque
from contextlib import contextmanager

import trustme
from django.core.mail.backends.base import BaseEmailBackend

from tests.senders.web import Web, answer
from tests.support.model_server import ModelServer, Reply

# An approval covers its URL, so the port of a test's server cannot be part of that.
HOST = "hooks.example.test"


class Provider:
    """Each call names what is done, and a `ref` that begins with the name of its case."""

    def __init__(self):
        self.restore({"effects": [], "answers": {}})

    def restore(self, memory):
        self.effects = list(memory["effects"])  # Each one's action and ref.
        self.answers = dict(memory["answers"])  # By idempotency key.
        self.values = {}  # What came with each effect since then.
        self._before, self._after = defaultdict(deque), defaultdict(deque)

    def memory(self):
        return {"effects": self.effects, "answers": self.answers}

    def before(self, action, ref, *errors):
        """The next calls raise these, one each, and have no effect."""
        self._before[action, ref].extend(errors)

    def after(self, action, ref, *errors):
        """The next calls raise these once they have had their effect."""
        self._after[action, ref].extend(errors)

    def call(self, action, ref, value=None, key=None):
        """Returns the effect's id. A repeat under an idempotency key gets the first one's."""
        if errors := self._before[action, ref]:
            raise errors.popleft()
        effect = f"{action}:{ref}"
        if key not in self.answers:
            self.effects.append([action, ref])
            self.values[action, ref] = value
            if key:
                self.answers[key] = effect
        if errors := self._after[action, ref]:
            raise errors.popleft()
        return effect


provider = Provider()


class MailBackend(BaseEmailBackend):
    """A message's subject is its ref."""

    def send_messages(self, messages):
        for message in messages:
            provider.call("mail", message.subject, message)
        return len(messages)


@contextmanager
def web_server(monkeypatch, folder):
    """Answers at `HOST`. A request's path is its ref."""

    def receive(handler):
        request = handler.server.seen[-1]
        answer(200, {"id": provider.call("http", request.path[1:], request)})(handler)

    def resolve(host, port, *args, **kwargs):
        address = web.server_address if host == HOST else (host, port)
        return getaddrinfo(*address, *args, **kwargs)

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "authority.pem"))
    getaddrinfo = socket.getaddrinfo
    with Web(tls, receive) as web:
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        yield


@contextmanager
def model_server(monkeypatch):
    """A model that calls every tool but `refund`, then `refund`, and then says what they answered.

    The user's first message is the ref.
    """

    def reply(request):
        messages = request.body.get("messages") or request.body["input"]
        ref = next(one["content"] for one in messages if one.get("role") == "user")
        first = [(name, {"ref": ref}) for name in request.tools or ["look_up"] if name != "refund"]
        turns = [first, [("refund", {"ref": ref, "change": {"city": "Ghent"}})]]
        turn = [0, len(first), len(first) + 1].index(len(request.results))
        provider.call(f"model {turn + 1}", ref)
        return Reply(calls=turns[turn]) if turn < len(turns) else " | ".join(request.results)

    with ModelServer(reply) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield
