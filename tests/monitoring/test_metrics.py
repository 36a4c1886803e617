"""The figures, as Prometheus's own parser reads them."""

import re
from pathlib import Path

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext
from prometheus_client import CollectorRegistry
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

import durable_agent
from durable_agent import db, start
from durable_agent.models import Run
from durable_agent.monitoring import figures
from durable_agent.monitoring.prometheus import Collector
from durable_agent.reports.liveness import liveness
from durable_agent.testing import clock
from tests.conftest import on_sqlite, only_on_postgresql
from tests.monitoring.conftest import BEARER, SECRET, a_worker
from tests.site.tasks import gather, main_job
from tests.support.world import drain, started


def scrape(client):
    """By each sample's name and the values of its labels, in the order of their names."""
    text = client.get("/durable/metrics", headers=BEARER).content.decode()
    return {
        (one.name.removeprefix("durable_"), *(v for _, v in sorted(one.labels.items()))): one.value
        for family in text_string_to_metric_families(text)
        for one in family.samples
    }


def test_the_figures_are_those_of_the_database(database, client, provider, in_doubt, configure):
    started(gather.s("long ago"))
    in_doubt()
    started(main_job())
    clock.shift(3600)
    start(gather.s("slow"))
    clock.shift(100)
    drain()
    started(gather.s("quick"))
    provider.before("gather", KeyError("a bug"))
    started(gather.s("broken"))
    start(gather.s("a").set(queue="gpu"))
    clock.shift(50)
    durable_agent.api.pause('ma"il\n')
    configure(SEND_ENABLED=False)
    a_worker("celery")

    found = {key: value for key, value in scrape(client).items() if value}

    def about(seconds):
        return pytest.approx(seconds + 15, abs=15)

    assert found.pop(("recent_run_seconds", "0.5"), 0) < 30
    assert found == {
        ("runs", "", "queued"): 1,
        ("runs", "approval", "waiting"): 1,
        ("runs", "unknown_outcome", "blocked"): 1,
        ("oldest_wait_seconds", "approval", "waiting"): about(3750),
        ("oldest_wait_seconds", "unknown_outcome", "blocked"): about(3750),
        ("pending_approvals", "false"): 1,
        ("oldest_approval_seconds", "false"): about(3750),
        ("unknown_operations",): 1,
        ("paused_channels", "person", 'ma"il\n'): 1,
        ("workers",): 1,
        ("sweepers",): 1,
        ("closed_workers",): 1,
        ("oldest_queued_seconds", "gpu"): about(50),
        ("unread_queues", "gpu"): 1,
        ("recent_runs", "completed", "gather"): 2,
        ("recent_runs", "failed", "gather"): 1,
        ("recent_run_seconds", "0.95"): about(100),
        ("recent_run_seconds", "0.99"): about(100),
    }


@on_sqlite
def test_an_empty_site_has_zeros_and_every_metric_that_the_docs_name(database, client):
    found = scrape(client)
    assert found["runs", "crash_loop", "blocked"] == found["disputed_operations", "duplicate"] == 0
    assert found["sending_enabled",] == 1
    page = (Path(__file__).parents[2] / "docs/how-to/monitoring.md").read_text()
    named = set(re.findall(r"\bdurable_(?!agent)(\w+)", page))
    assert named == {gauge.name for gauge in figures.gauges()}


@on_sqlite
@pytest.mark.parametrize(
    ("secret", "header"),
    [(None, ""), (None, "Bearer "), (None, "Bearer None"), (SECRET, ""), (SECRET, SECRET)],
)
def test_the_view_is_closed_without_the_secret(database, client, configure, secret, header):
    configure(METRICS_SECRET=secret)
    with CaptureQueriesContext(connections[database]) as queries:
        response = client.get("/durable/metrics", headers={"Authorization": header})
    assert (response.status_code, len(queries)) == (401, 0)


@on_sqlite
def test_prometheus_may_ask_for_openmetrics(database, client):
    accept = {"Accept": "application/openmetrics-text;version=1.0.0"}
    response = client.get("/durable/metrics", headers=BEARER | accept)
    families = openmetrics.text_string_to_metric_families(response.content.decode())
    assert "durable_runs" in [family.name for family in families]


@on_sqlite
def test_the_collector_joins_a_registry_with_no_query(database):
    registry = CollectorRegistry(auto_describe=True)
    with CaptureQueriesContext(connections[database]) as queries:
        registry.register(Collector())
    start(gather.s("a"))
    assert len(queries) == 0
    assert registry.get_sample_value("durable_runs", {"state": "queued", "reason": ""}) == 1


def copies(run, count, **changes):
    fields = {f.attname: getattr(run, f.attname) for f in Run._meta.fields if f.name != "id"}
    return [Run(**fields | changes) for _ in range(count)]


@on_sqlite
def test_rare_tasks_share_one_label(database, client):
    run = started(gather.s("a"))
    Run.objects.bulk_create(copies(run, 1, task=f"task{n}")[0] for n in range(80))
    counts = {k[2]: v for k, v in scrape(client).items() if k[:2] == ("recent_runs", "completed")}
    assert (len(counts), counts["(other)"], sum(counts.values())) == (51, 31, 81)


@only_on_postgresql
def test_no_figure_reads_the_runs_that_ended_long_ago(database):
    with connections[database].cursor() as cursor:
        # The rows that earlier tests deleted have left the indexes large, and so dear to read.
        cursor.execute("TRUNCATE durable_agent_run CASCADE")
    run = started(gather.s("a"))
    Run.objects.bulk_create(copies(run, 3000, finished_at=db.after(-3600)))
    with connections[database].cursor() as cursor:
        cursor.execute("ANALYZE")  # Every table, or earlier tests would have a say in the plans.
        with CaptureQueriesContext(connections[database]) as queries:
            assert list(figures.gauges())
            liveness()
        for query in queries.captured_queries:
            cursor.execute(f"EXPLAIN {query['sql']}")
            assert "Seq Scan on durable_agent_run" not in str(cursor.fetchall()), query["sql"]
