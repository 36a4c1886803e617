"""Deploys, revisions, resumes and cancels never lead to a send that nobody asked for."""

from contextlib import suppress

import pytest
from celery import group

import durable_agent
from durable_agent import (
    Conflict,
    PaidTask,
    Refused,
    StepTask,
    cancel,
    notify,
    parallel,
    resume,
    revise,
    sleep,
    wait_for,
)
from durable_agent.models import Decision, Run
from durable_agent.runs import runner
from durable_agent.store import claims
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


def after_draining(run):
    drain()
    return fresh(run)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("child", "other child"),
        ("inline", "child"),
        ("child", "inline"),
        ("inline", "parallel"),
        ("delay", "other text"),
    ],
)
def test_a_deploy_that_moves_a_send_between_runs_blocks(workflow, post_at_once, before, after):
    @workflow
    def child():
        post_at_once("x")

    @workflow
    def other_child():
        post_at_once("x")

    ways = {
        "inline": lambda: post_at_once("x"),
        "child": child,
        "other child": other_child,
        "parallel": lambda: parallel([post_at_once.s("x")]),
        "delay": lambda: post_at_once.delay("x"),
        "other text": lambda: post_at_once.delay("x!"),
    }

    def deploy(way):
        @workflow
        def job():
            ways[way]()
            wait_for("go")

        return job

    run = started(deploy(before).s())
    deploy(after)
    notify(run, "go")
    assert (after_draining(run).state, provider.received["post"]) == ("blocked", ["x"])


def test_revising_a_redraft_loop_that_has_sent_blocks(workflow, write, post_at_once):
    @workflow
    def job(topic: str):
        while True:
            with suppress(Refused):
                return post_at_once(write(topic))

    provider.before("post", Refused())
    run = revise(started(job.s("cats")), input="dogs")
    assert (after_draining(run).reason, provider.count("post")) == ("operation_skipped", 1)
    revise(run, keep=["post_at_once#2"])
    assert (after_draining(run).state, provider.count("post")) == ("completed", 2)


def test_revising_does_not_repeat_a_link_that_has_sent(write, post_at_once):
    run = revise(started(write.s("cats").set(link=post_at_once.s())), redo=["write"])
    assert (after_draining(run).reason, provider.count("post")) == ("input_changed", 1)


def test_a_kept_send_is_not_repeated_under_another_name(workflow, post_at_once):
    @workflow
    def job(people: list[str]):
        for person in people:
            post_at_once(person)

    run = after_draining(revise(started(job.s(["ann"])), input=["bob", "ann"]))
    revise(run, keep=["post_at_once"])
    assert (after_draining(run).state, provider.received["post"]) == ("blocked", ["ann"])


def test_a_finally_block_starts_nothing_at_a_wait(workflow, post_at_once):
    @workflow
    def job():
        status = "failed"
        try:
            status = wait_for("go")
        finally:
            post_at_once.delay(status)

    notify(started(job.s()), "go", "ok")
    drain()
    assert provider.received["post"] == ["ok"]


def test_a_step_of_a_cancelled_run_starts_nothing(double, post_at_once):
    run = durable_agent.start(double.s(1))
    provider.after("double", lambda: (cancel(run), post_at_once.delay("x")))
    drain()
    assert provider.count("post") == 0


def test_a_failed_child_of_a_cancelled_run_cannot_go_on(workflow, post_at_once, post):
    @workflow
    def job():
        parallel([post_at_once.s("x"), post.s("y")])

    provider.before("post", Refused())
    run = cancel(started(job.s()))
    for go_on in (resume, revise):
        with pytest.raises(Conflict, match="cancelled or replaced"):
            go_on(run.children.get(state="failed"))


def test_a_child_that_a_revision_no_longer_asks_for_is_cancelled(workflow, post_at_once):
    @workflow
    def later():
        sleep(100)
        post_at_once("old")

    @workflow
    def job(is_wanted: bool):
        if is_wanted:
            later()

    run = after_draining(revise(started(job.s(True)), input=False))
    advance(101)
    assert (run.children.get().state, provider.count("post")) == ("cancelled", 0)


def test_until_a_revision_reaches_them_old_reviews_and_old_children_are_held(
    workflow, post, reviewer
):
    @workflow
    def job(text: str, in_a_child: bool):
        if text == "new":
            wait_for("go")
        return parallel([post.s(text)]) if in_a_child else post(text)

    inline, parent = (started(job.s("old", where)) for where in (False, True))
    given = (child := parent.children.get()).approvals.get()
    durable_agent.approve(given, user=reviewer, digest=given.digest)
    for run in (inline, parent):
        revise(run, input="new")
    drain()
    assert inline.approvals.get().state == "held"
    assert (fresh(child).reason, provider.count("post")) == ("held", 0)


def test_a_revised_fan_out_pays_only_for_what_failed_or_is_new(workflow, write):
    @workflow
    def job(topics: list[str]):
        return parallel(write.s(topic) for topic in topics)

    provider.before("write", Refused())
    run = after_draining(revise(started(job.s(["a", "b"]))))
    run = after_draining(revise(run, input=["c", "a", "b"]))
    assert run.result == ["c, draft 3", "a, draft 2", "b, draft 1"]


def test_a_child_pays_nothing_between_a_revision_and_its_parents_replay(workflow, write):
    @workflow
    def job(topics: list[str]):
        parallel(write.s(topic) for topic in topics)

    run = durable_agent.start(job.s(["a"]))
    runner.drive(claims.claim(), lambda: False)
    revise(run, input=["a", "b"])
    runner.drive(claims.claim(run_id=run.children.get().pk), lambda: False)
    drain()
    assert provider.received["write"] == ["a", "b"]


def test_revising_a_fan_out_asks_again_only_for_the_rejected_child(
    workflow, post_at_once, post, reviewer
):
    @workflow
    def job():
        parallel([post_at_once.s("a"), post.s("b")])

    run = started(job.s())
    child = run.children.get(place=1)
    durable_agent.reject(pending(child), user=reviewer, note="No.")
    after_draining(revise(after_draining(run)))
    approved(child, reviewer)
    assert (fresh(run).state, provider.received["post"]) == ("completed", ["a", "b"])


def test_a_business_key_holds_against_a_revision_until_redo_names_the_step(task):
    def buy(text: str):
        provider.call("buy", text)

    run = started(task(PaidTask, buy, key=lambda text: "order:1").s("a"))
    assert after_draining(revise(run, input="b")).reason == "key_conflict"
    assert after_draining(revise(run, redo=["buy"])).state == "completed"


def test_a_bug_in_a_handler_does_not_make_resume_retry_the_send_that_it_caught(
    workflow, post_at_once
):
    @workflow
    def job():
        try:
            post_at_once("x")
        except Refused:
            return provider.call("handler")

    provider.before("post", Refused())
    provider.before("handler", AttributeError())
    run = after_draining(resume(started(job.s())))
    assert (run.state, provider.count("post")) == ("completed", 0)


def test_a_step_that_failed_before_an_alert_can_be_resumed(workflow, write, post_at_once):
    @workflow
    def job():
        try:
            return write("x")
        except Refused:
            post_at_once("alert")
            raise

    provider.before("write", Refused())
    assert after_draining(resume(started(job.s()))).result == "x, draft 1"


def test_a_deadline_outlasts_a_failure_and_binds_children(workflow, post_at_once, post, reviewer):
    @workflow
    def job():
        parallel([post.s("x")])

    provider.before("post", Refused())
    failed = started(post_at_once.s("x"), deadline=10)
    advance(11)
    with pytest.raises(Conflict, match="past its deadline"):
        resume(failed)
    parent = started(job.s(), deadline=10)
    type(parent).objects.filter(pk=parent.pk).update(deadline_at=parent.created_at)
    approved(parent.children.get(), reviewer)
    assert provider.count("post") == 0


def test_a_result_that_nobody_knew_can_be_supplied_once_the_workflow_misses_it(
    workflow, post_at_once, reviewer
):
    @workflow
    def job():
        return post_at_once("x").upper()

    provider.after("post", TimeoutError())
    run = started(job.s())
    found = {"attempt": 1, "user": reviewer, "note": "Seen.", "happened": "post-1"}
    durable_agent.resolve(run.operations.get(), **found)
    assert after_draining(run).state == "failed"
    durable_agent.resolve(run.operations.get(), **found, result="post-1")
    assert (after_draining(resume(run)).result, provider.count("post")) == ("POST-1", 1)


@pytest.mark.parametrize("through", ["a step", "a child"])
def test_a_send_that_was_started_further_down_counts_as_sent(workflow, task, post_at_once, through):
    def announce(number: int):
        post_at_once.delay("same")

    inner = task(StepTask, announce) if through == "a step" else workflow(announce)

    @workflow
    def job(number: int):
        inner(number)

    run = revise(started(job.s(1)), input=2)
    assert (after_draining(run).reason, provider.count("post")) == ("input_changed", 1)


def test_a_revision_cancels_what_it_started_and_no_longer_reaches_but_no_other_run(workflow, post):
    theirs = started(post.s("theirs"), key="theirs")

    @workflow
    def job(number: int):
        if number == 1:
            post.delay("old")
            durable_agent.start(post.s("theirs"), key="theirs")

    run = after_draining(revise(started(job.s(1)), input=2))
    assert (Run.objects.get(origin_id=run.id).state, fresh(theirs).state) == (
        "cancelled",
        "waiting",
    )


def test_a_revised_fan_out_takes_over_what_has_sent_and_blocks_if_that_is_dropped(
    workflow, post_at_once, reviewer
):
    @workflow
    def job(people: list[str]):
        return parallel(group(post_at_once.s(person) for person in people))

    run = after_draining(revise(started(job.s(["ann"])), input=["bob", "ann"]))
    assert (run.result, provider.received["post"]) == (["post-2", "post-1"], ["ann", "bob"])
    assert after_draining(revise(run, input=["cy"])).reason == "input_changed"
    assert after_draining(revise(run, keep=["parallel"])).result == ["post-2", "post-1"]
    after_draining(revise(run, resend=["parallel"], user=reviewer, note="Asked for."))
    assert (provider.count("post"), Decision.objects.filter(action="resend").count()) == (3, 2)


def test_a_notification_that_a_revision_returns_to_is_delivered_again(workflow):
    @workflow
    def listen():
        return [wait_for("number") for _ in range(3)]

    @workflow
    def tell(number: int):
        notify("listener", "number", number)

    listener, run = started(listen.s(), key="listener"), started(tell.s(1))
    for number in (2, 1):
        after_draining(revise(run, input=number))
    assert fresh(listener).result == [1, 2, 1]


def test_a_start_that_fails_unawaited_fails_its_workflow(workflow, double):
    @workflow
    async def job():
        durable_agent.start(double.s(2), key="taken")

    started(double.s(1), key="taken")
    assert started(job.s()).error.name == "Conflict"


def test_renaming_a_step_that_starts_a_send_blocks(workflow, task, post_at_once):
    def announce():
        post_at_once.delay("x")

    def deploy(step):
        @workflow
        def job():
            step()
            wait_for("go")

        return job

    step = task(StepTask, announce)
    run = started(deploy(step).s())
    deploy(step.named("tell"))
    notify(run, "go")
    assert (after_draining(run).reason, provider.count("post")) == ("operation_skipped", 1)
