"""Workflows that loop, outlive a deploy or a worker, and share a limit."""

from itertools import accumulate

import pytest
from django.utils import timezone

from durable_agent import approve, notify, reject, start
from durable_agent.models import Run
from tests.workers import set_tasks
from tests.workers.agent_tasks import careless, concurrent, redraft, renamed, scarce, swapped
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches

pytestmark = [pytest.mark.slow, runs_on(USUAL)]


def test_three_drafts_get_three_reviews_and_one_is_sent(site, provider, reviewer):
    site.worker()
    run = start(redraft.s("a refund"))
    pending = run.approvals.filter(state="pending")

    for note in ("a kinder refund", "a shorter refund"):
        reject(eventually(pending.first, "a review"), user=reviewer, note=note)
    last = eventually(pending.first, "the third review")
    approve(last, user=reviewer, digest=last.digest)

    assert reaches(run, "completed").result == "message-1"
    approvals = run.approvals.order_by("created_at")
    assert [(one.state, one.operation.payload.arguments["text"]) for one in approvals] == [
        ("rejected", "Draft 1 for a refund"),
        ("rejected", "Draft 2 for a kinder refund"),
        ("approved", "Draft 3 for a shorter refund"),
    ]
    assert provider.values("send") == ["Draft 3 for a shorter refund"]


def test_a_deploy_may_swap_steps_but_a_renamed_send_blocks(site, provider):
    old = site.worker()
    runs = [reaches(start(one.s()), "waiting", "event") for one in (swapped, renamed)]
    old.kill()

    site.release = 2
    site.worker()
    for run in runs:
        notify(run, "deployed")

    result = reaches(runs[0], "completed").result
    assert result == {"gathered": "a", "polished": "b!", "is_redeployed": True}
    assert "send" in reaches(runs[1], "blocked", "operation_skipped").detail
    assert provider.counts() == {"gather": 1, "polish": 1, "send": 1}


def test_loops_over_sets_go_on_under_other_hash_seeds(site, provider, monkeypatch):
    def restart(seed, release):
        for process in site.processes:
            process.kill()
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        site.release = release
        site.worker(f"--include={set_tasks.__name__}")

    def begin(label):
        return reaches(start(set_tasks.campaign.s(label, set(opted_out))), "waiting", "event")

    opted_out, others = set_tasks.NAMES[:4], set_tasks.NAMES[4:]
    restart(seed=1, release=0)
    runs = {"old": begin("old")}
    restart(seed=2, release=1)
    runs["new"] = begin("new")
    notify(runs["old"], "go")
    eventually(lambda: len(provider.values("send")) == 9, "three more sends")
    reaches(runs["old"], "waiting", "event")
    restart(seed=3, release=1)

    for label, run in runs.items():
        for _ in range(2):
            notify(run, "go")
        result = reaches(run, "completed").result
        ids = {text: f"message-{n}" for n, text in enumerate(provider.values("send"), 1)}
        assert result["sent"] == {name: ids[f"{label} {name}"] for name in others}
        assert result["polished"] == {name: f"{name}!" for name in opted_out}
    assert provider.values("send")[:3] != [f"old {name}" for name in others[:3]]
    assert provider.counts() == {"draft": 2, "polish": 8, "send": 16}


def test_a_request_outside_a_step_is_held_until_a_deploy_moves_it(site, provider):
    old = site.worker()
    run = reaches(start(careless.s()), "waiting", "held")
    assert "tried to send a POST request to 127.0.0.1 outside a step" in run.detail
    assert provider.counts() == {}
    old.kill()

    site.release = 2
    site.worker()
    Run.objects.update(due_at=timezone.now())

    reaches(run, "completed")
    assert provider.counts() == {"gather": 1}


def test_an_async_workflow_goes_on_after_its_worker_is_killed(site, provider):
    run = start(concurrent.s("Hello"))

    site.kill_during("polish")

    assert reaches(run, "completed").result == ["message-1", 2]
    assert provider.counts() == {"draft": 1, "add_one": 1, "polish": 2, "send": 1}


def test_a_limit_holds_across_workers(site, provider):
    for worker in [site.worker("--concurrency=2", LEASE_SECONDS=60) for _ in range(2)]:
        worker.ready()
    holds = [provider.hold("entered") for _ in range(2)]
    runs = [start(scarce.s(number)) for number in range(8)]

    for hold in holds:
        hold.reached()
    eventually(lambda: Run.objects.filter(reason="limit").count() == 6, "the others to wait")
    assert provider.counts() == {"entered": 2}
    for hold in holds:
        hold.release()

    assert [reaches(run, "completed").result for run in runs] == list(range(8))
    moves = [(call.at, 1) for call in provider.calls["entered"]]
    moves += [(call.at, -1) for call in provider.calls["left"]]
    assert max(accumulate(move for _, move in sorted(moves))) == 2
    assert provider.counts() == {"entered": 8, "left": 8}
