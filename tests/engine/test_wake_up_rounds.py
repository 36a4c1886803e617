"""What one wake-up does in this process: when it is dropped, and when its time is used up."""

import time

import pytest

from durable_agent import StepTask, start
from durable_agent.celery import surplus, wakeups
from durable_agent.models import Run
from durable_agent.runs import runner
from durable_agent.worker.tasks import wake
from tests.conftest import on_postgresql
from tests.support.world import fresh

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


@pytest.fixture
def step(task, monkeypatch):
    def step(seconds: float = 0) -> None:
        time.sleep(seconds)

    monkeypatch.setattr(wakeups, "publish_wake_up", lambda run_id, route: None)
    return task(StepTask, step)


@pytest.fixture
def is_taken(step, monkeypatch):
    """Delivers a wake-up to a lane with a backlog, whose worker has just passed on its share."""
    monkeypatch.setattr(runner, "TURN_SECONDS", 0)
    run, *_ = [start(step.s()) for _ in range(10)]

    def is_taken(*sent):
        before = Run.objects.filter(state="completed").count()
        wake.apply([str(run.id), run.lane, *sent], throw=True)
        return Run.objects.filter(state="completed").count() > before

    long_ago = time.time()
    assert all(is_taken(0, long_ago) for _ in range(surplus.MAX_FOR_A_LANE))
    assert not is_taken(0, long_ago)
    return is_taken


def test_a_wake_up_that_was_sent_since_begins_a_new_round(is_taken):
    assert (is_taken(0, time.time()), is_taken(0, 1.0)) == (True, True)


def test_a_wake_up_of_another_priority_or_with_no_time_is_kept(is_taken):
    assert (is_taken(3, 1.0), is_taken(), is_taken("a", None)) == (True, True, True)


def test_a_clock_that_is_set_back_does_not_drop_every_wake_up(is_taken, monkeypatch):
    earlier = time.time() - 3600
    monkeypatch.setattr(time, "time", lambda: earlier)
    assert is_taken(0, earlier)


def test_where_celery_counts_the_time_a_step_starts_only_near_the_top_of_it(step, monkeypatch):
    monkeypatch.setattr(wake, "time_limit", 2)
    run = start(step.si(0.15) | step.si())

    wake.apply([str(run.id), run.lane], throw=True)

    assert (fresh(run).state, run.steps.count()) == ("queued", 1)
