import os
from collections import Counter
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from durable_agent.celery import publisher
from durable_agent.store import heartbeat
from durable_agent.store.leases import Lease
from tests.machine.machine import Refunds
from tests.machine.workers import at_work

# For a longer search: MACHINE_SEED=7 MACHINE_SCALE=20 pytest -s tests/machine
SEED = int(os.environ.get("MACHINE_SEED", 0))
SCALE = int(os.environ.get("MACHINE_SCALE", 1))

# Many short rounds reach more states than a long one, in which Hypothesis varies earlier examples.
ROUND = settings(
    stateful_step_count=10,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def explore(database, task, configure, staff, monkeypatch):
    """Runs the machine, and returns in how many examples it reached each state."""
    users = [staff(name, "decide_approval", "resolve_operation") for name in ("ada", "bob")]
    site = SimpleNamespace(task=task, configure=configure, users=users)
    commit = Lease._commit

    def counted_commit(lease, **options):
        if worker := at_work.get():
            worker.begins_a_transaction()
        return commit(lease, **options)

    monkeypatch.setattr(Lease, "_commit", counted_commit)
    monkeypatch.setattr(publisher, "use", lambda action: None)  # The broker loses every message.
    monkeypatch.setattr(heartbeat, "keeping_alive", nullcontext)  # It would beat in real time.

    def explore(contract, openings, *, rounds=1, examples=3, rules=Refunds):
        tally = Counter()
        for round_, opening in product(range(rounds * SCALE), openings):
            machine = seed(f"{SEED} {contract} {opening.__name__} {round_}")(
                lambda opening=opening: rules(site, contract, opening, tally)
            )
            run_state_machine_as_test(machine, settings=settings(ROUND, max_examples=examples))
        print(*(f"{count:6} {state}" for state, count in tally.most_common()), sep="\n")
        return tally

    return explore
