from contextlib import ExitStack

import pytest

from durable_agent import ProviderKey
from durable_agent.senders import send_http, send_webhook
from tests.senders.web import Web
from tests.support.world import approved, started

TOKEN = "tok/en+0123456789abcdef"
WHSEC = "whsec_c2lnbmluZyBrZXkgZm9yIHRlc3RzIG9ubHk="
KEY = ProviderKey("account-1", retention=3600)
KEYED = {"provider_keys": {"POST /orders": KEY}}


def outcomes(run):
    return [attempt.result for attempt in run.operations.get().attempts.all()]


@pytest.fixture
def allow(configure):
    """Allows one host, with a secret of each kind."""

    def allow(host, signing=WHSEC, **options):
        api = {"value": TOKEN, "hosts": [host], "header": "Authorization", "prefix": "Bearer "}
        secrets = {"api": api, "hooks": {"value": signing, "hosts": [host]}}
        configure(HTTP_HOSTS={host: options}, HTTP_SECRETS=secrets)

    return allow


@pytest.fixture
def listen():
    with ExitStack() as servers:
        yield lambda context=None: servers.enter_context(Web(context))


@pytest.fixture
def web(listen, tls, allow):
    server = listen(tls())
    allow(server.host)
    return server


@pytest.fixture
def call(database, reviewer, web):
    """Starts a request and approves it. Returns the run, once it has gone as far as it can."""
    usual = {"url": f"{web.url}/orders", "auth": "api"}
    return lambda task=send_http, **fields: approved(started(task.s(usual | fields)), reviewer)


@pytest.fixture
def post(database, reviewer, web):
    """The same for a webhook."""
    usual = {"url": f"{web.url}/events", "secret": "hooks", "payload": {"type": "paid"}}
    return lambda **fields: approved(started(send_webhook.s(usual | fields)), reviewer)
