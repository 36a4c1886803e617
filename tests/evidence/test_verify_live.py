"""`verify` on the database."""

import pytest

from durable_agent.management.evidence import verify
from durable_agent.models import Receipt
from durable_agent.reports import evidence_rows
from tests.site.tasks import gather, main_job
from tests.support.world import approved, started


def test_it_counts_what_it_checked_across_batches(database, manage, reviewer, monkeypatch):
    monkeypatch.setattr(evidence_rows, "BATCH", 2)
    for _ in range(3):
        approved(started(main_job()), reviewer)
    started(gather.s("No receipts."))
    ran = manage("verify")
    assert (ran.code, ran.out) == (0, "Checked 18 receipts of 3 runs: all verify.\n")


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("tamper", "finding"),
    [
        (lambda receipts: receipts.filter(sequence=2).update(envelope="{}"), "does not verify"),
        (lambda receipts: receipts.filter(sequence=2).delete(), "removed or moved"),
        (lambda receipts: receipts.delete(), "attempts number 1 in the database, but 0 in its"),
    ],
)
def test_it_names_the_run_whose_receipts_were_changed(manage, reviewer, tamper, finding):
    approved(started(main_job()), reviewer)
    run = approved(started(main_job()), reviewer)
    tamper(Receipt.objects.filter(run=run))
    ran = manage("verify", "--json")
    [problem] = ran.json["problems"]
    assert (ran.code, ran.json["ok"], ran.json["runs"]) == (1, False, 2)
    assert problem["run"] == str(run.id)
    assert finding in problem["findings"][0]


@pytest.mark.django_db(transaction=True)
def test_the_list_of_problems_is_bounded(manage, monkeypatch):
    monkeypatch.setattr(verify, "MAX_LISTED", 1)
    for _ in range(3):
        started(main_job())
    Receipt.objects.all().delete()
    ran = manage("verify")
    assert "And 2 more runs." in ran.out
    assert ran.err == "The receipts of 3 runs do not verify."
