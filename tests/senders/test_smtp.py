"""What each way for an SMTP conversation to end means, judged by what the server stored."""

import socket

import pytest
import trustme
from django.core.mail.backends.smtp import EmailBackend

import durable_agent
from durable_agent.reports import verification
from durable_agent.senders import Email, EmailTask, Sent, deliver_email
from tests.senders.server import DROP, HANG
from tests.support.world import advance, drain, fresh

pytestmark = pytest.mark.filterwarnings("error::Warning:durable_agent")


def outcomes(run):
    return [attempt.result for attempt in run.operations.get().attempts.all()]


def hasty(task):
    def body(email: Email) -> Sent:
        return deliver_email(email)

    return task(EmailTask, body, timeout=3)


def test_an_approved_message_arrives_once_with_every_field(server, send):
    run = send(
        to=["Zoë Müller <zoe@bücher.example>", "ada@example.com"],
        cc="cc@example.com",
        bcc="bcc@example.com",
        reply_to="desk@example.com",
        subject="Grüße",
        html="<p>It is on its way.</p>",
    )

    [envelope], [message] = server.stored, server.messages
    assert envelope.was_encrypted
    assert envelope.mail_from == "help@example.com"
    assert envelope.rcpt_tos == [
        "zoe@xn--bcher-kva.example",
        "ada@example.com",
        "cc@example.com",
        "bcc@example.com",
    ]
    assert (message["Subject"], message["From"]) == ("Grüße", "Support <help@example.com>")
    assert (message["Reply-To"], message["Bcc"]) == ("desk@example.com", None)
    assert message.get_body(["plain"]).get_content().strip() == "It is on its way."
    assert message.get_body(["html"]).get_content().strip() == "<p>It is on its way.</p>"
    operation = run.operations.get()
    message_id = f"<{operation.id}@example.com>"
    assert message["Message-ID"].strip() == message_id
    assert (operation.effects, operation.channel) == ([message_id], "email")
    assert run.result == Sent(message_id=message_id, tls="verified")
    assert verification.problems(run) == []


@pytest.mark.parametrize("end", ["\r\n.\r\n", "\n.\n", "\r.\r"])
def test_a_body_cannot_end_the_message_early(server, send, end):
    send(body=f"Before{end}QUIT\r\nAfter")

    [message] = server.messages
    assert message.get_content().split() == ["Before", ".", "QUIT", "After"]


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        *[(stage, DROP) for stage in ("greeting", "STARTTLS", "AUTH", "MAIL", "RCPT", "DATA")],
        ("greeting", "421 Busy"),
        ("STARTTLS", "454 Not now"),
        ("MAIL", "451 Later"),
        ("RCPT", "450 Greylisted"),
        ("RCPT", "421 Closing"),
        ("DATA", "451 Later"),
        ("message", "451 Later"),
        ("message", "421 Closing"),
    ],
)
def test_a_passing_failure_is_retried_and_arrives_once(server, send, stage, fault):
    server.fail(stage, fault)

    run = send()
    assert (run.state, run.reason, server.stored) == ("waiting", "retry", [])

    advance(60)
    assert (fresh(run).state, outcomes(run)) == ("completed", ["not_sent", "success"])
    assert len(server.stored) == 1


@pytest.mark.slow
def test_a_drop_before_the_end_of_the_message_is_not_sent(server, send, configure):
    configure(MAX_VALUE_BYTES=30_000_000)
    server.fail("content", DROP)

    run = send(body=("x" * 70 + "\n") * 200_000)  # More than the sockets' buffers take.

    assert (outcomes(run), server.stored) == (["not_sent"], [])


def test_a_port_that_nothing_listens_on_is_not_sent(mail_settings, send):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        mail_settings(host="127.0.0.1", port=ours.getsockname()[1])

        assert outcomes(send()) == ["not_sent"]


@pytest.mark.parametrize("stage", ["greeting", "STARTTLS", "MAIL", "RCPT", "DATA", "message"])
def test_a_permanent_reply_fails_the_run_and_is_quoted(server, send, stage):
    server.fail(stage, "554 Not from you")

    run = send()

    assert (run.state, outcomes(run), server.stored) == ("failed", ["refused"], [])
    assert "554 Not from you" in run.detail


def test_a_refusal_stands_when_the_server_then_hangs_up(server, send):
    server.fail("message", "550 Spam")
    server.fail("RSET", DROP)

    assert outcomes(send()) == ["refused"]


def test_a_wrong_password_is_refused_and_not_repeated_in_the_error(serve, tls, send):
    server = serve({"use_tls": True, "username": "desk", "password": "hunter2"}, tls_context=tls())

    run = send()

    assert (outcomes(run), server.stored) == (["refused"], [])
    assert "Check the username and password" in run.detail
    assert "hunter2" not in run.error_json


@pytest.mark.parametrize("flaw", ["authority", "name", "no STARTTLS"])
def test_nothing_goes_to_a_server_that_cannot_prove_itself(serve, tls, send, flaw):
    contexts = {"authority": tls(authority=trustme.CA()), "name": tls("other.test")}
    server = serve({"use_tls": True}, tls_context=contexts.get(flaw))

    assert (outcomes(send()), server.stored) == (["refused"], [])


def test_implicit_tls_is_verified_too(serve, tls, send):
    server = serve({"use_ssl": True}, ssl_context=tls())

    assert (send().result.tls, len(server.stored)) == ("verified", 1)


def test_loopback_may_go_without_tls_and_the_result_says_so(serve, send):
    server = serve({})

    assert (send().result.tls, len(server.stored)) == ("none", 1)


@pytest.mark.parametrize("fault", [DROP, "nonsense", "252 Perhaps", "250 " + "x" * 9000])
def test_no_clear_reply_to_the_end_of_the_message_is_unknown(server, send, fault):
    server.fail("verdict", fault)

    run = send()
    advance(86_400)

    assert (fresh(run).state, fresh(run).reason) == ("blocked", "unknown_outcome")
    assert (outcomes(run), len(server.stored)) == (["unknown"], 1)


@pytest.mark.parametrize(
    ("stage", "outcome", "count"),
    [("greeting", "not_sent", 0), ("RCPT", "not_sent", 0), ("verdict", "unknown", 1)],
)
@pytest.mark.slow
def test_a_silent_server_is_given_up_on_by_the_deadline(server, send, task, stage, outcome, count):
    server.fail(stage, HANG)

    run = send(hasty(task))

    assert (outcomes(run), len(server.stored)) == ([outcome], count)


@pytest.mark.parametrize("fault", [DROP, HANG, "500 What?", "x" * 9000])
def test_a_failing_quit_does_not_undo_an_acceptance(server, send, fault):
    server.fail("QUIT", fault)

    run = send()

    assert (run.state, outcomes(run), len(server.stored)) == ("completed", ["success"], 1)


def test_refused_recipients_of_an_accepted_message_are_in_the_result(server, send):
    server.refusals = {"gone@example.com": "550 No such user", "full@example.com": "452 Full"}

    run = send(cc=["gone@example.com", "full@example.com"])

    assert (run.state, run.result.refused) == ("completed", server.refusals)
    assert [one.rcpt_tos for one in server.stored] == [["ada@example.com"]]


def test_a_resend_that_a_person_orders_has_the_same_message_id(server, send, reviewer):
    server.fail("verdict", DROP)
    run = send()
    advance(600)

    durable_agent.resolve(run.operations.get(), attempt=1, user=reviewer, note="Go", resend=True)
    drain()

    first, second = server.messages
    assert first["Message-ID"] == second["Message-ID"]


def test_a_person_can_report_the_send_as_happened_with_no_result(server, send, reviewer):
    server.fail("verdict", DROP)
    run = send()

    seen = server.messages[0]["Message-ID"]
    durable_agent.resolve(run.operations.get(), attempt=1, user=reviewer, note="Log", happened=seen)
    drain()

    assert (fresh(run).state, fresh(run).result, len(server.stored)) == ("completed", None, 1)


class Reconnecting(EmailBackend):
    def send_messages(self, messages):
        self.close()
        return super().send_messages(messages)


def test_an_error_on_a_connection_that_was_not_watched_is_unknown(serve, send):
    server = serve({"backend": f"{__name__}.Reconnecting"})
    server.fail("verdict", DROP)

    assert (outcomes(send()), len(server.stored)) == (["unknown"], 1)
