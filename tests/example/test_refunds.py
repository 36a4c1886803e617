"""The refund pipeline, on the real Stripe SDK, with the engine in the site's own shell."""

import csv
from dataclasses import replace

import httpx
import pytest

from tests.example import stripe_mock
from tests.example.conftest import ROOT
from tests.example.proxy import error

FIXTURE = ROOT / "fixtures/refunds.csv"
HEADER = "id,charge,amount,currency\n"

APPROVE_EACH = """
from django.core.management import call_command
import durable_agent
from durable_agent.runs.runner import run_here
from durable_agent.sweeper.sweeps import sweep
call_command("durable", "start", "pay_refund", "record_refund", "--each", path)
user, runs = User.objects.create_superuser("ada"), Run.objects.order_by("pk")
for run in runs.all():
    run_here(run.pk)
for approval in Approval.objects.all():
    durable_agent.approve(approval, user=user, digest=approval.digest)
for run in runs.all():
    run_here(run.pk)
    if again and runs.get(pk=run.pk).reason == "retry":
        run_here(durable_agent.resume(run).pk)
    sweep()
answer = {
    "runs": [run.reason or run.state for run in runs.all()],
    "details": " ".join(run.detail for run in runs.all()),
    "previews": [one.preview for one in Approval.objects.order_by("pk")],
    "attempts": [one.result for one in Attempt.objects.all()],
    "effects": [[one.source, one.ref] for one in Observation.objects.filter(kind="effect")],
    "recorded": {one.stripe_id: one.claim for one in Refund.objects.all()},
}
"""


def approve_each(site, path, *, again=False):
    """With `again`, a run that waits to retry is given its next try at once."""
    seen = site.ask(f"path, again = {str(path)!r}, {again}\n{APPROVE_EACH}")
    stored = b"".join(file.read_bytes() for file in site.state.rglob("*") if file.is_file())
    assert b"pay_refund" in stored
    assert stripe_mock.KEY.encode() not in stored
    return seen


def approve_one(site, charge, **options):
    return approve_each(site, site.file(f"{HEADER}R-1,{charge},12.50,usd\n"), **options)


def test_each_record_of_the_fixture_is_paid_and_recorded(site, stripe):
    text = FIXTURE.read_text()
    claims = list(csv.DictReader(text.splitlines()))
    for name, currency in {claim["charge"]: claim["currency"] for claim in claims}.items():
        text = text.replace(name, stripe.charge(currency=currency))

    as_saved_in_europe = text.replace(",usd", ",USD").replace(",", ";").replace(".", ",")
    seen = approve_each(site, site.file(as_saved_in_europe))

    assert seen["runs"] == ["completed"] * len(claims)
    assert seen["previews"][0].startswith("Refund 24.90 EUR of the charge ch_")
    assert {seen["recorded"][one["id"]]: one["amount"] for one in stripe.refunds()} == {
        claim["id"]: int(claim["amount"].replace(".", "")) for claim in claims
    }


def test_a_claim_is_paid_once_and_another_amount_for_it_blocks(site, stripe):
    charge = stripe.charge()
    rows = "".join(f"R-1,{charge},{amount},usd\n" for amount in ("12.50", "12.5", "13"))

    seen = approve_each(site, site.file(HEADER + rows))

    [refund] = stripe.refunds()
    assert seen["runs"] == ["completed", "completed", "key_conflict"]
    assert (refund["amount"], seen["recorded"]) == (1250, {refund["id"]: "R-1"})


@pytest.mark.parametrize(
    ("key", "finding"),
    [("", "is not set"), (f"{stripe_mock.KEY}\n#", "holds more than")],
    ids=["no key", "a garbled key"],
)
def test_without_a_key_nothing_is_sent_and_each_run_says_why(site, stripe, key, finding):
    site.environment["STRIPE_API_KEY"] = key

    seen = approve_each(site, FIXTURE)

    assert (set(seen["runs"]), seen["attempts"], stripe.proxy.requests) == ({"held"}, [], [])
    assert f"STRIPE_API_KEY {finding}" in seen["details"]


def test_a_charge_in_another_currency_is_not_refunded(site, stripe):
    seen = approve_one(site, stripe.charge(currency="eur"))

    assert (seen["runs"], stripe.refunds()) == (["held"], [])
    assert "The charge is in eur" in seen["details"]


@pytest.mark.parametrize(
    ("status", "outcome"), [(429, "not_sent"), (500, "unknown"), (307, "unknown")]
)
def test_an_attempt_is_one_request_whatever_the_answer(site, stripe, status, outcome):
    stripe.proxy.on["create"] = lambda request: error(status)

    seen = approve_one(site, stripe.charge())

    assert (seen["runs"], seen["attempts"]) == (["retry"], [outcome])
    assert len(stripe.proxy.seen("create")) == 1


def test_a_refused_connection_is_not_sent(site, stripe):
    def answer_and_go_away(request):
        stripe.proxy.stop_listening()
        return stripe.proxy.forward(request)

    stripe.proxy.on["check"] = answer_and_go_away

    seen = approve_one(site, stripe.charge())

    assert (seen["runs"], seen["attempts"], stripe.refunds()) == (["retry"], ["not_sent"], [])


def test_more_than_the_charge_is_refused(site, stripe):
    seen = approve_one(site, stripe.charge(cents=1000))

    assert (seen["runs"], seen["attempts"], stripe.refunds()) == (["failed"], ["refused"], [])
    assert "greater than unrefunded amount" in seen["details"]


def test_a_key_that_stripe_has_seen_with_another_amount_blocks(site, stripe):
    def come_second(request):
        stripe.proxy.forward(replace(request, body=request.body.replace(b"=1250", b"=9999")))
        return stripe.proxy.forward(request)

    stripe.proxy.on["create"] = come_second

    seen = approve_one(site, stripe.charge())

    assert (seen["runs"], seen["attempts"]) == (["key_conflict"], ["key_conflict"])
    assert ([one["amount"] for one in stripe.refunds()], seen["recorded"]) == ([9999], {})


def test_a_refund_that_failed_blocks_and_is_not_recorded(site, stripe):
    def fail(request):
        return httpx.Response(200, json=stripe.proxy.forward(request).json() | {"status": "failed"})

    stripe.proxy.on["create"] = fail

    seen = approve_one(site, stripe.charge())

    assert (seen["runs"], seen["recorded"]) == (["wrong_outcome"], {})


def test_a_refund_whose_reply_is_dropped_is_found_in_the_middle_of_a_long_list(site, stripe):
    charge = stripe.charge()

    def bury(request):
        for _ in range(100):
            stripe.refund(charge, 1)
        stripe.proxy.forward(request)
        for _ in range(100):
            stripe.refund(charge, 1)

    stripe.proxy.on["create"] = bury

    seen = approve_one(site, charge, again=True)

    [ours] = [one["id"] for one in stripe.refunds() if one["metadata"]]
    assert (seen["runs"], seen["attempts"]) == (["completed"], ["unknown"])
    assert (seen["effects"], seen["recorded"]) == ([["lookup", ours]], {ours: "R-1"})
    assert len(stripe.proxy.seen("list")) == 3


A_DAY_LATER = """
from durable_agent.testing import clock
import durable_agent
from durable_agent.runs.runner import run_here
from durable_agent.sweeper.sweeps import sweep
run = Run.objects.get()
if run.state == "failed":
    durable_agent.resume(run)
else:
    clock.shift(86_400)
    sweep()
run_here(run.pk)
run.refresh_from_db()
answer = run.reason or run.state
"""


def test_after_a_500_an_empty_list_proves_nothing(site, stripe):
    stripe.proxy.on["create"] = lambda request: error(500)
    approve_one(site, stripe.charge())
    del stripe.proxy.on["create"]

    assert (site.ask(A_DAY_LATER), stripe.refunds()) == ("unknown_outcome", [])

    [request] = stripe.proxy.seen("create")
    stripe.proxy.forward(request)  # Stripe rolls it forward.
    assert (site.ask(A_DAY_LATER), len(stripe.refunds())) == ("completed", 1)


def test_resume_after_a_mended_400_does_not_meet_the_stored_400(site, stripe):
    def replay_the_first_answer(request):
        first = stripe.proxy.seen("create")[0]
        is_stored = request.headers["Idempotency-Key"] == first.headers["Idempotency-Key"]
        return error(400) if is_stored else stripe.proxy.forward(request)

    stripe.proxy.on["create"] = replay_the_first_answer
    assert approve_one(site, stripe.charge())["runs"] == ["failed"]

    assert (site.ask(A_DAY_LATER), len(stripe.refunds())) == ("completed", 1)
