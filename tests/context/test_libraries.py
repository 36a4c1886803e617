"""django-tenants, django-guid, django-structlog, Sentry and OpenTelemetry, with a real worker."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from uuid import uuid4

import psycopg
import pytest

from tests.support import services
from tests.support.slack import Slack, shown
from tests.workers.harness import brokers
from tests.workers.harness.processes import Worker

pytestmark = [services.needs("postgresql", "redis"), pytest.mark.slow]

PLACES = [
    *("plain", "after a plain task", "send_task", "apply", "request, after apply", "errback"),
    *("first step", "workflow, after a step", "workflow, replayed", "async step"),
    *("parallel", "child workflow", "started by a workflow", "started by a step"),
    *("precondition", "send", "a branch", "a branch's precondition"),
]


@pytest.fixture(scope="module")
def database_url():
    name, server = f"durable_tenants_{uuid4().hex}", services.url("postgresql")
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield f"{server.rpartition('/')[0]}/{name}"
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="module")
def slack():
    server = Slack()
    server.member("north@example.com")
    server.member("south@example.com")
    yield server
    server.close()


@pytest.fixture(scope="module")
def notes(database_url, slack, tmp_path_factory):
    """What the whole story has noted, by kind. Threads share the tasks' objects, the hard case."""
    folder, broker = tmp_path_factory.mktemp("tenants"), brokers.Redis()
    given = {"database": database_url, "celery": broker.settings(), "notes": str(folder / "notes")}
    given["slack"] = slack.settings
    environment = {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "tests.context.site.settings",
        "TEST_SITE_SETTINGS": json.dumps(given),
        "C_FORCE_ROOT": "1",
    }

    def tell(*parts):
        command = [sys.executable, "-m", "tests.context.site.story", *parts]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    tell("set_up")
    command = [sys.executable, "-m", "celery", "--app=tests.context.site.celery", "worker"]
    command += ["--pool=threads", "--concurrency=4", "--without-gossip", "--without-mingle"]
    worker = Worker(command, folder / "worker.log", environment)
    try:
        tell(
            "pass_context",
            "use_keys",
            "lose_a_tenant",
            "start_in_async_code",
            "look_across_tenants",
            "approve_across_tenants",
            "stream_across_tenants",
            "tell_each_tenants_manager",
            "erase_across_tenants",
        )
    finally:
        worker.kill()
        broker.clean_up()
    found = defaultdict(list, log=worker.log)
    for kind, value in map(json.loads, (folder / "notes").read_text().splitlines()):
        found[kind].append(value)
    return found


@pytest.mark.parametrize("where", PLACES)
def test_the_requests_context_is_there(notes, where):
    seen = {json.dumps(one | {"where": None}) for one in notes["seen"] if one["where"] == where}

    assert seen == {json.dumps({"where": None} | one) for one in notes["request"]}
    assert all(all(request.values()) for request in notes["request"])


def test_async_code_starts_runs_in_its_tenants_schema(notes):
    shops = [one["shop"] for one in notes["seen"] if one["where"] == "async code"]

    assert sorted(shops) == ["north"] * 4 + ["south"] * 4


def test_a_receiver_hears_of_an_end_in_the_runs_schema(notes):
    assert sorted(notes["ended in"]) == ["north", "south"]


def test_each_tenant_erases_its_own_customer_in_its_own_schema(notes):
    assert notes["erased in"] == [
        ["north", 1, 0],
        ["north", 0, 1],
        ["south", 1, 0],
        ["south", 0, 1],
    ]


def test_a_steps_error_reaches_sentry_in_the_requests_trace(notes):
    events = sorted((one["error"], one["trace"]) for one in notes["sentry"])

    assert events == sorted(("No such parcel.", one["sentry"]) for one in notes["request"])


def test_no_receiver_fails_on_our_tasks(notes):
    assert "AttributeError" not in notes["log"]


@pytest.mark.parametrize("kind", ["start key", "business key", "tick", "from public"])
def test_each_tenant_is_billed_once(notes, kind):
    shops = [shop for shop, invoice in notes["billed"] if invoice == kind]

    assert sorted(shops) == ["north", "south"]


def test_a_workflow_can_call_a_step_or_a_child_in_another_schema(notes):
    assert notes["bill_everyone"] == [["north", "north", "south", "south"]]


@pytest.mark.parametrize("which", ["gone", "its errback"])
def test_a_run_whose_tenant_is_gone_does_not_run_in_the_public_schema(notes, which):
    [run] = notes[which]

    assert run["state"] == "waiting"
    assert "could not switch to the schema 'gone'" in run["detail"]


def test_nor_is_an_errback_called_there(notes):
    assert "on_error was not called. The worker could not switch" in notes["log"]


def test_a_tenants_user_sees_only_that_tenants_runs(notes):
    assert notes["visible from"] == ["public", "north"]
    assert notes["followed from"] == ["north"]


def test_the_same_id_in_another_schema_gets_no_page_or_file(notes):
    assert notes["answers in north"] == [[303, 200, 200]] * 2
    assert notes["answers in south"] == notes["answers in public"] == [[404, 404, 404]] * 2


def test_the_same_id_on_another_tenants_site_gets_no_events_under_wsgi_or_asgi(notes):
    assert notes["streamed in north"] == [[200, "RUN_FINISHED"]] * 2
    assert notes["streamed in south"] == [[404]] * 2


@pytest.mark.parametrize("name", ["north", "south"])
def test_each_tenants_own_manager_is_mailed_and_decides_in_slack(notes, slack, name):
    mailed = [one for one in notes["mailed"] if name in str(one)]
    assert mailed == [[f"{name}@example.com", f"{name}.example.com"]]
    [message] = [one for one in map(shown, slack.messages) if f"{name}-order" in one]
    assert f"Approved by {name}-manager." in message
    assert ["no active user" in text for _, text in slack.private] == [True, True]
