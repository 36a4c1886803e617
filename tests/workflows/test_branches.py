"""Steps of one run at the same time. Each test forces the order in which they end."""

import asyncio
import contextvars
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async

import durable_agent
from durable_agent import (
    Backoff,
    Budget,
    Limit,
    NotSent,
    PaidTask,
    SendTask,
    StepTask,
    approval,
    current,
    sleep,
    wait_for,
)
from durable_agent.models import Approval, Run, Slot, Step
from durable_agent.runs import dry_replay
from tests.conftest import on_postgresql
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, started
from tests.workflows.branching import ask, decide, go_on, in_a_group, mail, race, until

__all__ = ["ask", "mail", "race"]

pytestmark = on_postgresql


@pytest.fixture
def gauge():
    """A body that notes how many calls are in flight with it."""
    flying = defaultdict(set)

    async def fly(number: int, line: str = "") -> int:
        flying[line].add(number)
        provider.call("fly", len(flying[line]))
        await asyncio.sleep(0.15 if number < 3 else 0)
        flying[line].remove(number)
        return number

    return fly


@pytest.mark.parametrize("together", [asyncio.gather, in_a_group])
@pytest.mark.parametrize("order", ["abc", "cab"])
def test_branches_get_their_own_results_in_the_same_order_on_a_replay(
    database, workflow, ask, race, together, order
):
    race.order, passes = list(order), []

    @workflow
    async def research():
        passes.append(seen := [])

        async def branch(name):
            seen.append(first := await ask(name))
            return first, await ask("same")

        results = await together(*map(branch, "abc"))
        passes.append(results)
        await wait_for("go")
        return await ask(" ".join(seen))

    run = go_on(started(research.s()))
    assert run.state == "completed"
    assert passes[:2] == passes[2:]
    assert "".join(text[0] for text in passes[0]) == order
    assert [first[0] for first, _ in passes[1]] == ["a", "b", "c"]
    assert len({second for _, second in passes[1]}) == 3
    assert provider.count("ask") == 7


def test_branches_that_come_to_their_steps_in_another_order_get_their_own_results(
    database, workflow, ask
):
    delays = {"a": 0, "b": 0.03, "c": 0.06}

    @workflow
    async def research():
        async def branch(name):
            await asyncio.sleep(delays[name])
            return await ask(await ask(name))

        results = await asyncio.gather(*map(branch, "abc"))
        provider.call("results", results)
        await wait_for("go")

    run = started(research.s())
    delays.update(a=0.06, c=0)
    assert go_on(run).state == "completed"
    first, second = provider.received["results"]
    assert (first, provider.count("ask")) == (second, 6)


def test_after_a_crash_a_call_does_not_take_the_result_of_a_later_one_with_its_input(
    database, task, workflow
):
    async def roll() -> str:
        step = current().step
        if step == "test.roll" and not provider.count("died"):
            await until(lambda: provider.count("rolled"))
            await asyncio.sleep(0.05)
            provider.call("died")
            raise Crash
        provider.call("rolled", step)
        return step

    roll = task(StepTask, roll)

    @workflow
    async def dice():
        return await asyncio.gather(roll(), roll())

    run = started(dice.s())
    advance(31)
    assert fresh(run).result == ["test.roll", "test.roll#2"]
    assert provider.received["rolled"] == ["test.roll#2", "test.roll"]
    assert [step.result for step in run.steps.all()] == ["test.roll", "test.roll#2"]


def test_approvals_are_open_together_and_each_branch_goes_on_once_its_own_is_answered(
    database, workflow, ask, mail, reviewer
):
    @workflow
    async def campaign():
        async def branch(name):
            try:
                return await ask(await mail(await approval(name, title="A mail")))
            except durable_agent.Rejected:
                return None

        return await asyncio.gather(*map(branch, "abc"))

    run = started(campaign.s())
    assert (run.reason, Approval.objects.pending().count()) == ("approval", 3)
    assert dry_replay.obstacle(run) is None
    for _ in ("approval()", "the send"):
        decide(reviewer, "c")
    assert (provider.received["mail"], provider.received["ask"]) == (["c"], ["mail-1"])
    decide(reviewer, "a", durable_agent.reject)
    for _ in range(2):
        decide(reviewer, "b")
    assert fresh(run).result == [None, "mail-22", "mail-11"]


@pytest.mark.parametrize("in_plain_code", [False, True])
@pytest.mark.parametrize("how", ["waits", "fails"])
def test_calls_in_flight_are_stored_before_a_branch_stops_the_run(
    database, task, workflow, mail, how, in_plain_code
):
    async def slow() -> int:
        await asyncio.sleep(0.1)
        return provider.call("slow")

    async def broken():
        provider.call("broken")

    slow, broken = task(PaidTask, slow), task(StepTask, broken, retries=Backoff(attempts=1))
    provider.before("broken", KeyError())

    async def both():
        return await asyncio.gather(slow(), mail("a") if how == "waits" else broken(), slow())

    def plain():
        return asyncio.run(both())

    run = started(workflow(plain if in_plain_code else both).s())
    assert run.state == {"waits": "waiting", "fails": "failed"}[how]
    assert sorted(step.result for step in run.steps.filter(task="test.slow")) == [1, 2]
    if how == "fails":
        durable_agent.resume(run)
        drain()
        assert (fresh(run).state, provider.count("slow")) == ("completed", 2)


def test_a_branch_takes_no_new_step_once_the_function_has_failed(database, workflow, ask):
    @workflow
    async def hasty():
        async def branch():
            await ask(await ask("a"))

        async def impatient():
            raise KeyError

        await asyncio.gather(branch(), wait_for("never"), impatient())

    assert (started(hasty.s()).state, provider.received["ask"]) == ("failed", ["a"])


def test_a_wait_that_loses_a_race_neither_holds_the_run_nor_takes_a_later_event(database, workflow):
    @workflow
    async def patient():
        winners = []
        for _ in range(2):
            tasks = [asyncio.ensure_future(one) for one in (sleep(60), wait_for("reply"))]
            done, (loser,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            loser.cancel()
            winners.append(done.pop().result())
        return winners

    run = started(patient.s())
    advance(61)
    durable_agent.notify(run, "reply", "Hello")
    drain()
    assert fresh(run).result == [None, "Hello"]


def test_no_more_run_at_once_than_the_setting_allows(database, task, workflow, gauge, configure):
    configure(MAX_STEPS_AT_ONCE=2)
    fly = task(StepTask, gauge)

    @workflow
    async def many():
        return await asyncio.gather(*map(fly, range(6)))

    assert started(many.s()).result == list(range(6))
    assert max(provider.received["fly"]) == 2


def test_a_tasks_limit_counts_each_step_of_the_run(database, task, workflow, gauge):
    fly = task(PaidTask, gauge, limit=Limit(concurrent=2, key=lambda number, line: line))

    @workflow
    async def many():
        return await asyncio.gather(*(fly(n, line) for line in "ab" for n in range(5)))

    assert started(many.s()).result == [*range(5), *range(5)]
    assert (max(provider.received["fly"]), Slot.objects.count()) == (2, 0)


@pytest.mark.parametrize(("budget", "calls"), [(Budget(calls=3), 3), (Budget(usd=4), 4)])
def test_a_budget_holds_among_calls_that_would_all_start_before_one_has_a_cost(
    database, task, workflow, budget, calls
):
    async def buy(number: int) -> None:
        provider.call("buy")
        await asyncio.sleep(0.05)
        current().spend(usd=1)

    buy = task(PaidTask, buy)

    @workflow
    async def spree():
        await asyncio.gather(*map(buy, range(8)))

    run = started(spree.s(), budget=budget)
    assert (run.reason, provider.count("buy")) == ("budget", calls)


def test_two_branches_with_one_business_key_have_one_effect(database, task, workflow):
    async def refund(order: str) -> int:
        await asyncio.sleep(0.05)
        return provider.call("refund")

    refund = task(SendTask, refund, review=None, key=lambda order: order)

    @workflow
    async def twice():
        return await asyncio.gather(refund("a"), refund("a"))

    assert started(twice.s()).result == [1, 1]


def test_each_branch_keeps_its_own_time_and_hears_its_own_news(database, task, workflow, ask):
    async def flaky(name: str) -> None:
        provider.call(name)

    flaky = task(StepTask, flaky, retries=Backoff(first=100))
    provider.before("flaky", NotSent())

    @workflow
    def child():
        wait_for("child")

    @workflow
    async def mixed():
        async def then(waiting, name):
            await waiting
            await ask(name)

        await asyncio.gather(
            then(flaky("flaky"), "retried"),
            then(sleep(10), "slept"),
            then(wait_for("go"), "heard"),
            then(child(), "joined"),
            then(child(), "joined too"),
        )

    run = go_on(started(mixed.s()))
    go_on(Run.objects.filter(parent=run).earliest("parent_position"), "child")
    advance(0)
    advance(11)
    assert provider.received["ask"] == ["heard", "joined", "slept"]
    advance(200)
    assert provider.received["ask"][3:] == ["retried"]


def test_an_unknown_outcome_blocks_the_run_while_other_branches_go_on(
    database, workflow, ask, mail, reviewer
):
    @workflow
    async def both():
        await asyncio.gather(mail("a"), ask("b"))

    provider.after("ask", TimeoutError())
    run = started(both.s())
    decide(reviewer, "a")
    assert (fresh(run).reason, provider.received["mail"]) == ("unknown_outcome", ["a"])
    assert provider.count("ask") == 1


def test_changed_input_in_one_branch_stops_the_calls_of_all(database, workflow, ask):
    texts = ["a"]

    @workflow
    async def research():
        await asyncio.gather(*map(ask, texts))
        await wait_for("go")

    run = started(research.s())
    texts[:] = "new", "a, reworded"
    assert (go_on(run).reason, provider.received["ask"]) == ("input_changed", ["a"])


def test_redoing_one_branchs_step_leaves_the_other_branch_standing(
    database, workflow, ask, race, reviewer
):
    race.order = ["a", "b"]

    @workflow
    async def research():
        async def branch(name):
            return await ask(await ask(name))

        return await asyncio.gather(branch("a"), branch("b"))

    run = started(research.s())
    before = run.result
    durable_agent.revise(run, redo=["ask"], user=reviewer)
    drain()
    assert fresh(run).result == ["a56", before[1]]


def test_steps_on_two_queues_do_not_pass_a_waiting_run_back_and_forth(
    database, task, workflow, reviewer
):
    async def mail(text: str) -> None:
        provider.call("mail", text)

    here = task(SendTask, mail)
    there = task(SendTask, mail, name="test.far", queue="far", channel="far")

    @workflow
    async def both():
        await asyncio.gather(here("a"), there("b"), here("c"))

    run = started(both.s())
    assert (run.reason, run.due_at, Approval.objects.pending().count()) == ("approval", None, 3)
    durable_agent.pause("far")
    durable_agent.pause("test.mail")
    for text in "ba":
        decide(reviewer, text)
    durable_agent.unpause("test.mail")
    advance(16)
    decide(reviewer, "c")
    advance(16)
    assert provider.received["mail"] == ["a", "c"]


def test_each_body_has_its_own_request_and_thread_for_blocking_work(database, task, workflow):
    meet = threading.Barrier(3, timeout=10)

    async def who(self, number: int) -> list:
        await sync_to_async(meet.wait)()
        return [number, *self.request.args]

    who = task(StepTask, who, bind=True)

    @workflow
    async def three():
        return await asyncio.gather(*map(who, range(3)))

    assert started(three.s()).result == [[0, 0], [1, 1], [2, 2]]


def test_plain_steps_under_gather_still_run_one_at_a_time_in_order(database, task, workflow):
    def note(number: int) -> None:
        provider.call("note", (number, threading.get_ident()))

    note = task(StepTask, note)

    @workflow
    async def three():
        await asyncio.gather(*map(note, range(3)))

    started(three.s())
    assert provider.received["note"] == [(number, threading.get_ident()) for number in range(3)]


def test_threads_are_branches_too(database, task, workflow, post, reviewer):
    meet = threading.Barrier(3, timeout=10)

    def draft(name: str) -> str:
        meet.wait()
        provider.call("draft")
        return name.upper()

    draft = task(PaidTask, draft)

    @workflow
    def threaded():
        with ThreadPoolExecutor(3) as pool:
            run = lambda name: post(draft(name))  # noqa: E731
            jobs = [pool.submit(contextvars.copy_context().run, run, name) for name in "abc"]
        return [job.result() for job in jobs]

    run = started(threaded.s())
    for text in "BCA":
        decide(reviewer, text)
    assert (fresh(run).result, provider.count("draft")) == (["post-3", "post-1", "post-2"], 3)


def test_a_run_that_was_stored_one_step_at_a_time_replays_in_that_order(
    database, workflow, ask, configure
):
    @workflow
    async def research():
        async def branch(name):
            return await ask(name), await ask("same")

        provider.call("results", await asyncio.gather(*map(branch, "abc")))
        await wait_for("go")

    configure(MAX_STEPS_AT_ONCE=1)
    run = started(research.s())
    Step.objects.update(end_order=None)
    configure(MAX_STEPS_AT_ONCE=20)
    assert go_on(run).state == "completed"
    assert provider.received["results"] == [[("a1", "same4"), ("b2", "same5"), ("c3", "same6")]] * 2


def test_an_atomic_step_waits_until_the_calls_in_flight_are_stored(database, task, workflow, ask):
    def stored() -> int:
        return Step.objects.using(database).filter(state="completed").count()

    stored = task(StepTask, stored, atomic=True)

    @workflow
    async def three():
        return await asyncio.gather(ask("a"), ask("b"), stored())

    assert started(three.s()).result[2] == 2
