"""Child runs, and their one join."""

from contextlib import suppress
from functools import partial

import pytest
from celery import chord, group
from django.db import connections
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import Backoff, StepTask, parallel
from durable_agent.celery import wakeups
from durable_agent.models import Approval, Receipt, Run
from durable_agent.reports import verification
from durable_agent.runs import reporting, runner
from durable_agent.store import claims, transitions
from durable_agent.store.connections import CALLERS
from tests.conftest import on_postgresql, only_on_postgresql
from tests.site.tasks import Reply, draft, main_job
from tests.support.provider import Crash, provider
from tests.support.races import claim_elsewhere, race, work, work_elsewhere
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def total(task):
    def total(numbers: list[int]) -> int:
        provider.call("total", numbers)
        return sum(numbers)

    return task(StepTask, total)


def test_parallel_and_child_workflows_give_typed_results_in_order(workflow, double, reviewer):
    @workflow
    def quadruple(number: int) -> int:
        return double(double(number))

    @workflow
    def fan():
        first, reply, chained = parallel(
            [quadruple.s(1), draft.s({"text": "a"}), double.s(5) | double.s()]
        )
        return [first, isinstance(reply, Reply), chained, quadruple(10), parallel([])]

    assert started(fan.s(), by=reviewer, labels={"t": 1}).result == [4, True, 20, 40, []]
    assert Run.objects.filter(labels__t=1, started_by=reviewer).count() == 5


def test_it_raises_only_after_all_have_settled_and_resume_redoes_only_the_failed(
    workflow, double, post, reviewer
):
    @workflow
    def fan():
        return parallel([double.s(1), double.s(2), post.s("hi")])

    provider.before("double", KeyError("bug"))
    run = started(fan.s())
    assert run.reason == "children"
    approved(run.children.get(place=2), reviewer)
    assert fresh(run).error.name == "KeyError"
    durable_agent.resume(run)
    drain()
    assert (fresh(run).result, provider.received["double"]) == ([2, 4, "post-1"], [2, 1])


def test_cancelling_a_parent_cancels_its_descendants(workflow, post):
    @workflow
    def inner():
        parallel([post.s("a"), post.s("b")])

    @workflow
    def outer():
        inner()

    durable_agent.cancel(started(outer.s()))
    assert [run.state for run in Run.objects.all()] == ["cancelled"] * 4


@on_postgresql
@pytest.mark.slow
def test_a_cancel_takes_few_statements_however_many_children_await_approval(
    database, workflow, post
):
    """Every fifth has made a paid call, so it has receipts to close."""

    @workflow
    def fan(size):
        parallel([main_job() if number % 5 == 0 else post.s("Hi.") for number in range(size)])

    def statements(size):
        run = started(fan.s(size))
        assert Approval.objects.filter(state="pending").count() == size
        with CaptureQueriesContext(connections[database]) as queries:
            durable_agent.cancel(run)
        assert not Approval.objects.filter(state="pending").exists()
        assert not Run.objects.unfinished().exists()
        assert Receipt.objects.filter(run__parent=run, kind="closing").count() == size / 5
        assert [found for one in run.children.all() for found in verification.problems(one)] == []
        return len(queries)

    assert statements(120) <= statements(20) + 5


@on_postgresql
def test_groups_and_chords_nest_in_chains(double, total):
    def job():
        inner = chord([double.s(), double.s() | double.s()], total.s())
        return double.s(1) | group(double.s(), inner) | total.s() | group(double.s(), double.si(1))

    result = job().delay()
    run = started(job())
    assert result.get(timeout=1) == run.result == [32, 2]


@on_postgresql
def test_a_leading_chord_reports_to_celerys_own_once(double, total, post, reviewer):
    result = chord([double.s(1), double.s(2) | double.s()], total.s()).delay()
    drain()
    for run in Run.objects.all():
        reporting.report_later(run.pk)
    assert (result.get(timeout=1), provider.received["total"]) == (10, [[2, 8]])


def test_a_child_that_dies_before_it_tells_its_parent_is_reminded(double, total, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(reporting, "wake_parent", lambda *_: provider.call("tell"))
        provider.before("tell", Crash(), Crash())
        run = durable_agent.start(chord([double.s(1), double.s(2)], total.s()))
        while lease := claims.claim():
            try:
                runner.drive(lease, lambda: False)
            except Crash:
                continue
    assert fresh(run).reason == "children"
    advance(31)
    drain()
    assert fresh(run).result == 6


def test_a_resumed_child_of_an_earlier_fan_out_does_not_hold_up_the_next(
    workflow, task, double, monkeypatch
):
    def check() -> None:
        provider.call("check")

    @workflow
    def flow():
        with suppress(ValueError):
            parallel([checking.s()])
        return parallel([double.s(1)])

    checking = task(StepTask, check, retries=Backoff(attempts=1))
    provider.before("check", ValueError())
    monkeypatch.setattr(reporting, "wake_parent", lambda *_: None)  # As if each worker died there.
    run = durable_agent.start(flow.s())
    work(claims.claim()), work(failed := claims.claim())
    assert [one.pk for one in transitions.wake_awaiting()] == [run.pk]
    work(claims.claim())
    assert transitions.wake_awaiting() == []
    work(claims.claim())

    durable_agent.resume(Run.objects.get(pk=failed.run_id))
    assert [one.pk for one in transitions.wake_awaiting()] == [run.pk]


def test_the_last_two_children_ending_at_once_join_once(double, total):
    run = durable_agent.start(chord([double.s(1), double.s(2)], total.s()))
    runner.drive(claims.claim(), lambda: False)
    first, second = partial(work, claims.claim()), partial(work_elsewhere, claims.claim())
    for side in race(
        first, second, after="UPDATE durable_agent_run finished_at", loser_waits=False
    ):
        side.result()
    drain()
    assert (fresh(run).result, provider.received["total"]) == (6, [[2, 4]])


@only_on_postgresql
def test_a_child_whose_lock_hid_the_queued_parent_repeats_its_wake_up(double, total, monkeypatch):
    run = durable_agent.start(chord([double.s(1), double.s(2)], total.s()))
    for _ in range(3):
        work(claims.claim())
    woken = []
    monkeypatch.setattr(wakeups, "publish_wake_up", lambda run_id, route: woken.append(run_id))

    too_late = partial(reporting.wake_parent, run.children.first(), CALLERS)
    _, claim = race(too_late, claim_elsewhere, after="FOR NO KEY UPDATE", loser_waits=False)
    assert (claim.result(), woken) == (None, [run.pk])


@on_postgresql
def test_a_link_starts_once_and_errbacks_fire_on_an_end_but_not_on_a_wait(task, double, post):
    def by_id(task_id):
        provider.call("by_id", task_id)

    def inline(request, error, trace):
        provider.call("inline", type(error).__name__)

    errbacks = [task(StepTask, by_id).s(), task(StepTask, inline).s()]
    job = double.s(1).set(link=double.s()) | post.si("hi")
    result = job.apply_async(link_error=errbacks)
    drain()
    run = Run.objects.get(reason="approval")
    durable_agent.resume(run)
    drain()
    assert (provider.received["double"], provider.count("by_id")) == ([1, 2], 0)
    durable_agent.cancel(run)
    advance(31)
    advance(61)
    assert provider.received["by_id"] == [result.id]
    assert provider.received["inline"] == ["TaskRevokedError"]
