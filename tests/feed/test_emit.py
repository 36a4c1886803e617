"""An event is in the feed at once, and a replay does not add it again."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from decimal import Decimal
from itertools import count

import pytest
from django.db import transaction

from durable_agent import (
    InvalidValue,
    NotSent,
    Refused,
    SendTask,
    StepTask,
    Unsupported,
    cancel,
    conf,
    emit,
    erase,
    notify,
    resume,
    revise,
    start,
    wait_for,
)
from durable_agent.models import Feed, FeedEntry, Run
from durable_agent.retention import pruning, rekeying, removal
from durable_agent.runs import dry_replay
from durable_agent.store import feed
from tests.conftest import on_postgresql
from tests.retention.conftest import NEW_KEY, OLD_KEY, SECRET, traces
from tests.support.feeds import stored
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


def told(run, name="reply"):
    notify(run, name)
    drain()
    return fresh(run)


def test_a_workflows_events_are_added_once_through_a_crash_and_a_wait(workflow, double):
    passes = count(1)

    @workflow
    def agent():
        emit("began", next(passes))  # As the time would, it differs on each pass.
        for number in (1, 2):
            emit("doubled", Decimal(double(number)))
        wait_for("reply")
        emit("doubled")

    provider.before("double", None, Crash())
    run = started(agent.s())
    assert stored(run) == [("began", 1), ("doubled", 2)]
    advance(60)
    assert told(run).state == "completed"
    assert stored(run) == [("began", 1), ("doubled", 2), ("doubled", 4), ("doubled", None)]


@on_postgresql
@pytest.mark.parametrize("in_the_kit", [False, True])
def test_branches_and_async_bodies_emit_while_others_are_in_flight(
    request, workflow, task, in_the_kit
):
    may_end = asyncio.Event()

    async def slow() -> None:
        emit("slow")
        await asyncio.wait_for(may_end.wait(), 10)

    async def quick() -> None:
        await asyncio.sleep(0.2)

    slow, quick = task(StepTask, slow), task(StepTask, quick)

    async def then_tell():
        await quick()
        emit("quick")
        may_end.set()

    @workflow
    async def agent():
        await asyncio.gather(slow(), then_tell())
        await wait_for("reply")

    work = request.getfixturevalue("durable").drain if in_the_kit else drain
    run = start(agent.s())
    work()
    notify(run, "reply")
    work()
    assert (fresh(run).state, sorted(stored(run))) == (
        "completed",
        [("quick", None), ("slow", None)],
    )


@on_postgresql
def test_a_finally_block_emits_at_the_end_and_not_at_a_wait(workflow):
    @workflow
    def plain():
        try:
            wait_for("reply")
        finally:
            emit("done")

    @workflow
    async def awaiting():
        try:
            await wait_for("reply")
        finally:
            emit("done")

    @workflow
    def on_a_thread():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(copy_context().run, plain.run).result()

    for run in (started(plain.s()), started(awaiting.s()), started(on_a_thread.s())):
        assert stored(run) == []
        assert stored(told(run)) == [("done", None)]


@on_postgresql
def test_an_event_about_a_failure_does_not_stand_for_one_after_a_resume(workflow, double):
    @workflow
    def agent():
        for number in (1, 2):
            try:
                emit("status", double(number))
            except Refused:
                emit("status", "failed")
                if number == 2:
                    raise

    provider.before("double", Refused(), Refused())
    resume(run := started(agent.s()))
    drain()
    assert stored(run) == [("status", "failed"), ("status", "failed"), ("status", 4)]


@on_postgresql
@pytest.mark.parametrize("in_the_kit", [False, True])
def test_an_event_that_is_held_up_does_not_stop_the_event_loop(request, workflow, task, in_the_kit):
    """The step keeps the run's lock, or the test's connection, until the loop lets it end."""
    has_lock, may_end = asyncio.Event(), asyncio.Event()

    async def book() -> None:
        emit("booking")
        has_lock.set()
        await may_end.wait()

    def pay() -> None:
        emit("paying")

    book, pay = task(StepTask, book, atomic=True), task(StepTask, pay)

    async def meanwhile():
        await has_lock.wait()
        emit("first")
        emit("second")
        may_end.set()
        await pay()

    @workflow
    async def agent():
        await asyncio.gather(book(), meanwhile())

    work = request.getfixturevalue("durable").drain if in_the_kit else drain
    run = start(agent.s())
    work()
    assert [name for name, _ in stored(run)] == ["booking", "first", "second", "paying"]


@on_postgresql
def test_notify_adds_its_event_only_if_asked_and_before_the_run_takes_it(workflow):
    @workflow
    def busy():
        wait_for("reply")
        emit("message", wait_for("message"))

    run = started(busy.s())
    notify(run, "message", "private")
    for _ in range(2):
        notify(run, "message", "shown", key="a", emit=True)
    with pytest.raises(InvalidValue, match="the limit is 64,000"):
        notify(run, "message", "x" * 64_000, emit=True)
    assert (stored(run), run.events.count()) == ([("message", "shown")], 2)

    assert not notify(told(run), "message", "too late", emit=True)
    assert stored(run) == [("message", "shown"), ("message", "private")]


@on_postgresql
def test_a_deploy_may_add_an_event_and_checking_it_adds_nothing(workflow):
    @workflow
    def agent():
        emit("old")
        wait_for("reply")

    run = started(agent.s())

    @workflow
    def agent():
        emit("new")
        emit("old")
        wait_for("reply")

    assert (dry_replay.obstacle(run), stored(run)) == (None, [("old", None)])
    assert stored(told(run)) == [("old", None), ("new", None)]


@on_postgresql
def test_a_revision_keeps_the_events_and_adds_once_those_that_it_changes(workflow, double):
    passes = count(1)

    @workflow
    def agent(number):
        emit("pass", next(passes))
        emit("result", wait_for("message"))
        emit("result", double(number))
        wait_for("reply")

    notify(run := started(agent.s(1)), "message", "Hi", emit=True)
    drain()
    before = [("pass", 1), ("message", "Hi"), ("result", "Hi"), ("result", 2)]
    revise(run, 5)
    drain()
    assert stored(told(run)) == [*before, ("pass", 3), ("result", 10)]


@on_postgresql
def test_a_step_emits_on_each_attempt_and_within_its_transaction(task):
    def body():
        emit("trying")
        with transaction.atomic(conf.DATABASE()):
            emit("rolled back")
            transaction.set_rollback(True, conf.DATABASE())
        provider.call("body")

    provider.before("body", NotSent())
    run = started(task(StepTask, body).s())
    advance(60)
    assert (fresh(run).state, stored(run)) == ("completed", [("trying", None)] * 2)


@on_postgresql
def test_a_worker_that_has_lost_the_run_adds_nothing(task):
    def body():
        cancel(Run.objects.get())
        emit("late")

    assert stored(started(task(StepTask, body).s())) == []


@on_postgresql
@pytest.mark.parametrize(
    ("emitting", "finding"),
    [
        (lambda: emit(""), "1 to 200 printable characters"),
        (lambda: emit("large", "é" * 40_000), "the limit is 64,000"),
        (lambda: emit("odd", object()), "The data of the event 'odd'"),
        (lambda: [emit(f"row {row}") for row in range(201)], "more than 200 names"),
    ],
)
def test_what_cannot_be_an_event_is_refused(workflow, emitting, finding):
    @workflow
    def agent():
        emitting()

    error = started(agent.s()).error
    assert (error.name, finding in error.message) == ("InvalidValue", True)


@on_postgresql
def test_nothing_is_emitted_from_outside_a_body(task):
    def post(text: str) -> None: ...

    with pytest.raises(Unsupported, match="use notify"):
        emit("outside")
    run = started(task(SendTask, post, preview=lambda text: emit("draft", text)).s("Draft"))
    assert (run.reason, stored(run)) == ("held", [])


@on_postgresql
def test_a_full_feed_drops_its_oldest_events_and_a_replay_brings_none_back(workflow, monkeypatch):
    monkeypatch.setattr(feed, "MAX_BYTES", 2_000)

    @workflow
    def agent():
        for number in range(50):
            emit("row", number)
        wait_for("reply")

    numbers = [number for _, number in stored(told(started(agent.s())))]
    assert numbers == list(range(numbers[0], 50))
    sizes = FeedEntry.objects.values_list("size", flat=True)
    assert 1_000 < sum(sizes) == Feed.objects.get().size <= 2_000


@on_postgresql
def test_it_is_encrypted_erased_and_pruned_with_its_run(workflow, configure):
    @workflow
    def agent():
        emit(SECRET, SECRET)

    configure(ENCRYPTION_KEYS=[OLD_KEY])
    erased, pruned = started(agent.s()), started(agent.s())
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    list(rekeying.reencrypt())
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    assert (traces(), stored(erased)) == (set(), [(SECRET, SECRET)])

    erase(erased)
    assert (stored(erased), stored(pruned)) == ([], [(SECRET, SECRET)])
    list(removal.prune(Run.objects.all(), pruning.Terms(0, False), dry_run=False))
    assert [table.objects.count() for table in (Run, Feed, FeedEntry)] == [0, 0, 0]
