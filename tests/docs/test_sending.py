"""The pages on sends and their providers."""

from base64 import b64encode
from types import SimpleNamespace

from pydantic import BaseModel

from durable_agent import start
from durable_agent.models import Approval, Operation, Run
from durable_agent.senders import Email, HttpReply, HttpRequest
from tests.docs.conftest import Reply
from tests.docs.pages import follows


class Order(BaseModel):
    id: int
    charge: str


@follows("sends.md")
def test_sends(page, durable, drained):
    ticket = SimpleNamespace(is_open=True)
    page.given(Ticket=SimpleNamespace(objects=SimpleNamespace(get=lambda pk: ticket)))
    page.run("precondition=")
    durable.stub(page.deliver, ["message-1"])

    def review():
        run = drained(start(page.deliver.s(Reply(body="No."))))
        approval = Approval.objects.get(run=run)
        page.given(approval=approval, digest=approval.digest)
        return run

    runs = [review()]
    runs += [review() for _ in page.statements("approve(")]
    ticket.is_open = False
    durable.approve(runs[-1], page.user)
    assert [drained(run).state for run in runs] == ["completed", "rejected", "cancelled"]
    assert [call.reply.body for call in durable.calls(page.deliver)] == ["..."]


@follows("contracts.md")
def test_contracts(page, durable, drained):
    refunds = []

    def create_refund(charge, idempotency_key, metadata):
        refunds.append(SimpleNamespace(id=f"re_{len(refunds)}", metadata=metadata))
        return refunds[-1]

    page.given(Order=Order, create_refund=create_refund, list_refunds=lambda charge: refunds)
    page.run("def find_refunds")
    order = Order(id=7, charge="ch_1")
    durable.crash(page.refund)
    assert durable.approve(start(page.refund.s(order)), page.user).result == "re_0"
    assert drained(start(page.refund.s(order))).result == "re_0"
    assert len(refunds) == 1


@follows("recovery.md")
def test_recovery(page, durable, drained, task):
    def pay() -> None:
        raise TimeoutError

    run = drained(start(task(page.SendTask, pay, review=None).s()))
    assert run.reason == "unknown_outcome"
    key = str(Operation.objects.get().pk)
    page.given(event=SimpleNamespace(metadata={"key": key}, payment_id="pay_1"))
    page.run("observe(")
    assert drained(run).state == "completed"
    assert len(durable.calls("test.pay")) == 1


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
    page.run("In-Reply-To")
    durable.approve(drained(), page.user)
    assert mailoutbox[-1].message()["In-Reply-To"] == "<m1@example.com>"

    page.run("ALLOWED_SENDERS")
    page.run("def send_notice")
    notice = Email(to="ada@example.com", subject="S", body="B", from_email="law@mail.example.org")
    run = durable.approve(start(page.send_notice.s(notice)), page.user)
    assert run.reason == "approval"
    assert durable.approve(run, staff("second", "decide_approval")).state == "completed"
    assert mailoutbox[-1].from_email == "law@mail.example.org"

    page.run("def send_invoice")
    durable.approve(start(page.send_invoice.s("ada@example.com", "1,2")), page.user)
    assert mailoutbox[-1].attachments[0][:2] == ("invoice.csv", "1,2")


@follows("http.md")
def test_http(page, durable, drained, monkeypatch):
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

    page.run("def refund")
    requests = []
    page.given(deliver_http=lambda request: requests.append(request) or reply)
    request = HttpRequest(url="https://api.stripe.com/v1/refunds", form={"charge": "ch_2"})
    assert durable.approve(start(page.refund.s(request)), page.user).result == reply
    assert drained(start(page.refund.s(request))).result == reply
    assert requests == [request]
