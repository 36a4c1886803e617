"""Where a canvas in a run is not as in Celery, and the parts of it that need no worker."""

import pytest
from celery import Task, chain, chord, group
from celery.canvas import StampingVisitor
from celery.exceptions import TaskRevokedError

from durable_agent import PaidTask, SendTask, StepTask, Unsupported, cancel, start
from durable_agent.models import Operation, Run
from tests.canvas.rows import CALLING, CANVAS, refused, works
from tests.conftest import on_postgresql
from tests.site import app
from tests.site.tasks import Reply, draft
from tests.support.provider import provider
from tests.support.world import drain, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


@pytest.fixture
def errback(task):
    def errback(task_id):
        provider.call("errback", task_id)

    return task(StepTask, errback)


def test_each_item_of_a_map_goes_through_the_ledger_and_keeps_its_type(define):
    paid, drafts = define(PaidTask).map([1, 2]).delay(), draft.map([{"text": "a"}]).delay()
    drain()
    assert (paid.get(timeout=1), Operation.objects.count()) == ([[1], [2]], 3)
    assert list(map(type, drafts.get(timeout=1))) == [Reply]


def test_a_map_after_a_plain_task_that_is_redelivered_starts_once(work):
    mapped = work.map([1]).set(task_id="map")
    for _ in range(2):
        mapped.apply_async([None], parent_id="plain")
    drain()
    assert provider.count("work") == 1


def test_each_member_of_a_closing_group_has_its_own_outcome(work):
    provider.before("work", None, KeyError("bug"))
    result = (work.s() | group(work.si(1), work.si(2))).delay()
    drain()
    assert [(one.state, repr(one.result)) for one in result] == [
        ("FAILURE", "KeyError('bug')"),
        ("SUCCESS", "[2]"),
    ]


def test_a_failure_before_a_closing_group_reaches_all_its_members(work):
    provider.before("work", KeyError("bug"))
    result = (work.s() | group(work.s(), work.s())).delay()
    drain()
    assert [one.state for one in result] == ["FAILURE", "FAILURE"]


def test_the_failure_of_a_header_is_told_under_the_id_of_the_body(work, errback):
    provider.before("work", None, KeyError("bug"))
    result = (work.s() | group(work.s(), work.s()) | work.s().on_error(errback.s())).delay()
    drain()
    with pytest.raises(KeyError):
        result.get(timeout=1)
    assert provider.received["errback"] == [result.id]


@pytest.mark.parametrize("has_spawned", [False, True])
def test_cancelling_a_group_calls_the_errback_of_each_member_once(define, errback, has_spawned):
    send = define(SendTask)
    run = start(group(send.s(1), send.s(2)).set(link_error=errback.s()))
    if has_spawned:
        drain()
    cancel(run)
    drain()
    drain()
    assert provider.count("errback") == 2


def test_a_run_that_is_cancelled_before_its_closing_group_reads_as_revoked(define):
    send = define(SendTask)
    result = (send.s(1) | group(send.s(), send.s())).delay()
    drain()
    cancel(Run.objects.get())
    drain()
    with pytest.raises(TaskRevokedError):
        result.get(timeout=1)


@works(CANVAS, "delay", "apply_async", "set", "freeze", "set_immutable")
def test_a_signature_takes_partial_arguments_and_keeps_its_frozen_id(work):
    frozen, fixed = work.s(2).set(priority=3), work.s(2)
    result = frozen.freeze()
    fixed.set_immutable(True)
    results = [frozen.delay(1), fixed.apply_async([1]), (work.s(2) | work.s(3)).delay(1)]
    drain()
    assert results[0].id == result.id
    assert [one.get(timeout=1) for one in results] == [[1, 2], [2], [[1, 2], 3]]


@works(CANVAS, "election")
def test_the_winner_of_an_election_starts_the_run(work, monkeypatch):
    def win(election_id, topic, action, **_):
        app.signature(dict(action)).apply_async()

    monkeypatch.setattr(app.control, "election", win)
    result = work.s(1).election()
    drain()
    assert result.get(timeout=1) == [1]


@works(CANVAS, "skew")
def test_a_skewed_group_delays_each_member_in_the_database(work):
    run = started(group(work.s(), work.s()).skew(start=100, step=100))
    assert [child.detail for child in run.children.order_by("place")] == [
        "work is delayed by 100 s.",
        "work is delayed by 200 s.",
    ]


@works(CANVAS, "stamp", "stamp_links")
@works(CALLING, "stamped_headers")
def test_stamps_reach_every_request(work):
    class Visitor(StampingVisitor):
        def on_signature(self, sig, **headers):
            return {"seen": "yes"}

    canvas = work.s().set(link=work.s()) | group(work.s(), work.s()) | work.s()
    canvas.stamp(Visitor(), batch="7")
    canvas.delay()
    drain()
    stamps = [request.stamps for request in provider.received["work"]]
    assert stamps == [{"batch": "7", "seen": "yes"}] * 5


@refused(CANVAS, "replace", "on_replace", "add_to_chord")
@pytest.mark.parametrize("base", [StepTask, Task])
@pytest.mark.parametrize("method", ["replace", "add_to_chord"])
def test_a_step_cannot_change_its_plan(task, work, base, method):
    def change(self):
        getattr(self, method)(work.s())

    run = started(task(base, change, bind=True).s())
    assert (run.error.name, provider.count("work")) == ("Unsupported", 0)
    assert f"called {method}(), but a run's plan is fixed" in run.detail


@refused(CANVAS, "A link on a whole group")
def test_a_group_takes_no_link(work):
    with pytest.raises(Unsupported, match="Make it a chord"):
        (work.s() | group(work.s(), work.s())).apply_async(link=work.s())


@refused(CANVAS, "An empty chain", "A chord with no body")
def test_a_canvas_with_a_part_missing_does_not_start(work):
    with pytest.raises(Unsupported, match="chain is empty"):
        start(chain())
    with pytest.raises(Unsupported, match="no body"):
        start(chord([work.s()]))


@refused(CANVAS, "A paid, send or workflow errback that takes the error")
def test_an_errback_cannot_go_around_the_ledger(task, work):
    def alert(request, error, trace):
        provider.call("alert")

    with pytest.raises(Unsupported, match="only the failed task's id"):
        work.apply_async(link_error=task(SendTask, alert).s())


@refused(CANVAS, "collect", "graph", "get_leaf")
def test_a_result_has_no_trail_to_walk(work):
    result = work.delay()
    for walk in (lambda: list(result.collect()), lambda: result.graph, result.get_leaf):
        with pytest.raises(Unsupported, match="keeps no trail"):
            walk()


@works(CANVAS, "result.parent")
def test_only_the_last_result_of_a_chain_is_stored(work):
    result = (work.s() | work.s()).delay()
    drain()
    assert (result.parent.state, result.state) == ("PENDING", "SUCCESS")
