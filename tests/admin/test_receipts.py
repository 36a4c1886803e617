"""Reading a receipt, and seeing whether to believe it."""

import json
from base64 import b64decode, b64encode

import pytest

from durable_agent.models import Receipt
from durable_agent.templatetags import durable_receipts
from tests.admin.pages import list_url, url
from tests.conftest import on_sqlite
from tests.site.tasks import main_job
from tests.support.world import approved, started


@pytest.fixture
def receipt(reviewer):
    return approved(started(main_job()), reviewer).receipts.get(kind="decision")


def store(receipt, envelope):
    Receipt.objects.filter(pk=receipt.pk).update(envelope=envelope)


def test_a_receipt_shows_its_statement_and_that_the_chain_verifies(database, visitor, receipt):
    auditor = visitor("view_receipt")

    page = auditor.open(url(receipt))

    assert "action approve" in page.text
    assert "name reviewer" in page.text
    assert "The run's chain of receipts verifies," in page.text
    assert len(auditor.open(list_url(Receipt), q=str(receipt.run_id)).rows) == 6
    assert auditor.open(list_url(Receipt), kind__exact="decision").rows == [receipt]


@on_sqlite
def test_a_changed_receipt_is_shown_as_not_to_be_relied_on(database, root, receipt):
    envelope = json.loads(receipt.envelope)
    changed = b64decode(envelope["payload"]).replace(b"reviewer", b"mallory")
    store(receipt, json.dumps({**envelope, "payload": b64encode(changed).decode()}))

    page = root.open(url(receipt))

    assert "Do not rely on this receipt: its signature does not match" in page.text
    assert "name mallory" in page.text
    for row in (receipt, receipt.run.receipts.first(), receipt.run):
        assert "does not verify. Receipt 3 does not verify" in root.open(url(row)).text
    for row in (receipt, receipt.run, receipt.operation):
        listed = root.open(url(row)).html
        assert listed.count(">does not verify<") == 1
        assert listed.count(">signed<") >= 2


@on_sqlite
def test_a_good_envelope_in_another_place_does_not_verify(database, root, receipt):
    store(receipt, receipt.run.receipts.first().envelope)

    assert "It was signed for another run, or another place" in root.open(url(receipt.run)).text


@on_sqlite
@pytest.mark.parametrize("envelope", ["", "[]", '{"payload": 1}', '{"payload": "////"}'])
def test_an_envelope_that_cannot_be_read_still_has_a_page(database, root, receipt, envelope):
    store(receipt, envelope)

    assert "it is not a DSSE envelope" in root.open(url(receipt)).text


@on_sqlite
def test_a_long_chain_is_left_to_the_command(database, root, receipt, monkeypatch):
    monkeypatch.setattr(durable_receipts, "MAX_CHAIN", 5)
    for row in (receipt, receipt.run):
        text = root.open(url(row)).text
        assert ("too long to check here" in text, "receipts verifies" in text) == (True, False)
