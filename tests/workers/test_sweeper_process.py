"""The sweeper lives exactly as long as its worker."""

import os
import signal

import pytest

from durable_agent import start
from tests.workers.harness.stacks import SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches, run_behind
from tests.workers.tasks import add_one

pytestmark = pytest.mark.slow


def sweeps(worker):
    """Its sweeper's process id, once that has ended a wait for a timer."""
    assert reaches(start(add_one.s(1).set(countdown=0.01)), "completed").result == 2
    (pid,) = worker.sweepers()
    return pid


@runs_on(SERVERLESS)
def test_a_killed_sweeper_is_replaced(site):
    worker = site.worker()
    first = sweeps(worker)

    os.kill(first, signal.SIGKILL)

    assert sweeps(worker) != first


@runs_on(SERVERLESS)
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "warm"])
def test_the_sweeper_ends_with_its_worker(site, ending):
    worker = site.worker()
    sweeps(worker)

    worker.leader.send_signal(ending)

    worker.exit_status()
    assert eventually(lambda: not worker.sweepers(), "the sweeper to end")


@runs_on(USUAL)
def test_a_revoke_that_comes_while_the_sweeper_is_away_is_kept(site):
    worker = site.worker()
    result = add_one.s(1).set(countdown=3600).delay()

    os.kill(sweeps(worker), signal.SIGKILL)
    site.app.control.revoke(result.id)

    assert reaches(run_behind(result), "cancelled").detail == "Revoked through Celery."
