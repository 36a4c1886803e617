"""A message is a hint: it may be doubled or lost, it carries nothing, and no wait needs one."""

import signal
import time

import pytest
from django.db import transaction

from durable_agent import approve, db, start
from durable_agent.celery.names import WAKE
from durable_agent.models import Run
from durable_agent.sweeper import reminders, sweeps
from tests.site.models import Note
from tests.workers import deploy_tasks
from tests.workers.harness.stacks import RABBITMQ, SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import (
    add_one,
    draft,
    gather,
    plain,
    polish,
    rationed,
    read_note,
    send,
    send_reviewed,
)


@runs_on(USUAL, RABBITMQ, SERVERLESS)
@pytest.mark.slow
def test_one_wake_up_delivered_twenty_times_to_four_workers_runs_each_step_once(site, provider):
    workers = [site.worker(LEASE_SECONDS=60) for _ in range(4)]
    for worker in workers:
        worker.ready()
    with db.transaction():  # So that no sweeper is frozen while it holds SQLite's one lock.
        for worker in workers:
            worker.freeze()
    run = start(gather.s("Hello") | draft.s() | send.s() | polish.s())
    copies = {"args": [str(run.id), run.lane], "task_id": "copy", "ignore_result": True}
    for _ in range(20):
        site.app.send_task(WAKE, **copies)

    for worker in workers:
        worker.thaw()

    eventually(lambda: sum(one.log.count("[copy] succeeded") for one in workers) == 20, "20 copies")
    assert reaches(run, "completed").result == "message-1!"
    assert provider.counts() == {"gather": 1, "draft": 1, "send": 1, "polish": 1}


@runs_on(USUAL, SERVERLESS)
@pytest.mark.slow
def test_a_run_completes_though_its_starter_died_before_it_could_publish(site, provider):
    starter = site.script("tests.workers.harness.dying_starter")
    assert starter.exit_status() == -signal.SIGKILL
    assert site.broker.backlog() == 0

    site.worker()

    assert reaches(Run.objects.get(), "completed").result == 3
    assert provider.values("add_one") == [1, 2]


@runs_on(USUAL, SERVERLESS)
def test_a_start_belongs_to_the_callers_transaction(site, database, provider):
    with transaction.atomic(database):
        start(read_note.s(Note.objects.create(text="Rolled back").pk))
        transaction.set_rollback(True, database)
    assert (Run.objects.count(), site.broker.backlog()) == (0, 0)

    worker = site.worker().ready()
    with transaction.atomic(database):
        run = start(read_note.s(Note.objects.create(text="Committed").pk))
        assert (site.broker.backlog(), WAKE + "[" in worker.log) == (0, False)

    assert reaches(run, "completed").result == "Committed"
    assert provider.counts() == {"read_note": 1}


@runs_on(USUAL, RABBITMQ, SERVERLESS)
def test_a_wake_up_names_the_run_and_carries_none_of_its_input(site):
    run = start(gather.s("card 4111") | polish.s(), key="ada", labels={"customer": "ada"})
    assert eventually(site.broker.backlog, "the wake-up") == 1

    (message,) = site.take_messages(site.broker.main)

    args, kwargs, canvas = message.decode()
    assert args == [str(run.id), run.lane, run.rank, pytest.approx(time.time(), abs=600)]
    assert (message.headers["task"], kwargs) == (WAKE, {})
    assert not any(canvas.values())
    for secret in ("card 4111", "customer", "polish"):
        assert secret not in f"{message.headers} {message.properties}"


@runs_on(USUAL, RABBITMQ)
@pytest.mark.slow
def test_a_wait_for_a_person_or_a_timer_holds_no_message(site, provider, reviewer):
    worker = site.worker()
    reviewed = start(draft.s("Hello") | send_reviewed.s())
    delayed = start(add_one.s(1) | add_one.s().set(countdown=7 * 24 * 3600))
    reaches(reviewed, "waiting", "approval")
    reaches(delayed, "waiting", "timer")

    # A worker that ends gives back whatever it has not acknowledged, as a visibility timeout does.
    eventually(lambda: site.broker.backlog() == 0, "an empty queue")
    worker.shut_down()
    assert (worker.exit_status(), site.broker.backlog()) == (0, 0)

    site.worker()
    approval = reviewed.approvals.get()
    approve(approval, user=reviewer, digest=approval.digest)
    Run.objects.filter(pk=delayed.pk).update(due_at=db.Now())  # The week has passed.

    assert reaches(reviewed, "completed").result == "message-1"
    assert reaches(delayed, "completed").result == 3
    assert provider.counts() == {"draft": 1, "send": 1, "add_one": 2}


@runs_on(USUAL, RABBITMQ)
@pytest.mark.slow
def test_a_plain_task_gets_its_turn_in_a_backlog_and_no_run_is_left_behind(site, provider):
    site.configure(imports=[deploy_tasks.__name__])
    with db.transaction():  # So that each has a wake-up of its own.
        for _ in range(100):
            start(deploy_tasks.slow_until_plain.s())
    plain.delay(1)

    site.worker(SWEEP_SECONDS=86_400, LEASE_SECONDS=60)

    eventually(lambda: Run.objects.filter(state="completed").count() == 100, "all the runs")
    assert (provider.counts()["plain"], provider.counts()["slow"] < 50) == (1, True)


def sweep_after_a_wait():
    Run.objects.update(due_at=db.after(-1))
    while sweeps.has_more(sweeps.sweep()):
        pass


@runs_on(USUAL, RABBITMQ)
def test_reminders_do_not_pile_up_while_no_worker_is_free_but_replace_what_is_lost(site):
    with db.transaction():
        for number in range(200):
            start(add_one.s(number).set(countdown=60))

    for _ in range(20):
        sweep_after_a_wait()

    released, doublings = 2 * 4, 4
    assert len(site.take_messages(site.broker.main)) == released + reminders.LANE_HEAD + doublings
    sweep_after_a_wait()
    eventually(lambda: site.broker.backlog() == reminders.LANE_HEAD, "the reminders")


@runs_on(USUAL)
def test_each_step_under_a_rate_limit_has_a_wake_up_of_its_own(site):
    for number in range(6):
        start(rationed.s(number))
        start(rationed.s(number).set(countdown=60))
    Run.objects.filter(state="waiting").update(due_at=db.after(-1))
    Run.objects.filter(state="queued").update(due_at=db.after(600))

    sweeps.sweep()

    assert site.broker.backlog() == 12
