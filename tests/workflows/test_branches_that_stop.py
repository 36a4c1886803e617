"""What becomes of a run's other branches when one waits, fails, is revised or is cut off."""

import asyncio
import contextvars
import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync

import durable_agent
from durable_agent import Backoff, NotSent, PaidTask, SendTask, StepTask, approval, sleep, wait_for
from durable_agent.models import Approval, Notice, Operation, Run
from durable_agent.signals import needs_a_person
from durable_agent.sweeper import sweeps
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import advance, drain, fresh, started
from tests.workflows.branching import (
    ask,
    broken,
    decide,
    go_on,
    in_a_group,
    mail,
    meanwhile,
    race,
    tell,
    until,
)

__all__ = ["ask", "broken", "mail", "race", "tell"]

pytestmark = on_postgresql


def test_a_finally_block_takes_no_step_while_the_run_only_waits(database, workflow, tell):
    @workflow
    async def careful():
        try:
            await approval("x", title="X")
        finally:
            await tell("closed")

    assert (started(careful.s()).reason, provider.received["tell"]) == ("approval", [])


def test_return_exceptions_does_not_swallow_a_wait(database, workflow, mail, tell):
    @workflow
    async def campaign():
        results = await asyncio.gather(mail("a"), mail("b"), return_exceptions=True)
        await tell(f"{sum(not isinstance(one, Exception) for one in results)} mails were sent")

    assert (started(campaign.s()).reason, provider.received["tell"]) == ("approval", [])


def test_a_lock_that_a_waiting_branch_holds_keeps_the_other_out(database, workflow, mail, tell):
    @workflow
    async def locked():
        lock = asyncio.Lock()

        async def branch(step, text):
            async with lock:
                await step(text)

        await asyncio.gather(branch(mail, "first"), branch(tell, "second"))

    assert (started(locked.s()).reason, provider.received["tell"]) == ("approval", [])


def test_a_wait_in_a_background_task_releases_the_run(database, workflow):
    @workflow
    async def piped():
        queue, jobs = asyncio.Queue(), []

        async def producer():
            queue.put_nowait(await wait_for("go"))

        jobs.append(asyncio.create_task(producer()))
        try:
            async with asyncio.timeout(20):  # Without it, the worker hangs for ever.
                return await queue.get()
        except TimeoutError:
            provider.call("hung")

    started(piped.s())
    assert not provider.count("hung")


def test_caught_errors_in_one_branch_do_not_block_the_run_as_skipped(
    database, workflow, ask, broken
):
    @workflow
    async def fallback():
        async def a():
            for name in ("primary", "secondary"):
                with suppress(KeyError):
                    return await broken(name)
            return await ask("fallback")

        async def b():
            await wait_for("go")
            return await ask("b")

        return await asyncio.gather(a(), b())

    run = go_on(started(fallback.s()))
    assert (run.state, run.reason, run.detail) == ("completed", "", "")


def test_a_caught_error_does_not_change_the_order_of_a_replay(database, workflow, ask, broken):
    @workflow
    async def shared():
        seen = []

        async def a():
            try:
                await broken("a")
            except KeyError:
                seen.append(await ask("fallback"))

        async def b():
            await wait_for("go")
            seen.append("b")

        await asyncio.gather(a(), b())
        await ask(" ".join(seen))
        await wait_for("end")

    run = go_on(go_on(started(shared.s())), "end")
    assert (run.state, run.reason) == ("completed", "")


def test_one_resume_tries_each_failed_step_that_no_branch_caught(database, workflow, broken):
    @workflow
    async def many():
        async def optional():
            with suppress(KeyError):
                return await broken("caught")

        return await asyncio.gather(optional(), *map(broken, "abcde"))

    run = started(many.s())
    provider.call("mended")
    durable_agent.resume(run)
    drain()
    assert fresh(run).result == [None, *"abcde"]


def test_a_task_group_whose_errors_are_caught_does_not_fail_the_run(
    database, workflow, broken, tell
):
    @workflow
    async def grouped():
        try:
            await in_a_group(broken("a"), broken("b"))
        except* KeyError:
            await tell("sorry")
        return "handled"

    run = started(grouped.s())
    assert (run.state, run.error) == ("completed", None)


@pytest.mark.parametrize("runner", ["asyncio.run", "async_to_sync"])
def test_a_send_in_flight_is_not_cut_off_when_a_plain_workflows_loop_ends(
    database, task, workflow, ask, runner
):
    async def slow() -> int:
        provider.call("begun")
        await asyncio.sleep(0.3)
        return provider.call("slow")

    slow = task(SendTask, slow, review=None)

    async def both():
        async def picky():
            await ask("a")
            raise ValueError("Not good enough")

        await asyncio.gather(slow(), picky())

    @workflow
    def plain():
        asyncio.run(both()) if runner == "asyncio.run" else async_to_sync(both)()

    run = started(plain.s())
    assert (run.state, run.reason, provider.count("slow")) == ("failed", "", 1)


def test_loops_that_have_closed_keep_no_thread(database, workflow, ask):
    @workflow
    def plain():
        async def one(number):
            return await ask(str(number))

        before = threading.active_count()
        for number in range(20):
            asyncio.run(one(number))
        return threading.active_count() - before

    assert started(plain.s()).result < 10


@pytest.mark.parametrize("what", ["event", "approval"])
def test_a_branch_goes_on_once_it_is_answered_while_another_works(
    database, task, workflow, reviewer, what
):
    def answer():
        if what == "event":
            durable_agent.notify(Run.objects.get(), "stop")
        else:
            one = Approval.objects.get()
            durable_agent.approve(one, user=reviewer, digest=one.digest)

    async def work(number: int) -> None:
        if provider.call("work") == 2:
            await meanwhile(answer)

    work = task(PaidTask, work)

    @workflow
    async def stoppable():
        stop = asyncio.ensure_future(
            wait_for("stop") if what == "event" else approval("x", title="X")
        )
        for number in range(50):
            if stop.done():
                break
            await work(number)
        await stop

    run = started(stoppable.s())
    assert (run.state, provider.count("work")) == ("completed", 3)


def test_a_branch_does_not_take_the_sleep_of_another(database, workflow, tell):
    order = [("in a minute", 60), ("in a week", 7 * 86400)]

    @workflow
    async def reminders():
        async def remind(name, seconds):
            await sleep(seconds)
            await tell(name)

        await asyncio.gather(*(remind(*one) for one in order))

    started(reminders.s())
    order.reverse()
    advance(61)
    assert provider.received["tell"] == ["in a minute"]


def test_a_kept_step_goes_to_its_own_branch(database, task, workflow, race, reviewer):
    prompt = ["v1"]

    async def fetch(name: str) -> str:
        await race.run(name)
        return name

    async def draft(name: str, prompt: str) -> str:
        return f"Dear {name}"

    fetch, draft = task(StepTask, fetch), task(PaidTask, draft)

    @workflow
    async def letters():
        async def branch(name):
            return await draft(await fetch(name), prompt[0])

        return await asyncio.gather(branch("ann"), branch("bob"))

    race.order = ["ann", "bob"]
    run = started(letters.s())
    prompt[0] = "v2"
    race.order = []
    durable_agent.revise(run, redo=["fetch"], keep=["all-paid"], user=reviewer)
    drain()
    assert fresh(run).result == ["Dear ann", "Dear bob"]


def test_redoing_two_branches_does_not_take_the_name_of_a_send_still_ahead(
    database, task, workflow, race, tell, reviewer, mail
):
    texts = {"a": "a1", "b": "b1"}

    async def fetch(name: str) -> str:
        await race.run(name)
        return texts[name]

    fetch = task(StepTask, fetch)

    @workflow
    async def letters():
        async def branch(name):
            return await mail(await fetch(name))

        return await asyncio.gather(branch("a"), branch("b"))

    race.order = ["a", "b"]
    run = started(letters.s())
    decide(reviewer, "a1")
    texts["b"] = "b2"
    race.__init__()
    race.order = ["b", "a"]
    durable_agent.revise(run, redo=["fetch", "fetch#2"], user=reviewer)
    drain()
    assert fresh(run).reason == "approval", fresh(run).detail


def test_one_overdue_call_does_not_lose_its_siblings(database, task, workflow):
    async def hangs() -> None:
        await asyncio.sleep(0.4)
        await meanwhile(sweeps.expire_attempts)
        provider.call("swept")

    async def healthy() -> None:
        await until(lambda: provider.count("swept"))
        provider.call(
            "state",
            await Operation.objects.filter(task="test.healthy")
            .values_list("state", flat=True)
            .aget(),
        )

    hangs = task(PaidTask, hangs, timeout=0.3, settle=0)
    healthy = task(SendTask, healthy, review=None, timeout=600)

    @workflow
    async def both():
        await asyncio.gather(hangs(), healthy())

    started(both.s())
    assert provider.received["state"] == ["in_flight"]


def test_cancel_with_calls_in_flight(database, task, workflow):
    async def slow(number: int) -> int:
        if provider.call("begun") == 3:
            await meanwhile(lambda: durable_agent.cancel(Run.objects.get()))
            provider.call("cancelled")
        await until(lambda: provider.count("cancelled"))
        return number

    slow = task(SendTask, slow, review=None)

    @workflow
    async def many():
        async def branch(n):
            await slow(await slow(n))

        await asyncio.gather(*map(branch, range(3)))

    run = started(many.s())
    assert (run.state, provider.count("begun")) == ("cancelled", 3)
    assert list(run.operations.values_list("state", flat=True)) == ["done"] * 3


def test_a_run_that_waits_for_two_children_is_not_replayed_at_every_recheck(database, workflow):
    @workflow
    def child(n: int):
        wait_for("never")

    @workflow
    async def parent():
        provider.call("pass")
        await asyncio.gather(child(1), child(2))

    started(parent.s())
    for _ in range(5):
        advance(16)
    assert provider.count("pass") == 1


def test_a_blocked_run_is_reported_once_while_other_branches_go_on(database, workflow, ask):
    def hear(**_): ...

    needs_a_person.connect(hear)

    @workflow
    async def both():
        async def chat():
            while True:
                await wait_for("go")

        await asyncio.gather(ask("b"), chat())

    provider.after("ask", TimeoutError())
    run = started(both.s())
    for _ in range(4):
        go_on(run)
    needs_a_person.disconnect(hear)
    assert Notice.objects.count() == 1


def test_a_short_retry_does_not_wait_for_a_slow_sibling(database, task, workflow):
    async def flaky() -> None:
        provider.call("flaky")

    async def slow() -> int:
        await until(lambda: provider.count("flaky"))
        return provider.count("flaky")

    flaky, slow = task(StepTask, flaky, retries=Backoff(first=0.05)), task(StepTask, slow)
    provider.before("flaky", NotSent())

    @workflow
    async def both():
        return await asyncio.gather(flaky(), slow())

    assert started(both.s()).result == [None, 1]


def test_a_caught_error_does_not_stall_healthy_branches(database, task, workflow, broken, ask):
    async def slow() -> int:
        await until(lambda: provider.count("ask") == 3)
        return provider.count("ask")

    slow = task(StepTask, slow)

    @workflow
    async def three():
        async def healthy():
            await ask(await ask(await ask("a")))

        return (await asyncio.gather(slow(), broken("x"), healthy(), return_exceptions=True))[0]

    assert started(three.s()).result == 3


def test_threads_take_no_step_after_a_wait_was_collected(database, workflow, post, post_at_once):
    @workflow
    def threaded():
        with ThreadPoolExecutor(2) as pool:
            wait([pool.submit(contextvars.copy_context().run, post, name) for name in "ab"])
            pool.submit(contextvars.copy_context().run, post_at_once, "all done").result()

    started(threaded.s())
    assert provider.received["post"] == []


def test_a_wait_in_a_task_that_nobody_awaits_logs_no_error(database, workflow, caplog):
    @workflow
    async def patient():
        tasks = [asyncio.ensure_future(one) for one in (sleep(60), wait_for("reply"))]
        done, (loser,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        return done.pop().result()

    started(patient.s())
    gc.collect()
    assert [one.message[:40] for one in caplog.records if one.levelname == "ERROR"] == []


def test_the_breaker_holds_the_other_branches_too(database, task, workflow, configure):
    async def ask(number: int) -> int:
        if provider.call("try") < 100 and not provider.count("back"):
            raise NotSent("The provider is away.")
        return number

    configure(MAX_STEPS_AT_ONCE=2)
    ask = task(PaidTask, ask)

    @workflow
    async def many():
        return await asyncio.gather(*map(ask, range(12)))

    run = started(many.s())
    assert (run.reason, provider.count("try") <= 7) == ("paused", True)
    provider.call("back")
    for _ in range(3):
        advance(30)
    assert fresh(run).result == list(range(12))
