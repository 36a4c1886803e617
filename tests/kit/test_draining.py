import asyncio

import pytest
from celery import Task
from django.db import IntegrityError, transaction

import durable_agent
from durable_agent import (
    Backoff,
    Conflict,
    Limit,
    PaidTask,
    Review,
    SendTask,
    StepTask,
    approval,
    parallel,
    sleep,
    start,
)
from tests.site.models import Note
from tests.site.tasks import Reply, deliver, gather, main_job
from tests.support.world import fresh


def echo(value: int) -> int:
    return value


def test_the_main_job_runs_up_to_its_approval_and_on(anywhere, durable, reviewer, provider):
    run = start(main_job())
    assert not durable.calls(gather)
    durable.drain()
    assert (fresh(run).reason, provider.count("deliver")) == ("approval", 0)
    durable.approve(run, reviewer, edits={"body": "Tomorrow."}, note="Shorter.")
    assert (run.state, run.result) == ("completed", "message-1")
    assert durable.calls(deliver) == [(Reply(to="ada@example.com", body="Tomorrow."),)]


def test_a_result_stands_for_its_run(durable, reviewer):
    result = main_job().delay()
    with pytest.raises(pytest.fail.Exception, match="would wait for ever"):
        result.get()
    assert durable.approve(result, reviewer).state == "completed"
    assert result.get() == "message-1"


def test_a_rejection_carries_its_note(durable, reviewer):
    run = durable.reject(start(main_job()), reviewer, note="Too curt.")
    assert run.state == "rejected"
    assert "Too curt." in run.detail
    with pytest.raises(pytest.fail.Exception, match=r"Nothing in .* it is rejected"):
        durable.approve(run, reviewer)


def test_approvals_of_descendants_are_decided_in_turn(durable, workflow, staff):
    @workflow
    def child(number: int) -> int:
        return approval(number, title="Fine?", review=Review(quorum=2))

    @workflow
    def parent() -> list[int]:
        return parallel([child.s(1), child.s(2)])

    ada, bob = staff("ada", "decide_approval"), staff("bob", "decide_approval")
    run = start(parent.s())
    states = [durable.approve(run, user).state for user in (ada, ada, bob, bob)]
    assert (states, run.result) == (["waiting", "waiting", "waiting", "completed"], [1, 2])


def test_sending_is_as_the_settings_say_until_it_is_enabled(durable, settings, reviewer):
    del settings.DURABLE_AGENT
    run = durable.approve(start(main_job()), reviewer)
    durable.advance(86_400)
    assert fresh(run).reason == "sending_closed"
    durable.enable_sending()
    durable.drain()
    assert fresh(run).state == "completed"


def test_a_lifted_pause_and_a_mended_check_need_no_time(durable, task):
    checks = [False]
    send = task(SendTask, echo, review=None, verify=lambda value: checks[-1])
    durable_agent.pause()
    run = start(send.s(1))
    durable.drain()
    assert fresh(run).reason == "paused"
    durable_agent.unpause()
    durable.drain()
    assert fresh(run).reason == "held"
    checks.append(True)
    durable.drain()
    assert fresh(run).result == 1


def test_runs_that_share_a_key_share_one_call(durable, task, reviewer):
    send = task(SendTask, echo, key=lambda value: "one")
    first, second = start(send.s(1)), start(send.s(1))
    durable.approve(first, reviewer)
    assert (fresh(second).result, len(durable.calls(send))) == (1, 1)


def test_a_cancelled_child_wakes_its_parent(durable, task, workflow):
    send = task(SendTask, echo)

    @workflow
    def parent():
        return parallel([send.s(1)])

    run = start(parent.s())
    durable.drain()
    durable_agent.cancel(run.children.get())
    durable.drain()
    assert fresh(run).has_ended


def test_a_dead_holder_frees_its_slot(durable, task):
    paid = task(PaidTask, echo, limit=Limit(concurrent=1))
    durable.crash(paid)
    runs = [start(paid.s(number)) for number in range(3)]
    durable.drain()
    assert sorted(fresh(run).state for run in runs) == ["blocked", "completed", "completed"]


@pytest.mark.parametrize("way", ["steps", "waits", "children", "retries", "messages"])
def test_an_endless_loop_fails_the_test(durable, task, workflow, way):
    step = task(StepTask, echo)

    def retries(self):
        raise self.retry(countdown=0)

    def steps():
        while True:
            step(1)

    def waits():
        while True:
            sleep(0)

    def children():
        loops["children"]()

    def messages():
        loops["messages"].delay()

    loops = {
        "steps": workflow(steps),
        "waits": workflow(waits),
        "children": workflow(children),
        "retries": task(StepTask, retries, bind=True, max_retries=None),
        "messages": task(Task, messages),
    }
    durable.max_steps = 20
    loops[way].delay()
    with pytest.raises(pytest.fail.Exception, match=r"after 20 steps.*loop for ever"):
        durable.drain()


def test_commit_hooks_run_once_and_not_after_a_rollback(
    durable, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks(execute=True), transaction.atomic():
        gather.delay_on_commit("kept")
    with transaction.atomic():
        gather.delay_on_commit("dropped")
        transaction.set_rollback(True)
    durable.drain()
    assert durable.calls(gather) == [("kept",)]


def test_a_failed_query_in_a_body_is_the_error_of_its_step(anywhere, durable, task):
    def clash():
        Note.objects.using(anywhere).create(pk=note.pk)

    note = Note.objects.using(anywhere).create()
    run = start(task(StepTask, clash, retries=Backoff(attempts=1)).s())
    durable.drain()
    assert fresh(run).error.name == IntegrityError.__name__


@pytest.mark.parametrize("how", ["at once", "when it is done", "gathered"])
def test_an_error_that_an_async_workflow_has_caught_is_not_raised_again(durable, workflow, how):
    @workflow
    async def job():
        pending = start(gather.s("b"), key="taken")
        if how == "when it is done":
            await asyncio.wait([pending])
        try:
            await (asyncio.gather(pending) if how == "gathered" else pending)
        except Conflict:
            return "caught"

    start(gather.s("a"), key="taken")
    run = start(job.s())
    durable.drain()
    assert fresh(run).result == "caught"
