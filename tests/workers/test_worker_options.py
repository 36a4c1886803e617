"""Pools, limits and a warm shutdown."""

from unittest import mock

import pytest

from durable_agent import start
from tests.workers import deploy_tasks
from tests.workers.harness.stacks import SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import reaches
from tests.workers.tasks import draft, gather, polish, rationed, send

NEVER = 86_400


@runs_on(USUAL, SERVERLESS)
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_each_pool_runs_chains_on_their_wake_ups_alone(site, provider, pool):
    site.worker(f"--pool={pool}", "--concurrency=3", SWEEP_SECONDS=NEVER, LEASE_SECONDS=60).ready()
    job = gather.s("Hello") | draft.s() | send.s().set(priority=3)

    runs = [start(job) for _ in range(6)]

    results = {reaches(run, "completed").result for run in runs}
    assert results == {f"message-{number}" for number in range(1, 7)}
    assert provider.counts() == {"gather": 6, "draft": 6, "send": 6}


@runs_on(USUAL)
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
@pytest.mark.slow
def test_a_warm_shutdown_hands_the_run_back_between_steps(site, provider, pool):
    drafting = provider.hold("draft")
    leaving = site.worker(f"--pool={pool}", name="leaving", LEASE_SECONDS=NEVER)
    run = start(draft.s("Hello") | polish.s())
    drafting.reached()

    leaving.shut_down()
    drafting.release()

    assert leaving.exit_status() == 0
    assert reaches(run, "queued").crashes == 0
    assert provider.counts() == {"draft": 1}
    site.worker(name="heir")
    assert reaches(run, "completed").result == "Draft 1 for Hello!"
    assert provider.counts() == {"draft": 1, "polish": 1}


@runs_on(USUAL)
@pytest.mark.slow
def test_the_settings_time_limits_count_for_each_step_and_replay_nothing(site, provider):
    site.configure(task_soft_time_limit=2, task_time_limit=3, imports=[deploy_tasks.__name__])
    worker = site.worker()

    assert reaches(start(deploy_tasks.converse.s(3, 1.1)), "completed").result == {"passes": 1}
    assert "time limit" not in worker.log

    assert reaches(start(deploy_tasks.hang_once.s()), "completed").result == 2
    assert provider.counts() == {"answer": 3, "hang": 2, "warned": 1}
    assert "Hard time limit (3s) exceeded" in worker.log


@runs_on(USUAL)
@pytest.mark.slow
def test_a_workers_time_limit_counts_for_each_step_under_gevent(site, provider):
    site.configure(imports=[deploy_tasks.__name__])
    worker = site.worker("--pool=gevent", "--concurrency=2", "--time-limit=2")
    provider.hold("draft")

    talk, hung = start(deploy_tasks.converse.s(3, 1.1)), start(draft.s("Hello"))

    assert reaches(talk, "completed").result == {"passes": 1}
    reaches(hung, "blocked", "unknown_outcome")
    assert worker.log.count("Hard time limit (2.0s) exceeded") == 1


@runs_on(USUAL)
def test_a_worker_leaves_a_version_with_no_order_that_came_after_it(site, provider):
    site.configure(imports=[deploy_tasks.__name__])
    earlier = start(deploy_tasks.named.s().set(countdown=3600))
    site.release = 2
    site.worker().ready()

    known = start(deploy_tasks.named.s())  # By a web process that is not yet replaced.
    with mock.patch.object(deploy_tasks.named, "version", "cedar"):
        later = start(deploy_tasks.named.s())

    assert reaches(known, "completed").result == earlier.version == "oak"
    assert "cedar" in reaches(later, "waiting", "unknown_task").detail


@runs_on(USUAL)
def test_a_queued_step_runs_after_a_deploy_has_lifted_its_rate_limit(site, provider):
    run = start(rationed.s(1))

    site.configure(task_annotations={rationed.name: {"rate_limit": None}})
    site.worker()

    assert reaches(run, "completed").result == 2
    assert provider.counts() == {"rationed": 1}
