"""What `@shared_task` is given."""

import logging

import celery
import pytest
from celery.backends.cache import CacheBackend
from celery.result import AsyncResult
from django.core.exceptions import ImproperlyConfigured
from pydantic import BaseModel

from durable_agent import Backoff, InvalidValue, StepTask, Unsupported, WorkflowTask, start
from durable_agent.rules.plan import Route
from tests.canvas.rows import TASK, refused, works
from tests.conftest import on_postgresql
from tests.site import app
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

OF_A_MESSAGE = {
    "acks_late": False,
    "acks_on_failure": False,
    "acks_on_timeout": False,
    "acks_on_failure_or_timeout": False,
    "reject_on_worker_lost": False,
    "retry_on_worker_lost": False,
    "serializer": "pickle",
    "compression": "zlib",
    "delivery_mode": 1,
    "mandatory": True,
    "immediate": True,
    "send_events": False,
    "resultrepr_maxsize": 1,
    "shadow_name": lambda *_: "alias",
    "Strategy": "no.such:strategy",
    "Request": "no.such:Request",
}
NEW_IN_CELERY_5_7 = ("acks_on_failure", "acks_on_timeout", "retry_on_worker_lost")
NOT_FOR_A_RUN = {
    "track_started": True,
    "trail": True,
    "pydantic_strict": True,
    "pydantic_context": {"tenant": "acme"},
    "pydantic_dump_kwargs": {"by_alias": True},
}


class Order(BaseModel):
    count: int


def double(order: Order) -> Order:
    return Order(count=order.count * 2)


@works(TASK, *OF_A_MESSAGE)
@pytest.mark.filterwarnings("ignore:.*task attribute")
def test_whatever_is_said_of_its_messages_a_step_survives_a_crash(define):
    provider.after("work", Crash())
    lacking = () if celery.VERSION >= (5, 7) else NEW_IN_CELERY_5_7
    options = {name: value for name, value in OF_A_MESSAGE.items() if name not in lacking}
    run = started(define(**options).s("all of it"))
    advance(31)
    assert (fresh(run).result, provider.count("work")) == (["all of it"], 2)


@refused(TASK, *NOT_FOR_A_RUN)
@pytest.mark.parametrize("name", NOT_FOR_A_RUN)
def test_what_a_run_cannot_honour_is_refused_where_it_is_defined(task, name):
    with pytest.raises(ImproperlyConfigured, match=f"test.double sets {name}=, but"):
        task(StepTask, double, pydantic=True, **{name: NOT_FOR_A_RUN[name]})


@works(TASK, "pydantic")
def test_models_go_in_and_come_out(task):
    step = task(StepTask, double, pydantic=True)
    assert started(step.s({"count": 1}) | step.s()).result == Order(count=4)


@works(TASK, "name", "base", "bind", "abstract", "shared", "lazy")
def test_a_task_is_defined_as_usual(define):
    class Base(StepTask):
        abstract = True

    run = started(define(Base, name="orders.work").s())
    assert (run.task, provider.received["work"][0].id) == ("orders.work", run.result_id)


@works(TASK, "typing")
@pytest.mark.parametrize("typing", [True, False])
def test_arguments_are_always_checked_at_the_start(task, typing):
    with pytest.raises(InvalidValue, match="cannot take these arguments"):
        task(StepTask, double, typing=typing).delay(1, 2)


@works(TASK, "queue", "exchange", "routing_key", "priority", "time_limit", "soft_time_limit")
@works(TASK, "rate_limit")
@pytest.mark.filterwarnings("ignore:.*task attribute")
def test_a_step_is_woken_by_a_message_with_its_route_and_limits(define):
    given = {"queue": "gpu", "exchange": "jobs", "routing_key": "big", "priority": 4}
    given |= {"time_limit": 50, "soft_time_limit": 40}
    route = Route.loads(start(define(rate_limit="1/m", **given).s()).route_json)
    assert {name: getattr(route, name) for name in given} == given
    assert route.rate_limited_task == "test.work"


@refused(TASK, "A time limit on a workflow")
def test_a_workflow_takes_no_time_limit(define):
    with pytest.raises(Unsupported, match="Give it deadline="):
        define(WorkflowTask, time_limit=5).delay()


@works(TASK, "expires")
def test_a_task_that_has_expired_cancels_its_run(define):
    assert (started(define(expires=-1).s()).state, provider.count("work")) == ("cancelled", 0)


@works(TASK, "autoretry_for", "max_retries", "default_retry_delay", "dont_autoretry_for")
def test_autoretry_waits_and_stops_as_it_is_told_to(define):
    provider.after("work", KeyError(), KeyError(), IndexError())
    options = {"autoretry_for": [LookupError], "dont_autoretry_for": [IndexError]}
    work = define(max_retries=1, default_retry_delay=100, **options)
    run = started(work.s())
    advance(99)
    assert provider.count("work") == 1
    advance(2)
    assert (fresh(run).error.name, provider.count("work")) == ("KeyError", 2)
    assert (started(work.s()).error.name, provider.count("work")) == ("IndexError", 3)


@works(TASK, "retry_kwargs", "retry_backoff", "retry_backoff_max", "retry_jitter")
def test_autoretry_backs_off(define):
    provider.after("work", *[KeyError()] * 9)
    backoff = {"retry_backoff": 100, "retry_backoff_max": 150, "retry_jitter": False}
    run = started(define(autoretry_for=[KeyError], retry_kwargs={"max_retries": 2}, **backoff).s())
    counts = []
    for seconds in (95, 6, 145, 6):
        advance(seconds)
        counts.append(provider.count("work"))
    assert (counts, fresh(run).state) == ([1, 2, 2, 3], "failed")


@refused(TASK, "autoretry_for on a workflow or an async task")
def test_autoretry_would_not_see_the_errors_of_some_tasks(task):
    async def later():
        provider.call("later")

    for base, function in [(WorkflowTask, double), (StepTask, later)]:
        with pytest.raises(ImproperlyConfigured, match="sets autoretry_for="):
            task(base, function, autoretry_for=[OSError])


@works(TASK, "throws")
def test_an_expected_error_fails_the_run_with_no_traceback_in_the_log(define, caplog):
    provider.after("work", OSError())
    run = started(define(throws=(OSError,), retries=Backoff(attempts=1)).s())
    assert run.error.name == "OSError"
    assert not [one for one in caplog.records if one.exc_info or one.levelno >= logging.ERROR]


@works(TASK, "ignore_result", "store_errors_even_if_ignored")
@pytest.mark.parametrize(("stores_errors", "state"), [(False, "PENDING"), (True, "FAILURE")])
def test_an_ignored_result_is_not_stored(define, stores_errors, state):
    provider.after("work", None, KeyError())
    work = define(ignore_result=True, store_errors_even_if_ignored=stores_errors)
    results = [work.delay(), work.delay()]
    drain()
    assert [result.state for result in results] == ["PENDING", state]


@works(TASK, "store_eager_result")
@pytest.mark.filterwarnings("ignore:Results are not stored")
@pytest.mark.parametrize(("stores", "state"), [(False, "PENDING"), (True, "SUCCESS")])
def test_an_eager_result_is_stored_only_on_request(define, settings, stores, state):
    settings.CELERY_TASK_ALWAYS_EAGER = True
    assert AsyncResult(define(store_eager_result=stores).delay().id).state == state


@works(TASK, "backend")
def test_a_task_may_have_a_backend_of_its_own(define):
    result = define(backend=CacheBackend(app, backend="memory")).delay(1)
    drain()
    assert (result.get(timeout=1), AsyncResult(result.id).state) == ([1], "PENDING")
