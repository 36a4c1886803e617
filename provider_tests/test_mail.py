"""`send_email` through a real SMTP server, and through a provider's API with Anymail."""

import json
import smtplib
import warnings
from uuid import uuid4

import django
import pytest

from durable_agent import mail_backends, resolve, start
from durable_agent.senders import Attachment, Email, send_email
from provider_tests import mailbox
from provider_tests.variables import PREFIX, optional, required

BODY = "Grüße from the provider tests of durable_agent. Nothing needs doing."
FILE = Attachment("lines.csv", b"sku,count\r\nA-1,2\r\n", "text/csv")
START_MESSAGE, ACCEPTED = 354, 250


def use_backend(settings, backend, **options):
    if django.VERSION >= (6, 1):
        settings.MAILERS = {"default": {"BACKEND": backend, "OPTIONS": options}}
        return
    settings.EMAIL_BACKEND = backend
    for name, value in options.items():
        older = {"username": "HOST_USER", "password": "HOST_PASSWORD"}.get(name, name.upper())
        setattr(settings, f"EMAIL_{older}", value)


class Smtp:
    """Listens inside smtplib, since TLS hides the conversation from a relay."""

    def __init__(self, settings, monkeypatch):
        names = ("SMTP_HOST", "SMTP_USER", "SMTP_PASSWORD", "MAIL_FROM", "MAIL_TO")
        self.host, self.user, password, settings.DEFAULT_FROM_EMAIL, self.to = required(*names)
        self.settings, self.verdicts, self.loses_answers = settings, [], False
        self.log_in_with(password)
        read, codes = smtplib.SMTP.getreply, [None]

        def getreply(connection):
            code, text = read(connection)
            codes.append(code)
            if codes[-2] == START_MESSAGE:
                self.verdicts.append(code)
                if self.loses_answers:
                    connection.close()
                    raise smtplib.SMTPServerDisconnected("Connection unexpectedly closed")
            return code, text

        monkeypatch.setattr(smtplib.SMTP, "getreply", getreply)

    def log_in_with(self, password):
        port = int(optional("SMTP_PORT", "587"))
        login = {"host": self.host, "port": port, "username": self.user, "password": password}
        tls = {"use_ssl" if port == 465 else "use_tls": True}
        use_backend(self.settings, "django.core.mail.backends.smtp.EmailBackend", **login, **tls)

    def lose_the_next_answer(self):
        self.loses_answers = True

    def accepted(self):
        return [code == ACCEPTED for code in self.verdicts]


class Anymail:
    def __init__(self, settings, relay_to):
        names = ("ANYMAIL_BACKEND", "ANYMAIL_SETTINGS", "MAIL_FROM", "MAIL_TO")
        name, options, settings.DEFAULT_FROM_EMAIL, self.to = required(*names)
        self.settings, self.relay_to = settings, relay_to
        settings.ANYMAIL = json.loads(options)
        use_backend(settings, f"anymail.backends.{name}.EmailBackend")

    def lose_the_next_answer(self):
        backend = mail_backends.default()
        if not hasattr(backend, "api_url"):
            pytest.skip(f"Set {PREFIX}ANYMAIL_BACKEND to one that has an API_URL setting.")
        self.relay = self.relay_to(backend.api_url)
        self.relay.answers_to_lose = 1
        name = f"{backend.esp_name.upper().replace(' ', '_')}_API_URL"
        self.settings.ANYMAIL = {**self.settings.ANYMAIL, name: self.relay.url}

    def accepted(self):
        return [post.answer.is_success for post in self.relay.posts]


@pytest.fixture
def smtp(settings, monkeypatch):
    return Smtp(settings, monkeypatch)


@pytest.fixture
def anymail(settings, relay_to):
    return Anymail(settings, relay_to)


@pytest.fixture(params=["smtp", "anymail"])
def provider(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def word():
    """It is in the subject, since a provider may replace the Message-ID."""
    return uuid4().hex


@pytest.fixture
def send(durable, admin_user, word):
    def approved(provider):
        subject = f"Provider test {word}"
        email = Email(to=provider.to, subject=subject, body=BODY, attachments=[FILE])
        return durable.approve(start(send_email.s(email)), admin_user)

    return approved


def assert_one_copy_arrived(word):
    if not optional("IMAP_HOST"):
        warnings.warn(f"Set {PREFIX}IMAP_HOST to count the copies that arrive.", stacklevel=1)
        return
    [copy] = mailbox.copies(word)
    assert BODY in copy.get_body(["plain"]).get_content()
    files = [(one.get_filename(), one.get_payload(decode=True)) for one in copy.iter_attachments()]
    assert files == [(FILE.filename, FILE.content)]


def test_an_approved_mail_arrives_once(provider, send, word):
    run = send(provider)

    assert run.state == "completed", run.detail
    assert run.result.refused == {}
    assert run.result.tls == ("verified" if isinstance(provider, Smtp) else "not checked")
    assert_one_copy_arrived(word)


def test_a_mail_whose_answer_is_lost_is_not_sent_again(provider, send, word, durable, admin_user):
    provider.lose_the_next_answer()

    run = send(provider)
    durable.advance(24 * 3600)
    run.refresh_from_db()
    assert run.reason == "unknown_outcome", run.detail

    resolve(run.operations.get(), attempt=1, user=admin_user, note="It arrived.", happened=word)
    durable.drain()
    run.refresh_from_db()
    assert run.state == "completed", run.detail
    assert provider.accepted() == [True]
    assert_one_copy_arrived(word)


def test_a_wrong_password_is_a_refusal(smtp, send):
    smtp.log_in_with("not the password")

    run = send(smtp)

    assert (run.state, run.operations.get().state) == ("failed", "refused"), run.detail
    assert smtp.accepted() == []
