"""Tampering with receipts shows, and they hold nothing personal."""

import json
from base64 import b64decode, b64encode

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from durable_agent.models import Attempt, Observation, Operation, Receipt
from durable_agent.reports.verification import problems
from tests.site.tasks import main_job
from tests.support.provider import provider
from tests.support.world import advance, approved, fresh, started

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def run(reviewer):
    return approved(started(main_job()), reviewer)


def test_an_edited_receipt_is_found(run):
    receipt = run.receipts.get(sequence=3)
    envelope = json.loads(receipt.envelope)
    forged = b64decode(envelope["payload"]).replace(b"reviewer", b"intruder")
    envelope["payload"] = b64encode(forged).decode()
    run.receipts.filter(pk=receipt.pk).update(envelope=json.dumps(envelope))
    assert problems(run) == ["Receipt 3 does not verify: its signature does not match its content."]


@pytest.mark.parametrize("removed", [[1], [3], [6], [5, 6], [1, 2, 3, 4, 5, 6]])
def test_removed_receipts_are_found(run, removed):
    run.receipts.filter(sequence__in=removed).delete()
    assert problems(run)


def test_reordered_receipts_are_found(run):
    run.receipts.filter(sequence=2).update(sequence=9)
    assert "removed or moved" in problems(run)[0]


def test_a_receipt_of_another_run_is_found(run):
    foreign = started(main_job()).receipts.get(sequence=2)
    run.receipts.filter(sequence=2).update(envelope=foreign.envelope)
    assert problems(run) == [f"Receipt 2 belongs to the run {foreign.run_id}."]


def test_a_change_of_key_keeps_old_receipts_valid_only_while_the_old_key_is_trusted(
    reviewer, configure
):
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    configure(SIGNING_KEY=private.decode())
    run = started(main_job())
    configure(SIGNING_KEY=None)
    assert "is not trusted" in problems(run)[0]
    configure(TRUSTED_KEYS=[public.decode()])
    run = approved(run, reviewer)
    assert (run.state, problems(run)) == ("completed", [])


def test_the_ledger_receipts_and_logs_hold_no_address(staff, caplog):
    caplog.set_level("DEBUG", "durable_agent")
    provider.after("deliver", OSError("550 ada@example.com"))
    user = staff("boss@example.com", "decide_approval")
    run = approved(started(main_job("ada@example.com")), user, note="Called ada@example.com")
    advance(60)
    rows = [list(model.objects.values()) for model in (Operation, Attempt, Observation)]
    statements = [b64decode(json.loads(r.envelope)["payload"]) for r in Receipt.objects.all()]
    assert fresh(run).reason == "unknown_outcome"
    assert "@example.com" not in f"{rows} {statements} {caplog.text}"


def test_equal_payloads_have_unrelated_hashes():
    started(main_job())
    started(main_job())
    assert len({operation.payload_hash for operation in Operation.objects.all()}) == 4
