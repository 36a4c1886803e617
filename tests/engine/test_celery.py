"""Celery's own features keep working inside a run."""

from functools import wraps

import httpx
import pytest
from celery import Task, signals
from celery.app.trace import build_tracer
from celery.exceptions import Ignore, TaskRevokedError
from celery.result import AsyncResult
from django.db import transaction
from django_celery_results.models import TaskResult

import durable_agent
from durable_agent import NotSent, PaidTask, SendTask, StepTask, Unsupported
from durable_agent.celery import results
from durable_agent.models import Run
from tests.conftest import on_postgresql
from tests.site import app
from tests.site.tasks import draft, gather, main_job
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


def work(*args):
    return provider.call("work", args)


def work_with(client: str, number: int):
    return [client, number]


def test_a_step_called_directly_is_a_plain_function():
    assert (gather("hi"), Run.objects.count()) == ({"text": "hi"}, 0)


def test_only_the_last_result_goes_to_the_backend_and_none_if_it_is_ignored():
    result = (gather.s("a") | gather.si("b")).delay()
    (gather.s("c") | gather.si("d").set(ignore_result=True)).delay()
    drain()
    stored = TaskResult.objects.get()
    assert (stored.task_id, stored.result) == (result.id, '{"text": "b"}')


def test_a_result_that_the_backend_missed_is_reported_later(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(results, "store", lambda *_: 1 / 0)
        run = started(gather.s("a"))
    assert (run.state, AsyncResult(run.result_id).state) == ("completed", "PENDING")
    advance(31)
    assert (AsyncResult(run.result_id).state, fresh(run).due_at) == ("SUCCESS", None)


def test_revoking_the_result_cancels_the_run():
    result = main_job().delay()
    drain()
    result.revoke()
    drain()
    assert Run.objects.get().state == "cancelled"
    with pytest.raises(TaskRevokedError):
        result.get(timeout=1)


@pytest.mark.parametrize("base", [StepTask, Task])
def test_retry_keeps_the_request_id_and_takes_new_arguments(task, base):
    def poll(self, page):
        provider.call("poll", (self.request.id, self.request.retries, page))
        if page < 3:
            raise self.retry(args=[page + 1], countdown=100)
        return page

    run = started(task(base, poll, bind=True).s(1))
    advance(99)
    assert provider.count("poll") == 1
    advance(2)
    advance(101)
    assert provider.received["poll"] == [(run.result_id, n, n + 1) for n in range(3)]
    assert fresh(run).result == 3


@pytest.mark.parametrize("base", [StepTask, Task])
@pytest.mark.parametrize("max_retries", [1, 7])
def test_autoretry_keeps_its_own_limit(task, base, max_retries):
    provider.after("work", *[OSError()] * 20)
    options = {"autoretry_for": [OSError], "max_retries": max_retries, "default_retry_delay": 0}
    run = started(task(base, work, **options).s())
    advance(3600)
    assert (run.error.name, provider.count("work")) == ("OSError", max_retries + 1)


def test_a_plain_task_is_not_retried_unless_it_asks(task):
    provider.after("work", OSError())
    assert started(task(Task, work).s()).state == "failed"


def test_autoretry_cannot_repeat_a_send_whose_outcome_is_unknown(task):
    provider.before("work", NotSent())
    provider.after("work", OSError())
    options = {"autoretry_for": [Exception], "default_retry_delay": 0, "review": None}
    run = started(task(SendTask, work, **options).s())
    advance(3600)
    assert (fresh(run).reason, provider.count("work")) == ("unknown_outcome", 1)
    assert run.operations.get().attempt_count == 2


def rate_limited():
    """An error that cannot be pickled, like those of most HTTP clients and model SDKs."""
    request = httpx.Request("POST", "https://model.example")
    return httpx.HTTPStatusError("Busy", request=request, response=httpx.Response(429))


def test_autoretry_does_not_hide_what_an_error_proves(task):
    provider.before("work", rate_limited())
    run = started(task(PaidTask, work, autoretry_for=[httpx.HTTPError]).s())
    advance(3600)
    assert (fresh(run).state, provider.count("work")) == ("completed", 1)


def test_a_step_that_waits_to_retry_shows_its_own_error(task):
    provider.before("work", rate_limited())
    run = started(task(StepTask, work, autoretry_for=[httpx.HTTPError]).s())
    assert run.steps.get().error.name == "HTTPStatusError"


def test_ignore_ends_the_chain(task):
    provider.before("work", Ignore())
    assert started(task(StepTask, work).s() | gather.si("a")).state == "cancelled"
    assert provider.count("gather") == 0


def test_a_subclass_may_wrap_the_call(task):
    class Tenant(StepTask):
        def __call__(self, *args, **kwargs):
            return [self.request.headers["tenant"], super().__call__(*args, **kwargs)]

    run = started(task(Tenant, work).s().set(headers={"tenant": "acme"}))
    assert run.result == ["acme", 1]


def deliver_message(task, *args, **request):
    """As a worker does with a plain message."""
    trace = build_tracer(task.name, task, app=app)
    trace("task-1", args, {}, {"id": "task-1", "delivery_info": {}, **request})


def test_a_mixin_that_never_calls_super_cannot_go_around_the_gate(task):
    class Mixin:
        def __call__(self, *args):
            return self.run(*args)

    class Send(Mixin, SendTask):
        pass

    send = task(Send, work)
    with pytest.raises(Unsupported):
        send()
    deliver_message(send)
    drain()
    assert (Run.objects.get().reason, provider.count("work")) == ("approval", 0)


def test_a_plain_task_that_is_redelivered_continues_its_chain_once(task):
    def lead():
        return {"text": "a"}

    rest = [draft.s().set(task_id="task-2")]
    for _ in range(2):
        deliver_message(task(Task, lead), chain=rest)
    drain()
    assert (Run.objects.count(), provider.count("draft")) == (1, 1)


def test_what_a_plain_task_cannot_pass_on_is_a_failed_run(task):
    deliver_message(task(Task, work), chain=[draft.s().set(task_id="task-2")])
    drain()
    assert (Run.objects.get().state, AsyncResult("task-2").state) == ("failed", "FAILURE")


def test_a_decorator_may_supply_an_argument(task):
    @wraps(work_with)
    def with_client(*args):
        return work_with("client", *args)

    assert started(task(SendTask, with_client, review=None).s(7)).result == ["client", 7]


def test_signals_and_handlers_fire_for_executions_and_never_on_replay(task):
    heard = []

    class Noisy(StepTask):
        def on_success(self, retval, task_id, args, kwargs):
            heard.append(f"on_success {retval}")

        def on_retry(self, exc, task_id, args, kwargs, einfo):
            heard.append(f"on_retry {exc}")

        def on_failure(self, exc, task_id, args, kwargs, einfo):
            heard.append(f"on_failure {exc}")

    def listen(signal, state="", **_):
        heard.append(f"{signal.name} {state}".strip())

    first, second = task(Noisy, work), task(Noisy, work, name="test.second")
    for signal in (signals.task_prerun, signals.task_postrun, signals.task_failure):
        signal.connect(listen)
    provider.before("work", None, OSError("down"), TypeError("bug"))
    started(first.s() | second.s())
    advance(2)
    for signal in (signals.task_prerun, signals.task_postrun, signals.task_failure):
        signal.disconnect(listen)
    assert heard == [
        *["task_prerun", "on_success 1", "task_postrun SUCCESS"],
        *["task_prerun", "on_retry down", "task_postrun RETRY"],
        *["task_prerun", "on_failure bug", "task_failure", "task_postrun FAILURE"],
    ]


@pytest.fixture
def eager(settings):
    settings.CELERY_TASK_ALWAYS_EAGER = True
    assert app.conf.task_always_eager


@pytest.mark.usefixtures("eager")
class TestEagerMode:
    def test_a_chain_is_one_run_that_returns_at_the_first_wait(self, reviewer):
        result = (main_job() | gather.s()).delay()
        approval = pending(Run.objects.get())
        assert (result.state, provider.count("deliver")) == ("PENDING", 0)
        durable_agent.approve(approval, user=reviewer, digest=approval.digest)
        assert result.get(timeout=1) == {"text": "message-1"}

    def test_it_starts_on_commit(self, database):
        with transaction.atomic(database):
            result = (gather.s("a") | draft.s()).delay()
            with pytest.raises(Unsupported, match="open transaction"):
                result.get()
            assert provider.count("gather") == 0
        assert result.get(timeout=1).body == "Re: a"

    def test_errors_propagate_where_celery_is_told_to(self, settings):
        settings.CELERY_TASK_EAGER_PROPAGATES = True
        provider.before("gather", KeyError("bug"))
        with pytest.raises(KeyError):
            gather.delay("a")

    def test_a_chain_of_plain_tasks_is_left_to_celery(self, task):
        plain = task(Task, work)
        assert ((plain.s() | plain.s()).delay().get(), Run.objects.count()) == (2, 0)

    def test_a_sweep_finishes_what_a_crash_left(self):
        provider.after("gather", Crash())
        with pytest.raises(Crash):
            gather.delay("a")
        advance(31)
        assert Run.objects.get().state == "completed"


def test_a_monitor_that_wraps_the_class_sees_the_body_run(task):
    """As Sentry's integration does."""

    def idle():
        return 1

    step, seen = task(StepTask, idle), []
    call = type(step).__call__

    @wraps(call)
    def watching(*args, **kwargs):
        seen.append("called")
        return call(*args, **kwargs)

    type(step).__call__ = watching
    assert (started(step.s()).result, seen) == (1, ["called"])
