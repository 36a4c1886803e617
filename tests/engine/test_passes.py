"""What a worker keeps in memory during a pass, and what it does to Django's connections."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from threading import Barrier

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.contrib.auth.models import Group
from django.db import connections, transaction

import durable_agent
from durable_agent import Limit, PaidTask, Refused, Review, SendTask, StepTask, WorkflowTask
from durable_agent.celery.worker import this_worker
from durable_agent.models import Activity, Observation
from durable_agent.store import claims
from tests.conftest import on_postgresql, only_on_postgresql
from tests.support.provider import provider
from tests.support.races import at_commit_of, closing_connections, work
from tests.support.world import drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


def refund(order: int) -> str:
    return f"refund-{provider.call('refund', order)}"


def keyed(task, **options):
    return task(SendTask, refund, review=None, key=lambda order: f"refund:{order}", **options)


@on_postgresql
def test_a_review_that_expires_at_once_is_stored_as_expired(task):
    run = started(task(SendTask, refund, review=Review(expires=0)).s(1))
    assert (run.state, run.approvals.get().state) == ("rejected", "expired")


@on_postgresql
def test_a_step_that_is_cancelled_passes_its_slot_on(task):
    def slow(number: int) -> int:
        return provider.call("slow", number)

    def queue_behind_it_and_cancel():
        work(claims.claim(run_id=second.pk))
        assert fresh(second).reason == "limit"
        durable_agent.cancel(first)

    step = task(StepTask, slow, limit=Limit(concurrent=1))
    first, second = durable_agent.start(step.s(1)), durable_agent.start(step.s(2))
    provider.after("slow", queue_behind_it_and_cancel)
    drain()
    assert (fresh(first).state, fresh(second).state) == ("cancelled", "completed")


@on_postgresql
def test_a_redone_step_starts_a_run_inside_its_own_transaction(task):
    send = task(SendTask, refund, review=Review())

    def file_refund() -> None:
        with transaction.atomic():
            Group.objects.create(name=f"try {provider.call('file')}")
            durable_agent.start(send.s(1))

    run = started(task(StepTask, file_refund).s())
    durable_agent.revise(run, redo=["file_refund"])
    drain()
    assert fresh(run).state == "completed"
    assert sorted(Group.objects.values_list("name", flat=True)) == ["try 1", "try 2"]


@on_postgresql
def test_a_workflow_makes_a_paid_call_from_another_thread(task):
    def count_groups() -> int:
        return Group.objects.count()

    def flow() -> str:
        step()
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(copy_context().run, closing_connections, lambda: paid(1)).result()

    step, paid = task(StepTask, count_groups), task(PaidTask, refund)
    assert started(task(WorkflowTask, flow).s()).result == "refund-1"


@on_postgresql
def test_a_send_makes_no_query_for_each_operation_that_its_run_shares(task, database):
    def flow(orders: list[int]) -> None:
        for order in orders:
            send(order)

    def queries_of_a_send_after(shared):
        seen = []

        def note(execute, sql, *rest):
            seen.append(sql)
            return execute(sql, *rest)

        provider.before("refund", seen.clear, lambda: seen.append("second call"))
        with connections[database].execute_wrapper(note):
            started(workflow.s([*range(shared), 100 + shared, 200 + shared]))
        return seen.index("second call")

    send, workflow = keyed(task), task(WorkflowTask, flow)
    started(workflow.s(list(range(50))))
    assert queries_of_a_send_after(50) == queries_of_a_send_after(40)


@only_on_postgresql
def test_a_step_keeps_its_writes_in_a_workflows_transaction_on_another_database(task):
    def add_group() -> None:
        Group.objects.create(name="kept")

    def flow() -> None:
        with transaction.atomic():
            step()

    step = task(StepTask, add_group)
    assert started(task(WorkflowTask, flow).s()).state == "completed"
    assert Group.objects.filter(name="kept").exists()


@on_postgresql
def test_a_run_that_a_worker_finds_revoked_has_the_cancel_in_its_log(task, monkeypatch):
    run = durable_agent.start(task(StepTask, refund).s(1))
    monkeypatch.setattr(this_worker, "revoked", {run.result_id})
    drain()
    assert (fresh(run).state, provider.count("refund")) == ("cancelled", 0)
    assert Activity.objects.get(run_id=run.pk).action == "cancel"


@only_on_postgresql
def test_reporting_a_failed_run_needs_none_of_djangos_connections(task, database):
    provider.before("refund", Refused())
    run = durable_agent.start(task(SendTask, refund, review=None).s(1))
    lease = claims.claim()
    connections[database].close()
    work(lease)
    assert connections[database].connection is None
    assert (fresh(run).state, fresh(run).due_at) == ("failed", None)


@on_postgresql
def test_a_time_limit_during_a_commit_does_not_lose_the_outcome_of_a_call(task):
    def interrupted(commit):
        raise SoftTimeLimitExceeded

    def log(ref: str) -> None: ...

    run = durable_agent.start(task(SendTask, refund, review=None).s(1) | task(StepTask, log).s())
    with at_commit_of(Observation, interrupted), pytest.raises(SoftTimeLimitExceeded):
        work(claims.claim())
    assert fresh(run).operations.get().state == "done"


@only_on_postgresql
def test_a_slow_check_at_the_gate_holds_up_no_other_thread(task):
    both = Barrier(2)
    send = task(SendTask, refund, review=None, verify=lambda order: both.wait(20) is not None)
    runs = [durable_agent.start(send.s(order)) for order in (1, 2)]
    with ThreadPoolExecutor(2) as threads:
        for lease in [claims.claim(), claims.claim()]:
            threads.submit(closing_connections, partial(work, lease))
    assert [fresh(run).state for run in runs] == ["completed", "completed"]
