"""Loops and branches over steps, errors that replay, and the two guards."""

import asyncio
from contextlib import suppress

import httpx
import pytest
from celery import signals
from django.db import transaction
from pydantic import TypeAdapter, ValidationError

import durable_agent
from durable_agent import Backoff, Rejected, StepTask, current, sleep, wait_for
from durable_agent.models import Run
from durable_agent.reports import verification
from durable_agent.runs import dry_replay, runner
from durable_agent.store import claims, commit
from tests.conftest import on_postgresql
from tests.site.models import Note
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


def test_a_loop_goes_on_after_a_crash_without_repeating_a_stored_step(workflow, double):
    @workflow
    def grow(number: int) -> int:
        while number < 10:
            number = double(number)
        return double.named("last")(number)

    provider.after("double", None, Crash())
    run = started(double.s(1) | grow.s() | double.s())
    advance(31)
    assert (fresh(run).result, provider.received["double"]) == (64, [1, 2, 2, 4, 8, 16, 32])
    assert [step.name for step in run.steps.all()][3:] == ["test.double#4", "last", "test.double#5"]


@on_postgresql
def test_reject_redraft_and_ask_again_gives_each_draft_its_own_approval(
    workflow, write, post, reviewer
):
    @workflow
    def persist(topic: str) -> str:
        while True:
            try:
                return post(write(topic))
            except Rejected as refusal:
                topic = refusal.note

    run = started(persist.s("cats"))
    for note in ("dogs", "owls"):
        durable_agent.reject(pending(run), user=reviewer, note=note)
        drain()
    run = approved(run, reviewer)
    drafts = ["cats, draft 1", "dogs, draft 2", "owls, draft 3"]
    assert [one.content["text"] for one in run.approvals.order_by("id")] == drafts
    assert (run.result, provider.received["post"]) == ("post-1", drafts[2:])
    assert verification.problems(run) == []


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code


def http_error():
    request = httpx.Request("GET", "http://127.0.0.1/")
    return httpx.HTTPStatusError("bad", request=request, response=httpx.Response(500))


@on_postgresql
@pytest.mark.parametrize(
    "error", [Declined(code=51), http_error(), KeyError("k"), OSError(2, "no")]
)
def test_an_error_replays_as_it_first_happened(workflow, task, error):
    def flaky():
        provider.call("flaky")

    step = task(StepTask, flaky, retries=Backoff(attempts=1))

    @workflow
    def careful():
        try:
            step()
        except type(error) as caught:
            provider.call("caught", (str(caught), getattr(caught, "code", None)))
        sleep(10)

    provider.after("flaky", error)
    run = started(careful.s())
    advance(11)
    assert provider.received["caught"] == [(str(error), getattr(error, "code", None))] * 2
    assert (fresh(run).state, provider.count("flaky")) == ("completed", 1)


def test_resume_goes_on_at_the_error_that_ended_the_run_and_keeps_those_caught(workflow, double):
    @workflow
    def twice():
        with suppress(KeyError):
            double(1)
        try:
            return double(2)
        except KeyError as error:
            raise ValueError("Gave up.") from error

    provider.before("double", KeyError(), KeyError())
    run = started(twice.s())
    assert run.error.name == "ValueError"
    durable_agent.resume(run)
    drain()
    assert (fresh(run).result, provider.received["double"]) == (4, [2])


@on_postgresql
@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_no_except_clause_swallows_a_wait(workflow, double, post, caught):
    @workflow
    def greedy():
        with suppress(caught):
            post("hi")
        with suppress(caught):
            double(1)
        return "done"

    assert (started(greedy.s()).reason, provider.count("double")) == ("approval", 0)


@on_postgresql
def test_an_error_of_the_engine_is_not_the_workflows_to_catch(workflow, double, monkeypatch):
    @workflow
    def greedy():
        with suppress(Exception):
            double(1)

    monkeypatch.setattr(commit, "commit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        started(greedy.s())
    assert Run.objects.get().state == "running"


@on_postgresql
def test_misuse_fails_the_run_and_names_the_fix(database, workflow, double, task):
    @workflow
    def in_a_transaction():
        with transaction.atomic(database):
            double(1)

    def sleepy():
        sleep(1)

    assert "atomic=True" in started(in_a_transaction.s()).detail
    assert "outside a workflow" in started(task(StepTask, sleepy).s()).detail


@on_postgresql
def test_pydantics_error_and_one_of_a_class_that_is_not_loaded_can_be_caught(workflow, task):
    def parse():
        TypeAdapter(int).validate_python("x")

    def fetch():
        raise sdk_error

    sdk_error = type("SdkError", (KeyError,), {"__module__": "sdk"})()

    @workflow
    def careful():
        with suppress(KeyError):
            fetching()
        try:
            parsing()
        except ValidationError as error:
            sleep(1)
            return error.errors()[0]["type"]

    parsing, fetching = task(StepTask, parse), task(StepTask, fetch)
    run = started(careful.s())
    type(sdk_error).__qualname__ = "Gone"  # As on a worker that has not imported it.
    advance(2)
    assert fresh(run).result == "int_parsing"


@on_postgresql
def test_async_steps_run_in_the_order_of_their_calls_whoever_awaits_them(workflow, double):
    @workflow
    async def hurried():
        for finished in asyncio.as_completed([double(number) for number in range(6)]):
            await finished
        await sleep(1)
        double.delay(9)
        with suppress(KeyError):
            await asyncio.gather(double(6), double(7), double(8))

    provider.before("double", *[None] * 6, KeyError())
    run = started(hurried.s())
    advance(2)
    assert (fresh(run).state, provider.received["double"]) == ("completed", [*range(6), 7, 8, 9])


@on_postgresql
def test_a_worker_that_knows_the_step_but_not_the_workflow_does_not_pass_the_run_back(
    workflow, task, double, monkeypatch
):
    @workflow
    def job():
        return double(1)

    monkeypatch.setattr(double, "queue", "gpu", raising=False)
    run = durable_agent.start(job.s())
    runner.drive(claims.claim(), lambda: False)
    double.app.tasks.pop(job.name)
    drain()
    assert fresh(run).reason == "unknown_task"


@on_postgresql
def test_one_name_for_two_kinds_of_task_does_not_pass_for_a_send(workflow, write, post_at_once):
    @workflow
    def job(for_real: bool):
        (post_at_once if for_real else write).named("act")("x")

    durable_agent.revise(started(job.s(False)), input=True)
    drain()
    assert provider.received["post"] == ["x"]


@on_postgresql
def test_async_workflows_and_steps_replay_in_the_same_order(workflow, task, double):
    async def note(self, text: str) -> str:
        await asyncio.sleep(0)
        await Note.objects.acreate(text=text)
        return f"{text} {self.request.task} {current().attempt}"

    noting = task(StepTask, note, atomic=True, bind=True)

    @workflow
    async def both():
        async def branch(number):
            return await double(await double(number))

        results = await asyncio.gather(branch(1), branch(10), noting("hi"))
        await sleep(5)
        return results

    run = started(both.s())
    advance(6)
    assert fresh(run).result == [4, 40, "hi test.note 1"]
    assert (provider.count("double"), Note.objects.count()) == (4, 1)


@on_postgresql
def test_a_workflow_signals_its_start_and_its_end_once(workflow):
    @workflow
    def naps():
        sleep(1)
        sleep(1)

    def listen(signal, **_):
        provider.call(signal.name)

    for signal in (signals.task_prerun, signals.task_success):
        signal.connect(listen)
    started(naps.s())
    advance(2)
    advance(2)
    assert (provider.count("task_prerun"), provider.count("task_success")) == (1, 1)


@on_postgresql
def test_a_run_keeps_the_version_that_it_started_under(workflow):
    def versioned():
        wait_for("go")
        return current().version

    old = started(workflow(version=1)(versioned).s())
    new = started(workflow(version="two")(versioned).s())
    for run in (old, new):
        durable_agent.notify(run, "go")
    drain()
    assert [(fresh(run).result, run.version) for run in (old, new)] == [(1, "1"), ("two", "two")]


class TestDeploys:
    def test_swapped_steps_each_get_their_own_result(self, workflow, double, write):
        @workflow
        def job():
            number, text = double(1), write("cats")
            wait_for("go")
            return [number, text]

        run = started(job.s())

        @workflow
        def job():
            text, number = write("cats"), double(1)
            wait_for("go")
            return [number, text]

        assert dry_replay.obstacle(run) is None
        durable_agent.notify(run, "go")
        drain()
        assert fresh(run).result == [2, "cats, draft 1"]

    def test_a_renamed_send_blocks_and_is_not_repeated(self, workflow, post_at_once):
        def deploy(send):
            @workflow
            def job():
                send("hi")
                wait_for("go")

            return job

        run = started(deploy(post_at_once).s())
        deploy(post_at_once.named("announce"))
        assert "post_at_once" in dry_replay.obstacle(run)
        durable_agent.notify(run, "go")
        drain()
        assert (fresh(run).reason, provider.count("post")) == ("operation_skipped", 1)

        deploy(post_at_once.named("test.post_at_once"))
        durable_agent.resume(run)
        drain()
        assert (fresh(run).state, provider.count("post")) == ("completed", 1)

    def test_a_rehearsal_finds_other_input_and_executes_nothing(self, workflow, double):
        def deploy(number):
            @workflow
            def job():
                double.delay(1)
                double(number)
                wait_for("go")
                double(9)

            return job

        run = started(deploy(1).s())
        durable_agent.notify(run, "go")
        before = (list(Run.objects.values()), provider.count("double"))
        assert dry_replay.obstacle(run) is None
        deploy(2)
        assert "another value for number" in dry_replay.obstacle(run)
        assert (list(Run.objects.values()), provider.count("double")) == before
