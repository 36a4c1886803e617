"""Revising a run from its page."""

import pytest

import durable_agent
from durable_agent import PaidTask, WorkflowTask, wait_for
from durable_agent.models import Activity
from tests.admin.pages import url
from tests.commands import flows
from tests.site.tasks import gather, main_job
from tests.support.world import drain, fresh, pending, started

pytestmark = pytest.mark.django_db(transaction=True)


def choose(run, name, choice):
    step = run.steps.exclude(state="superseded").get(name=name)
    return {f"step-{step.position}": choice}


@pytest.fixture
def changed():
    """A run that is blocked, because its send is done and a revision changed its input."""
    run = started(gather.s("cats") | flows.post.s())
    durable_agent.revise(run, input="dogs")
    drain()
    return fresh(run)


@pytest.mark.parametrize("job", [main_job(), flows.agent.s(0)], ids=["chain", "workflow"])
def test_a_step_is_redone_once_and_the_old_one_is_set_apart(visitor, root, provider, job):
    run, user = started(job), visitor("revise_run")
    page, redo = user.open(url(run)), choose(run, "draft", "redo")

    user.press(page, run, "revise", **redo)
    drain()
    again = user.press(page, run, "revise", **redo)

    assert (again.status, provider.count("gather"), provider.count("draft")) == (200, 1, 2)
    story = ["draft superseded", "user1 revised the run redo draft", "draft completed", "deliver p"]
    assert sorted(story, key=again.text.index) == story
    led_to_it = root.open(url(pending(run))).text.partition("Steps that led to it")[2]
    assert ("draft completed" in led_to_it, "superseded" in led_to_it) == (True, False)


@pytest.mark.parametrize(("choice", "posts"), [("keep", 1), ("resend", 2)])
def test_a_done_send_is_kept_or_sent_again(root, changed, provider, choice, posts):
    page = root.open(url(changed))
    assert "Keep or resend" in page.text
    assert url(changed, "resume") not in page.forms

    root.press(page, changed, "revise", note="Asked for.", **choose(changed, "flows.post", choice))
    drain()

    assert (fresh(changed).state, provider.count("post")) == ("completed", posts)


def test_changed_input_is_accepted_without_paying_again(root, task, provider):
    def ask(question: str) -> str:
        provider.call("ask", question)
        return question

    def deploy(question):
        def talk():
            paid(paid(question))
            wait_for("go")

        return task(WorkflowTask, talk)

    paid = task(PaidTask, ask)
    run = started(deploy("Why?").s())
    deploy("How?")
    durable_agent.notify(run, "go")
    drain()
    page = root.open(url(run))
    assert 'name="keep_paid" checked' in page.html

    root.press(page, run, "revise", keep_paid="on")
    drain()

    assert (fresh(run).state, provider.count("ask")) == ("completed", 2)


def test_sending_again_needs_resolve_operation_and_a_note(visitor, root, changed):
    user, resend = visitor("revise_run"), choose(changed, "flows.post", "resend")

    assert "Send it again" not in user.open(url(changed)).text
    assert user.do(changed, "revise", note="Please.", **resend).status == 403
    refused = root.do(changed, "revise", **resend)

    assert (refused.status, 'value="resend" selected' in refused.html) == (403, True)
    assert (fresh(changed).revision, Activity.objects.count()) == (1, 1)


@pytest.mark.parametrize("typed", [{"step-99": "redo"}, {"step-0": "redo"}, {"step-2": "undo"}])
def test_a_step_or_choice_that_does_not_exist_is_refused(root, changed, typed):
    assert (root.do(changed, "revise", **typed).status, fresh(changed).revision) == (400, 1)


def test_a_skipped_send_is_named_and_can_be_kept(root, task, provider):
    def deploy(name):
        def job():
            flows.post.named(name)({"to": name})
            durable_agent.wait_for("go")

        return task(WorkflowTask, job)

    run = started(deploy("old").s())
    deploy("new")
    durable_agent.notify(run, "go")
    drain()

    page = root.open(url(run))
    assert "Revise only if the next call is not old under another name" in page.text
    assert url(run, "resume") in page.forms
    root.press(page, run, "revise", **choose(run, "old", "keep"))
    drain()
    assert (fresh(run).state, provider.count("post")) == ("completed", 2)


def test_a_fan_out_is_redone_only_if_its_runs_have_sent_nothing(root, task):
    def fan(sends):
        durable_agent.parallel([flows.post.s({}) if sends else flows.think.s(1)])

    for sends, status in ((False, 200), (True, 409)):
        run = started(task(WorkflowTask, fan).s(sends))
        page = root.open(url(run))
        assert "Redo it, if its runs have sent nothing" in page.text
        assert root.press(page, run, "revise", **choose(run, "parallel", "redo")).status == status
        drain()
