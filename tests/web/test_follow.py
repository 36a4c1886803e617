"""`follow` and `afollow`: what a follower is told, who may follow, and what following costs."""

import asyncio
import os
import threading
import time
from decimal import Decimal
from itertools import islice

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import SynchronousOnlyOperation
from django.db import OperationalError, connection
from django.db.backends.utils import CursorWrapper

import durable_agent
from durable_agent import Conflict, InvalidValue, Review, SendTask, Unsupported, afollow, follow
from durable_agent.errors import Unreadable
from durable_agent.feed import (
    Answer,
    ApprovalClosed,
    Ended,
    Progress,
    Reset,
    Retraction,
    Text,
    Waiting,
    Working,
    following,
    poller,
    threads,
)
from durable_agent.models import Approval, FeedEntry, Run
from tests.conftest import on_postgresql, on_sqlite, only_on_postgresql
from tests.support import tenants
from tests.support.world import approved, pending, started
from tests.web.feeds import add, chat, chatting, customer, refund, tell
from tests.workers.harness.waiting import eventually
from tests.workflows.conftest import post, workflow

__all__ = ["workflow"]


@pytest.fixture(autouse=True)
def _no_rechecks(monkeypatch):
    """So that what a follower gets while it waits has come through the poller."""
    monkeypatch.setattr(following, "RECHECK_SECONDS", 600)
    monkeypatch.setattr(following, "IDLE_RECHECK_SECONDS", 600)
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.1)


def take(events, count):
    return list(islice(events, count))


def while_waiting(events, action):
    """The next event, with `action` done only once the follower waits for the poller."""

    def act():
        eventually(lambda: poller._poller(os.getpid()).waiters, "the follower to wait")
        action()
        durable_agent.db.connection().close()

    (thread := threading.Thread(target=act)).start()
    try:
        return next(events)
    finally:
        thread.join()


def our_threads():
    return [
        one for one in threading.enumerate() if one.name in ("durable-poller", "durable-reader")
    ]


def test_a_follower_gets_each_entry_as_it_comes_and_then_the_end(database):
    run = chatting()
    add(run, "event", "looking", data={"total": Decimal("1.50")})
    events = follow(run)

    assert take(events, 2) == [Progress("looking", {"total": Decimal("1.50")}), Waiting("event")]
    assert while_waiting(events, lambda: add(run, "text", "Hel")) == Text(1, "Hel")
    add(run, "retract")
    assert next(events) == Retraction(1)
    add(run, "answer", "Hello")
    tell(run, "end")
    assert [one for one in events if one != Working()] == [Answer(1, "Hello"), Ended("completed")]
    eventually(lambda: not our_threads(), "the threads to end, since nobody follows")


@pytest.mark.django_db
class TestWithTheKit:
    """The rows exist only in the test's transaction, and nothing moves unless the test moves it."""

    @pytest.fixture(autouse=True)
    def _kit(self, durable):
        pass

    def test_each_cursor_gives_exactly_what_came_after_it(self, monkeypatch):
        monkeypatch.setattr(poller, "PAGE", 2)
        run = chatting(ada := customer())
        for kind, text in [("event", "a"), ("answer", "b"), ("event", "c"), ("text", "d")]:
            add(run, kind, text, position=ord(text))
        tell(run, "refund")

        every = list(follow(run, user=ada))
        assert len(every) == 6
        for number, event in enumerate(every, 1):
            assert list(follow(run, event.cursor, user=ada)) == every[number:]

        asked = pending(run)
        durable_agent.cancel(run)
        rest = list(follow(run, every[-1].cursor, user=ada))
        assert rest == [ApprovalClosed(asked.pk), Retraction(ord("d")), Ended("cancelled")]
        assert list(follow(run, rest[-1].cursor, user=ada)) == [Ended("cancelled")]

    def test_a_cursor_among_deleted_pieces_leads_to_the_whole_answer(self):
        add(run := chatting(), "text", "Hel")
        cursor = next(follow(run)).cursor
        add(run, "text", "lo")
        add(run, "answer", "Hello")
        assert list(follow(run, cursor)) == [Answer(1, "Hello"), Waiting("event")]

    @pytest.mark.parametrize("bad", ["", "7", 7, "x" * 1_000_000, "of another run"], ids=type)
    def test_a_bad_cursor_is_refused_at_once(self, bad):
        if bad == "of another run":
            bad = next(follow(chatting())).cursor
        with pytest.raises(InvalidValue, match="is not a cursor of the run") as refusal:
            follow(chatting(), bad)
        assert len(str(refusal.value)) < 300

    def test_a_cursor_from_before_a_restore_starts_again(self):
        add(run := chatting(), "answer", "Kept")
        add(run, "answer", "Lost", position=2)
        *_, last = follow(run)
        run.feed_entries.filter(position=2).delete()
        type(run.feed).objects.update(last_sequence=1)
        assert list(follow(run, last.cursor)) == [Reset(), Answer(1, "Kept")]

    def test_a_failed_run_ends_without_its_error_and_can_be_followed_again(self):
        tell(run := chatting(), "fail")
        [end] = follow(run)
        assert end == Ended("failed")
        durable_agent.resume(run)
        add(run, "event", "again")
        assert list(follow(run, end.cursor)) == [Progress("again")]

    def test_an_erased_run_takes_everything_back_and_a_deleted_one_is_not_found(self):
        add(run := chatting(), "answer", "Private")
        cursor = next(follow(run)).cursor
        tell(run, "end")
        durable_agent.erase(run)
        assert list(follow(run, cursor)) == [Reset(), Ended("completed")]
        assert list(follow(run)) == [Ended("completed")]
        with pytest.raises(Conflict, match="No run has the id"):
            next(follow(Run()))

    def test_encrypted_entries_are_opened_or_refused(self, configure):
        run = chatting()
        configure(ENCRYPTION_KEYS=["a" * 50])
        add(run, "answer", "Private")
        assert next(follow(run)) == Answer(1, "Private")
        configure(ENCRYPTION_KEYS=["b" * 50])
        with pytest.raises(Unreadable):
            next(follow(run))

    def test_only_the_starter_and_those_who_see_the_run_and_its_payloads_may_follow(
        self, staff, configure
    ):
        configure(VISIBLE=tenants.visible)
        run = chatting(starter := customer("none-ada"), labels={"tenant": "acme"})
        for user in (starter, staff("acme-bob", "view_run", "view_payload")):
            assert list(follow(run, user=user)) == [Waiting("event")]

        starter.is_active = False
        for user in (
            starter,
            AnonymousUser(),
            customer("eve"),
            staff("acme-no-payloads", *tenants.all_but("view_payload")),
            staff("acme-no-runs", *tenants.all_but("view_run")),
            staff("rival-eve", *tenants.EVERY_PERMISSION),
        ):
            with pytest.raises(Conflict) as refusal:
                next(follow(run, user=user))
            assert str(refusal.value) == f"No run has the id {run.pk}."

    def test_an_approval_reaches_only_those_who_may_decide_it(self, staff):
        manager = staff("manager", "view_run", "view_payload", "decide_approval")
        tell(run := chatting(ada := customer()), "reply")
        assert list(follow(run, user=ada)) == list(follow(run)) == [Waiting("approval")]

        opened, waiting = follow(run, user=manager)
        assert (opened.approval, opened.content) == (pending(run), {"text": "secret-draft"})
        approved(run, manager)
        closed = ApprovalClosed(opened.approval.pk)
        assert list(follow(run, waiting.cursor, user=manager)) == [closed, Waiting("event")]

    def test_an_approval_closes_for_one_who_has_voted(self, task, admin_user):
        run = started(task(SendTask, post, review=Review(quorum=2)).s("Hello"))
        _, waiting = follow(run, user=admin_user)
        approved(run, admin_user)
        assert list(follow(run, waiting.cursor, user=admin_user)) == [
            ApprovalClosed(pending(run).pk)
        ]

    def test_the_approvals_of_children_are_in_their_parents_feed(self, workflow):
        @workflow
        def refund_both():
            durable_agent.parallel([refund.s(1), refund.s(2)])

        run = started(refund_both.s(), by=(ada := customer()))
        *opened, waiting = follow(run, user=ada)
        assert {one.content["amount"] for one in opened} == {1, 2}
        assert waiting == Waiting("other")

    def test_async_code_sees_the_tests_rows_too(self):
        add(run := chatting(), "answer", "Hello")

        async def collect():
            with pytest.raises(SynchronousOnlyOperation, match="afollow"):
                follow(run)
            return [event async for event in afollow(run)]

        assert async_to_sync(collect)() == [Answer(1, "Hello"), Waiting("event")]

    def test_only_a_run_can_be_followed(self):
        with pytest.raises(InvalidValue, match="Give what start"):
            follow(chat.delay())


@pytest.mark.django_db
def test_it_reads_in_the_callers_transaction_but_does_not_wait_there():
    add(run := durable_agent.start(chat.s()), "answer", "Hello")
    events = follow(run)
    assert next(events) == Answer(1, "Hello")
    with pytest.raises(Unsupported, match="would wait inside a transaction"):
        next(events)


@on_sqlite
def test_the_poller_notices_an_approval_that_replaces_another(database):
    tell(run := chatting(ada := customer()), "refund")
    events = follow(run, user=ada)
    first, _ = take(events, 2)
    asked = Approval.objects.filter(run=run)

    def replace():
        """With the run's state as it was, as when it changes and changes back within a tick."""
        with durable_agent.db.transaction():
            copy = asked.get()
            asked.update(state="void")
            copy.pk = None
            copy.save(force_insert=True)

    assert while_waiting(events, replace) == ApprovalClosed(first.approval.pk)
    assert next(events).approval == pending(run)


@on_sqlite
@pytest.mark.parametrize("loss", ["account", "permission", "run"])
def test_a_follower_who_loses_access_gets_nothing_more(database, staff, monkeypatch, loss):
    user, run = staff("bob", "view_run", "view_payload"), chatting()
    monkeypatch.setattr(following, "RECHECK_SECONDS", 0.05)
    events = follow(run, user=user)
    assert next(events) == Waiting("event")
    lose = {
        "account": lambda: type(user).objects.update(is_active=False),
        "permission": lambda: type(user).objects.get().user_permissions.clear(),
        "run": lambda: Run.objects.all().delete(),
    }
    lose[loss]()
    if loss != "run":
        time.sleep(following.RECHECK_SECONDS)
        add(run, "answer", "Too late")
    with pytest.raises(Conflict, match="No run has the id"):
        next(events)


@on_postgresql
def test_a_follower_that_falls_behind_the_poller_misses_nothing(database, monkeypatch):
    monkeypatch.setattr(poller, "PAGE", 3)
    events = follow(run := chatting())
    assert next(events) == Waiting("event")

    def add_many():
        with durable_agent.db.transaction():
            for number in range(10):
                add(run, "event", str(number))

    got = [while_waiting(events, add_many), *take(events, 9)]
    assert got == [Progress(str(number)) for number in range(10)]


@only_on_postgresql
def test_following_outlasts_an_outage(database, monkeypatch):
    monkeypatch.setattr(following, "IDLE_RECHECK_SECONDS", 0.05)
    monkeypatch.setattr(following, "_OUTAGE_SECONDS", 0.01)
    events = follow(run := chatting())
    assert next(events) == Waiting("event")
    backend, refused = type(durable_agent.db.connection()), []
    connect = backend.get_new_connection

    def away_at_first(*given):
        if threading.current_thread().name == "durable-reader" and len(refused) < 6:
            refused.append(True)
            raise OperationalError("The database system is starting up.")
        return connect(*given)

    monkeypatch.setattr(backend, "get_new_connection", away_at_first)
    with durable_agent.db.connection().cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )

    def add_afterwards():
        eventually(lambda: len(refused) == 6, "the outage to end")
        add(run, "answer", "Back")

    assert while_waiting(events, add_afterwards) == Answer(1, "Back")


@on_postgresql
def test_one_tick_serves_every_follower_with_two_queries(database, monkeypatch):
    runs, queries, execute = [chatting() for _ in range(3)], [], CursorWrapper._execute

    def counted(cursor, sql, *more):
        if threading.current_thread() in our_threads():
            queries.append((threading.current_thread().name, FeedEntry._meta.db_table in sql))
        return execute(cursor, sql, *more)

    def add_to_each():
        waiters = poller._poller(os.getpid()).waiters
        eventually(lambda: len(waiters) == 30, "all to wait")
        monkeypatch.setattr(CursorWrapper, "_execute", counted)
        with durable_agent.db.transaction():
            for run in runs:
                add(run, "text", str(run.pk))

    async def watch():
        every = [afollow(run) for run in runs * 10]
        await asyncio.gather(*map(anext, every))
        *got, _ = await asyncio.gather(*map(anext, every), sync_to_async(add_to_each)())
        return got

    assert async_to_sync(watch)() == [Text(1, str(run.pk)) for run in runs * 10]
    assert [one for one in queries if one != ("durable-poller", False)] == [
        ("durable-poller", True)
    ]
    eventually(lambda: not our_threads(), "the threads to end, since nobody follows")


@on_sqlite
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_starts_threads_of_its_own(database):
    events = follow(run := chatting())
    assert next(events) == Waiting("event")
    assert while_waiting(events, lambda: add(run, "answer", "Hello")) == Answer(1, "Hello")
    connection.close()
    if not (child := os.fork()):
        readers, its_poller = threads._readers(os.getpid()), poller._poller(os.getpid())
        os._exit(0 if readers.submit(int).result(30) == 0 and not its_poller._is_running else 1)
    assert os.waitpid(child, 0)[1] == 0
