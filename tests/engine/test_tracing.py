"""One trace follows a run through its waits, its children and its errbacks."""

from opentelemetry import trace
from opentelemetry.sdk.trace import sampling

from durable_agent import Backoff, SendTask, StepTask, WorkflowTask, parallel, sleep, start
from tests.conftest import on_postgresql
from tests.support.traces import traced
from tests.support.world import advance, approved, drain, fresh, started

SECRET = "ada@example.com"


def tree(spans, parent=None, depth=0):
    for span in spans:
        if (span.parent and span.parent.span_id) == parent:
            yield "  " * depth + span.name
            yield from tree(spans, span.context.span_id, depth + 1)


def echo(value):
    return value


@on_postgresql
def test_a_run_continues_its_callers_trace_after_an_approval(database, task, monkeypatch, reviewer):
    spans = traced(monkeypatch)

    def deliver(value):
        with trace.get_tracer("the project").start_as_current_span("POST"):
            return "sent"

    chain = task(StepTask, echo).s(SECRET) | task(SendTask, deliver, ignore_result=True).s()
    with trace.get_tracer("the project").start_as_current_span("request"):
        run = start(chain)
    drain()
    approved(run, reviewer)

    assert list(tree(spans())) == [
        "request",
        "  start echo | deliver",
        "    run",
        "      step test.echo",
        "    run",
        "      send test.deliver",
        "        POST",
    ]
    first, second = [dict(span.attributes) for span in spans() if span.name == "run"]
    assert (first["durable.state"], first["durable.reason"]) == ("waiting", "approval")
    assert (second["durable.state"], second["durable.run_id"]) == ("completed", str(run.id))
    [send] = [span for span in spans() if span.name == "send test.deliver"]
    assert send.attributes["durable.operation_id"] == str(run.operations.get().id)
    assert not any(SECRET in span.to_json() for span in spans())


@on_postgresql
def test_children_share_the_trace_and_a_replayed_step_has_no_span(database, task, monkeypatch):
    spans, step = traced(monkeypatch), task(StepTask, echo)

    def agent():
        step(0)
        sleep(60)
        return parallel([step.s(1), step.s(2)])

    run = started(task(WorkflowTask, agent).s())
    advance(60)

    assert fresh(run).result == [1, 2]
    assert len({span.context.trace_id for span in spans()}) == 1
    assert [span.name for span in spans()].count("step test.echo") == 3


@on_postgresql
def test_an_error_shows_by_its_type_alone_and_its_errback_follows(database, task, monkeypatch):
    spans = traced(monkeypatch)

    def flaky():
        raise ConnectionError(SECRET)

    failing = task(StepTask, flaky, retries=Backoff(attempts=2)).s()
    started(failing.on_error(task(StepTask, echo).s()))
    advance(60)

    errors = [span for span in spans() if not span.status.is_ok]
    assert [(span.name, span.attributes.get("durable.attempt")) for span in errors] == [
        ("step test.flaky", 1),
        ("run", None),
        ("step test.flaky", 2),
    ]
    assert {span.attributes["error.type"] for span in errors} == {"ConnectionError"}
    assert "step test.echo" in [span.name for span in spans()]
    assert len({span.context.trace_id for span in spans()}) == 1
    assert not any(SECRET in span.to_json() for span in spans())


@on_postgresql
def test_a_run_that_was_not_sampled_at_its_start_never_is(database, task, monkeypatch):
    traced(monkeypatch, sampler=sampling.ALWAYS_OFF)
    run = start(task(StepTask, echo).s(1))
    spans = traced(monkeypatch)
    drain()

    assert (fresh(run).result, spans()) == (1, [])


@on_postgresql
def test_with_no_provider_a_run_stores_no_trace(database, task):
    assert started(task(StepTask, echo).s(1)).trace == ""
