"""On PostgreSQL, the queries that run often use their indexes. Each is captured as it runs."""

import json
import re
from functools import partial
from unittest.mock import patch

import pytest
from django.db import connections
from django.db.models import Q
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

import durable_agent
from durable_agent.models import Activity, Approval, Decision, Operation, Run
from durable_agent.reports import needs, review_queue
from durable_agent.reports.viewers import ANYONE
from durable_agent.store import claims, postgres, transitions
from durable_agent.sweeper import reminders, sweeps
from durable_agent.testing import clock
from tests.admin.pages import app_index, list_url
from tests.conftest import only_on_postgresql
from tests.site.tasks import gather, main_job
from tests.support.world import approved, started

pytestmark = only_on_postgresql

COPIES = 4_000


@pytest.fixture(autouse=True)
def _new_tables(database):
    """Deleted rows would leave the indexes large, and so give other tests a say in the plans."""
    tables = "durable_agent_run, durable_agent_activity"
    with connections[database].cursor() as cursor:
        cursor.execute(f"TRUNCATE {tables} CASCADE")
    yield
    with connections[database].cursor() as cursor:
        cursor.execute(f"TRUNCATE {tables} CASCADE")


def multiply(row, **changed):
    """Copies of the row, with the SQL in `changed` for those columns."""
    table, alias = row._meta.db_table, row._state.db
    new_id = {"id": "gen_random_uuid()"} if row._meta.pk.has_default() else {}
    same = {one.column: f'"{one.column}"' for one in row._meta.fields if not one.primary_key}
    values = same | new_id | changed
    with connections[alias].cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(values)}) SELECT {', '.join(values.values())} "
            f"FROM {table}, generate_series(1, {COPIES}) AS n WHERE id = %s",
            [row.pk],
        )
        cursor.execute(f"ANALYZE {table}")


def scans(work, table):
    """How the queries of `work` read the table: the names of indexes, or `Seq Scan`."""
    connection, found = connections["postgresql"], set()

    def note(node):
        if node.get("Relation Name") == f"durable_agent_{table}":
            found.add(node.get("Index Name", node["Node Type"]))
        elif node["Node Type"] == "Bitmap Index Scan":
            found.add(node["Index Name"])
        return node

    # The engine sends its own statements on its own connections, which Django's log does not see.
    spying = patch.object(postgres, "execute", wraps=postgres.execute)
    with CaptureQueriesContext(connection) as queries, spying as execute:
        work()
    engines = [connection.ops.compose_sql(*call.args[1:]) for call in execute.call_args_list]
    with connection.cursor() as cursor:
        for sql in [*(one["sql"].strip() for one in queries), *engines]:
            if sql.startswith(("SELECT", "(SELECT", "UPDATE")):
                cursor.execute(f"EXPLAIN (FORMAT JSON) {sql}")
                text = json.dumps(cursor.fetchone()[0])
                json.loads(text, object_hook=lambda one: note(one) if "Node Type" in one else one)
    return found


@pytest.fixture
def history(database, reviewer):
    """Many runs that have ended and many that wait, and a few that need something."""
    done = approved(started(main_job(), labels={"tenant": "a"}), reviewer)
    waiting = started(main_job())
    multiply(done, due_at="NULL", result_id="n", labels="jsonb_build_object('tenant', 't' || n)")
    multiply(waiting, result_id="-n")
    multiply(done.operations.get(kind="send"))
    multiply(done.approvals.get())


def wake_due():
    sweeps.wake_due()


@pytest.mark.usefixtures("history")
def test_the_sweeper_and_a_claim_use_their_indexes():
    durable_agent.start(gather.s("a"))
    lane = Run.objects.get(state="queued").lane
    for work, table, index in [
        (sweeps.expire_leases, "run", "durable_run_lane"),
        (sweeps.expire_attempts, "operation", "durable_operation_state"),
        (sweeps.expire_runs, "run", "durable_run_deadline"),
        (wake_due, "run", "durable_run_due"),
        (transitions.wake_awaiting, "run", "durable_run_(due|reason)"),
        (reminders.remind_queued, "run", "durable_run_lane"),
        (reminders.remind_unreported, "run", "durable_run_due"),
        (lambda: claims.claim(lane=lane), "run", "durable_run_lane"),
    ]:
        found = scans(work, table)
        assert "Seq Scan" not in found, work
        assert re.search(index, " ".join(found)), (work, found)


@pytest.mark.usefixtures("history")
def test_the_inbox_uses_its_indexes(visitor):
    user = visitor("decide_approval")
    for work in [
        lambda: user.open(list_url(Approval)),
        lambda: user.post(reverse("admin:durable_agent_approval_next")),
    ]:
        found = scans(work, "approval")
        assert "Seq Scan" not in found
        assert found & {"durable_approval_queue", "durable_approval_state"}
    assert "durable_approval_claims" in scans(
        lambda: list(review_queue.held_by(user.user)), "approval"
    )


@pytest.mark.usefixtures("history")
def test_lists_searches_and_a_tenants_rule_use_their_indexes(root, configure):
    for query, index in [
        ({"q": "ticket:1"}, "durable_run_one_for_a_tenants_key"),
        ({"q": "tenant=a"}, "durable_run_labels"),
        ({"state__exact": "failed"}, "durable_run_(state|failed)"),
        ({"reason__exact": "paused"}, "durable_run_(due|reason)"),
        ({"first_task": "rare"}, "durable_run_task"),
    ]:
        found = scans(partial(root.open, list_url(Run), **query), "run")
        assert "Seq Scan" not in found, query
        assert re.search(index, " ".join(found)), (query, found)
    configure(VISIBLE=lambda user: Q(labels__tenant="a"))
    found = scans(partial(root.open, app_index()), "run")
    assert ("durable_run_labels" in found, "Seq Scan" in found) == (True, False)


@pytest.mark.usefixtures("history")
def test_the_operations_that_need_a_person_are_found_by_their_indexes(root):
    found = scans(partial(root.open, list_url(Operation), dispute="any"), "operation")
    assert "Seq Scan" not in found
    assert {"durable_operation_dispute", "durable_operation_state"} <= found


@pytest.mark.usefixtures("history")
def test_the_tiles_read_neither_old_failures_nor_runs_in_review(root):
    failed = started(gather.s("a"))
    clock.age(Run.objects.filter(state="completed"), 3 * 86_400)
    multiply(
        failed, state="'failed'", finished_at="now() - interval '2 days'", result_id="'f' || n"
    )

    assert scans(partial(root.open, list_url(Run), needs="failed"), "run") & {
        "durable_run_failed",
        "durable_run_finished",
    }
    assert "Seq Scan" not in scans(lambda: list(needs.STUCK_SENDS.rows(ANYONE)), "run")


def test_the_log_is_read_down_an_index_whatever_its_filters(database, root, reviewer):
    durable_agent.pause("other")
    approved(started(main_job()), reviewer)
    for model, time in [(Activity, "created_at"), (Decision, "decided_at")]:
        multiply(model.objects.get(), **{time: f"{time} - n * interval '1 hour'"})

    for table in ("activity", "decision"):
        for query, index in [
            ({}, "time"),
            ({"since": "60d", "until": "50d"}, "time"),
            ({"action": "erase", "until": "50d"}, "action"),
            ({"q": "nobody", "since": "100d"}, "by"),
        ]:
            found = scans(partial(root.open, list_url(Activity), **query), table)
            assert f"durable_{table}_{index}" in found, (query, found)


def test_a_plain_run_enters_few_indexes(database):
    """Each version of a row costs a write in every index that holds it."""
    with connections[database].cursor() as cursor:

        def holding():
            cursor.execute(
                "SELECT indexrelid::regclass::text, pg_get_expr(indpred, indrelid) "
                "FROM pg_index WHERE indrelid = 'durable_agent_run'::regclass"
            )
            for name, condition in cursor.fetchall():
                cursor.execute(f"SELECT FROM durable_agent_run WHERE {condition or 'true'}")
                if cursor.rowcount:
                    yield name.rpartition("run_")[2]

        durable_agent.start(gather.s("a"))
        assert set(holding()) == {"pkey", "result_id", "lane"}
        claims.claim()
        assert set(holding()) == {"pkey", "result_id", "lane"}
