"""A step that needs another queue, limit, priority or time travels in a message of its own."""

import time

import kombu
import pytest

from durable_agent import start
from tests.workers.harness.stacks import ON_THE_MODULE_SITE
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import add_one, elsewhere, gather, polish, rationed

pytestmark = ON_THE_MODULE_SITE


@pytest.fixture(scope="module")
def site(module_site):
    module_site.worker(name="main", LEASE_SECONDS=60)
    module_site.worker(name="other", queue=module_site.broker.other, LEASE_SECONDS=60)
    return module_site


def whereabouts(provider):
    calls = [call for some in provider.calls.values() for call in some]
    return [call.worker for call in sorted(calls, key=lambda call: call.value)]


def test_task_routes_move_a_run_to_another_worker_and_back(site, provider):
    run = start(add_one.s(0) | elsewhere.s() | elsewhere.s() | add_one.s())

    assert reaches(run, "completed").result == 4
    assert whereabouts(provider) == ["main", "other", "other", "main"]


def test_the_queue_of_a_signature_wins_over_task_routes(site, provider):
    main, other = site.broker.main, site.broker.other
    run = start(add_one.s(0).set(queue=other) | elsewhere.s().set(queue=main) | elsewhere.s())

    assert reaches(run, "completed").result == 3
    assert whereabouts(provider) == ["other", "main", "other"]


def test_the_message_carries_the_steps_limits_and_priority(site):
    options = {"queue": site.broker.unread, "priority": 6, "time_limit": 50, "soft_time_limit": 40}
    start(add_one.s(0) | add_one.s().set(**options))

    message, *_ = eventually(lambda: site.take_messages(site.broker.unread), "the hand-over")

    assert (message.headers["timelimit"], message.properties["priority"]) == ([50, 40], 6)


def test_a_steps_own_time_limit_interrupts_it(site, provider):
    provider.hold("polish")
    run = start(gather.s("Hello") | polish.s().set(soft_time_limit=2))

    assert reaches(run, "completed").result == "Hello!"
    assert provider.counts() == {"gather": 1, "polish": 2}
    assert [step.failures for step in run.steps.all()] == [0, 1]


def test_steps_with_the_same_time_limit_share_a_message_and_each_has_all_of_it(site, provider):
    holds = [provider.hold("add_one") for _ in range(2)]
    run = start(add_one.s(0).set(soft_time_limit=2) | add_one.s().set(soft_time_limit=2))
    for hold in holds:
        hold.reached()
        time.sleep(1.1)
        hold.release()

    assert reaches(run, "completed").result == 2
    assert provider.counts() == {"add_one": 2}
    assert f"Run {run.id}" not in site.processes[0].log  # As it would say of a hand-over.


def test_a_rate_limit_spaces_the_steps_of_all_runs(site, provider):
    began = time.monotonic()
    runs = [start(add_one.s(0) | rationed.s() | rationed.s()) for _ in range(2)]

    assert [reaches(run, "completed").result for run in runs] == [3, 3]
    assert provider.counts() == {"add_one": 2, "rationed": 4}
    # Before kombu 5.7, a worker that has been idle lets the first two through at once.
    at_once = 1 if kombu.VERSION >= (5, 7) else 2
    assert provider.calls["rationed"][-1].at - began >= 4 - at_once


def test_a_countdown_delays_its_step(site, provider):
    run = start(add_one.s(0) | add_one.s().set(countdown=2))

    assert reaches(run, "completed").result == 2
    first, second = provider.calls["add_one"]
    assert second.at - first.at >= 2
