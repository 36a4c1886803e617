"""Async code under the pools whose threads are greenlets."""

from importlib.util import find_spec

import pytest

from durable_agent import cancel, start
from tests.support.model_server import ModelServer, Reply
from tests.workers import green_tasks
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import reaches
from tests.workers.tasks import read_note

pytestmark = [pytest.mark.slow, runs_on(USUAL)]


@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
def test_async_tasks_use_the_orm_side_by_side_with_each_other_and_sync_ones(site, provider, pool):
    if not find_spec(pool):
        pytest.skip(f"{pool} is not installed.")
    worker = site.worker(f"--include={green_tasks.__name__}", f"--pool={pool}", "--concurrency=8")
    holds, runs = [], []
    for task in (green_tasks.send_note, green_tasks.gathering, green_tasks.with_its_own_loop):
        holds.append(provider.hold("send_note"))
        runs.append(start(task.s(f"note {len(runs)}")))
        holds[-1].reached()

    assert reaches(start(read_note.s(0)), "completed").result == "missing"
    for hold in holds:
        hold.release()

    results = [reaches(run, "completed").result for run in runs]
    assert results == ["note 0", ["note 1", 7], "note 2"]
    assert provider.counts() == {"send_note": 3, "add_one": 1, "read_note": 1}

    if pool == "gevent":  # The eventlet pool has no time limits.
        overdue = start(green_tasks.overdue.s())
        worker.logs("Hard time limit")
        cancel(overdue)
    worker.shut_down()
    assert worker.exit_status() == 0


def test_agents_of_both_frameworks_work_at_once_under_gevent(site, provider, monkeypatch):
    from tests.integrations.openai_agents import worker_tasks
    from tests.workers import pydantic_ai_tasks

    def script(request):
        if request.results:
            return request.results[-1]
        return Reply(calls=[("look", {"order": 7})]) if "look" in request.tools else "Hello"

    with ModelServer(script) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        include = f"--include={pydantic_ai_tasks.__name__},{worker_tasks.__name__}"
        hold = provider.hold("look")
        site.worker(include, "--pool=gevent", "--concurrency=4", LEASE_SECONDS=60)
        held = start(pydantic_ai_tasks.answer.s("Where is order 7?"))
        hold.reached()
        others = [start(pydantic_ai_tasks.answer.s("And 8?")), start(worker_tasks.converse.s("Hi"))]

        assert [reaches(run, "completed").result for run in others] == ["paid", "Hello"]
        hold.release()
        assert reaches(held, "completed").result == "paid"
        assert (provider.counts(), len(server.requests)) == ({"look": 2}, 5)
