"""The message, its review, and tasks built from the parts."""

import os
import subprocess
import sys
from email.utils import formataddr

import pytest
from django.core import mail
from django.utils import translation
from django.utils.text import format_lazy
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from durable_agent import InvalidValue, PaidTask, Review
from durable_agent.senders import Email, EmailTask, Sent, deliver_email, send_email
from tests.senders.conftest import EMAIL
from tests.site.tasks import gather
from tests.support.world import approved, drain, pending, started

pytestmark = pytest.mark.usefixtures("database")

BAD_ADDRESSES = [
    "ada",
    "ada@",
    "@example.com",
    "ada@example..com",
    "ada@exa mple.com",
    "adä@example.com",
    "ada@example.com, eve@example.com",
    "ada@example.com <eve@example.com>",
    "Team: ada@example.com;",
    "Ada <ada@example.com",
    "ada@example.com\nBcc: eve@example.com",
    "=?utf-8?q?Ada=0ABcc=3A_eve?= <ada@example.com>",
    formataddr(("Zoë\r\nBcc: eve@example.com", "ada@example.com")),
    formataddr(("Zoë =?utf-8?q?=0A?=", "ada@example.com")),
    formataddr(("Zoë", "=?utf-8?q?eve?=@example.com")),
    formataddr(("Zoë", "ada@example.com")) + ", eve@example.com",
    "=?utf-8?q?ada=40example.com?=",
    "=?utf-8?q?=FF?= <ada@example.com>",
    "=?utf-8?b?A?= <ada@example.com>",
    "=?klingon?q?Ada?= <ada@example.com>",
]


@pytest.mark.parametrize(
    "fields",
    [
        *[{"to": address} for address in BAD_ADDRESSES],
        *[{field: "ada"} for field in ("from_email", "cc", "bcc", "reply_to")],
        *[{"subject": f"Hi{gap}Bcc: eve@example.com"} for gap in "\n\r\x0b\x85\u2028"],
        {"subject": "=?utf-8?q?Hi=0D=0ABcc=3A_eve?="},
        {"subject": "x" * 999},
        {"body": "a\0b"},
        {"html": "\ud800"},
        {"to": []},
        {"confidence": 1.5},
        {"confidence": float("nan")},
        {"attachments": ["secrets.pdf"]},
    ],
    ids=lambda fields: ascii(fields)[:60],
)
def test_a_bad_message_is_refused_at_the_start(fields):
    [field] = fields
    with pytest.raises(InvalidValue, match=field):
        send_email.delay(EMAIL | fields)


@pytest.mark.parametrize(
    ("given_as", "stored_as"),
    [
        (" ada@example.com ", "ada@example.com"),
        ("Dr. Ada <ada+x@example.com>", '"Dr. Ada" <ada+x@example.com>'),
        ('"Lovelace, Ada" <ada@example.com>', '"Lovelace, Ada" <ada@example.com>'),
        ("ada@example.com (eve@example.com)", "ada@example.com"),
        ("webmaster@localhost", "webmaster@localhost"),
        (formataddr(("Zoë Müller", "ada@example.com")), "Zoë Müller <ada@example.com>"),
        (formataddr(("Müller, Zoë", "a@example.com"), "latin-1"), '"Müller, Zoë" <a@example.com>'),
        ("=?utf-8?q?Zo?= =?utf-8?q?=C3=AB?= <ada@example.com>", "Zoë <ada@example.com>"),
    ],
)
def test_an_address_is_stored_in_one_spelling(given_as, stored_as):
    assert Email(**EMAIL | {"to": given_as}).to == [stored_as]


@given(st.text(' "\\()<>@,;:.=?aé', max_size=8), st.text(' "\\().a', max_size=4))
def test_validating_a_message_again_changes_nothing(name, user):
    try:
        email = Email(**EMAIL | {"to": f"{name} <{user}a@example.com>"})
    except ValidationError:
        return
    assert Email(**email.model_dump()) == email


@pytest.mark.parametrize("name", ["Zoë Müller", "山田 太郎", 'Zoë" <eve@example.com>, "\\'])
def test_a_name_from_formataddr_changes_neither_envelope_nor_sender(server, send, settings, name):
    settings.DEFAULT_FROM_EMAIL = formataddr((name, "help@example.com"))

    run = send(to=formataddr((name, "ada@example.com")))

    [envelope], [message] = server.stored, server.messages
    assert (envelope.mail_from, envelope.rcpt_tos) == ("help@example.com", ["ada@example.com"])
    [reader], [writer] = message["To"].addresses, message["From"].addresses
    assert (run.state, reader.display_name, writer.display_name) == ("completed", name, name)


def test_an_allowed_address_in_an_encoded_name_allows_nothing(send):
    run = send(from_email=formataddr(("Zoë <help@example.com>", "eve@example.org")))

    assert (run.reason, mail.outbox) == ("held", [])


def test_lazy_text_is_sent_in_the_language_in_which_it_was_written(task, reviewer):
    words = translation.gettext_lazy("Password reset")  # Django's own catalogues have it.

    def draft() -> Email:
        address = format_lazy("{} <help@example.com>", words)
        with translation.override("de"):
            addresses = {"to": address, "cc": [address], "from_email": address}
            return Email(subject=words, body=words, html=words, **addresses)

    approved(started(task(PaidTask, draft).s() | send_email.s()), reviewer)

    [sent], german = mail.outbox, "Passwort zurücksetzen"
    assert {sent.subject, sent.body, sent.alternatives[0][0]} == {german}
    assert {*sent.to, *sent.cc, sent.from_email} == {f"{german} <help@example.com>"}


def test_lazy_text_is_checked_as_any_other():
    with pytest.raises(ValidationError, match="another header"):
        Email(**EMAIL | {"subject": format_lazy("Hi\nBcc: {}", "eve@example.com")})


def test_a_chain_ends_in_send_email(task, reviewer):
    def draft(context: dict) -> Email:
        return Email(to="ada@example.com", subject="Re", body=context["text"])

    run = started(gather.s("Hello") | task(PaidTask, draft).s() | send_email.s())
    assert mail.outbox == []

    assert approved(run, reviewer).state == "completed"
    assert [(one.to, one.body) for one in mail.outbox] == [(["ada@example.com"], "Hello")]


def test_a_bad_draft_fails_before_anyone_is_asked(task):
    def draft():
        return EMAIL | {"subject": "Hi\nBcc: eve@example.com"}

    run = started(task(PaidTask, draft).s() | send_email.s())

    assert (run.state, run.approvals.count()) == ("failed", 0)


@pytest.mark.parametrize(("confidence", "careful"), [(None, False), (0.9, False), (0, True)])
def test_only_a_low_confidence_asks_for_careful_review(confidence, careful):
    approval = pending(started(send_email.s(EMAIL | {"confidence": confidence})))

    assert (approval.score, approval.careful) == (confidence, careful)


def test_a_reviewer_edits_the_words(reviewer):
    run = started(send_email.s(EMAIL | {"html": "<p>Old</p>"}))

    approved(run, reviewer, edits={"subject": "New", "email.body": "New.", "html": "<p>New</p>"})

    [sent] = mail.outbox
    assert (sent.subject, sent.body, sent.alternatives[0][0]) == ("New", "New.", "<p>New</p>")


@pytest.mark.parametrize(
    "edits",
    [{"to": ["eve@example.com"]}, {"from_email": "eve@example.com"}, {"subject": "a\nBcc: b"}],
)
def test_a_reviewer_cannot_readdress_the_message(reviewer, edits):
    run = started(send_email.s(EMAIL))

    with pytest.raises(InvalidValue):
        approved(run, reviewer, edits=edits)
    drain()
    assert mail.outbox == []


def test_the_from_address_that_was_approved_is_the_one_sent(reviewer, settings, configure):
    configure(ALLOWED_SENDERS=["@example.com"])
    run = started(send_email.s(EMAIL))
    assert pending(run).content["email"]["from_email"] == "Support <help@example.com>"

    settings.DEFAULT_FROM_EMAIL = "ceo@example.com"
    approved(run, reviewer)

    assert [one.from_email for one in mail.outbox] == ["Support <help@example.com>"]


def test_a_task_of_ones_own_keeps_the_options_that_it_does_not_set(task, reviewer, staff):
    def notice(letter: Email) -> Sent:
        return deliver_email(letter)

    run = started(task(EmailTask, notice, review=Review(quorum=2)).s(EMAIL))
    assert (approved(run, reviewer).state, mail.outbox) == ("waiting", [])

    run = approved(run, staff("second", "decide_approval"))

    operation = run.operations.get()
    assert (operation.channel, operation.effects) == ("email", [run.result.message_id])


@pytest.mark.parametrize(
    "code",
    [
        "from durable_agent.senders import Email, send_email",
        "import django, tests.site as s; django.setup(); s.app.tasks['durable_agent.send_email']",
    ],
    ids=["imports before the apps are ready", "is registered with no import"],
)
def test_in_a_new_process_it(code):
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "tests.settings"}

    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
