"""Anymail's real backends against a loopback server, and its real webhook view."""

import base64
import json
import socket
from importlib.util import find_spec
from io import StringIO

import django
import pytest
from anymail import signals
from anymail.backends import postmark
from anymail.exceptions import AnymailCancelSend
from anymail.webhooks.postmark import PostmarkTrackingWebhookView
from django.core.management import call_command
from django.urls import path
from requests.adapters import HTTPAdapter, Retry

import durable_agent
from durable_agent.models import Operation, Run
from durable_agent.reports import verification
from durable_agent.reports.search import search
from durable_agent.senders import Email, EmailTask, Sent, deliver_email, send_email
from tests.conftest import on_postgresql
from tests.senders.web import DROP, Web, answer
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database"), pytest.mark.urls(__name__)]

urlpatterns = [path("tracking/", PostmarkTrackingWebhookView.as_view())]

EMAIL = {"to": ["ada@example.com", "bob@example.com"], "subject": "Your card", "body": "Sent."}
ACCEPTED = answer(200, {"ErrorCode": 0, "Message": "OK", "MessageID": "pm-1", "To": "a@b.example"})


class Persistent(postmark.EmailBackend):
    def create_session(self):
        session = super().create_session()
        session.mount("http://", HTTPAdapter(max_retries=Retry(3, allowed_methods=None)))
        return session


@pytest.fixture
def use(settings):
    def use(backend, **options):
        name = backend if "." in backend else f"anymail.backends.{backend}.EmailBackend"
        settings.DEFAULT_FROM_EMAIL = "help@example.com"
        settings.ANYMAIL = {"WEBHOOK_SECRET": "esp:password"}
        if django.VERSION >= (6, 1):
            settings.MAILERS = {"default": {"BACKEND": name, "OPTIONS": options}}
        else:
            esp = "postmark" if "." in backend else backend
            settings.EMAIL_BACKEND = name
            settings.ANYMAIL |= {f"{esp}_{key}".upper(): value for key, value in options.items()}

    return use


@pytest.fixture
def esp(use):
    with Web(usual=ACCEPTED) as server:
        use("postmark", server_token="token", api_url=server.url)
        yield server


@pytest.fixture
def send(reviewer):
    return lambda task=send_email, **fields: approved(started(task.s(EMAIL | fields)), reviewer)


@pytest.fixture
def report(client, esp):
    """Posts an event about a message, as the provider would. Returns the view's status."""

    def post(login="esp:password", about=-1, **fields):
        metadata = json.loads(esp.seen[about].body)["Metadata"]
        event = {"RecordType": "Delivery", "MessageID": "pm-1", "Metadata": metadata} | fields
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        return client.post("/tracking/", event, "application/json", headers=headers).status_code

    return post


@pytest.fixture
def lost(esp, send):
    esp.will(DROP)
    run = send()
    assert run.reason == "unknown_outcome"
    return run


def test_a_mail_is_found_by_the_providers_id_from_its_answer_or_an_event(send, lost, report):
    def found(term):
        return [one.run for one in search(Operation.objects.all(), term, None, pytest.fail)]

    for _ in range(2):
        report(MessageID="pm-lost")
    sent = send()
    assert (found("PM-1"), found("pm-lost")) == ([sent], [lost])
    assert found("Message-ID: <pm-1@mail.provider.example>") == [sent]
    assert (found("ada@example.com@x"), list(Run.objects.about("pm-1"))) == ([], [])
    assert lost.identifiers.filter(kind="provider_id").count() == 1

    durable_agent.erase(sent)
    report(MessageID="pm-1")
    assert found("pm-1") == []


def after_a_drain(run):
    drain()
    return fresh(run).state, run.operations.get().verdict


@pytest.mark.parametrize(
    "event", [{}, {"RecordType": "Open"}, {"RecordType": "Bounce", "Type": "HardBounce"}]
)
def test_an_event_settles_an_unknown_send_and_its_run_goes_on(esp, lost, report, event):
    assert report(**event) == 200

    assert (after_a_drain(lost), len(esp.seen)) == (("completed", "healthy"), 1)
    assert fresh(lost).result == Sent(message_id=f"<{lost.operations.get().id}@example.com>")
    assert verification.problems(fresh(lost)) == []


def test_the_workers_report_and_every_event_are_one_effect(send, report):
    run = send()

    for number, recipient in enumerate(EMAIL["to"]):
        report(Recipient=recipient, MessageID=f"pm-{number}")
        report(Recipient=recipient, MessageID=f"pm-{number}", RecordType="Open")

    operation = run.operations.get()
    assert (operation.effects, operation.observations.count()) == ([run.result.message_id], 2)


@pytest.mark.parametrize("ref", [{}, {"ref": lambda sent: "mine"}], ids=["our ref", "its own"])
def test_an_event_that_overtakes_the_worker_is_no_duplicate(report, send, task, ref):
    def notice(email: Email) -> Sent:
        sent = deliver_email(email)
        assert report() == 200
        return sent

    assert after_a_drain(send(task(EmailTask, notice, **ref))) == ("completed", "healthy")


def test_an_event_after_a_person_named_the_effect_is_no_duplicate(lost, report, reviewer):
    durable_agent.resolve(lost.operations.get(), attempt=1, user=reviewer, note="Log", happened="7")

    report()

    assert after_a_drain(lost) == ("completed", "healthy")


@pytest.mark.parametrize("name", [None, "7"], ids=["its worker", "a person"])
def test_each_copy_of_a_resent_message_is_one_effect(esp, lost, report, reviewer, name):
    operation, asker = lost.operations.get(), {"user": reviewer, "note": "Log"}
    advance(600)
    esp.will(DROP if name else ACCEPTED)
    durable_agent.resolve(operation, attempt=1, resend=True, **asker)
    drain()
    if name:
        durable_agent.resolve(operation, attempt=2, happened=name, **asker)

    report(about=1)
    report(Metadata=json.loads(esp.seen[1].body)["Metadata"] | {"durable_repeat": "3"})
    assert after_a_drain(lost) == ("completed", "healthy")

    report(about=0)
    report(about=0, RecordType="Open")
    assert (fresh(operation).verdict, len(fresh(operation).effects)) == ("duplicate", 2)


def test_what_proves_no_acceptance_or_is_not_ours_changes_nothing(esp, lost, report, settings):
    ours = json.loads(esp.seen[0].body)["Metadata"]

    assert report(login="esp:guess") == 400
    for event in [
        {"RecordType": "Bounce", "Type": "Blocked"},
        {"RecordType": "Bounce", "Type": "SMTPApiError"},
        {"RecordType": "Novelty"},
        {"Metadata": {}},
        *[{"Metadata": ours | {key: odd}} for key in ours for odd in ("x:y", None, [1], "\ud800")],
    ]:
        assert report(**event) == 200
    settings.SECRET_KEY = "that of another site"
    assert report() == 200

    assert not lost.operations.get().observations.exists()


def test_an_open_webhook_cannot_be_forged_from_the_operations_id(lost, report, settings):
    settings.ANYMAIL = {}
    forged = {"durable_operation": str(lost.operations.get().id), "durable_domain": "example.com"}

    with pytest.warns(Warning, match="insecure"):
        assert report(Metadata=forged) == 200

    assert after_a_drain(lost) == ("blocked", "uncertain")


def test_an_event_counts_after_the_secret_key_was_rotated(lost, report, settings):
    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [settings.SECRET_KEY], "a new one"

    report()

    assert after_a_drain(lost) == ("completed", "healthy")


def test_an_unknown_send_is_shown_with_the_metadata_that_the_provider_got(esp, lost):
    call_command("durable", "show", str(lost.pk), "--json", stdout=(out := StringIO()))

    [shown] = json.loads(out.getvalue())["operations"]
    name, _, value = shown["look_for"]["Metadata"].partition("=")
    assert json.loads(esp.seen[0].body)["Metadata"][name] == value
    assert shown["look_for"]["Message-ID"] in esp.seen[0].body.decode()


def test_a_redirect_is_not_followed(esp, send):
    esp.will(answer(307, Location=f"{esp.url}/again"))

    run = send()
    advance(86_400)

    assert (fresh(run).reason, len(esp.seen)) == ("unknown_outcome", 1)


def test_a_sessions_own_retries_are_off(esp, use, send):
    use(f"{__name__}.Persistent", server_token="token", api_url=esp.url)
    esp.will(DROP)

    assert (send().reason, len(esp.seen)) == ("unknown_outcome", 1)


def test_amazon_ses_is_asked_once(esp, use, send):
    pytest.importorskip("boto3")
    login = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
    config = {"defaults_mode": "legacy", "proxies": {}, "retries": {"max_attempts": 4}}
    use("amazon_ses", client_params={"endpoint_url": esp.url, "config": config, **login})
    esp.will(DROP)

    assert (send().reason, len(esp.seen)) == ("unknown_outcome", 1)


def test_a_provider_without_metadata_still_sends(esp, use, send):
    use("mailersend", api_token="token", api_url=esp.url)
    esp.will(answer(202, X_Message_Id="ms-1", Content_Type="text/html"))

    assert (send().state, len(esp.seen)) == ("completed", 1)


def test_a_message_that_the_provider_cannot_carry_is_refused(esp, use, send):
    use("mailersend", api_token="token", api_url=esp.url)

    run = send(reply_to=["a@example.com", "b@example.com"])

    assert (run.state, run.error.name, esp.seen) == ("failed", "Refused", [])


def test_an_api_in_the_clear_is_held(use, monkeypatch, send):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("It connected."))
    use("postmark", server_token="token", api_url="http://esp.invalid/")

    run = send()

    assert (run.reason, run.operations.get().attempt_count) == ("held", 0)


ADA, BOB = EMAIL["to"]
LOGINS = {
    "brevo": {"api_key": "k"},
    "mailersend": {"api_token": "k"},
    "mailgun": {"api_key": "k"},
    "mailjet": {"api_key": "k", "secret_key": "s"},
    "mailtrap": {"api_token": "k"},
    "mandrill": {"api_key": "k"},
    "postal": {"api_key": "k"},
    "postmark": {"server_token": "k"},
    "resend": {"api_key": "k"},
    "scaleway": {"secret_key": "k", "project_id": "p"},
    "sendgrid": {"api_key": "k"},
    "sparkpost": {"api_key": "k"},
    "unisender_go": {"api_key": "k"},
}
# The oldest Anymail that we allow lacks a few of them.
BACKENDS = [one for one in (*LOGINS, "amazon_ses") if find_spec(f"anymail.backends.{one}")]


def says(status, body, **headers):
    return answer(status, body, Content_Type="application/json", **headers)


def inactive(*addresses):
    return f"Found inactive addresses: {', '.join(addresses)}. Inactive recipients get no mail."


def mailjet(status, *addresses):
    to = [{"Email": address, "MessageID": 1} for address in addresses]
    return {"Messages": [{"Status": status, "To": to}]}


def mandrill(*statuses):
    return [{"email": to, "status": one} for to, one in zip(EMAIL["to"], statuses, strict=True)]


def sparkpost(accepted, of=2):
    counts = {"total_accepted_recipients": accepted, "total_rejected_recipients": of - accepted}
    return {"results": {"id": "1", **counts}}


def suppressed(kind, *addresses):
    return {"warnings": [{"type": kind, "recipients": [{"email": one} for one in addresses]}]}


@pytest.fixture
def through(esp, use, send):
    """Sends through a backend whose provider gives this answer. Returns the run."""

    def through(backend, reply, **fields):
        if backend == "amazon_ses":
            login = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
            place = {"endpoint_url": esp.url, "region_name": "us-east-1"}
            config = {"defaults_mode": "legacy", "proxies": {}}
            use(backend, client_params={"config": config, **login, **place})
        else:
            use(backend, api_url=f"{esp.url}/", **LOGINS[backend])
        esp.will(reply)
        run = send(**fields)
        assert len(esp.seen) == 1
        return run

    return through


def outcome(run):
    return run.operations.get().attempts.get().result


def backends(value):
    return value if isinstance(value, str) else ""


@pytest.mark.filterwarnings("ignore:.*SendGrid")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_400_is_a_refusal_at_every_provider(through, backend):
    run = through(backend, says(400, {"message": "No such sender"}))

    assert (run.state, outcome(run)) == ("failed", "refused")
    assert "No such sender" in run.detail


@pytest.mark.filterwarnings("ignore:.*SendGrid")
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_provider_is_given_the_very_bytes_and_the_whole_link(esp, through, settings, backend):
    settings.DEFAULT_CHARSET = "iso-8859-1"
    files = {"all.pdf": bytes(range(256)), "lines.csv": "é,1\r\n2\n3\r".encode()}
    link = f"<https://example.com/leave/{'x' * 200}>"

    through(
        backend, says(400, {}), attachments=list(files.items()), headers={"List-Unsubscribe": link}
    )

    body = esp.seen[0].body
    if backend == "amazon_ses":
        body = base64.b64decode(json.loads(body)["Content"]["Raw"]["Data"]).replace(b"\n", b"")
    for name, content in files.items():
        assert name.encode() in body
        assert (content if backend == "mailgun" else base64.b64encode(content)) in body
    assert link.encode() in body


@pytest.mark.parametrize(
    ("backend", "reply", "meaning"),
    [
        ("mailjet", says(400, mailjet("error")), "refused"),
        ("mailjet", says(200, mailjet("error")), "refused"),
        ("postmark", says(422, {"ErrorCode": 406, "Message": inactive(ADA, BOB)}), "refused"),
        ("postmark", says(422, {"ErrorCode": 300, "Message": "Error parsing 'To'"}), "refused"),
        ("mandrill", says(200, mandrill("rejected", "invalid")), "refused"),
        ("sparkpost", says(200, sparkpost(0)), "refused"),
        ("sparkpost", says(200, sparkpost(0, of=1)), "refused"),
        ("mailersend", says(202, suppressed("ALL_SUPPRESSED", ADA)), "refused"),
        ("unisender_go", says(200, {"emails": [], "failed_emails": {ADA: "blocked"}}), "refused"),
        ("mailjet", says(429, mailjet("error")), "not_sent"),
        ("resend", says(503, {}, Retry_After=60), "not_sent"),
        ("amazon_ses", says(400, {"__type": "LimitExceededException"}), "not_sent"),
        ("resend", says(503, {}), "unknown"),
        ("resend", says(500, {}), "unknown"),
        ("resend", says(200, b"<html>"), "unknown"),
        ("mailjet", says(408, mailjet("error")), "unknown"),
        ("mandrill", says(200, []), "unknown"),
        ("mailersend", says(202, {}), "unknown"),
    ],
    ids=backends,
)
def test_a_message_that_nobody_is_said_to_get_is_not_done(through, backend, reply, meaning):
    assert outcome(through(backend, reply)) == meaning


@pytest.mark.parametrize(
    ("backend", "reply", "refused"),
    [
        ("mandrill", says(200, mandrill("queued", "rejected")), {BOB: "rejected"}),
        ("mailjet", says(200, mailjet("success", ADA.upper())), {BOB: "failed"}),
        (
            "postmark",
            says(200, {"MessageID": "1", "To": ADA, "Message": inactive(BOB)}),
            {BOB: "rejected"},
        ),
        ("sparkpost", says(200, sparkpost(1)), {}),
    ],
    ids=backends,
)
def test_a_message_that_some_get_is_done_and_names_the_others(through, backend, reply, refused):
    run = through(backend, reply)

    assert (run.state, run.result.refused) == ("completed", refused)


def test_inactive_addresses_do_not_stop_other_mail(esp, send):
    esp.will(*[says(422, {"ErrorCode": 406, "Message": inactive(ADA)})] * 5)

    assert [send(to=ADA).state for _ in range(6)] == ["failed"] * 5 + ["completed"]


def test_a_busy_provider_is_tried_again_when_it_says(esp, send):
    esp.will(says(429, {}, Retry_After=500))
    run = send()
    advance(100)
    assert len(esp.seen) == 1

    advance(500)
    assert (fresh(run).state, len(esp.seen)) == ("completed", 2)


def test_a_provider_that_cannot_be_reached_was_sent_nothing(use, send):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use("postmark", server_token="k", api_url=f"http://127.0.0.1:{closed.getsockname()[1]}")

        assert outcome(send()) == "not_sent"


@pytest.mark.parametrize(
    ("signal", "error", "meaning", "requests"),
    [
        (signals.pre_send, AnymailCancelSend(), "refused", 0),
        (signals.pre_send, KeyError(), "not_sent", 0),
        (signals.post_send, durable_agent.NotSent(), "success", 1),
    ],
)
def test_a_receiver_that_raises_hides_no_outcome(esp, send, signal, error, meaning, requests):
    def receiver(**_):
        raise error

    signal.connect(receiver)
    try:
        assert (outcome(send()), len(esp.seen)) == (meaning, requests)
    finally:
        signal.disconnect(receiver)
