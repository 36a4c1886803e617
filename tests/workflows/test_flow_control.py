"""Limits, priorities, deadlines, schedules and large values."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from celery.beat import ScheduleEntry, Scheduler
from django.db import connections
from django.db.models import F
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import Limit, PaidTask, StepTask, db
from durable_agent.models import Bucket, Run, Slot, Step
from durable_agent.runs import runner
from durable_agent.store import claims
from durable_agent.sweeper import sweeps
from durable_agent.worker import beat
from tests.conftest import on_postgresql
from tests.site import app
from tests.support.provider import Crash, provider
from tests.support.races import race
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


def work(tenant: str = "") -> None:
    provider.call("work", tenant)


@pytest.mark.parametrize("base", [StepTask, PaidTask])
def test_a_concurrent_limit_holds_others_of_its_key_until_the_holder_ends(task, base):
    step = task(base, work, limit=Limit(concurrent=1, key=lambda tenant: tenant))
    runs = [durable_agent.start(step.s(tenant)) for tenant in "aab"]

    def meanwhile():
        drain()
        provider.call("seen", [fresh(run).reason or fresh(run).state for run in runs])

    provider.after("work", meanwhile)
    drain()
    assert provider.received["seen"] == [["running", "limit", "completed"]]
    assert provider.received["work"] == ["a", "b", "a"]
    advance(31)
    assert not Bucket.objects.exists()


@pytest.mark.parametrize("used_before", [False, True])
def test_two_workers_cannot_both_take_the_last_slot(task, used_before):
    step = task(StepTask, work, limit=Limit(per_second=0.01))
    if used_before:
        started(step.s())
        Bucket.objects.update(starts=[])
    for _ in range(2):
        durable_agent.start(step.s())
    sides = [partial(runner.drive, claims.claim(), lambda: False) for _ in range(2)]
    for side in race(*sides, after="INSERT durable_agent_slot"):
        side.result()
    assert provider.count("work") == used_before + 1


def test_a_dead_workers_slot_ends_with_its_lease(task):
    step = task(PaidTask, work, limit=Limit(concurrent=1))
    first, second = durable_agent.start(step.s()), durable_agent.start(step.s())
    lease = claims.claim(run_id=first.pk)
    provider.after("work", drain)  # The second joins the line, and then the first's worker dies.
    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        patch.setattr("durable_agent.sends.limits.leave", lambda *_: provider.call("leave"))
        provider.before("leave", Crash())
        runner.drive(lease, lambda: False)
    advance(10)
    assert fresh(second).reason == "limit"
    advance(21)
    assert fresh(second).state == "completed"


def test_a_rate_admits_so_many_in_each_span(task):
    step = task(StepTask, work, limit=Limit(per_second=0.01))
    for _ in range(3):
        durable_agent.start(step.s())
    counts = []
    for seconds in (0, 50, 51, 101):
        advance(seconds)
        counts.append(provider.count("work"))
    assert counts == [1, 1, 2, 3]


def test_a_newcomer_does_not_pass_those_in_line(task):
    step = task(StepTask, work, limit=Limit(per_second=0.01))
    started(step.s("first"))
    started(step.s("in line"))
    Bucket.objects.update(starts=[])  # There is room again, and no sweep has seen it yet.
    started(step.s("newcomer"))
    advance(0)
    assert provider.received["work"] == ["first", "in line"]


def test_cancelled_runs_leave_the_line(task):
    step = task(StepTask, work, limit=Limit(per_second=0.01))
    _, *cancelled, last = (started(step.s(name)) for name in "abcd")
    for run in cancelled:
        durable_agent.cancel(run)
    advance(101)
    assert fresh(last).state == "completed"


def test_a_run_that_is_called_and_does_not_come_lets_the_next_pass(task):
    step = task(StepTask, work, limit=Limit(per_second=0.01))
    _, _, last = (started(step.s(name)) for name in "abc")
    for seconds in (101, 6):
        Bucket.objects.update(starts=[], due_at=db.Now())
        Slot.objects.update(called_at=F("called_at") - timedelta(seconds=seconds))
        sweeps.sweep()
    assert fresh(last).state == "queued"


def test_runs_that_wait_under_limits_add_nothing_to_an_idle_sweep(task, database):
    def queries():
        with CaptureQueriesContext(connections[database]) as captured:
            sweeps.sweep()
        return len(captured)

    step, idle = (
        task(StepTask, work, limit=Limit(per_second=0.001, key=lambda tenant: tenant)),
        queries(),
    )
    for tenant in "aabbcc":
        started(step.s(tenant))
    assert queries() == idle


def test_the_most_urgent_run_of_a_lane_goes_first(task):
    step = task(StepTask, work)
    for priority in (None, 3, 9):
        durable_agent.start(step.s(str(priority)).set(priority=priority))
    drain()
    assert provider.received["work"] == ["9", "3", "None"]


def test_a_run_past_its_deadline_is_cancelled_and_sends_nothing(workflow, post, reviewer):
    @workflow(deadline=100)
    def slow():
        post("hi")

    by_task, by_start = started(slow.s()), started(post.s("hi"), deadline=1000)
    advance(101)
    assert (fresh(by_task).state, fresh(by_start).state) == ("cancelled", "waiting")
    Run.objects.filter(pk=by_start.pk).update(deadline_at=by_task.created_at)
    approved(by_start, reviewer)
    advance(0)
    assert (fresh(by_start).detail, provider.count("post")) == ("The run passed its deadline.", 0)


def test_a_doubled_tick_starts_one_run(task, monkeypatch):
    step, clock = task(StepTask, work), iter([600, 659, 660])
    monkeypatch.setattr(beat, "time", type("Clock", (), {"time": lambda: next(clock)}))
    for _ in range(3):
        beat.key_by_tick(scheduler := Scheduler(app, lazy=True))
        scheduler.apply_async(ScheduleEntry("tidy", step.name, schedule=60, app=app))
    assert Run.objects.count() == 2


@on_postgresql
def test_large_values_go_by_reference_and_are_checked_against_their_hash(
    settings, configure, tmp_path, post, write, reviewer
):
    folder = {
        "BACKEND": "django.core.files.storage.FileSystemStorage",
        "OPTIONS": {"location": tmp_path},
    }
    settings.STORAGES = {**settings.STORAGES, "values": folder}
    configure(STORAGE="values")
    text = "a" * 200_000
    run = started(write.s(text) | post.s())
    assert max(len(run.plan_json), len(Step.objects.first().result_json)) < 200
    assert pending(run).content["text"].startswith(text)

    file = Path(tmp_path, Step.objects.first().result_json.rpartition(":")[2])
    original = file.read_bytes()
    file.write_bytes(original.replace(b"a", b"b"))
    assert "does not match its hash" in approved(run, reviewer).detail
    file.write_bytes(original)
    advance(16)
    assert provider.received["post"] == [f"{text}, draft 1"]
