"""What a body can do, and what its caller sees."""

import pytest
from celery import Celery, signals
from celery.app.trace import build_tracer
from celery.exceptions import Ignore, Reject, TaskRevokedError
from celery.result import AsyncResult
from django.db import transaction

from durable_agent import PaidTask, SendTask, StepTask, Unsupported, start
from durable_agent.models import Run
from durable_agent.rules.plan import Route
from tests.canvas.rows import RUNNING, refused, works
from tests.conftest import on_postgresql
from tests.site import app
from tests.support.provider import provider
from tests.support.world import advance, drain, fresh, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

HANDLERS = ["before_start", "on_retry", "on_failure", "on_success", "after_return"]


@works(RUNNING, "update_state")
def test_progress_shows_until_the_result_replaces_it(task):
    def report(self):
        self.update_state(state="PROGRESS", meta={"done": 1})
        seen = AsyncResult(self.request.id)
        return [seen.state, seen.info]

    result = task(StepTask, report, bind=True).delay()
    drain()
    assert result.get(timeout=1) == ["PROGRESS", {"done": 1}]


@works(RUNNING, "send_event")
def test_a_step_sends_events_under_its_own_id(task, monkeypatch):
    def report(self):
        self.send_event("task-progress", done=1)

    sent = []
    monkeypatch.setattr("celery.events.EventDispatcher.send", lambda _, *a, **k: sent.append(k))
    run = started(task(StepTask, report, bind=True).s())
    assert [(event["uuid"], event["done"]) for event in sent] == [(run.result_id, 1)]


@works(RUNNING, "retry", "request")
def test_a_retry_waits_in_the_database_and_keeps_its_id(task):
    def poll(self, page):
        if page < 2:
            raise self.retry(args=[page + 1], countdown=100)
        return [self.request.id, self.request.retries, page]

    run = started(task(StepTask, poll, bind=True).s(1))
    advance(101)
    assert (run.reason, fresh(run).result) == ("retry", [run.result_id, 1, 2])


@refused(RUNNING, "retry with a route")
def test_a_retry_cannot_move_its_step(task):
    def poll(self):
        raise self.retry(queue="slow")

    assert "keeps its route" in started(task(StepTask, poll, bind=True).s()).detail


@works(RUNNING, "Signals", *HANDLERS)
def test_signals_and_handlers_fire_for_each_real_execution(define):
    heard = []

    def listen(signal, **_):
        heard.append(signal.name)

    work = define(**{name: lambda *_, name=name: heard.append(name) for name in HANDLERS})
    provider.before("work", None, OSError(), KeyError())
    signals.task_success.connect(listen)
    started(work.s() | work.s())
    advance(2)
    signals.task_success.disconnect(listen)
    assert heard == [
        *["before_start", "on_success", "task_success", "after_return"],
        *["before_start", "on_retry"],
        *["before_start", "on_failure", "after_return"],
    ]


@works(RUNNING, "Ignore", "Reject")
def test_ignore_cancels_the_run_and_reject_is_an_error_like_any_other(work):
    provider.before("work", Ignore(), Reject(requeue=True))
    assert started(work.s() | work.s()).state == "cancelled"
    assert started(work.s()).reason == "retry"


@works(RUNNING, "result.get", "result.revoke", "Result backends")
def test_a_waiting_run_is_pending_until_it_is_revoked(define):
    result = define(SendTask).delay()
    drain()
    assert result.state == "PENDING"
    result.revoke()
    drain()
    with pytest.raises(TaskRevokedError):
        result.get(timeout=1)


@works(RUNNING, "delay_on_commit", "apply_async_on_commit")
def test_a_start_may_wait_for_the_commit(work):
    with transaction.atomic():
        work.delay_on_commit()
        work.apply_async_on_commit()
        assert Run.objects.count() == 0
    assert Run.objects.count() == 2


@works(RUNNING, "apply")
def test_apply_runs_in_this_process_up_to_the_first_wait(work, define):
    result = (work.s() | define(SendTask, name="test.send").s()).apply()
    assert (result.state, Run.objects.get().reason) == ("PENDING", "approval")
    assert provider.count("work") == 1


@works(RUNNING, "send_task")
def test_a_plain_message_becomes_a_run_with_its_headers_and_priority(work):
    request = {"id": "task-1", "tenant": "acme", "delivery_info": {"priority": 4}}
    build_tracer(work.name, work, app=app)("task-1", [1], {}, request)
    drain()
    [seen] = provider.received["work"]
    assert (seen.id, seen.headers) == ("task-1", {"tenant": "acme"})
    assert seen.delivery_info["priority"] == 4


@works(RUNNING, "task_routes")
def test_routes_apply_to_steps(work, routes):
    routes({work.name: {"queue": "gpu"}})
    assert Route.loads(start(work.s()).route_json).queue == "gpu"


@works(RUNNING, "Calling a step like a function")
@refused(RUNNING, "Calling any other durable task like a function")
def test_only_a_step_is_a_plain_function_outside_a_run(define):
    assert define()(1) == [1]
    with pytest.raises(Unsupported, match="around the ledger"):
        define(PaidTask)(1)


@refused(RUNNING, "A task of another Celery app")
def test_runs_use_one_app():
    def work():
        provider.call("work")

    with Celery("other", set_as_current=False, fixups=[]) as other:
        stranger = other.task(work, base=StepTask, shared=False)
        with pytest.raises(Unsupported, match="belongs to the Celery app 'other'"):
            stranger.delay()
