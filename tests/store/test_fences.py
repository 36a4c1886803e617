"""An attempt commits only if all that the gate read still holds. Each side wins in turn."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import pytest

import durable_agent
from durable_agent import (
    Budget,
    Conflict,
    Found,
    PaidTask,
    ProviderKey,
    Refused,
    SendTask,
    StepTask,
    WorkflowTask,
    db,
    parallel,
    set_budget,
    start,
)
from durable_agent.models import Attempt, BudgetUsage, Operation, Run
from durable_agent.reports import verification
from durable_agent.store import claims
from tests.support.provider import provider
from tests.support.races import (
    before_commit_of,
    closing_connections,
    race,
    until,
    work,
    work_elsewhere,
)
from tests.support.world import advance, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")

ATTEMPTED = "INSERT durable_agent_attempt"


def dispute(operation):
    durable_agent.observe(operation.pk, Found("a second effect"))


OBSTACLES = {
    "paused": lambda run: durable_agent.pause("test.pay"),
    "all paused": lambda run: durable_agent.pause(),
    "cancelled": durable_agent.cancel,
    "restored": lambda run: durable_agent.adopt(run, restored=True),
    "out of dollars": lambda run: set_budget(run, Budget(usd=0.25)),
    "out of tokens": lambda run: set_budget(run, Budget(tokens=7)),
    "out of calls": lambda run: set_budget(run, Budget(calls=1)),
    "disputed": lambda run: dispute(run.operations.get(state="done")),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_happens_between_two_calls_stops_the_second(task, pay, obstacle):
    def interfere(number):
        OBSTACLES[obstacle](run)

    run = start(pay.s(0) | task(StepTask, interfere).s() | pay.si(0))
    work(claims.claim())

    assert (provider.count("pay"), Attempt.objects.filter(presumed="").count()) == (1, 1)
    assert fresh(run).state != "completed"


@pytest.mark.parametrize("obstacle", ["paused", "all paused", "cancelled", "restored"])
def test_what_commits_just_before_an_attempt_stops_it(pay, obstacle):
    durable_agent.unpause()
    run = start(pay.s(0))
    with before_commit_of(Attempt, partial(OBSTACLES[obstacle], run)):
        drain()

    assert provider.count("pay") == 0
    assert verification.problems(fresh(run)) == []


def test_a_first_budget_that_is_set_just_before_an_attempt_counts_it(pay):
    run = start(pay.s(0) | pay.s())
    with before_commit_of(Attempt, partial(set_budget, run, Budget(calls=1))):
        drain()

    assert (provider.count("pay"), fresh(run).reason) == (1, "budget")


def test_a_deadline_that_passes_just_before_an_attempt_stops_it(pay):
    run = start(pay.s(0), deadline=2)

    def wait_for_it():
        until(lambda: Run.objects.filter(deadline_at__lt=db.Now()).exists())

    with before_commit_of(Attempt, wait_for_it):
        drain()

    assert (provider.count("pay"), fresh(run).cause) == (0, "past_deadline")


@pytest.mark.parametrize("change", ["revised", "sent already"])
def test_an_attempt_commits_only_on_the_operation_that_the_gate_saw(task, send, reviewer, change):
    run = started(task(SendTask, send.run, name="test.reviewed").s(1))
    approval = pending(run)
    durable_agent.approve(approval, user=reviewer, digest=approval.digest)
    rival = {
        "revised": partial(durable_agent.revise, run, 2),
        "sent already": partial(durable_agent.observe, approval.operation_id, Found("one", 1)),
    }
    with before_commit_of(Attempt, rival[change]):
        drain()

    assert provider.count("send") == 0
    assert fresh(run).state == ("waiting" if change == "revised" else "completed")


# Budgets


@pytest.mark.parametrize("winner", [0, 1])
def test_a_child_that_decided_before_another_took_the_last_call_does_not_call(task, pay, winner):
    def fan_out():
        return parallel([pay.s(0), pay.s(1)])

    parent = start(task(WorkflowTask, fan_out).s(), budget=Budget(calls=1))
    work(claims.claim())
    leases = [claims.claim(run_id=child.pk) for child in parent.children.order_by("place")]

    with before_commit_of(Attempt, partial(work_elsewhere, leases[winner])):
        work(leases[1 - winner])

    assert (provider.received["pay"], BudgetUsage.objects.get().calls) == ([winner], 1)
    assert parent.children.get(place=1 - winner).reason == "budget"


def test_children_that_overtake_each_other_are_each_counted_and_decide_only_once(task, pay):
    def fan_out():
        return parallel([pay.s(0), pay.s(1)])

    started(pay.s(0))
    parent = start(task(WorkflowTask, fan_out).s())
    work(claims.claim())
    slow, quick = (claims.claim(run_id=child.pk) for child in parent.children.all())

    with (
        before_commit_of(Attempt, partial(work_elsewhere, quick)),
        patch.object(slow, "_commit_under_lock", side_effect=AssertionError),
    ):
        work(slow)

    budget = BudgetUsage.objects.get(pk=parent.pk)
    assert (budget.calls, budget.open_calls, budget.tokens) == (2, 0, 14)


# Ancestors


@pytest.fixture
def family(task, pay, send):
    """Makes an ancestor, and claims its descendant. That pays, and so reads its ancestry, and
    then sends.
    """

    def make(relation):
        def parent(number):
            return parallel([pay.s(number) | send.s()])

        def grandparent(number):
            return tasks["parent"](number)

        def starter(number):
            start(pay.s(number) | send.s())

        tasks = {one.__name__: task(WorkflowTask, one) for one in (parent, grandparent, starter)}
        ancestor = start(tasks[relation].s(0))
        for _ in range(2 if relation == "grandparent" else 1):
            work(claims.claim())
        return ancestor, claims.claim()

    return make


def revise(run):
    durable_agent.revise(run, 100)


STEERING = [
    *((one, revise) for one in ("parent", "grandparent", "starter")),
    *((one, durable_agent.cancel) for one in ("parent", "grandparent")),
]


@pytest.mark.parametrize(("relation", "steer"), STEERING)
def test_steering_an_ancestor_beats_a_send(task, family, send, relation, steer):
    """The send has an option, so the paid call's outcome is committed before its attempt."""
    task(SendTask, send.run, review=None, verify=lambda number: True)
    ancestor, lease = family(relation)

    with before_commit_of(Attempt, partial(steer, ancestor), skip=1):
        work(lease)

    assert (provider.count("pay"), provider.count("send")) == (1, 0)


@pytest.mark.parametrize(("relation", "steer"), STEERING)
def test_a_send_beats_steering_an_ancestor(family, relation, steer):
    ancestor, lease = family(relation)

    def rival():
        with suppress(Conflict):  # No run is revised while a call of its own is in flight.
            steer(ancestor)
        return Attempt.objects.filter(operation__kind="send").count()

    won, lost = race(partial(work, lease), rival, after=ATTEMPTED, skip=1)

    assert (won.result(), lost.result()) == (None, 1)
    assert provider.received["send"] == [1]
    assert Operation.objects.get(kind="send").state == "done"


def test_cancelling_a_grandparent_stops_a_resumed_child_of_a_parent_that_failed(task, pay, send):
    def cancel_the_grandparent(number):
        provider.call("step")
        durable_agent.cancel(top)
        return number

    def parent():
        return parallel([pay.s(0) | step.s() | send.s()])

    def grandparent():
        return parallel([middle.s(), send.s(0).set(countdown=3600)])

    step, middle = task(StepTask, cancel_the_grandparent), task(WorkflowTask, parent)
    provider.before("pay", Refused("Not today."))
    top = started(task(WorkflowTask, grandparent).s())
    durable_agent.resume(Run.objects.get(parent__parent=top, state="failed"))
    drain()

    assert (fresh(top).state, provider.count("step"), provider.count("send")) == ("cancelled", 1, 0)


def test_a_grandparent_that_is_overdue_stops_the_call(task, pay):
    def inner():
        return parallel([pay.s(0)])

    def outer():
        return child()

    child = task(WorkflowTask, inner)
    top = start(task(WorkflowTask, outer).s(), deadline=3600)
    work(claims.claim()), work(claims.claim())
    Run.objects.filter(pk=top.pk).update(deadline_at=db.Now())

    work(claims.claim())

    assert provider.count("pay") == 0


# Disputes


@pytest.fixture(params=["own", "shared"])
def earlier(request, task, pay, send):
    """Starts a run whose send follows a paid call: its own, or one that it shares by a key."""
    keyed = task(PaidTask, pay.run, ref=str, key=lambda number: "k")
    task(SendTask, send.run, review=None, verify=lambda number: True)
    if request.param == "shared":
        started(keyed.s(0))
    run = start(keyed.s(0) | send.s())
    return run, int(request.param == "own")


def dispute_the_paid_call():
    dispute(Operation.objects.get(kind="paid"))


def test_a_dispute_beats_a_send(earlier):
    run, paid_attempts = earlier
    with before_commit_of(Attempt, dispute_the_paid_call, skip=paid_attempts):
        drain()

    assert (provider.count("send"), fresh(run).reason) == (0, "duplicate")


@pytest.mark.parametrize("earlier", ["shared"], indirect=True)
def test_a_dispute_that_is_being_committed_beats_a_send(earlier):
    """The lock on the sender's run does not cover the other run's operation."""
    run, _ = earlier
    for side in race(dispute_the_paid_call, drain, after="UPDATE durable_agent_operation"):
        side.result()

    assert (provider.count("send"), fresh(run).reason) == (0, "duplicate")


def test_a_duplicate_that_a_replaced_worker_reports_stops_its_successors_send(task, send):
    def charge(number):
        return provider.call("charge")

    def hang():
        is_hanging.set()
        may_answer.wait(60)

    def answer_late():
        may_answer.set()
        old.result()

    is_hanging, may_answer = threading.Event(), threading.Event()
    provider.after("charge", hang)
    task(SendTask, send.run, review=None, verify=lambda number: True)
    broken_key = ProviderKey("a provider that ignores it", retention=86_400)
    run = start(task(PaidTask, charge, ref=str, provider_key=broken_key).s(0) | send.s())
    with ThreadPoolExecutor(1) as thread:
        old = thread.submit(closing_connections, drain)
        is_hanging.wait(60)
        with before_commit_of(Attempt, answer_late, skip=1):
            advance(3600)

    assert (provider.count("send"), fresh(run).reason) == (0, "duplicate")
    assert verification.problems(fresh(run)) == []


def test_a_send_beats_a_dispute(earlier):
    run, paid_attempts = earlier

    def rival():
        dispute_the_paid_call()
        return Attempt.objects.filter(operation__kind="send").count()

    won, lost = race(drain, rival, after=ATTEMPTED, skip=paid_attempts)
    advance(60)

    assert (won.result(), lost.result(), provider.count("send")) == (None, 1, 1)
    assert verification.problems(fresh(run)) == []
