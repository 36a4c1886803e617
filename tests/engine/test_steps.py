"""Checkpoints, replay and the error table."""

import pytest
from celery import Task
from django.db import transaction

import durable_agent
from durable_agent import Backoff, Conflict, NotSent, PaidTask, Refused, StepTask, current
from durable_agent.models import Step
from tests.conftest import on_postgresql
from tests.site.models import Note
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


def add(x: int, y: int = 1) -> int:
    provider.call("add", (x, y))
    return x + y


def test_results_flow_down_a_chain_with_partial_and_immutable_signatures(task):
    step = task(StepTask, add)
    run = started(step.s(1) | step.s(y=10) | step.si(5, 5) | step.s(100))
    assert provider.received["add"] == [(1, 1), (2, 10), (5, 5), (10, 100)]
    assert run.result == 110
    assert [s.name for s in run.steps.all()] == ["test.add", *(f"test.add#{n}" for n in (2, 3, 4))]


def test_after_a_crash_only_the_unstored_step_runs_again(task):
    step = task(StepTask, add)
    provider.after("add", None, Crash())
    run = started(step.s(1) | step.s() | step.s())
    advance(29)
    assert fresh(run).state == "running"
    advance(2)
    assert [x for x, _ in provider.received["add"]] == [1, 2, 2, 3]
    assert fresh(run).result == 4


def test_three_crashes_with_no_progress_block_the_run_until_it_is_resumed(task):
    provider.after("add", Crash(), Crash(), Crash())
    run = started(task(StepTask, add).s(1))
    for _ in range(5):
        advance(31)
    assert (fresh(run).state, fresh(run).reason) == ("blocked", "crash_loop")
    assert provider.count("add") == 3
    durable_agent.resume(run)
    drain()
    assert fresh(run).result == 2


def test_crashes_in_different_steps_do_not_add_up(task):
    step = task(StepTask, add)
    provider.after("add", *[Crash(), Crash(), None] * 2)
    run = started(step.s(1) | step.s())
    for _ in range(4):
        advance(31)
    assert fresh(run).result == 3


@pytest.mark.parametrize("error", [OSError("down"), ValueError("odd"), NotSent("busy")])
def test_an_error_that_may_pass_is_retried_after_a_wait(task, error):
    provider.before("add", error)
    run = started(task(StepTask, add, retries=Backoff(first=60)).s(1))
    assert (run.state, run.reason) == ("waiting", "retry")
    advance(20)
    assert fresh(run).state == "waiting"
    advance(41)
    assert fresh(run).result == 2


@pytest.mark.parametrize("error", [TypeError("bug"), KeyError("bug"), Refused("no")])
def test_an_error_that_needs_a_fix_fails_at_once_and_resume_goes_on_from_there(task, error):
    step = task(StepTask, add)
    provider.before("add", None, error)
    result = (step.s(1) | step.s()).delay()
    drain()
    run = Step.objects.first().run
    assert (run.state, run.error.name) == ("failed", type(error).__name__)
    with pytest.raises(type(error)) as raised:
        result.get(timeout=1)
    assert raised.value.args == error.args

    durable_agent.resume(run)
    assert step.AsyncResult(result.id).state == "PENDING"
    drain()
    assert step.AsyncResult(result.id).get(timeout=1) == 3
    assert [x for x, _ in provider.received["add"]] == [1, 2]


def test_retries_end_after_the_last_attempt(task):
    provider.after("add", *[OSError()] * 9)
    run = started(task(StepTask, add, retries=Backoff(attempts=3, first=0)).s(1))
    assert (run.state, provider.count("add"), run.steps.get().attempts) == ("failed", 3, 3)


def test_retries_end_at_the_deadline(task):
    provider.after("add", *[OSError()] * 9)
    run = started(task(StepTask, add, retries=Backoff(9, first=10, max=10, deadline=25)).s(1))
    for _ in range(5):
        advance(11)
    assert (fresh(run).state, provider.count("add")) == ("failed", 3)


def test_a_retry_waits_as_long_as_the_provider_asks(task):
    provider.before("add", NotSent("busy", retry_after=1000))
    run = started(task(StepTask, add).s(1))
    advance(990)
    assert fresh(run).state == "waiting"
    advance(11)
    assert fresh(run).state == "completed"


def test_current_counts_attempts_and_keeps_its_key(task):
    def look():
        provider.call("look", (current().run_id, current().attempt, current().idempotency_key))

    provider.after("look", OSError(), Crash())
    run = started(task(StepTask, look, retries=Backoff(first=0)).s())
    advance(31)
    key = provider.received["look"][0][2]
    assert provider.received["look"] == [(run.id, attempt, key) for attempt in (1, 2, 3)]


def write_note(text: str) -> None:
    Note.objects.create(text=text)
    provider.call("wrote")


@pytest.mark.parametrize("mishap", [Crash(), OSError()])
def test_an_atomic_step_writes_once(task, mishap):
    provider.after("wrote", mishap)
    run = started(task(StepTask, write_note, atomic=True).s("hello"))
    advance(31)
    assert (fresh(run).state, provider.count("wrote")) == ("completed", 2)
    assert Note.objects.count() == 1


def test_an_atomic_step_is_not_repeated_for_an_error_after_its_commit(task, database):
    def write_then_notify():
        Note.objects.create(text="hello")
        transaction.on_commit(lambda: provider.call("notify"), using=database)

    provider.before("notify", OSError())
    run = started(task(StepTask, write_then_notify, atomic=True).s())
    advance(31)
    assert (fresh(run).state, Note.objects.count()) == ("completed", 1)


def test_a_crash_inside_a_plain_task_blocks_and_resume_repeats_it(task):
    provider.after("add", None, Crash())
    run = started(task(StepTask, add).s(1) | task(Task, add, name="test.plain").s())
    advance(31)
    advance(31)
    assert (fresh(run).reason, provider.count("add")) == ("interrupted", 2)
    durable_agent.resume(run)
    drain()
    assert (fresh(run).result, provider.count("add")) == (3, 3)


def test_a_stored_step_with_other_input_blocks_and_names_the_argument(task):
    step = task(StepTask, add)
    provider.before("add", None, None, TypeError())
    run = started(step.s(1) | step.s() | step.s())
    run.steps.filter(position=0).update(result_json="7")
    durable_agent.resume(run)
    drain()
    assert fresh(run).reason == "input_changed"
    assert "add#2 was stored with another value for x" in fresh(run).detail
    assert provider.count("add") == 2


def test_a_paid_step_that_a_deploy_made_free_is_not_repeated(task):
    provider.before("add", NotSent())
    run = started(task(PaidTask, add).s(1))
    task(StepTask, add)
    advance(5)
    assert (fresh(run).state, provider.count("add")) == ("blocked", 0)


def test_a_run_waits_for_a_worker_that_knows_its_task(task):
    step = task(StepTask, add)
    run = started(step.s(1) | step.app.signature("test.later"))
    assert (run.state, run.reason) == ("waiting", "unknown_task")
    task(StepTask, add, name="test.later")
    advance(16)
    assert fresh(run).result == 3


def test_a_cancelled_run_stores_no_further_step(task):
    step = task(StepTask, add)
    run = durable_agent.start(step.s(1) | step.s())
    provider.after("add", lambda: durable_agent.cancel(run))
    drain()
    assert (fresh(run).state, run.steps.count(), provider.count("add")) == ("cancelled", 0, 1)
    with pytest.raises(Conflict, match="is cancelled"):
        durable_agent.resume(run)
