"""From the moment of a revision, nobody decides an approval that it may replace."""

import asyncio
from functools import partial

import pytest

import durable_agent
from durable_agent import Conflict, PaidTask, Refused, Review, SendTask, StepTask, revise
from durable_agent.models import Approval, Run
from durable_agent.reports import redos, verification
from durable_agent.store import claims
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.races import race, work
from tests.support.world import advance, approved, drain, fresh, pending, started
from tests.workflows.conftest import post as post_body

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


@pytest.fixture
def words():
    """What the next drafts will say."""
    return ["Hello."]


@pytest.fixture
def draft(task, words):
    def draft() -> str:
        provider.call("draft")
        return words[-1]

    return task(PaidTask, draft)


def approve(approval, user, **options):
    return durable_agent.approve(approval, user=user, digest=approval.digest, **options)


def assert_held(approval, user):
    assert fresh(approval).state == "held"
    for decide in (approve, durable_agent.reject):
        with pytest.raises(Conflict, match="is being revised"):
            decide(approval, user=user, note="Read it.")


@pytest.fixture
def shapes(workflow, draft, post, double):
    """Each way in which a draft can lead to an approval."""

    @workflow
    def asking():
        return post.named("post")(durable_agent.approval(draft(), title="Letter"))

    @workflow
    async def branches():
        async def reply():
            return await post.acall(await draft.acall())

        return await asyncio.gather(reply(), double.acall(1))

    @workflow
    def middle(text):
        return durable_agent.parallel([post.s(text)])

    @workflow
    def parent():
        return durable_agent.parallel([post.s(draft())])

    @workflow
    def grandparent():
        return middle(draft())

    @workflow
    def starter():
        durable_agent.start(middle.s(draft()))

    flows = (asking, branches, parent, grandparent, starter)
    return {"chain": draft.s() | post.s()} | {one.__name__: one.s() for one in flows}


@pytest.mark.parametrize("is_same", [True, False], ids=["same", "other"])
@pytest.mark.parametrize(
    "shape", ["chain", "asking", "branches", "parent", "grandparent", "starter"]
)
def test_it_is_held_until_the_redo_shows_whether_it_stands(shapes, words, reviewer, shape, is_same):
    run, old = started(shapes[shape]), Approval.objects.get()
    words.append("Hello." if is_same else "Good day.")

    revise(run, redo=["draft"])
    assert_held(old, reviewer)
    drain()

    assert fresh(old).state == ("pending" if is_same else "void")
    assert bool(redos.outlasted_revision(Approval.objects.pending().get())) == is_same
    while waiting := Approval.objects.pending().first():
        approved(waiting.run, reviewer)
    assert provider.received["post"] == words[-1:]
    assert [
        verification.problems(one) for one in Run.objects.all() if verification.problems(one)
    ] == []


def test_votes_and_edits_outlast_a_redo_that_has_to_wait(task, draft, reviewer, staff):
    post = task(SendTask, post_body, review=Review(quorum=2, editable=["text"]))
    run = started(draft.s() | post.s())
    edited = approve(pending(run), reviewer, edits={"text": "Hello!"})
    provider.before("draft", durable_agent.NotSent("Busy."))

    revise(run, redo=["draft"])
    drain()
    assert fresh(run).reason == "retry"
    with pytest.raises(Conflict, match="is being revised"):
        approve(edited, other := staff("other", "decide_approval"), edits={"text": "Hi."})
    advance(60)

    assert (approved(run, other).state, provider.received["post"]) == ("completed", ["Hello!"])


@pytest.mark.parametrize(("keep", "sent"), [([], "dogs"), (["post"], "cats")])
def test_new_input_holds_even_a_send_that_is_kept(post, reviewer, keep, sent):
    old = pending(run := started(post.s("cats")))

    revise(run, input="dogs", keep=keep)
    assert_held(old, reviewer)
    drain()

    assert (pending(run) == old) == bool(keep)
    assert (approved(run, reviewer).state, provider.received["post"]) == ("completed", [sent])


def test_an_approval_that_opens_below_a_revised_run_is_held_too(shapes, reviewer):
    parent = durable_agent.start(shapes["parent"])
    work(claims.claim())
    revise(parent, redo=["draft"])

    work(claims.claim(run_id=parent.children.get().pk))

    assert_held(approval := Approval.objects.get(), reviewer)
    drain()
    assert approved(approval.run, reviewer).state == "completed"


@pytest.mark.parametrize("text", ["Hello.", "Good day."])
@pytest.mark.parametrize("comes_back", [False, True])
def test_another_step_takes_over_the_business_key_of_a_held_send(
    task, workflow, draft, words, reviewer, text, comes_back
):
    post = task(SendTask, post_body, key=lambda text: "ticket:1")

    @workflow
    def reply():
        if draft() == "another path":
            post.named("new")(text)
            if not comes_back:
                return
        post.named("old")("Hello.")

    old = pending(run := started(reply.s()))
    words.append("another path")

    revise(run, redo=["draft"])
    drain()

    assert (fresh(old).state, pending(run).content) == ("void", {"text": text})
    ends = "key_conflict" if comes_back and text != "Hello." else ""
    assert (approved(run, reviewer).reason, provider.received["post"]) == (ends, [text])
    assert verification.problems(fresh(run)) == []


def test_a_held_approval_expires_on_time(task, workflow, draft):
    post = task(SendTask, post_body, review=Review(expires=60))

    @workflow
    def parent():
        return durable_agent.parallel([post.s(draft())])

    run = started(parent.s())
    provider.before("draft", Refused("No credit."))

    revise(run, redo=["draft"])
    advance(61)

    assert (Approval.objects.get().state, run.children.get().state) == ("expired", "rejected")


def test_one_that_an_earlier_release_did_not_hold_is_refused_too(draft, post, reviewer):
    old = pending(run := started(draft.s() | post.s()))
    revise(run, redo=["draft"])
    Approval.objects.update(state="pending")
    provider.before("draft", durable_agent.NotSent("Busy."))

    with pytest.raises(Conflict, match="is being revised"):
        approve(old, reviewer)
    drain()

    assert fresh(old).state == "held"


@pytest.mark.parametrize("shape", ["chain", "parent"])
def test_a_revision_beats_an_approval(shapes, reviewer, shape):
    run, old = started(shapes[shape]), Approval.objects.get()

    redo = partial(revise, run, redo=["draft"])
    won, lost = race(redo, partial(approve, old, reviewer), after="INSERT durable_agent_activity")

    assert (won.result().revision, type(lost.exception())) == (1, Conflict)
    assert (fresh(old).state, old.decisions.count()) == ("held", 0)


@pytest.mark.parametrize(("again", "sent"), [("Hello.", ["Hello."]), ("Good day.", [])])
@pytest.mark.parametrize("shape", ["chain", "parent"])
def test_an_approval_that_beats_a_revision_sends_only_what_stands(
    shapes, words, reviewer, shape, again, sent
):
    run, old = started(shapes[shape]), Approval.objects.get()
    words.append(again)

    redo = partial(revise, run, redo=["draft"])
    won, lost = race(partial(approve, old, reviewer), redo, after="INSERT durable_agent_decision")
    drain()
    advance(10)

    assert (won.result().state, lost.result().revision) == ("approved", 1)
    assert fresh(old).state == ("approved" if sent else "void")
    assert provider.received["post"] == sent


@pytest.mark.parametrize("base", [StepTask, PaidTask])
def test_keep_brings_back_the_result_of_a_step_whose_redo_failed(task, post, reviewer, base):
    def once() -> str:
        return f"ticket {provider.call('once')}"

    old = pending(run := started(task(base, once).s() | post.s()))
    provider.before("once", Refused("It exists already."))
    revise(run, redo=["once"])
    drain()
    assert (fresh(run).state, fresh(old).state) == ("failed", "held")

    revise(run, keep=["once"])
    drain()

    assert (pending(run), approved(run, reviewer).state) == (old, "completed")
    assert (provider.received["post"], verification.problems(run)) == (["ticket 1"], [])
    assert [step.state for step in run.steps.filter(is_kept=True)] == ["completed"]


def test_keep_brings_back_no_result_whose_started_run_the_redo_cancelled(task, post):
    def once() -> None:
        provider.call("once")
        durable_agent.start(post.s("Hello."))

    run = started(task(StepTask, once).s())
    provider.before("once", Refused("It exists already."))
    revise(run, redo=["once"])
    drain()

    with pytest.raises(Conflict, match="a run that it started is cancelled"):
        revise(run, keep=["once"])
