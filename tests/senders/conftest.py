import ssl
from contextvars import Context

import django
import pytest
import trustme

import durable_agent
from durable_agent.models import Operation
from durable_agent.senders import send_email
from tests.conftest import POSTGRESQL_IF_ANY
from tests.senders.server import Server
from tests.support.world import advance, approved, drain, started

SMTP = "django.core.mail.backends.smtp.EmailBackend"
EMAIL = {"to": "ada@example.com", "subject": "Your card", "body": "It is on its way."}

_OLD_NAMES = {"username": "EMAIL_HOST_USER", "password": "EMAIL_HOST_PASSWORD"}


def freeze_until_resent(user):
    """In a body: the first worker sleeps, until a person has ordered a resend and that is done."""

    def meanwhile():
        advance(600)
        durable_agent.resolve(Operation.objects.get(), attempt=1, user=user, note="Go", resend=True)
        drain()

    if durable_agent.current().attempt == 1:
        Context().run(meanwhile)


@pytest.fixture(params=POSTGRESQL_IF_ANY)
def database(request, configure):
    """In this folder every test that has runs is `on_postgresql`."""
    configure(DATABASE=request.param)
    return request.param


@pytest.fixture(autouse=True)
def defaults(settings, mail_settings):
    mail_settings("django.core.mail.backends.locmem.EmailBackend")
    settings.DEFAULT_FROM_EMAIL = "Support <help@example.com>"


@pytest.fixture
def mail_settings(settings):
    """Sets the backend and its options in the style of this version of Django."""

    def use(backend=SMTP, **options):
        if django.VERSION >= (6, 1):
            settings.MAILERS = {"default": {"BACKEND": backend, "OPTIONS": options}}
            return
        settings.EMAIL_BACKEND = backend
        for name, value in options.items():
            setattr(settings, _OLD_NAMES.get(name, f"EMAIL_{name.upper()}"), value)

    return use


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """Makes a server's TLS context, from an authority that this process trusts."""
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def context(name="127.0.0.1", authority=trusted):
        made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(name).configure_cert(made)
        return made

    return context


@pytest.fixture
def serve(mail_settings):
    """Starts a server, and points Django's mail settings at it."""
    servers = []

    def start(client, **options):
        servers.append(server := Server(**options))
        server.start()
        mail_settings(host="127.0.0.1", port=server.port, **client)
        return server

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(serve, tls):
    login = {"use_tls": True, "username": "desk", "password": "open sesame"}
    return serve(login, tls_context=tls(), require_starttls=True, auth_required=True)


@pytest.fixture
def send(database, reviewer):
    """Starts a send and approves it. Returns the run, once it has gone as far as it can."""
    return lambda task=send_email, **fields: approved(started(task.s(EMAIL | fields)), reviewer)
