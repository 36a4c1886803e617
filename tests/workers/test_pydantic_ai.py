"""A pydantic-ai agent whose worker is killed."""

import pytest

from durable_agent import approve, start
from tests.support.model_server import ModelServer, Reply
from tests.workers import pydantic_ai_tasks
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches

pytestmark = [pytest.mark.slow, runs_on(USUAL)]


def script(request):
    if len(request.results) == 2:
        return " ".join(request.results)
    return Reply(calls=[("look" if request.results else "refund", {"order": 7})])


def test_the_agent_finishes_and_repeats_no_request_or_send(site, provider, reviewer, monkeypatch):
    with ModelServer(script) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        include = f"--include={pydantic_ai_tasks.__name__}"
        hold, worker = provider.hold("look"), site.worker(include, LEASE_SECONDS=8)
        worker.ready()
        run = start(pydantic_ai_tasks.answer.s("Refund order 7."))
        approval = eventually(run.approvals.first, "a review")
        approve(approval, user=reviewer, digest=approval.digest)

        hold.reached()
        worker.kill()
        site.worker(include, LEASE_SECONDS=8)

        assert reaches(run, "completed").result == "refund-1 paid"
        assert (provider.counts(), len(server.requests)) == ({"refund": 1, "look": 2}, 3)
