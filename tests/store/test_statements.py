"""On PostgreSQL a claim or a commit is one statement, which runs share."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import DataError

import durable_agent
from durable_agent import (
    Budget,
    PaidTask,
    ProviderKey,
    SendTask,
    db,
    start,
)
from durable_agent.evidence import keys
from durable_agent.evidence.receipts import unseal
from durable_agent.models import Operation, Receipt, Run, Step
from durable_agent.reports import verification
from durable_agent.store import claims
from durable_agent.store.connections import Pool, for_worker
from tests.conftest import only_on_postgresql
from tests.site.tasks import deliver, draft, main_job
from tests.support.provider import provider
from tests.support.races import (
    claim_elsewhere,
    closing_connections,
    overtake,
    race,
    someone_waits,
    until,
    work,
    work_elsewhere,
    work_together,
)
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [only_on_postgresql, pytest.mark.usefixtures("database")]

ATTEMPTED = "INSERT durable_agent_attempt"


def echo(value):
    return value


def claim_all(runs):
    return [claims.claim(run_id=run.pk) for run in runs]


@pytest.fixture
def round_trips(tmp_path, monkeypatch):
    """Counts a pass's round trips as libpq sees them: the server ends each with ReadyForQuery."""
    borrowed = Pool.borrowed

    def count():
        with (tmp_path / "trace").open("w+") as file:

            @contextmanager
            def traced(connection):
                connection.ensure_connection()
                pgconn = connection.connection.pgconn
                pgconn.trace(file.fileno())
                yield connection
                pgconn.untrace()

            @contextmanager
            def borrowed_and_traced(pool):
                with borrowed(pool) as ours, traced(ours):
                    yield ours

            with monkeypatch.context() as patch, traced(db.connection()):
                patch.setattr(Pool, "borrowed", borrowed_and_traced)
                work(claims.claim())
            file.seek(0)
            return file.read().count("\tReadyForQuery")

    return count


@pytest.mark.parametrize(("steps", "calls", "expected"), [(1, 0, 2), (10, 0, 11), (1, 5, 7)])
def test_a_checkpoint_is_one_round_trip_and_so_is_a_paid_call(
    add, pay, round_trips, steps, calls, expected
):
    """One more claims the run."""
    chain = add.s(0)
    for one in [add] * (steps - 1) + [pay] * calls:
        chain |= one.s()
    started(chain), started(chain)  # The first use of a statement also prepares it.
    run = start(chain)

    assert (round_trips(), fresh(run).result) == (expected, steps + calls)


def test_a_paid_draft_and_a_reviewed_send_take_at_most_14_round_trips(round_trips, reviewer):
    for _ in range(3):
        run = start(draft.s({"text": "Hello."}) | deliver.s().set(ignore_result=True))
        counted = round_trips()
        approval = pending(run)
        durable_agent.approve(approval, user=reviewer, digest=approval.digest)
        counted += round_trips()

    assert fresh(run).state == "completed"
    assert counted <= 14


def rows_and_receipts():
    """Everything stored, less what differs from run to run."""
    varies = ("id", "hash", "salt", "seconds", "envelope", "token", "ref", "plan_json", "commit")
    stored = {
        model.__name__: sorted(
            repr(
                {
                    name: bool(value)
                    if isinstance(value, datetime) or name.endswith(varies)
                    else value
                    for name, value in row.items()
                }
            )
            for row in model.objects.values()
        )
        for model in apps.get_app_config("durable_agent").get_models()
    }
    receipts = Receipt.objects.order_by("sequence")
    told = [unseal(one.envelope, keys.trusted())[0]["predicate"] for one in receipts]
    return stored, [(sorted(one), one["kind"], one.get("gate"), one.get("result")) for one in told]


def test_a_statement_stores_what_a_transaction_does(task, add, pay, monkeypatch):
    silent = task(PaidTask, echo, name="test.silent", provider_key=ProviderKey("bank", 3600))
    send = task(SendTask, echo, name="test.send", review=None, ref=str, key=lambda value: "k")
    chain = add.s(0) | pay.s() | silent.s() | send.s().set(ignore_result=True)

    assert verification.problems(started(chain, budget=Budget(usd=5))) == []
    by_statements = rows_and_receipts()

    call_command("flush", database="postgresql", interactive=False)
    monkeypatch.setattr(for_worker(), "takes_statements", False)
    started(chain, budget=Budget(usd=5))

    assert by_statements == rows_and_receipts()


def test_text_stays_text(task):
    step = task(PaidTask, echo, name="test.e'cho\\", ref=str)
    value = "'); DROP TABLE x; -- \\' %s %(run)s $1 \0 \ud800 é"
    runs = [start(step.s(value), labels={"it's": "\\'é%s"}) for _ in range(3)]
    drain()

    for run in map(fresh, runs):
        assert (run.result, run.labels, run.task) == (value, {"it's": "\\'é%s"}, step.name)


# Pauses


def test_a_pause_that_commits_after_the_statements_snapshot_stops_the_call(pay):
    started(pay.s(0))
    run = start(pay.s(0))

    overtake(drain, durable_agent.pause, at=ATTEMPTED)

    assert (provider.count("pay"), fresh(run).reason) == (1, "paused")


def test_no_attempt_passes_a_pause_that_waits(pay):
    """Or overlapping commits would keep it waiting for ever."""
    started(pay.s(0))
    first, second = claim_all(runs := [start(pay.s(1)), start(pay.s(2))])

    def pause_and_then_attempt():
        pausing = thread.submit(closing_connections, durable_agent.pause)
        until(someone_waits)
        work_elsewhere(second)
        pausing.result()

    with ThreadPoolExecutor(1) as thread:
        sides = race(partial(work, first), pause_and_then_attempt, after=ATTEMPTED, waiters=2)

    assert [side.result() for side in sides] == [None, None]
    assert (provider.received["pay"], fresh(runs[1]).reason) == ([0, 1], "paused")


def test_a_deadline_that_passes_while_the_call_waits_for_a_pause_stops_it(pay):
    started(pay.s(0))
    run = start(pay.s(0), deadline=1)

    def pause_another_slowly():
        with db.transaction():
            durable_agent.pause("another")
            working = thread.submit(closing_connections, drain)
            until(lambda: Run.objects.filter(deadline_at__lt=db.Now()).exists())
        return working

    with ThreadPoolExecutor(1) as thread:
        pause_another_slowly().result()

    assert (provider.count("pay"), fresh(run).cause) == (1, "past_deadline")


# Shared statements


def test_a_stale_commit_fails_alone_in_its_statement(add):
    leases = claim_all(runs := [start(add.s(number)) for number in range(3)])
    durable_agent.cancel(runs[1])

    for one in work_together(leases, sharing=Step):
        one.result()

    assert [fresh(run).state for run in runs] == ["completed", "cancelled", "completed"]
    assert [run.steps.count() for run in runs] == [1, 0, 1]


def test_a_locked_run_holds_up_no_other_and_is_tried_again(add):
    leases = claim_all(runs := [start(add.s(number)) for number in range(2)])

    with ThreadPoolExecutor(1) as thread:
        with db.transaction():
            Run.objects.locked().get(pk=runs[0].pk)
            passes = thread.submit(work_together, leases, sharing=Step)
            until(lambda: fresh(runs[1]).state == "completed")
            assert fresh(runs[0]).state == "running"
        assert [one.result() for one in passes.result()] == [None, None]

    assert ([fresh(run).result for run in runs], provider.count("add")) == ([1, 2], 2)


def test_two_runs_with_one_business_key_cost_the_rest_of_their_statement_nothing(task, send):
    keyed = task(SendTask, send.run, review=None, key=lambda number: f"order:{number}")
    runs = [start(keyed.s(number)) for number in (1, 2, 2, 3)]

    for one in work_together(claim_all(runs), sharing=Operation):
        one.result()
    advance(0)

    assert [(run.state, run.restarts) for run in map(fresh, runs)] == [("completed", 0)] * 4
    assert sorted(provider.received["send"]) == [1, 2, 3]


def test_a_statement_that_waits_for_a_business_key_soon_makes_way(task, add, send):
    keyed = task(SendTask, send.run, review=None, key=lambda number: "order:1")
    holder, waiter, other = claim_all([start(keyed.s(1)), start(keyed.s(1)), start(add.s(0))])

    def work_behind_the_waiter():
        waiting = thread.submit(closing_connections, partial(work, waiter))
        until(someone_waits)
        work(other)
        return waiting, Run.objects.get(pk=other.run_id).state

    with ThreadPoolExecutor(1) as thread:
        slow, after = partial(work_elsewhere, holder), "INSERT durable_agent_operation"
        _, behind = race(slow, work_behind_the_waiter, after=after, loser_waits=False)
    waiting, state = behind.result()

    assert (waiting.result(), state, provider.count("send")) == (None, "completed", 1)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_value_that_the_database_refuses_fails_only_its_own_commit(add, culprit):
    leases = claim_all(runs := [start(add.s(0)), start(add.s(0))])

    def write(lease):
        reason = "x" * (1000 if lease is leases[culprit] else 1)
        lease.commit(lambda run: run.change(run.row, cause=reason))

    done = work_together(leases, sharing=Run, work=write)

    assert isinstance(done[culprit].exception(), DataError)
    assert (done[1 - culprit].result(), fresh(runs[1 - culprit]).cause) == (None, "x")


# Claims and plans


def test_a_claim_leaves_a_run_that_has_moved_since_its_snapshot(task, pay, send):
    """It would load that run as having no steps and no receipts."""
    run = start(pay.s(0) | send.s().set(queue="elsewhere"))

    def work_on_it():
        work_elsewhere(claim_elsewhere())

    assert overtake(claims.claim, work_on_it, at="UPDATE durable_agent_run") is None
    assert fresh(run).state == "queued"
    drain()

    assert (provider.count("pay"), provider.count("send")) == (1, 1)
    assert verification.problems(fresh(run)) == []


def test_plans_made_on_small_tables_find_their_rows_by_key(add, pay, reviewer):
    """A prepared statement keeps its plan, so a scan in it would grow with the table."""

    def jobs():
        started(add.s(0) | pay.s() | pay.s(), budget=Budget(calls=9))
        approved(started(main_job()), reviewer)

    jobs()
    with db.connection().cursor() as cursor:
        cursor.execute("ANALYZE")
    jobs()

    with for_worker().connected(), db.connection().cursor() as cursor:
        cursor.execute("SET plan_cache_mode = force_generic_plan")
        cursor.execute(
            "SELECT name, cardinality(parameter_types), statement FROM pg_prepared_statements "
            "WHERE statement ~ '^(WITH|UPDATE)'"
        )
        prepared = cursor.fetchall()
        assert len(prepared) > 5
        # These hold only what is wanted: the queued runs, say, or the channels that were paused.
        cursor.execute("SELECT indexrelid::regclass::text FROM pg_index WHERE indpred IS NOT NULL")
        small = {"durable_agent_channel", *(name for [name] in cursor.fetchall())}
        for name, parameters, sql in prepared:
            nulls = ", ".join(["NULL"] * parameters)
            cursor.execute(f"EXPLAIN (FORMAT JSON) EXECUTE {name}({nulls})")
            assert set(whole_scans(cursor.fetchone()[0][0]["Plan"])) - small == set(), sql


def whole_scans(node):
    has_key = any(name.endswith(" Cond") for name in node)
    if "Relation Name" in node and node["Node Type"].endswith("Scan") and not has_key:
        yield node.get("Index Name", node["Relation Name"])
    for child in node.get("Plans", []):
        yield from whole_scans(child)
