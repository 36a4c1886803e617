"""The pages on sends and their providers."""

import hashlib
import json
import shlex
from base64 import b64decode, b64encode
from io import StringIO
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from django.core.management import call_command

from durable_agent import SendTask, start
from durable_agent.models import Operation, Run
from durable_agent.senders import Email, HttpReply
from tests.docs import markdown
from tests.docs.pages import follows


def manage(*arguments):
    call_command("durable", *map(str, arguments), stdout=(out := StringIO()), stderr=StringIO())
    return out.getvalue()


def commands(page, holding):
    """The arguments of each command on the page that holds this text."""
    text = "".join(one.text for one in markdown.named(page).blocks if one.language == "sh")
    lines = [line for line in text.replace("\\\n", "").splitlines() if holding in line]
    return [shlex.split(line)[3:] for line in lines]


@pytest.fixture
def lose_an_answer(durable, drained, task):
    """Starts a send that times out on its first attempt, and gives its blocked run."""
    tried = set()

    def pay(number: int) -> str:
        if number not in tried:
            tried.add(number)
            raise TimeoutError
        return "resent"

    send = task(SendTask, pay, review=None, channel="email")

    def lose():
        run = drained(start(send.s(len(tried))))
        assert run.reason == "unknown_outcome"
        return run

    return lose


@follows("contracts.md")
def test_contracts(page, durable, drained, lose_an_answer):
    payments, helpdesk, ticket = Mock(), Mock(), SimpleNamespace(is_open=True)
    payments.refund.return_value = payments.refund_order.return_value = SimpleNamespace(id="re_1")
    page.given(payments=payments, helpdesk=helpdesk)
    page.given(Ticket=SimpleNamespace(objects=SimpleNamespace(get=lambda pk: ticket)))

    page.run("ProviderKey(")
    durable.crash(page.refund)
    run = durable.approve(start(page.refund.s("ch_1")), page.user)
    durable.advance(60)
    assert drained(run).result == "re_1"
    first, repeat = payments.refund.call_args_list
    assert first == repeat

    page.run("def find_credit")
    payments.list_credits.return_value = [SimpleNamespace(id="cr_1")]
    payments.credit.side_effect = TimeoutError
    assert durable.approve(start(page.give_credit.s("A-1")), page.user).result == "cr_1"
    payments.credit.assert_called_once()

    run = lose_an_answer()
    key = str(run.operations.get().pk)
    page.given(event=SimpleNamespace(idempotency_key=key, refund_id="re_2"))
    page.run("observe(")
    assert drained(run).result == "re_2"

    page.run("def refund_order")
    assert durable.approve(start(page.refund_order.s("A-17", 500)), page.user).result == "re_1"
    assert drained(start(page.refund_order.s("A-17", 500))).result == "re_1"
    assert drained(start(page.refund_order.s("A-17", 900))).reason == "key_conflict"
    payments.refund_order.assert_called_once()

    page.run("def is_still_open")
    run = drained(start(page.post_reply.s(42, "Hello")))
    ticket.is_open = False
    assert durable.approve(run, page.user).state == "cancelled"
    helpdesk.post.assert_not_called()


@follows("recovery.md")
def test_recovery(page, durable, drained, lose_an_answer, staff):
    page.given(run=lose_an_answer())
    page.run("resolve(")
    assert drained(page.names["run"]).result == "re_123"
    assert len(durable.calls("test.pay")) == 1

    staff("ada", "resolve_operation")
    runs = []
    for command in commands("recovery.md", "resolve OPERATION"):
        runs.append(lose_an_answer())
        durable.advance(121)
        manage(*[runs[-1].operations.get().pk if one == "OPERATION" else one for one in command])
    happened, resent, abandoned = map(drained, runs)
    assert (happened.result, resent.result, abandoned.state) == ("re_123", "resent", "failed")


def test_the_commands_for_an_outage_resend_only_what_did_not_arrive(
    durable, drained, lose_an_answer, staff, tmp_path, monkeypatch
):
    staff("ada", "resolve_operation")
    arrived, lost = lose_an_answer(), lose_an_answer()
    durable.advance(121)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "arrived.csv").write_text(f"idempotency_key,ref\n{arrived.operations.get().pk},m1")
    record, look, resend = commands("recovery.md", "the export")
    manage(*record)
    digest = json.loads(manage(*look, "--json"))["digest"]
    manage(*[digest if one == "DIGEST" else one for one in resend])
    assert [drained(run).state for run in (arrived, lost)] == ["completed"] * 2
    assert [call.number for call in durable.calls("test.pay")] == [0, 1, 1]


def test_a_verifier_can_be_written_from_the_page_of_formats(durable, task, admin_user):
    """It uses none of the package's code, and only the rules that formats.md states."""

    def sha256(data):
        return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()

    def salted(value):
        return sha256(told["salt"] + json.dumps(value, sort_keys=True, separators=(",", ":")))

    def greet(name: str, trace: int) -> None: ...

    send = task(SendTask, greet, volatile=["trace"])
    run = durable.approve(start(send.s("Zoë", 7)), admin_user, note="Fine.")
    told = json.loads(manage("export", "disclosure", run.operations.get().pk))
    key = load_pem_public_key(manage("export", "keys").encode())

    lines = []
    for envelope in map(json.loads, manage("export", "receipts").splitlines()):
        body, [signature] = b64decode(envelope["payload"]), envelope["signatures"]
        signed = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(body), body)
        key.verify(b64decode(signature["sig"]), signed)
        assert signature["keyid"] == sha256(key.public_bytes_raw())
        statement = json.loads(body)
        digest = statement["subject"][0]["digest"]["sha256"]
        lines.append(SimpleNamespace(hash=sha256(body), subject=digest, **statement["predicate"]))

    opening, decision, intent, outcome, closing, summary = lines
    chain = [(one.sequence, one.previous) for one in lines[1:-1]]
    assert chain == [(1, None), (2, decision.hash), (3, intent.hash), (4, outcome.hash)]
    assert summary.subject == sha256(opening.hash + closing.hash)
    assert intent.subject == salted({"name": told["arguments"]["name"]})
    assert intent.digest == salted({name: told[name] for name in ("arguments", "preview", "task")})
    assert decision.noteHash == salted("Fine.")
    text = markdown.named("formats.md").path.read_text()
    fields = {name for one in lines for name in vars(one)} - {"hash", "subject"}
    assert [name for name in fields if f"`{name}" not in text] == []


@follows("email.md")
def test_email(page, durable, drained, mailoutbox, staff, tmp_path):
    page.given(ask_model=lambda context: "On its way.")
    page.run("def draft")
    assert durable.approve(drained(), page.user).state == "completed"
    assert [(one.to, one.body) for one in mailoutbox] == [(["ada@example.com"], "On its way.")]

    (pdf_path := tmp_path / "4711.pdf").write_bytes(b"%PDF-1.4")
    page.given(pdf_path=pdf_path)
    page.run("pdf_path")
    durable.approve(drained(), page.user)
    assert mailoutbox[-1].attachments[0] == ("invoice.pdf", b"%PDF-1.4", "application/pdf")
    assert mailoutbox[-1].message()["In-Reply-To"] == "<m1@example.com>"

    page.run("ALLOWED_SENDERS")
    page.run("def send_notice")
    notice = Email(to="ada@example.com", subject="S", body="B", from_email="law@mail.example.org")
    run = durable.approve(start(page.send_notice.s(notice)), page.user)
    assert run.reason == "approval"
    assert durable.approve(run, staff("second", "decide_approval")).state == "completed"
    assert mailoutbox[-1].from_email == "law@mail.example.org"


@follows("http.md")
def test_http(page, durable, monkeypatch):
    """The hosts are real ones, so each body is a stub. Review and the gate are not."""
    monkeypatch.setenv("STRIPE_API_KEY", "key-for-tests")
    monkeypatch.setenv("PARTNER_WHSEC", "whsec_" + b64encode(b"for these tests only").decode())
    reply = HttpReply(status=200, headers={}, text="", is_complete=True, ref=None)
    page.run("HTTP_HOSTS")
    page.run("send_http.delay")
    durable.stub(page.send_http, [reply])
    durable.stub(page.send_webhook, [reply])
    assert [durable.approve(run, page.user).result for run in Run.objects.all()] == [reply] * 2
    assert Operation.objects.filter(channel="http:api.stripe.com").count() == 1
