"""Gather, draft, approve and send, on each database."""

import pytest

from durable_agent.models import Run
from durable_agent.reports import verification
from tests.site.tasks import Reply, main_job
from tests.support.world import approved, drain, pending

pytestmark = pytest.mark.usefixtures("database")


def test_an_ordinary_chain_waits_for_approval_and_then_sends_once(provider, reviewer):
    result = main_job("Hello").delay()
    drain()
    run = Run.objects.get()
    assert (run.state, run.reason, result.state) == ("waiting", "approval", "PENDING")
    assert pending(run).content["reply"]["body"] == "Re: Hello"
    assert provider.count("deliver") == 0

    run = approved(run, reviewer)

    assert (run.state, run.result, result.get(timeout=1)) == ("completed", "message-1", "message-1")
    assert provider.received["deliver"] == [Reply(to="ada@example.com", body="Re: Hello")]
    assert (provider.count("gather"), provider.count("draft")) == (1, 1)
    assert [one.verdict for one in run.operations.all()] == ["healthy", "healthy"]
    kinds = [receipt.kind for receipt in run.receipts.all()]
    assert kinds == ["intent", "outcome", "decision", "intent", "outcome", "closing"]
    assert verification.problems(run) == []
