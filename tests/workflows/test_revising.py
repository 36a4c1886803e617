"""A new revision reuses what is unchanged, and never sends again by itself."""

import pytest
from celery import group
from django.core.exceptions import PermissionDenied

import durable_agent
from durable_agent import Conflict, InvalidValue, revise
from durable_agent.reports import verification
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


def revised(run, *args, **kwargs):
    revise(run, *args, **kwargs)
    drain()
    return fresh(run)


def test_new_input_voids_the_approval_that_the_reviewer_opened(write, post, reviewer):
    run = started(write.s("cats") | post.s())
    opened = pending(run)
    revised(run, input="dogs")
    with pytest.raises(Conflict, match="void"):
        durable_agent.approve(opened, user=reviewer, digest=opened.digest)
    assert approved(run, reviewer).state == "completed"
    assert provider.received["post"] == ["dogs, draft 2"]
    assert [step.state for step in run.steps.all()] == ["superseded"] * 2 + ["completed"] * 2


def test_an_approval_given_just_before_the_revision_sends_nothing(write, post, reviewer):
    opened = pending(run := started(write.s("cats") | post.s()))
    durable_agent.approve(opened, user=reviewer, digest=opened.digest)
    revised(run, redo=["write"])
    assert (provider.count("post"), pending(run).content["text"]) == (0, "cats, draft 2")


@on_postgresql
def test_unchanged_steps_and_their_approval_are_reused(double, write, post):
    run = started(double.s(1) | write.si("cats") | post.s())
    opened = pending(run)
    revised(run, input=2)
    assert (pending(run), provider.count("write"), provider.count("double")) == (opened, 1, 2)


@on_postgresql
def test_a_rejected_run_is_drafted_and_reviewed_again(write, post, reviewer):
    run = started(write.s("cats") | post.s())
    durable_agent.reject(pending(run), user=reviewer, note="No.")
    drain()
    revised(run, redo=["test.write"])
    run = approved(run, reviewer)
    assert (provider.received["post"], verification.problems(run)) == (["cats, draft 2"], [])


@on_postgresql
@pytest.mark.parametrize(("choice", "posts"), [("keep", 1), ("resend", 2)])
def test_a_done_send_with_other_input_waits_for_a_person(
    write, post_at_once, reviewer, choice, posts
):
    run = revised(started(write.s("cats") | post_at_once.s()), input="dogs")
    assert (run.reason, provider.count("post")) == ("input_changed", 1)
    with pytest.raises(Conflict, match="never sends again"):
        revise(run, redo=["post_at_once"])
    with pytest.raises(PermissionDenied):
        revise(run, resend=["post_at_once"])
    run = revised(run, **{choice: ["post_at_once"]}, user=reviewer, note="Asked for.")
    assert (run.result, provider.count("post")) == (f"post-{posts}", posts)
    assert (provider.count("write"), verification.problems(run)) == (2, [])


def test_children_that_have_sent_are_not_started_again(write, post_at_once):
    run = started(write.s("cats") | group(post_at_once.s(), post_at_once.s()))
    assert (revised(run, input="dogs").reason, provider.count("post")) == ("input_changed", 2)


@on_postgresql
def test_it_is_refused_while_an_outcome_is_unknown(write):
    provider.after("write", TimeoutError())
    run = started(write.s("cats"))
    with pytest.raises(Conflict, match="is unknown"):
        revise(run, input="dogs")


@on_postgresql
def test_a_wrong_name_or_input_changes_nothing(write):
    run = started(write.s("cats"))
    for wrong in ({"redo": ["wirte"]}, {"redo": "write"}, {"input": 7}):
        with pytest.raises(InvalidValue):
            revise(run, **wrong)
    assert (fresh(run).state, fresh(run).revision) == ("completed", 0)


@on_postgresql
def test_a_deploy_after_a_revision_blocks_like_any_other(workflow, write):
    def deploy(topic):
        @workflow
        def job():
            write(topic)
            durable_agent.wait_for("go")

        return job

    run = revised(started(deploy("cats").s()))
    deploy("dogs")
    durable_agent.notify(run, "go")
    drain()
    assert (fresh(run).reason, provider.count("write")) == ("input_changed", 1)
