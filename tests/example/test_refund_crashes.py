"""Fifty refunds, each of whose worker processes is killed once Stripe has applied it.

The lookups of half of them fail. All must complete without a person, 25 by the lookup and 25 by the
idempotency key, and the mock of Stripe must hold 50 refunds.
"""

import os
import signal
import sys
import threading
from collections import Counter

import psycopg
import pytest

from tests.example import stripe_mock
from tests.example.proxy import error
from tests.support import services
from tests.workers.harness.processes import Worker
from tests.workers.harness.waiting import eventually

pytestmark = pytest.mark.slow

REFUNDS = 50
POOL = 10

APPROVE_ALL = """
import durable_agent
from durable_agent.runs.runner import run_here
user = User.objects.create_superuser("ada")
for run in Run.objects.all():
    run_here(run.pk)
for approval in Approval.objects.all():
    durable_agent.approve(approval, user=user, digest=approval.digest)
answer = Approval.objects.filter(state="approved").count()
"""
LEDGER = """
answer = {
    "operations": {
        str(one.pk): [one.verdict, [a.result for a in one.attempts.all()], one.effects]
        for one in Operation.objects.all()
    },
    "decisions": [one.action for one in Decision.objects.all()],
    "recorded": {one.stripe_id: one.charge for one in Refund.objects.all()},
}
"""


class Trap:
    """Keeps back the reply to each charge's first refund, and drops it once the caller is dead."""

    def __init__(self, proxy):
        self.proxy, self.caught, self.waiting = proxy, set(), []

    def __call__(self, request):
        reply, charge = self.proxy.forward(request), request.parameters["charge"]
        if charge in self.caught:
            return reply
        self.caught.add(charge)
        self.waiting.append(caller_is_dead := threading.Event())
        caller_is_dead.wait()
        return None

    def spring(self, worker):
        """Waits until every process of the pool is caught, so that each kill hits one refund."""
        eventually(lambda: len(self.waiting) == POOL, "every process to be in a refund")
        waiting, self.waiting, pool = self.waiting, [], worker.pool()
        for pid in pool:
            os.kill(pid, signal.SIGKILL)
        for caller_is_dead in waiting:
            caller_is_dead.set()
        return pool


@pytest.fixture
def start_worker(site):
    options = f"--concurrency {POOL} --include tests.workers.harness.orphans --loglevel info"
    command = [sys.executable, "-m", "celery", "--app", "project", "worker", *options.split()]
    workers = []

    def start():
        workers.append(Worker(command, site.folder / "worker.log", site.environment))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()
        print(worker.log[-20_000:])


def completed(database_url):
    with psycopg.connect(database_url) as connection:
        query = "SELECT count(*) FROM durable_agent_run WHERE state = 'completed'"
        return connection.execute(query).fetchone()[0]


@services.needs("postgresql")
def test_all_complete_with_no_person_and_stripe_holds_one_of_each(
    site, stripe, postgresql_url, start_worker
):
    site.environment |= {"DATABASE_URL": postgresql_url, "LEASE_SECONDS": "5"}
    charges, proxy = [stripe.charge() for _ in range(REFUNDS)], stripe.proxy
    unlisted = set(charges[::2])  # The lookup cannot tell, which leaves only the provider's key.
    proxy.on["create"] = trap = Trap(proxy)
    proxy.on["list"] = lambda request: (
        error(503) if request.parameters["charge"] in unlisted else proxy.forward(request)
    )
    rows = "".join(f"R-{number},{charge},12.50,usd\n" for number, charge in enumerate(charges))
    path = site.file(f"id,charge,amount,currency\n{rows}")
    site.run("manage.py", "migrate")
    site.run("manage.py", "durable", "start", "pay_refund", "record_refund", "--each", path)
    assert site.ask(APPROVE_ALL) == REFUNDS

    worker = start_worker()
    killed = {pid for _ in range(REFUNDS // POOL) for pid in trap.spring(worker)}
    eventually(lambda: completed(postgresql_url) == REFUNDS, "every run to complete")

    refunds, ledger = stripe.refunds(), site.ask(LEDGER)
    assert len(killed) == len(refunds) == REFUNDS
    assert Counter((one["charge"], one["amount"]) for one in refunds) == {
        (charge, 1250): 1 for charge in charges
    }
    assert Counter(request.parameters["charge"] for request in proxy.seen("create")) == {
        charge: 2 if charge in unlisted else 1 for charge in charges
    }
    assert ledger["operations"] == {
        one["metadata"]["operation"]: [
            "healthy",
            ["unknown", "success"] if one["charge"] in unlisted else ["unknown"],
            [one["id"]],
        ]
        for one in refunds
    }
    assert ledger["recorded"] == {one["id"]: one["charge"] for one in refunds}
    assert ledger["decisions"] == ["approve"] * REFUNDS
    assert "all verify" in site.run("manage.py", "durable", "verify")
    assert stripe_mock.KEY not in worker.log
