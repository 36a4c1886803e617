"""Steps of one run that are in flight together when their worker dies, or runs out of time."""

import pytest

from durable_agent import start
from tests.workers import branch_tasks
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches

pytestmark = [pytest.mark.slow, runs_on(USUAL)]

OPTIONS = f"--include={branch_tasks.__name__}"


def test_a_worker_is_killed_with_ten_calls_in_flight(site, provider):
    firsts = [provider.hold("first") for _ in range(10)]
    seconds = [provider.hold("second") for _ in range(4)]
    worker = site.worker(OPTIONS)
    run = start(branch_tasks.ten_branches.s())
    for hold in firsts:
        hold.reached()
    # Four branches get ahead, in another order than that of their calls, to calls that are alike.
    for first, second in zip(firsts[::-3], seconds, strict=True):
        first.release()
        second.reached()
    ahead = [hold.call.value for hold in firsts[::-3]]
    assert run.operations.filter(state="in_flight").count() == 10
    seconds[1].release()
    eventually(lambda: run.steps.filter(state="completed").count() == 5, "a second call's result")
    worker.kill()
    site.worker(OPTIONS)

    results = reaches(run, "completed").result
    for number, ((own, answer), _) in enumerate(results):
        assert own == number == provider.values("first")[answer - 1]
        assert provider.values("first").count(number) == (1 if number in ahead else 2)
    assert results[ahead[1]][1] == [0, 2]
    assert len({answer for _, (_, answer) in results}) == 10
    assert provider.counts() == {"first": 16, "second": 13}


def test_a_time_limit_ends_each_body_that_is_still_running(site):
    site.worker(OPTIONS, "--soft-time-limit=1.5")
    assert reaches(start(branch_tasks.too_long.s()), "completed").result == [True, 0, True]
