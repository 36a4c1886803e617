"""What `apply_async` and `set` are given."""

from datetime import timedelta
from decimal import Decimal

import pytest
from celery import chord, group
from celery.result import AsyncResult
from django.utils import timezone
from kombu import Queue

from durable_agent import SendTask, Unsupported, start
from durable_agent.models import Run
from durable_agent.rules.plan import Route
from tests.canvas.rows import CALLING, refused, works
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import advance, drain, fresh, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

OF_A_MESSAGE = {
    "serializer": "pickle",
    "compression": "zlib",
    "argsrepr": "(hidden)",
    "kwargsrepr": "{hidden}",
    "origin": "web",
    "now": timezone.now(),
    "timezone": "UTC",
    "replaced_task_nesting": 1,
    "create_sent_event": True,
    "event_dispatcher": object(),
    "task_type": object(),
    "producer": object(),
    "publisher": object(),
    "retry": True,
    "retry_policy": {"max_retries": 1},
    "timeout": 1,
    "confirm_timeout": 1,
    "declare": [Queue("other")],
    "exchange_type": "direct",
    "delivery_mode": 1,
    "mandatory": True,
    "immediate": True,
    "correlation_id": "a property",
}
NOT_FOR_A_RUN = ["connection", "router", "result_cls", "add_to_parent"]
NOT_OF_A_CALL = [
    *("review", "score", "preview", "precondition", "verify", "key", "provider_key", "lookup"),
    *("outcome", "limit", "atomic", "budget", "deadline", "labels", "title", "about", "look_for"),
]


def route_of(run):
    return Route.loads(run.route_json)


@works(CALLING, *OF_A_MESSAGE)
def test_what_describes_a_message_leaves_the_run_as_it_is(work):
    for options in ({}, OF_A_MESSAGE):
        work.apply_async([Decimal("1.5")], task_id="same", **options)
    drain()
    bare, dressed = Run.objects.all()
    assert (dressed.plan, dressed.route_json) == (bare.plan, bare.route_json)
    assert dressed.result == [Decimal("1.5")]


@works(CALLING, "interval", "max_retries")
def test_a_chord_in_a_run_is_joined_without_polling(work):
    canvas = chord([work.s(1), work.s(2)], work.s()).set(interval=3600, max_retries=0)
    assert started(canvas).result == [[[1], [2]]]


@refused(CALLING, *NOT_FOR_A_RUN)
@pytest.mark.parametrize("name", NOT_FOR_A_RUN)
def test_what_a_run_cannot_honour_starts_nothing(work, name):
    with pytest.raises(Unsupported, match=f"test.work was given {name}=.* instead"):
        work.apply_async(**{name: object()})
    assert not Run.objects.exists()


@refused(CALLING, *NOT_OF_A_CALL)
@pytest.mark.parametrize("name", NOT_OF_A_CALL)
def test_an_option_of_the_task_or_of_start_is_not_passed_over(work, name):
    with pytest.raises(Unsupported, match=f"test.work was given {name}=, which is not an option"):
        work.apply_async(**{name: object()})
    assert not Run.objects.exists()


@works(CALLING, "task_id", "root_id", "parent_id", "reply_to", "headers", "shadow")
@works(CALLING, "logfile", "loglevel")
def test_the_request_shows_what_the_call_said(work):
    given = {"root_id": "root", "parent_id": "parent", "headers": {"price": Decimal(2)}}
    given |= {"shadow": "alias", "logfile": "tasks.log", "loglevel": 20}
    result = work.apply_async(task_id="mine", reply_to="me", **given)
    drain()
    [request] = provider.received["work"]
    assert {name: request.get(name) for name in given} == given
    assert (request.id, result.id) == ("mine", "mine")
    assert Run.objects.get().plan.nodes[0].options["reply_to"] == "me"


@works(CALLING, "queue", "exchange", "routing_key", "priority", "time_limit", "soft_time_limit")
def test_a_step_is_woken_by_a_message_with_its_route_and_limits(work):
    given = {"queue": "gpu", "exchange": "jobs", "routing_key": "big", "priority": 4}
    given |= {"time_limit": 50, "soft_time_limit": 40}
    route = route_of(start(work.s().set(**given)))
    assert {name: getattr(route, name) for name in given} == given


def test_a_group_is_started_in_the_queue_of_its_members(work):
    run = started(group(work.s(), work.s()).set(queue="gpu", time_limit=5))
    assert [route_of(one).queue for one in (run, *run.children.all())] == ["gpu"] * 3
    assert route_of(run).time_limit is None


def test_the_options_of_a_chord_reach_its_header_and_its_body(work):
    started(chord([work.s(), work.s()], work.s()).set(priority=4))
    assert [one.delivery_info["priority"] for one in provider.received["work"]] == [4] * 3


@works(CALLING, "route_name")
def test_a_call_may_be_routed_under_another_name(work, routes):
    routes({"alias": {"queue": "gpu"}})
    work.apply_async(route_name="alias")
    assert route_of(Run.objects.get()).queue == "gpu"


@works(CALLING, "countdown", "eta")
@pytest.mark.parametrize("name", ["countdown", "eta"])
def test_a_delay_is_a_timer_in_the_database(work, name):
    delays = {"countdown": 100, "eta": timezone.now() + timedelta(seconds=100)}
    run = started(work.s() | work.s().set(**{name: delays[name]}))
    assert (run.reason, provider.count("work")) == ("timer", 1)
    advance(101)
    assert fresh(run).state == "completed"


@works(CALLING, "expires")
def test_a_step_that_has_expired_cancels_its_run(work):
    past = timezone.now() - timedelta(seconds=1)
    for canvas in (
        work.s().set(expires=-1),
        group(work.s(), work.s()).set(expires=-1),
        work.s() | work.s().set(expires=past),
    ):
        assert started(canvas).state == "cancelled"
    assert provider.count("work") == 1


@refused(CALLING, "expires in seconds on a later step")
def test_a_later_step_has_no_message_to_count_seconds_from(work):
    with pytest.raises(Unsupported, match="Give expires= a datetime"):
        (work.s() | work.s().set(expires=60)).delay()


@works(CALLING, "ignore_result")
def test_an_ignored_result_is_only_on_the_run(work):
    result = work.apply_async([1], ignore_result=True)
    drain()
    assert (AsyncResult(result.id).state, Run.objects.get().result) == ("PENDING", [1])


@works(CALLING, "retries")
def test_a_send_that_was_tried_before_starts_as_unknown(define):
    run = started(define(SendTask, review=None).s().set(retries=1))
    assert (run.reason, provider.count("work")) == ("unknown_outcome", 0)


@works(CALLING, "throw")
def test_apply_raises_only_if_it_is_told_to(work):
    provider.before("work", KeyError(), KeyError())
    assert work.apply(throw=False).state == "FAILURE"
    with pytest.raises(KeyError):
        work.apply(throw=True)
