"""People are told once of each wait, after it commits, by a signal and by e-mail."""

import threading
from contextlib import suppress

import pytest
from django.core.mail.backends import locmem
from django.db import connections
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import Found, SendTask, db, signals
from durable_agent.models import Notice, Run
from durable_agent.models.notices import Medium
from durable_agent.rules import causes
from durable_agent.runs import runner
from durable_agent.steps.call import Suspend
from durable_agent.store import claims, transitions
from durable_agent.store.loaded import locked
from durable_agent.sweeper import notices as telling
from durable_agent.sweeper import outbox, sweeps
from durable_agent.testing import clock
from tests.conftest import on_sqlite, only_on_postgresql
from tests.site import app
from tests.site.tasks import gather, main_job
from tests.support.provider import Crash
from tests.support.races import race
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")

CRASH_LOOP = Suspend(causes.CRASH_LOOP(crashes=3))
ADMIN = "https://example.com/admin/"


@pytest.fixture
def receive():
    receivers = []

    def connect(receiver):
        receivers.append(receiver)
        signals.needs_a_person.connect(receiver)

    yield connect
    for receiver in receivers:
        signals.needs_a_person.disconnect(receiver)


@pytest.fixture
def heard(receive, configure):
    configure(ADMIN_URL=ADMIN)
    receive(lambda **arguments: calls.append(arguments))
    return (calls := [])


@pytest.fixture
def mailed(configure, mailoutbox):
    configure(ALERT_EMAILS=["oncall@example.com"], ADMIN_URL=ADMIN)
    return mailoutbox


def reasons(heard):
    sweeps.sweep()
    return [one["reason"] for one in heard]


def crash_looped():
    run = durable_agent.start(gather.s("a"))
    return runner.release(claims.claim(run_id=run.pk), CRASH_LOOP)


def test_an_approval_is_told_once_however_often_its_run_replays(heard, client, admin_user):
    run = started(main_job())
    assert heard == []
    for _ in range(3):
        sweeps.sweep()
        durable_agent.resume(run)
        advance(400)

    [told], approval = heard, pending(run)
    assert (told["sender"], told["run"], told["reason"]) == (Run, run, "approval")
    assert (told["approval"], told["operation"]) == (approval, approval.operation)
    client.force_login(admin_user)
    assert client.get(told["url"].removeprefix("https://example.com")).status_code == 200


def test_a_block_is_told_once_however_often_its_lookup_is_asked(heard, task, provider):
    def pay(cents: int) -> int:
        return provider.call("pay", cents)

    def lookup(cents):
        provider.call("lookup")

    provider.after("pay", TimeoutError())
    run = started(task(SendTask, pay, review=None, lookup=lookup).s(1))
    assert reasons(heard) == ["unknown_outcome"]
    for _ in range(3):
        advance(3600)

    assert provider.count("lookup") > 3
    assert reasons(heard) == ["unknown_outcome"]
    assert heard[0]["operation"] == run.operations.get()


@on_sqlite
def test_blocking_again_after_a_resume_is_news(heard):
    run = crash_looped()
    assert reasons(heard) == ["crash_loop"]
    durable_agent.resume(run)
    runner.release(claims.claim(), CRASH_LOOP)
    assert reasons(heard) == ["crash_loop"] * 2


@on_sqlite
def test_an_unknown_outcome_is_told_though_its_run_has_ended(heard, in_doubt):
    durable_agent.cancel(run := in_doubt())
    assert reasons(heard) == reasons(heard) == ["unknown_outcome"]
    assert heard[0]["url"] == f"{ADMIN}durable_agent/operation/{heard[0]['operation'].pk}/change/"
    assert (heard[0]["run"], heard[0]["run"].state) == (run, "cancelled")


@on_sqlite
def test_a_duplicate_that_shows_after_the_end_is_told(heard, reviewer):
    run = approved(started(main_job()), reviewer)
    assert (run.state, reasons(heard)) == ("completed", [])
    durable_agent.observe(run.operations.get(kind="send").pk, Found("a second message"))
    assert reasons(heard) == ["duplicate"]


@on_sqlite
def test_a_wait_that_is_rolled_back_is_not_told(heard):
    with suppress(KeyError), db.transaction():
        crash_looped()
        raise KeyError
    assert reasons(heard) == []


@on_sqlite
def test_with_nobody_to_tell_nothing_is_written():
    started(main_job())
    assert not Notice.objects.exists()


@on_sqlite
def test_a_receiver_that_raises_harms_nothing(receive, request, caplog, reviewer):
    receive(lambda **_: 1 / 0)
    heard = request.getfixturevalue("heard")
    run = started(main_job())
    sweeps.sweep()
    advance(400)
    assert (len(heard), caplog.text.count("ZeroDivisionError")) == (1, 1)
    assert approved(run, reviewer).state == "completed"


@on_sqlite
@pytest.mark.parametrize(("deaths", "calls"), [(1, 2), (9, telling.MAX_CALLS)])
def test_a_death_while_telling_is_repeated_but_not_for_ever(receive, provider, deaths, calls):
    provider.after("tell", *[Crash()] * deaths)
    receive(lambda **_: provider.call("tell"))
    started(main_job())
    for _ in range(6):
        with suppress(Crash):
            advance(301)
    assert provider.count("tell") == calls


def test_of_two_sweepers_one_takes_a_notice(heard):
    crash_looped()
    notice = Notice.objects.get()

    def take():
        with db.transaction():
            return outbox.take(notice)

    assert [one.result() for one in race(take, take, after="UPDATE notice")] == [True, False]


@pytest.mark.parametrize("winner", ["worker", "sweeper"])
def test_a_block_is_not_lost_to_a_recheck_before_it_was_told(heard, winner):
    run = crash_looped()
    with locked(run.pk) as rechecked:
        transitions.queue(rechecked)
    lease, notice = claims.claim(), Notice.objects.get()

    def block():
        runner.release(lease, CRASH_LOOP)

    def drop():
        outbox.drop_if_over(notice)

    if winner == "worker":
        done = race(block, drop, after="INSERT notice")
    else:
        done = race(drop, block, after="DELETE notice")
    assert [one.exception() for one in done] == [None, None]
    assert reasons(heard) == ["crash_loop"]


@on_sqlite
def test_a_receiver_that_hangs_holds_up_neither_the_sweep_nor_the_mail(receive, mailed):
    entered, go_on = threading.Event(), threading.Event()
    receive(lambda **_: (entered.set(), go_on.wait(60)))
    crash_looped()
    timer = durable_agent.start(gather.s("a").set(countdown=60))
    teller = telling.Teller()
    try:
        sweeps.sweep(teller.nudge)
        assert entered.wait(60)
        teller.threads[Medium.ALERT][0].join(60)
        clock.shift(61)
        sweeps.sweep(teller.nudge)
        drain()
        assert (fresh(timer).state, len(mailed)) == ("completed", 1)
    finally:
        go_on.set()
        for thread, _ in teller.threads.values():
            thread.join(60)


@on_sqlite
def test_eager_mode_tells_at_once(heard, mailed, monkeypatch):
    monkeypatch.setitem(app.conf.changes, "task_always_eager", True)
    main_job().delay()
    assert ([one["reason"] for one in heard], len(mailed)) == (["approval"], 1)


@pytest.mark.parametrize("database", [pytest.param("default", marks=pytest.mark.django_db)])
def test_the_test_kit_tells_as_it_drains(heard, mailed, durable):
    main_job().delay()
    durable.drain()
    assert ([one["reason"] for one in heard], len(mailed)) == (["approval"], 1)


def test_many_waits_are_one_mail_with_links_and_no_payload(mailed, reviewer):
    first = started(main_job("Ada's card"))
    sweeps.sweep()
    [message] = mailed
    assert message.to == ["oncall@example.com"]
    assert f"{ADMIN}durable_agent/approval/{pending(first).pk}/change/" in message.body
    assert "card" not in message.subject + message.body

    approved(started(main_job("Decided meanwhile")), reviewer)
    for _ in range(25):
        crash_looped()
        sweeps.sweep()
    assert len(mailed) == 1
    advance(301)
    advance(301)

    assert [one.subject for one in mailed[1:]] == ["[Django] 25 more waiting for a person"]
    lines = mailed[1].body.splitlines()
    assert (lines[0], lines[11]) == ("Blocked runs (crash loop): 25", "  and 15 more")


@on_sqlite
def test_a_mail_that_fails_is_sent_with_the_next(mailed, monkeypatch, caplog):
    def refuse(*_):
        raise ConnectionRefusedError

    crash_looped()
    with monkeypatch.context() as patch:
        patch.setattr(locmem.EmailBackend, "send_messages", refuse)
        sweeps.sweep()
        sweeps.sweep()
    assert caplog.text.count("Telling people failed") == 1
    crash_looped()
    advance(301)
    assert [one.subject for one in mailed] == ["[Django] 2 more waiting for a person"]


@only_on_postgresql
def test_an_idle_look_is_one_read_of_an_index(database):
    run = started(gather.s("a"))
    Notice.objects.bulk_create(
        Notice(key=str(n), medium=["signal", "mail"][n % 2], run=run) for n in range(3000)
    )
    with connections[database].cursor() as cursor:
        cursor.execute("ANALYZE durable_agent_notice")
        with CaptureQueriesContext(connections[database]) as queries:
            telling.Teller().nudge()
        assert len(queries) == 1
        for query in queries.captured_queries:
            cursor.execute(f"EXPLAIN {query['sql']}")
            assert "durable_notice_due" in str(cursor.fetchall())
