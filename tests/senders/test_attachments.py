"""Files and extra headers: what is refused, what is approved, and what arrives."""

import io
import random
from email import message_from_bytes
from pathlib import Path

import pytest
from django.core import mail
from django.core.files.base import ContentFile
from pydantic import ValidationError

from durable_agent import InvalidValue, PaidTask
from durable_agent.senders import Attachment, Email, EmailTask, Sent, deliver_email, send_email
from tests.senders.conftest import EMAIL
from tests.support.world import approved, pending, started

PDF = b"%PDF-1.4\n" + bytes(range(256))
UNKNOWN = "application/octet-stream"
LINK = f"<https://example.com/leave?token={'a1_=' * 200}>, <mailto:leave@example.com>"
THREAD = " ".join(f"<{number}.{'x' * 80}@example.com>" for number in range(30))


def files_of(message):
    return [
        (part.get_filename(), part.get_payload(decode=True), part.get_content_type())
        for part in message.iter_attachments()
    ]


def test_files_and_headers_arrive_as_they_were_given(server, send):
    files = [
        ("invoice.pdf", PDF, "application/pdf"),
        ("lines.csv", "é,1\r\n2\n.\nFrom here\r".encode() + b"x" * 2000, "text/csv"),
        ('a "b"; name=c.exe, d.txt', b"", "text/plain"),
        (f"請求書 {'é' * 110}.json", b"{}", "application/json"),
        (f"{'a long name ' * 20}.ics", b"BEGIN:VCALENDAR\r\n", "text/calendar"),
    ]
    invitation = (*files[-1][:2], "Text/Calendar; charset=UTF-8; method=REQUEST")
    headers = {"List-Unsubscribe": LINK, "References": THREAD, "X-Ticket-ID": "7"}
    headers["In-Reply-To"] = f"<{'y' * 100}@example.com>"

    run = send(attachments=[*files[:-1], invitation], headers=headers, html="<p>Sent.</p>")

    [envelope], [message] = server.stored, server.messages
    assert files_of(message) == files
    assert list(message.iter_attachments())[-1].get_param("method") == "REQUEST"
    assert message.get_body().get_content().strip() == "<p>Sent.</p>"
    as_written = message_from_bytes(envelope.content)  # This parser decodes no encoded words.
    assert {name: as_written[name].replace("\r\n", "") for name in headers} == headers
    assert as_written.get_all("Message-ID") == [run.result.message_id]
    assert max(map(len, envelope.content.split(b"\r\n"))) <= 998
    assert envelope.rcpt_tos == ["ada@example.com"]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (("a.pdf", PDF, "application/pdf"), ("a.pdf", PDF, "application/pdf")),
        (["a.pdf", bytearray(PDF), None], ("a.pdf", PDF, "application/pdf")),
        (mail.EmailAttachment("a.csv", "é,1", "text/csv"), ("a.csv", b"\xc3\xa9,1", "text/csv")),
        ({"filename": "a.txt", "content": "abcd"}, ("a.txt", b"abcd", "text/plain")),
        (Attachment("a.pdf", PDF), ("a.pdf", PDF, "application/pdf")),
        (Attachment(filename="a.txt", content="abcd"), ("a.txt", b"abcd", "text/plain")),
        (("a.csv", b"\xe9", "text/csv"), ("a.csv", b"\xe9", UNKNOWN)),
        (("a.csv.gz", b"1"), ("a.csv.gz", b"1", UNKNOWN)),
        (("a.eml", b"To: a"), ("a.eml", b"To: a", UNKNOWN)),
    ],
    ids=lambda one: type(one).__name__,
)
def test_each_form_of_a_file_becomes_the_same(given, stored):
    email = Email(**EMAIL, attachments=[given])

    assert [(one.filename, one.content, one.mimetype) for one in email.attachments] == [stored]
    assert Email.model_validate_json(email.model_dump_json()) == email
    assert Email(**email.model_dump(mode="json")) == email  # As Celery's `pydantic=True` does.


BAD_NAMES = ["", "..", None, "a\r\nBcc: b", "../a", "C:\\a", "a\u202efdp.exe", "=?utf-8?q?a?="]
BAD_TYPES = ["pdf", "a/b\r\nBcc: b", "a/b; name=c.exe", "message/rfc822", "multipart/mixed"]


@pytest.mark.parametrize(
    ("files", "finding"),
    [
        *[([(name, PDF)], "filename") for name in [*BAD_NAMES, "é" * 128]],
        *[([("a", PDF, one)], "mimetype") for one in [*BAD_TYPES, "text/csv; charset=latin-1"]],
        *[([("a.csv", one)], "Read the file") for one in (Path("a"), io.BytesIO(), None, 7)],
        *[([("a.csv", one)], "looks like a path") for one in ("/tmp/a (1)", "up/a", "b.csv")],
        *[([one], "Read the file") for one in ("a.pdf", Path("a"), ContentFile(b""), ("a",))],
        (("a.pdf", PDF, "application/pdf"), "each file must be"),
        ({"a.pdf": PDF}, "not a list"),
        ([("a", b"")] * 101, "limit of 100 files"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_bad_file_is_refused(files, finding):
    with pytest.raises(ValidationError, match=finding):
        Email(**EMAIL, attachments=files)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_path_or_an_open_file_that_no_email_has_checked_starts_nothing(database):
    with open(__file__, "rb") as file:
        for content in (Path(__file__), Path("report"), file, ContentFile(b"1")):
            for one in (("a.txt", content), {"filename": "a.txt", "content": content}):
                files = {"attachments": [one]}
                for email in (EMAIL | files, Email(**EMAIL).model_copy(update=files)):
                    with pytest.raises(InvalidValue):
                        send_email.delay(email)


@pytest.mark.parametrize(
    ("settings_", "limit"),
    [({}, 5_000_000), ({"STORAGE": "default"}, 25_000_000), ({"MAX_VALUE_BYTES": 8_000}, 5_000)],
)
def test_the_limit_on_size_follows_the_settings(configure, settings_, limit):
    configure(**settings_)
    Email(**EMAIL, attachments=[("a", bytes(limit))])

    with pytest.raises(ValidationError, match=f"the limit is {limit:,}"):
        Email(**EMAIL, attachments=[("a", bytes(limit)), ("b", b"1")])


def test_files_at_the_limit_pass_through_a_chain_and_an_edit(database, configure, task, reviewer):
    configure(MAX_VALUE_BYTES=80_000)
    files = [("a.pdf", random.randbytes(49_997), "application/pdf"), ("b.csv", "1,2", "text/csv")]

    def draft() -> Email:
        return Email(**EMAIL, html="<p>Old</p>", attachments=files, headers={"X-Ticket": 7})

    approved(started(task(PaidTask, draft).s() | send_email.s()), reviewer, edits={"body": "New"})

    [sent] = mail.outbox
    assert (sent.body, sent.attachments, sent.extra_headers["X-Ticket"]) == ("New", files, "7")


def test_the_digest_covers_each_part_of_a_file_and_each_header(database, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "00" * size)  # The same salt for all.

    def digest(*file, **fields):
        message = EMAIL | {"attachments": [file] if file else [], **fields}
        return pending(started(send_email.s(message))).digest

    different = [
        digest(),
        digest(headers={"X-Ticket": "7"}),
        digest("a.pdf", PDF),
        digest("b.pdf", PDF),
        digest("a.pdf", PDF + b"\0"),
        digest("a.pdf", PDF, UNKNOWN),
    ]
    assert len(set(different)) == len(different)
    assert digest(attachments=[Attachment("a.pdf", PDF, "application/pdf")]) == different[2]
    assert pending(started(send_email.s(EMAIL))).digest == different[0]


def test_a_model_that_writes_an_email_is_offered_neither_files_nor_headers():
    assert Email.model_json_schema()["properties"].keys().isdisjoint({"attachments", "headers"})


REFUSED_HEADERS = """
    To Cc Bcc From Sender Reply-To Return-Path Subject Date Message-ID MIME-Version Content-Type
    Content-Transfer-Encoding Resent-To Resent-Bcc Disposition-Notification-To DKIM-Signature X
    X-SMTPAPI X-MC-BccAddress X-Mailgun-Recipient-Variables X-SES-CONFIGURATION-SET X-PM-Tag
    X-MSYS-API X-MJ-TemplateID X-Metadata X-Original-To X-Envelope-From X-Receiver X_SMTPAPI
"""


def test_a_header_that_could_redirect_or_rebuild_a_message_is_refused_in_any_case():
    for name in [*REFUSED_HEADERS.split(), "Bcc ", "X-A: b\r\nBcc", "X-A\n", "X-\u212a", ""]:
        for spelling in (name, name.upper(), name.swapcase() + "\n"):
            with pytest.raises(ValidationError, match="headers"):
                Email(**EMAIL, headers={spelling: "1"})
    with pytest.raises(ValidationError, match="change the message"):
        Email(**EMAIL, headers={"x-smtpapi": "1"})


@pytest.mark.parametrize(
    ("headers", "finding"),
    [
        ({"X-A": "1\r\nBcc: eve"}, "another header"),
        ({"X-A": "1\r\n 2"}, "another header"),
        ({"References": "<a@b>\r\nBcc: eve"}, "another header"),
        ({"X-A": "=?utf-8?q?=0A?="}, "encoded word"),
        ({"X-A": "eve@example.com"}, "more recipients"),
        ({"X-A": '{"to": 1}'}, "more recipients"),
        ({"X-A": "1", "x-a": "2"}, "twice"),
        ({"X-A": " "}, "empty"),
        ({"X-A": None}, "Give text"),
        ({"List-Unsubscribe": "<https://example.com/é>"}, "not ASCII"),
        ({"List-Unsubscribe": "x" * 981}, "980 characters of a line"),
        ({"References": "<a@b> " * 2000}, "limit of 10,000"),
        ({f"X-{number}": "1" for number in range(31)}, "limit of 30"),
        ([("X-A", "1")], "not a dict"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_bad_header_is_refused(headers, finding):
    with pytest.raises(ValidationError, match=finding):
        Email(**EMAIL, headers=headers)


def test_references_may_be_copied_from_a_received_message():
    email = Email(**EMAIL, headers={"references": "\r\n <a@b>\r\n\t<c@d>"})

    assert email.headers == {"references": "<a@b> <c@d>"}


def test_a_header_that_a_body_adds_is_checked_too(send, task):
    def notice(email: Email) -> Sent:
        email.headers["Bcc"] = "eve@example.com"
        return deliver_email(email)

    assert (send(task(EmailTask, notice)).error.name, mail.outbox) == ("Refused", [])
