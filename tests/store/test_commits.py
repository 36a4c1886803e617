"""A commit is made exactly once, whatever becomes of its answer, and before the user's code."""

import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest
from celery import signals
from django.db import OperationalError

import durable_agent
from durable_agent import (
    Budget,
    Conflict,
    Found,
    Limit,
    PaidTask,
    ProviderKey,
    Review,
    SendTask,
    StepTask,
    WorkflowTask,
    db,
    parallel,
    start,
)
from durable_agent.models import Attempt, BudgetUsage, Observation, Operation, Run, Step
from durable_agent.reports import verification
from durable_agent.store import claims, postgres
from durable_agent.store.changes import FenceFailed
from durable_agent.sweeper import sweeps
from tests.conftest import on_postgresql
from tests.site.tasks import main_job
from tests.support.provider import provider
from tests.support.races import at_commit_of, before_commit_of, work
from tests.support.world import advance, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")

LOST = OperationalError("The connection is lost.")


class LostAnswer:
    """Loses the answer to one of a worker's commits, be that a statement or a transaction."""

    def __init__(self, number, *, has_committed):
        self.left, self.has_committed = number, has_committed

    def work(self):
        while lease := claims.claim():
            with (
                patch.object(postgres, "commit", partial(self._statement, postgres.commit)),
                patch.object(db, "transaction", partial(self._transaction, db.transaction)),
            ):
                work(lease)

    def _statement(self, commit, *args):
        with self._around(nullcontext()):
            return commit(*args) if self.left or self.has_committed else None

    def _transaction(self, transaction, **options):
        block = transaction(**options)
        return block if db.connection().in_atomic_block else self._around(block)

    @contextmanager
    def _around(self, block):
        self.left -= 1
        is_lost = self.left == 0
        with block:
            yield
            if is_lost and not self.has_committed:
                raise LOST
        if is_lost:
            raise LOST


@pytest.fixture
def jobs(task, add, pay, send):
    """Each job, with its calls and the kinds of its receipts."""
    limited = task(PaidTask, pay.run, name="test.limited", limit=Limit(concurrent=1))

    def fan_out():
        return parallel([add.s(0)])[0]

    flow = task(WorkflowTask, fan_out, ignore_result=True)
    call = ["intent", "outcome"]
    return {
        "reviewed": (
            main_job(),
            {"gather": 1, "draft": 1, "deliver": 1},
            [*call, "decision", *call, "closing"],
        ),
        "unreviewed": (
            add.s(0) | pay.s() | send.s(),
            {"add": 1, "pay": 1, "send": 1},
            [*call, *call, "closing"],
        ),
        "under the lock": (flow.s() | limited.s(), {"add": 1, "pay": 1}, [*call, "closing"]),
    }


@pytest.mark.parametrize("has_committed", [True, False])
@pytest.mark.parametrize("name", ["reviewed", "unreviewed", "under the lock"])
def test_a_lost_answer_to_any_commit_costs_nothing(jobs, reviewer, name, has_committed):
    job, calls, receipts = jobs[name]
    for number in count(1):
        provider.reset()
        run, lost = (
            start(job, budget=Budget(calls=5)),
            LostAnswer(number, has_committed=has_committed),
        )
        lost.work()
        if name == "reviewed":
            approval = pending(run)
            durable_agent.approve(approval, user=reviewer, digest=approval.digest)
            lost.work()
        if lost.left > 0:
            break

        run, budget = fresh(run), BudgetUsage.objects.get(pk=run.pk)
        assert (number, run.state, run.restarts) == (number, "completed", 0)
        assert {one: len(got) for one, got in provider.received.items()} == calls
        assert [one.kind for one in run.receipts.order_by("sequence")] == receipts
        assert (budget.calls, budget.open_calls) == (1, 0)
        assert budget.tokens == 7 * run.charges.count() == 7 * calls.get("pay", 0)
        assert verification.problems(run) == []
    assert number > 3


@pytest.mark.parametrize("model", [Step, Attempt, Observation])
def test_a_commit_that_arrives_after_its_repeat_writes_nothing(add, pay, send, model):
    """It arrives during the next call, so the worker still holds the run."""
    late, refused = [], []

    def delay(commit):
        late.append(commit)
        raise LOST

    def arrive():
        while late:
            with pytest.raises(FenceFailed):
                late.pop()()
            refused.append(True)

    provider.before("add", None, arrive)
    provider.before("pay", arrive)
    provider.before("send", arrive)
    with at_commit_of(model, delay):
        run = started(add.s(0) | add.s() | pay.s() | send.s())

    assert (refused, run.state, run.receipts.count()) == ([True], "completed", 5)
    assert (provider.count("pay"), provider.count("send"), run.charges.count()) == (1, 1, 1)


def lose_answer_while(rival):
    def lose(commit):
        commit()
        rival()
        raise LOST

    return lose


@pytest.mark.parametrize("rival", ["cancel", "sweep", "takeover"])
def test_a_worker_that_lost_its_run_together_with_an_answer_sends_nothing(add, send, rival):
    run = start(add.s(0) | add.s() | add.s() | send.s())

    def take_it():
        if rival == "cancel":
            durable_agent.cancel(run)
        else:
            Run.objects.update(lease_until=db.after(-1))
            sweeps.sweep()
        if rival == "takeover":
            claims.claim()

    with at_commit_of(Step, lose_answer_while(take_it)):
        work(claims.claim())

    assert (provider.count("send"), run.steps.count()) == (0, 1)
    assert fresh(run).state == {"cancel": "cancelled", "sweep": "queued"}.get(rival, "running")


def test_a_worker_that_finds_its_run_cancelled_after_a_lost_answer_does_not_call(send):
    run = start(send.s(0))
    with at_commit_of(Attempt, lose_answer_while(partial(durable_agent.cancel, run))):
        drain()

    assert (provider.count("send"), verification.problems(fresh(run))) == (0, [])


def test_an_effect_seen_while_the_answer_was_lost_still_counts(pay):
    def observe():
        durable_agent.observe(Operation.objects.get().pk, Found("another", 1))

    with at_commit_of(Attempt, lose_answer_while(observe)):
        run = started(pay.s(0))

    assert (Operation.objects.get().dispute, run.state) == ("duplicate", "blocked")


@pytest.mark.parametrize("has_committed", [True, False])
def test_the_last_checkpoints_lost_answer_skips_no_handler(task, add, has_committed):
    def lose(commit):
        if has_committed:
            commit()
        raise LOST

    step = task(StepTask, add.run, on_success=lambda *_: provider.call("handler"))
    with at_commit_of(Step, lose):
        run = started(step.s(0))

    assert (run.state, run.due_at, provider.count("handler")) == ("completed", None, 1)


# An outcome waits for the next commit, which here is the next call's attempt or the run's end.


@pytest.fixture(params=["attempt", "end"])
def deferring(request, pay, send):
    return start(pay.s(0) | send.s() if request.param == "attempt" else pay.s(0))


def check_outcome_is_kept(run):
    attempt = Attempt.objects.get(operation__kind="paid")
    assert (attempt.reported, run.charges.count(), provider.count("pay")) == ("success", 1, 1)
    assert (BudgetUsage.objects.get().open_calls, verification.problems(fresh(run))) == (0, [])


def test_a_deferred_outcome_that_meets_a_duplicate_blocks_the_run(deferring):
    def observe():
        durable_agent.observe(Operation.objects.get().pk, Found("another", 1))

    with before_commit_of(Observation, observe):
        drain()

    check_outcome_is_kept(deferring)
    assert (fresh(deferring).reason, provider.count("send")) == ("duplicate", 0)


def test_a_deferred_outcome_that_meets_a_cancel_is_still_recorded(deferring):
    with before_commit_of(Observation, partial(durable_agent.cancel, deferring)):
        drain()

    check_outcome_is_kept(deferring)
    assert (fresh(deferring).state, provider.count("send")) == ("cancelled", 0)
    assert Operation.objects.get().state == "done"


def test_a_deferred_outcome_that_meets_a_lost_lease_lets_the_next_worker_go_on(deferring):
    with before_commit_of(Observation, partial(advance, 31)):
        work(claims.claim())
    check_outcome_is_kept(deferring)
    assert provider.count("send") == 0

    drain()

    assert (fresh(deferring).state, provider.count("pay")) == ("completed", 1)
    assert provider.count("send") == len(deferring.plan.nodes) - 1


@on_postgresql
def test_an_outcome_waits_for_a_database_that_is_away_for_longer_than_a_lease(
    pay, configure, monkeypatch
):
    transaction = db.transaction

    def go_away(commit):
        configure(LEASE_SECONDS=1)
        back_at = time.monotonic() + 2

        def unless_away(**options):
            if time.monotonic() < back_at:
                raise LOST
            return transaction(**options)

        monkeypatch.setattr(db, "transaction", unless_away)
        raise LOST

    with at_commit_of(Observation, go_away):
        check_outcome_is_kept(started(pay.s(0)))


def test_an_error_in_one_decision_does_not_lose_those_before_it(add):
    def refuse(loaded):
        loaded.require_lock()
        raise Conflict("Not now.")

    run, lease = start(add.s(0)), claims.claim()
    lease.commit_later(lambda loaded: loaded.change(loaded.row, crashes=2))
    with pytest.raises(Conflict):
        lease.commit(refuse)
    lease.flush()

    assert fresh(run).crashes == 2


# The user's code may hang or kill the process, so all that came before it must be stored.

OPTIONS = {
    "channel": "mail",
    "key": None,
    "provider_key": ProviderKey("bank", 3600),
    "precondition": True,
    "review": None,
    "score": 1.0,
    "verify": True,
}
HANDLERS = ["before_start", "on_success", "after_return"]
SIGNALS = ["task_prerun", "task_success", "task_postrun"]


@on_postgresql
@pytest.mark.parametrize(
    "code", ["body", "workflow", "preview", "limit", *OPTIONS, *HANDLERS, *SIGNALS]
)
def test_no_code_of_the_users_runs_while_a_result_is_uncommitted(task, request, code):
    """One kind of code at a time, since the commit before one would cover for the next."""
    unstored = []

    def look(*_, **__):
        stored = Step.objects.filter(run=run, state="completed").count()
        unstored.append(provider.count("body") - stored)
        return OPTIONS.get(code)

    def body(number):
        look()
        return provider.call("body")

    def flow():
        for step in steps:
            step(0)
            look()

    def option(number):
        return look()

    handlers = {code: look} if code in HANDLERS else {}
    options = {
        "preview": {"preview": option, "review": Review()},
        "limit": {"limit": Limit(concurrent=1, key=option)},
    }.get(code, {code: option} if code in OPTIONS else {})
    steps = [
        task(StepTask, body, name="test.step", **handlers),
        task(PaidTask, body, name="test.paid", **handlers),
        task(SendTask, body, name="test.send", **{"review": None, **handlers, **options}),
    ]
    if code in SIGNALS:
        getattr(signals, code).connect(look)
        request.addfinalizer(partial(getattr(signals, code).disconnect, look))
    plain, paid, send = (step.si(0) for step in steps)

    for job in (
        [task(WorkflowTask, flow).s()] if code == "workflow" else [paid | plain | send, paid | send]
    ):
        provider.reset()
        unstored.clear()
        run = start(job)
        drain()

        assert fresh(run).state == ("waiting" if code == "preview" else "completed")
        assert set(unstored) == {0}
        assert len(unstored) > provider.count("body") or code == "body"
