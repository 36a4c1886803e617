"""What a plain task's message would have carried reaches every step and child of a run."""

from contextvars import ContextVar
from unittest.mock import patch
from uuid import uuid4

import pytest
from celery import Task, group, signals
from celery.app.trace import build_tracer
from django.db import transaction

from durable_agent import (
    SendTask,
    StepTask,
    WorkflowTask,
    compensate,
    parallel,
    sleep,
    start,
)
from durable_agent.models import Run
from tests.conftest import on_postgresql
from tests.site import app

REQUEST_ID = ContextVar("request_id", default=None)


def header(self) -> str | None:
    return self.request.get("request_id")


def ambient() -> str | None:
    return REQUEST_ID.get()


@pytest.fixture
def library():
    """It carries an id as django-guid does, and clears it after each task."""

    def stamp(headers, **_):
        headers["request_id"] = REQUEST_ID.get()

    def enter(task, **_):
        REQUEST_ID.set(task.request.get("request_id"))

    def leave(**_):
        REQUEST_ID.set(None)

    receivers = {
        signals.before_task_publish: stamp,
        signals.task_prerun: enter,
        signals.task_postrun: leave,
    }
    for signal, receiver in receivers.items():
        # Once a weak receiver has been collected, Celery before 5.7 can stop sending
        # `before_task_publish` to receivers that connect later, for plain tasks too.
        signal.connect(receiver, weak=False)
    yield
    for signal, receiver in receivers.items():
        signal.disconnect(receiver)


def start_in_a_request(signature):
    token = REQUEST_ID.set("r-1")
    run = start(signature)
    REQUEST_ID.reset(token)
    return run


def result_of(durable, run):
    durable.advance(60)
    run.refresh_from_db()
    assert run.state == "completed", run.detail
    return run.result


class Stamping(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, kwargs, **options | {"headers": {"request_id": "r-1"}})


class Above(Stamping, StepTask): ...


class Below(StepTask, Stamping): ...


@pytest.mark.parametrize("base", [Above, Below])
@pytest.mark.parametrize("begin", [start, lambda chain: chain.delay()], ids=["start", "delay"])
def test_a_header_from_a_base_class_reaches_later_steps(durable, task, base, begin):
    begin(task(base, ambient).si() | task(StepTask, header, bind=True).si())

    assert result_of(durable, Run.objects.get()) == "r-1"


def test_a_header_from_the_apps_send_task(durable, task):
    def send_task(*args, **options):
        return type(app).send_task(app, *args, **options | {"headers": {"request_id": "r-1"}})

    with patch.object(app, "send_task", send_task):
        run = start(task(StepTask, header, bind=True).s())

    assert result_of(durable, run) == "r-1"


def test_a_steps_own_header_wins_and_stays_its_own(durable, task):
    seen = []

    def note(self) -> None:
        seen.append(header(self))

    step = task(StepTask, note, bind=True)
    one, two = ({"headers": {"request_id": name}} for name in ("one", "two"))
    result_of(durable, start(step.si().set(**one) | step.si().set(**two) | step.si()))

    assert seen == ["one", "two", "one"]


def test_a_workflow_keeps_its_context_after_steps_and_waits(durable, task, library):
    step = task(StepTask, ambient)

    def flow() -> list:
        seen = [ambient(), step(), ambient()]
        sleep(10)
        return [*seen, ambient(), *parallel([step.s()])]

    run = start_in_a_request(task(WorkflowTask, flow).s())

    assert result_of(durable, run) == ["r-1"] * 5


def test_an_option_has_the_context_after_a_step(durable, task, library):
    send = task(SendTask, header, bind=True, review=None, precondition=lambda: ambient() == "r-1")

    assert result_of(durable, start_in_a_request(task(StepTask, ambient).s() | send.si())) == "r-1"


def test_a_group_passes_them_to_its_members(durable, task, library):
    step = task(StepTask, ambient)

    assert result_of(durable, start_in_a_request(group(step.s(), step.s()))) == ["r-1", "r-1"]


def test_one_runs_context_does_not_reach_the_next(durable, task, library):
    step = task(StepTask, ambient)
    first, second = start_in_a_request(step.s()), start(step.s())

    assert (result_of(durable, first), result_of(durable, second)) == ("r-1", None)


def test_callbacks_and_errbacks_get_them(durable, task, library):
    seen = []

    def note(*_) -> None:
        seen.append(ambient())

    def broken() -> None:
        raise KeyError

    follower = task(StepTask, note)
    start_in_a_request(task(StepTask, ambient).s().set(link=follower.si()))
    start_in_a_request(task(StepTask, broken).s().set(link_error=follower.si()))
    durable.drain()

    assert seen == ["r-1", "r-1"]


def test_a_compensation_gets_those_of_the_run_that_it_undoes(durable, task, library, reviewer):
    def undo(effect: str) -> str | None:
        return ambient()

    undoing = task(SendTask, undo, review=None)
    run = start_in_a_request(task(SendTask, ambient, review=None, ref=str, compensate=undoing).s())
    durable.drain()
    REQUEST_ID.set("the operator's")

    undone = compensate(run.operations.get(), effect="r-1", user=reviewer, note="Wrong.")

    REQUEST_ID.set(None)
    assert result_of(durable, undone) == "r-1"


class Outbox(Task):
    """It publishes after the commit, and through the app's own producer."""

    def apply_async(self, args=None, kwargs=None, producer=None, **options):
        transaction.on_commit(lambda: app.send_task(self.name, args, kwargs, **options))


class DurableOutbox(Outbox, StepTask): ...


@pytest.mark.parametrize("base", [Outbox, DurableOutbox])
def test_asking_for_the_headers_never_runs_a_task(durable, task, library, provider, base):
    def work() -> str | None:
        provider.call("work")
        return ambient()

    run = start_in_a_request(task(base, work).s())

    assert (result_of(durable, run), provider.count("work")) == ("r-1", 1)


@on_postgresql
def test_a_wake_up_does_not_bring_its_senders_context_to_other_runs(database, task, library):
    seen, name = [], f"queue-{uuid4()}"
    send = task(SendTask, ambient, review=None, precondition=lambda: not seen.append(ambient()))
    with app.connection_for_read() as connection:
        queue = connection.SimpleQueue(app.amqp.queues[name])
        start(send.s().set(queue=name))
        queue.clear()  # Its own wake-up is late.
        start_in_a_request(send.s().set(queue=name))
        message = queue.get(timeout=5)

    request = {**message.headers, "delivery_info": {}}
    trace = build_tracer(request["task"], app.tasks[request["task"]], app=app)
    trace(request["id"], *message.decode()[:2], request)

    assert seen[0] is None
