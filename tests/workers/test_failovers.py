"""A database that is read-only or silent for a while costs no result, and needs no person."""

import time
from contextlib import ExitStack

import psycopg
import pytest
from django.db import connections

from durable_agent import start
from durable_agent.models import Attempt, Run
from durable_agent.reports import health, verification
from tests.site.models import Note
from tests.support import failover, services
from tests.workers.database_tasks import (
    OTHER_DATABASES,
    read_other_between_steps,
    use_other_and_call,
    use_other_and_send,
    use_other_and_send_async,
)
from tests.workers.harness import pgbouncer
from tests.workers.harness.relay import Relay
from tests.workers.harness.sessions import Sessions
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import add_one, draft, gather, plain, send, send_briefly, write_note
from tests.workers.test_connections import outlast_leases

pytestmark = pytest.mark.slow


def assert_unharmed(runs):
    for run in runs:
        ended = reaches(run, "completed")
        assert (ended.restarts, verification.problems(ended)) == (0, [])
    assert not Attempt.objects.exclude(lost_at=None).exists()


def becomes_healthy():
    eventually(lambda: not any(health.examine().values()), "the health check to pass")


@runs_on(USUAL)
def test_a_read_only_spell_outlasts_leases_time_limits_and_a_stopping_worker(site, provider):
    holds = [provider.hold(name) for name in ("draft", "send", "gather", "plain")]
    site.connection["CONN_MAX_AGE"] = None
    stopping = site.worker("--concurrency=4", "--time-limit=4")
    jobs = [draft.s("a"), send_briefly.s("b"), gather.s("c"), add_one.s(1) | plain.s()]
    site.worker("--concurrency=1", queue=site.broker.other, SWEEP_SECONDS=0.02).ready()
    runs = [start(job) for job in jobs]
    for hold in holds:
        hold.reached()

    with failover.read_only(site.database, but_for_us=True):
        for hold in holds:
            hold.release()
        stopping.logs("trying again")
        stopping.shut_down()
        outlast_leases(runs)
        eventually(lambda: time.monotonic() > holds[-1].call.at + 5, "the time limit to pass")

    assert stopping.exit_status() == 0
    assert_unharmed(runs)
    assert provider.counts() == {"draft": 1, "send": 1, "gather": 1, "add_one": 1, "plain": 1}


@runs_on(USUAL)
@pytest.mark.parametrize("keeper", ["django_pool", "pgbouncer"])
def test_sessions_that_stay_read_only_are_dropped(site, provider, keeper):
    if keeper == "django_pool":
        Sessions(site, pool={"min_size": 2})
    elif pgbouncer.PROGRAM:
        url = pgbouncer.put_in_front(site)
    else:
        pytest.skip("PgBouncer is not installed")
    paying = provider.hold("draft")
    worker = site.worker("--pool=threads", "--concurrency=2")
    first = start(write_note.s("first") | draft.s())
    paying.reached()

    with failover.read_only(site.database, but_for_us=True):
        with ExitStack() as clients:
            for _ in range(pgbouncer.SERVER_SESSIONS if keeper == "pgbouncer" else 0):
                clients.enter_context(psycopg.connect(url)).execute("SELECT 1")  # One each.
        paying.release()
        worker.logs("trying again")
        worker.logs("Sweeper: A sweep failed")

    assert_unharmed([first])
    reaches(start(write_note.s("second") | send.s()), "completed")
    becomes_healthy()
    assert (provider.counts(), Note.objects.count()) == (
        {"write_note": 2, "draft": 1, "send": 1},
        2,
    )


@runs_on(USUAL)
def test_connections_that_go_silent_are_given_up(site, provider):
    with Relay(services.url("postgresql")) as relay:
        site.connection.update(HOST="127.0.0.1", PORT=relay.server_address[1], CONN_MAX_AGE=None)
        paying = provider.hold("draft")
        site.worker()
        run = start(write_note.s("first") | draft.s() | write_note.s())
        paying.reached()
        becomes_healthy()

        relay.forget_clients()
        paying.release()

        assert_unharmed([run])
        becomes_healthy()
    assert provider.counts() == {"write_note": 2, "draft": 1}


@runs_on(USUAL)
def test_other_databases_connections_end_between_two_steps(site, provider):
    ours = connections[site.database].settings_dict
    site.settings["DATABASES"] = {
        "default": connections["default"].settings_dict,
        site.database: ours,
        **{alias: {**ours, **options} for alias, options in OTHER_DATABASES.items()},
    }
    site.settings["CELERY_DB_REUSE_MAX"] = 100
    site.worker()
    jobs = [
        use_other_and_call.s() | use_other_and_send.s(),
        use_other_and_call.s() | use_other_and_send_async.s(),
        read_other_between_steps.s(),
    ]
    for job in jobs:
        hold = provider.hold("use_other_and_call")
        run = start(job)
        hold.reached()
        failover.end_sessions(
            site.database, but=connections[site.database].connection.info.backend_pid
        )
        hold.release()
        eventually(Run.objects.filter(pk=run.pk).exclude(state="running").exists, "the run to stop")
        assert Run.objects.get(pk=run.pk).state == "completed"
    assert provider.counts() == {"use_other_and_call": 4, "use_other_and_send": 4}
