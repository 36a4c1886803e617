"""An error in a function that the project hands us is logged, and stored with the run."""

from io import StringIO

import pytest
from celery import Task, group, signals
from celery.app.trace import build_tracer
from django.core.management import call_command

import durable_agent
from durable_agent import Limit, Review, SendTask, StepTask, WorkflowTask, parallel
from durable_agent.models import Run
from tests.conftest import on_postgresql
from tests.site import app
from tests.support.provider import provider
from tests.support.world import advance, approved, fresh, started

pytestmark = [
    pytest.mark.usefixtures("database"),
    on_postgresql,
]

PERSONAL = "ada@example.org"


def pay() -> str:
    return f"charge-{provider.call('pay')}"


def typo(*_):
    raise KeyError(PERSONAL)


@pytest.fixture
def assert_seen(caplog):
    def check(run, source):
        call_command("durable", "show", str(run.id), stdout=(shown := StringIO()))
        finding = f"{source} raised KeyError at test_option_errors.py:"
        assert finding in " ".join(shown.getvalue().split())
        assert caplog.text.count(finding) == 1
        assert PERSONAL not in caplog.text

    return check


@pytest.mark.parametrize(
    ("option", "ends"),
    [
        ("ref", "completed"),
        ("outcome", "wrong_outcome"),
        ("score", "approval"),
        *((one, "held") for one in ("review", "precondition", "verify", "key", "channel")),
        ("provider_key", "held"),
    ],
)
def test_an_error_in_an_option_is_seen(task, assert_seen, option, ends):
    run = started(task(SendTask, pay, **{"review": None, option: typo}).s())
    advance(20)
    assert (fresh(run).reason or fresh(run).state) == ends
    assert_seen(run, f"{option}= of test.pay")


@pytest.mark.parametrize("option", ["errors", "lookup"])
def test_an_error_in_judging_a_failure_is_seen_and_proves_nothing(task, assert_seen, option):
    provider.after("pay", TimeoutError())
    run = started(task(SendTask, pay, review=None, **{option: typo}).s())
    advance(3600)
    assert (fresh(run).reason, provider.count("pay")) == ("unknown_outcome", 1)
    assert_seen(run, f"{option}= of test.pay")


def test_an_error_in_the_key_of_a_limit_is_seen(task, assert_seen):
    run = started(task(StepTask, pay, limit=Limit(concurrent=1, key=typo)).s())
    assert_seen(run, "limit= of test.pay")


def test_an_error_in_who_may_decide_is_seen(task, assert_seen, reviewer):
    run = started(task(SendTask, pay, review=Review(who=typo)).s())
    with pytest.raises(KeyError):
        approved(run, reviewer)
    assert_seen(run, "who= of the review of test.pay")


def test_a_ref_of_none_is_no_error(task, caplog):
    run = started(task(SendTask, pay, review=None, ref=lambda _: None).s())
    assert (run.state, "ref=" in caplog.text) == ("completed", False)


def add_no_header(**_): ...


@pytest.fixture
def router(monkeypatch):
    """It raises for the tasks whose names are in the set."""
    failing = set()

    def route(name, *_, **__):
        return typo() if name in failing else None

    monkeypatch.setattr(app.amqp.router, "routes", [route])
    # With a receiver, a start also goes through Celery's publishing.
    signals.before_task_publish.connect(add_no_header)
    yield failing
    signals.before_task_publish.disconnect(add_no_header)


@pytest.mark.parametrize(
    "place", ["chain", "group", "callback", "workflow", "step", "parallel", "start"]
)
@pytest.mark.slow
def test_an_error_in_a_router_holds_the_run_until_it_is_mended(task, router, assert_seen, place):
    def first() -> None: ...

    idle, paying = task(StepTask, first), task(SendTask, pay, review=None)
    calls = {
        "parallel": lambda: parallel([paying.si()]),
        "start": lambda: durable_agent.start(paying.si()),
    }

    def flow() -> None:
        calls.get(place, paying)()

    workflow = task(WorkflowTask, flow)
    canvases = {
        "chain": idle.si() | paying.si(),
        "group": idle.si() | group(idle.si(), paying.si()),
        "callback": idle.si().set(link=[paying.si()]),
    }
    run = durable_agent.start(canvases.get(place, workflow.si()))
    router.add(unrouted := "test.flow" if place == "workflow" else "test.pay")
    for _ in range(4):
        advance(31)
    assert (fresh(run).reason, provider.count("pay")) == ("held", 0)
    assert f"KeyError: '{PERSONAL}'" in fresh(run).detail
    assert_seen(run, f"task_routes, for {unrouted},")

    router.clear()
    advance(31)
    assert (fresh(run).state, provider.count("pay")) == ("completed", 1)


def test_whoever_starts_a_run_gets_the_routers_own_error(task, router):
    router.add("test.pay")
    with pytest.raises(KeyError):
        task(StepTask, pay).delay()


def test_a_message_that_cannot_be_routed_still_becomes_a_run(task, router, assert_seen):
    paying = task(SendTask, pay, review=None)
    router.add("test.pay")
    build_tracer(paying.name, paying, app=app)("id", (), {}, {"id": "id"})
    advance(1)

    run = Run.objects.get()
    assert (run.reason, provider.count("pay")) == ("held", 0)
    assert_seen(run, "task_routes, for test.pay,")
    router.clear()
    advance(31)
    assert (fresh(run).state, provider.count("pay")) == ("completed", 1)


def test_an_error_in_a_handler_is_seen(task, assert_seen):
    class Careless(StepTask):
        def on_success(self, *_):
            typo()

    assert_seen(started(task(Careless, pay).s()), "on_success of test.pay")


def test_an_error_in_an_errback_is_seen(task, assert_seen):
    def broken() -> None:
        raise TypeError

    def errback(request, error, traceback):
        typo()

    run = started(task(StepTask, broken).s().set(link_error=task(Task, errback).s()))

    assert_seen(run, "The errback test.errback")
