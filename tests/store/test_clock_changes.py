"""Every length of time counts real seconds, whatever the site's time zone does meanwhile."""

import pickle
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from django.db.models import Case, F, When
from django.db.models.functions import Now
from django.test import override_settings

from durable_agent import (
    Limit,
    PaidTask,
    ProviderKey,
    Review,
    SendTask,
    StepTask,
    WorkflowTask,
    db,
    sleep,
    start,
    wait_for,
)
from durable_agent.clock_changes import LocalTime
from durable_agent.models import Approval, Attempt, Run
from durable_agent.reports import verification
from durable_agent.store import claims
from durable_agent.store import connections as engines
from durable_agent.sweeper import sweeps
from durable_agent.testing import clock
from tests.conftest import only_on_postgresql
from tests.support.provider import provider
from tests.support.races import work
from tests.support.world import advance, drain, fresh, started

BERLIN = "Europe/Berlin"
FORWARD, BACK = datetime(2031, 3, 30, 1, tzinfo=UTC), datetime(2031, 10, 26, 1, tzinfo=UTC)
HOUR, DAY = 3600, 86_400


def execute(sql):
    with db.connection().cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def reconnect():
    engines.close_idle()
    db.connection().close()


@pytest.fixture
def naive_site(database):
    with override_settings(USE_TZ=False, TIME_ZONE=BERLIN):
        reconnect()
        yield
    reconnect()


@contextmanager
def with_database_settings(**changes):
    connection = db.connection()
    before = dict(connection.settings_dict)
    for given in (changes, before):
        connection.settings_dict.update(given)
        for name in ("timezone", "timezone_name"):
            vars(connection).pop(name, None)
        reconnect()
        if given is changes:
            yield


@pytest.fixture(params=["naive", "zone of the connection"])
def berlin(request, database):
    if request.param == "naive":
        request.getfixturevalue("naive_site")
        yield
    else:
        with with_database_settings(TIME_ZONE=BERLIN):
            yield


@pytest.fixture
def set_clock(berlin):
    """PostgreSQL finds a function of ours before its own, if the search path says so."""

    def set_to(moment):
        execute(
            f"""CREATE OR REPLACE FUNCTION public.statement_timestamp() RETURNS timestamptz STABLE
            RETURN pg_catalog.statement_timestamp()
                + make_interval(secs => {moment.timestamp() - time.time()})"""
        )

    with with_database_settings(OPTIONS={"options": "-c search_path=public,pg_catalog"}):
        yield set_to
        execute("DROP FUNCTION IF EXISTS public.statement_timestamp")


def seconds_until(row, column):
    """As the database counts them, with nothing of ours in between."""
    return float(
        execute(
            f"""SELECT extract(epoch FROM {column}) - extract(epoch FROM statement_timestamp())
            FROM {row._meta.db_table} WHERE id = '{row.pk}'"""
        )
    )


def about(seconds):
    return pytest.approx(seconds, abs=20)


# Before each change, and in the first and the second of the two hours that look alike.
MOMENTS = [
    FORWARD - timedelta(seconds=20),
    BACK - timedelta(seconds=20),
    BACK + timedelta(minutes=9),
]


@only_on_postgresql
@pytest.mark.parametrize("now", MOMENTS, ids=["forward", "back", "after_back"])
def test_lengths_of_time_across_a_change_of_the_clocks(task, set_clock, now):
    def nap() -> None:
        sleep(2 * HOUR)

    def listen() -> None:
        wait_for("reply", timeout=HOUR / 2)

    def pay() -> None:
        provider.call("pay")

    def stumble(self) -> None:
        raise self.retry(countdown=2 * HOUR)

    set_clock(now)
    leased = start(task(StepTask, stumble, bind=True).s())
    lease = claims.claim()
    assert seconds_until(leased, "lease_until") == about(30)
    work(lease)
    asleep = started(task(WorkflowTask, nap).s(), deadline=2 * DAY)
    listening = started(task(WorkflowTask, listen).s())
    key = ProviderKey("account", retention=timedelta(days=1))
    paid = started(task(PaidTask, pay, provider_key=key, timeout=2 * HOUR).s())
    started(task(SendTask, pay, name="test.send", review=Review(expires=DAY)).s())
    attempt = Attempt.objects.get()

    assert [
        seconds_until(leased, "due_at"),
        seconds_until(asleep, "due_at"),
        seconds_until(asleep.steps.get(), "wake_at"),
        seconds_until(asleep, "deadline_at"),
        seconds_until(listening, "due_at"),
        seconds_until(attempt, "started_at"),
        seconds_until(attempt, "deadline"),
        seconds_until(attempt, "key_expires_at"),
        seconds_until(Approval.objects.get(), "expires_at"),
    ] == about([2 * HOUR, 2 * HOUR, 2 * HOUR, 2 * DAY, HOUR / 2, 0, 2 * HOUR, DAY, DAY])
    assert (paid.state, verification.problems(paid)) == ("completed", [])
    in_a_day = Run.objects.values_list(db.after(DAY), flat=True).first()
    assert db.aware(in_a_day).timestamp() == about(now.timestamp() + DAY)

    set_clock(now + timedelta(seconds=2 * HOUR - 60))
    sweeps.sweep()
    drain()
    assert (fresh(asleep).state, fresh(listening).state) == ("waiting", "failed")
    set_clock(now + timedelta(seconds=2 * HOUR + 60))
    sweeps.sweep()
    drain()
    assert fresh(asleep).state == "completed"


@only_on_postgresql
@pytest.mark.parametrize("change", [FORWARD, BACK], ids=["forward", "back"])
def test_a_rate_limit_across_a_change_of_the_clocks(task, set_clock, change):
    def call() -> None:
        provider.call("call")

    limited = task(StepTask, call, limit=Limit(per_second=1 / 600))
    set_clock(change - timedelta(seconds=60))
    started(limited.s())

    set_clock(change + timedelta(seconds=60))
    assert started(limited.s()).reason == "limit"
    set_clock(change + timedelta(seconds=600))
    sweeps.sweep()
    drain()

    assert provider.count("call") == 2


@pytest.mark.parametrize("days", [100, 200, 300])
def test_a_sleep_of_months_on_each_database(task, naive_site, days):
    """Whatever the date is, one of these ends at another offset from UTC than it began."""

    def hibernate() -> None:
        sleep(days * DAY)

    run = started(task(WorkflowTask, hibernate).s())

    assert db.aware(run.due_at).timestamp() == about(time.time() + days * DAY)
    clock.shift(days * DAY - 60)
    advance(0)
    assert fresh(run).state == "waiting"
    advance(61)
    assert fresh(run).state == "completed"


@only_on_postgresql
def test_a_project_still_gets_naive_local_times(task, naive_site):
    def created(run_id: str) -> datetime:
        return Run.objects.get(pk=run_id).created_at

    step = task(StepTask, created)
    first = fresh(start(step.s("none")))
    ends = Case(When(finished_at=None, then=Now()), default=F("finished_at"))

    assert timedelta() <= datetime.now() - first.created_at < timedelta(minutes=1)
    assert datetime.min < first.created_at < datetime.max
    assert started(step.s(str(first.pk))).result == first.created_at
    assert pickle.loads(pickle.dumps(first)).created_at == first.created_at
    assert Run.objects.annotate(end=ends).get(created_at=first.created_at) == first


@override_settings(TIME_ZONE=BERLIN)
def test_the_two_hours_that_look_alike_keep_their_order():
    early = LocalTime.of(BACK - timedelta(minutes=10))
    late = early + timedelta(minutes=20)
    plain = datetime(2031, 10, 26, 2, 10, fold=1)

    assert (str(early), str(late)) == ("2031-10-26 02:50:00", "2031-10-26 02:10:00")
    assert (early < late, late >= early, plain > early, min(late, early)) == (
        True,
        True,
        True,
        early,
    )
    assert late - early == plain - early == -(early - plain) == timedelta(minutes=20)
    assert late - timedelta(minutes=20) == early
    assert late.astimezone(UTC) == BACK + timedelta(minutes=10)
