"""`smtp_errors` and `http_errors` on users' own tasks, with effects counted at the server."""

import smtplib

import pytest
import requests
from django.core import mail

from durable_agent import NotSent, PaidTask, Refused, SendTask, http_errors, smtp_errors
from tests.senders.server import DROP
from tests.senders.web import Web, answer
from tests.support.world import advance, fresh, started

MESSAGE = ("Hi", "Hello.", "help@example.com", ["ada@example.com"])


def meaning_of(function, *args):
    with pytest.raises((OSError, ValueError)) as raised:
        function(*args)
    return smtp_errors(raised.value)


@pytest.mark.parametrize("stage", ["greeting", "STARTTLS", "MAIL", "RCPT", "DATA", "message"])
@pytest.mark.parametrize(("reply", "meaning"), [("451 Later", NotSent), ("550 No", Refused)])
def test_a_refusal_at_any_stage_is_proof(server, stage, reply, meaning):
    server.fail(stage, reply)

    assert (meaning_of(mail.send_mail, *MESSAGE), server.stored) == (meaning, [])


@pytest.mark.parametrize("stage", ["greeting", "STARTTLS", "AUTH", "MAIL", "RCPT"])
def test_a_drop_before_the_message_is_proof(server, stage):
    server.fail(stage, DROP)

    assert (meaning_of(mail.send_mail, *MESSAGE), server.stored) == (NotSent, [])


@pytest.mark.parametrize("fault", [DROP, "Pardon?", "550 " + "x" * 9000], ids=lambda one: one[:7])
def test_a_drop_or_an_unclear_reply_after_the_message_is_unknown(server, fault):
    server.fail("verdict", fault)

    assert (meaning_of(mail.send_mail, *MESSAGE), len(server.stored)) == (None, 1)


def test_a_refusal_of_quit_is_unknown(serve):
    server = serve({})
    server.fail("QUIT", "550 No")

    def send():
        with smtplib.SMTP("127.0.0.1", server.port, "client.test") as connection:
            connection.sendmail("help@example.com", "ada@example.com", "Hello.")

    assert (meaning_of(send), len(server.stored)) == (None, 1)


def test_a_refusal_of_a_later_message_in_a_batch_is_unknown(server):
    server.refusals["bob@example.com"] = "550 No"
    batch = [MESSAGE, (*MESSAGE[:3], ["bob@example.com"])]

    assert (meaning_of(mail.send_mass_mail, batch), len(server.stored)) == (None, 1)


def test_a_wrong_password_and_a_malformed_address_need_a_fix(server, mail_settings):
    assert meaning_of(mail.send_mail, *MESSAGE[:3], ["ada@"]) is Refused

    login = {"use_tls": True, "username": "desk", "password": "guess"}
    mail_settings(host="127.0.0.1", port=server.port, **login)
    assert meaning_of(mail.send_mail, *MESSAGE) is Refused


def test_a_failure_to_connect_to_something_else_is_unknown():
    assert smtp_errors(ConnectionRefusedError()) is None


def test_a_mail_task_is_tried_again_and_sends_once(database, task, server):
    def notify() -> int:
        return mail.send_mail(*MESSAGE)

    server.fail("RCPT", "450 Greylisted")
    run = started(task(SendTask, notify, review=None, errors=smtp_errors).s())
    advance(60)

    assert (fresh(run).state, len(server.stored)) == ("completed", 1)


@pytest.mark.parametrize(
    ("base", "options", "state", "count"),
    [(PaidTask, {}, "completed", 2), (SendTask, {"review": None}, "blocked", 1)],
)
def test_after_a_bare_503_only_a_paid_call_is_tried_again(
    database, task, base, options, state, count
):
    def post(url: str) -> None:
        requests.post(url).raise_for_status()

    with Web() as web:
        web.will(answer(503))
        run = started(task(base, post, errors=http_errors, **options).s(web.url))
        advance(3600)

    assert (fresh(run).state, len(web.seen)) == (state, count)
