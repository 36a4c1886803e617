"""The sweeper's work is bounded, and backs off."""

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import WorkflowTask, db, parallel
from durable_agent.models import Run
from durable_agent.reports import verification
from durable_agent.store import claims, holders, transitions
from durable_agent.sweeper import reminders, sweeps
from tests.conftest import on
from tests.site import app
from tests.site.tasks import gather, main_job
from tests.support.world import advance, fresh, started

pytestmark = pytest.mark.usefixtures("database")


def lose_messages():
    with app.connection_for_write() as connection:
        for queue in ("celery", "gpu"):
            connection.default_channel.queue_purge(queue)


def start_many(count, **options):
    with db.transaction():
        return [durable_agent.start(gather.s("a").set(**options)) for _ in range(count)]


def sweep_everything():
    return [
        *sweeps.take_from_the_dead(),
        *sweeps.expire_leases(),
        *sweeps.expire_attempts(),
        *sweeps.wake_due(),
        *transitions.wake_awaiting(),
        *reminders.remind_queued(),
        *reminders.remind_unreported(),
    ]


def test_a_backlog_is_reminded_at_the_head_of_each_lane_and_then_left_alone():
    start_many(60)
    start_many(1, queue="gpu")
    lose_messages()
    Run.objects.update(due_at=db.after(-1))
    assert len(reminders.remind_queued()) == reminders.LANE_HEAD + 1
    assert reminders.remind_queued() == []


def test_reminders_back_off_but_stay_within_half_a_minute():
    start_many(1)
    waits = []
    for _ in range(5):
        lose_messages()
        Run.objects.update(due_at=db.after(-1))
        [run] = reminders.remind_queued()
        waits.append((run.due_at - run.now).total_seconds())
    assert waits == [6, 12, 20, 20, 20]


def test_in_a_long_queue_only_the_first_run_is_reminded_as_its_wait_doubles():
    first, *_ = start_many(20)

    def look():
        Run.objects.update(due_at=db.after(-1))
        return [run.pk for run in reminders.remind_queued()]

    looks = [look() for _ in range(17)]
    assert {turn: ids for turn, ids in enumerate(looks, 1) if ids} == {
        turn: [first.pk] for turn in (2, 4, 8, 16)
    }

    lose_messages()
    assert len(look()) == reminders.LANE_HEAD
    start_many(20)
    assert look() == [first.pk]  # The doubling has begun again.


def test_due_runs_are_woken_in_batches():
    start_many(sweeps.BATCH + 5, countdown=60)
    Run.objects.update(due_at=db.after(-1))
    assert [len(sweeps.wake_due()) for _ in range(3)] == [sweeps.BATCH, 5, 0]


def test_an_idle_sweep_only_reads(database):
    started(main_job())
    with CaptureQueriesContext(connections[database]) as queries:
        assert sweep_everything() == []
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}


@pytest.mark.parametrize("database", [on("postgresql")], indirect=True)
def test_an_idle_sweep_reads_no_table_whole(database):
    [run] = start_many(1)
    fields = {f.attname: getattr(run, f.attname) for f in Run._meta.fields if f.name != "id"}
    waiting = {**fields, "state": "waiting", "reason": "approval", "due_at": None}
    Run.objects.bulk_create(Run(**waiting) for _ in range(3000))
    with connections[database].cursor() as cursor:
        cursor.execute("ANALYZE durable_agent_run")
        with CaptureQueriesContext(connections[database]) as queries:
            sweep_everything()
        selects = [q["sql"] for q in queries if q["sql"].startswith("SELECT")]
        assert len(selects) >= 5
        for sql in selects:
            cursor.execute(f"EXPLAIN {sql}")
            assert "Seq Scan on durable_agent_run" not in str(cursor.fetchall()), sql


def test_a_lease_from_another_host_is_left_to_run_out():
    [run] = start_many(1)
    claims.claim()
    _, process = holders.this_process().split(":", 1)
    Run.objects.update(holder=f"elsewhere:{process}0")
    assert sweeps.take_from_the_dead() == []

    Run.objects.update(holder=f"{holders.here()}{process}0")
    assert [one.pk for one in sweeps.take_from_the_dead()] == [run.pk]


def test_an_overdue_run_and_its_child_store_why_they_ended(task):
    def fan_out():
        parallel([main_job()])

    run = started(task(WorkflowTask, fan_out).s(), deadline=60)
    advance(61)

    run, child = fresh(run), run.children.get()
    assert (run.state, run.cause, child.cause) == ("cancelled", "deadline_passed", "parent_ended")
    assert run.detail == "The run passed its deadline."
    assert (child.approvals.get().state, verification.problems(child)) == ("void", [])


def test_a_run_whose_message_expired_stores_why_it_ended():
    [run] = start_many(1, expires=60)
    advance(61)

    run = fresh(run)
    assert (run.state, run.cause) == ("cancelled", "expired")
    assert run.detail == "gather expired before it could start."
