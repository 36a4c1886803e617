"""What each release stored is migrated, read, verified and finished by today's code."""

import base64
import json
import shutil
import sqlite3
import tarfile
from datetime import datetime
from importlib import import_module
from itertools import compress
from pathlib import Path

import pytest
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Permission
from django.contrib.contenttypes.models import ContentType
from django.db import connections
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone

from durable_agent import Conflict, erase_about
from durable_agent.models import Approval, Notice, Operation, Run
from tests.conftest import on, on_postgresql, on_sqlite
from tests.site import app
from tests.upgrade import tables
from tests.upgrade.outside import provider
from tests.upgrade.record import STORED
from tests.upgrade.site import Upgraded, cases_of, command, installed

pytestmark = pytest.mark.slow

RELEASES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/recording.py"))
COPIES = {}


@pytest.fixture(params=RELEASES)
def release(request):
    pytest.register_assert_rewrite(name := f"tests.upgrade.{request.param}")
    return import_module(name)


@pytest.fixture
def folder(release, tmp_path):
    archive = Path(release.__file__).with_name(STORED)
    # Python 3.12 warns if there is no filter, and before 3.11.4 there could be none.
    options = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
    shutil.unpack_archive(archive, tmp_path / "stored", **options)
    return tmp_path / "stored"


@pytest.fixture
def stored(folder):
    return json.loads((folder / "stored.json").read_text())


@pytest.fixture
def migrated(release, stored, folder, database, settings):
    with installed(release, settings, folder):
        try:
            upgrade(release, stored, database)
        except BaseException:
            tables.rebuild(database)  # The tests that follow need today's tables.
            raise
        provider.restore(stored["provider"])
        yield


def upgrade(release, stored, alias):
    """On SQLite it is done once for each release, and later tests get a copy of the outcome."""
    connection = connections[alias]
    if connection.vendor == "sqlite" and release in COPIES:
        connection.ensure_connection()
        COPIES[release].backup(connection.connection)
        ContentType.objects.clear_cache()
        return
    tables.rebuild(alias, release.MIGRATION)
    tables.load(alias, release.MIGRATION, stored["tables"])
    tables.migrate(alias)
    if connection.vendor == "sqlite":
        connection.connection.backup(COPIES.setdefault(release, sqlite3.connect(":memory:")))


def test_the_release_left_rows_in_every_state_and_for_every_reason(release, stored):
    missing = set()
    for model in tables.models_at(release.MIGRATION):
        rows = stored["tables"][model._meta.db_table]
        for field in model._meta.fields:
            unseen = {value for value, _ in field.choices or []} - {r[field.column] for r in rows}
            missing |= {f"{model.__name__}.{field.name}={value}" for value in unseen}
    # A notice is about a wait for a person, so most reasons never have one.
    assert {one for one in missing if not one.startswith("Notice.")} == release.NEVER_STORED
    assert set(stored["cases"]) == set(cases_of(release))


@on_sqlite
def test_each_permission_keeps_its_row_and_so_its_holders(release, database):
    ours = Permission.objects.filter(content_type__app_label=tables.APP).order_by("pk")
    try:
        tables.rebuild(database, release.MIGRATION)
        before = list(ours.values_list("pk", "codename"))
    finally:
        tables.migrate(database)
    assert list(ours.values_list("pk", "codename")) == before


@on_sqlite
def test_an_upgraded_site_shows_the_old_rows(migrated, client):
    """A run for each state and reason, with its last operation, and each pending approval."""
    client.force_login(get_user_model().objects.get(username="ada"))
    runs = {(run.state, run.reason): run for run in Run.objects.order_by("pk")}.values()
    operations = filter(None, (run.operations.order_by("created_at").last() for run in runs))
    for row in [*runs, *operations, *Approval.objects.filter(state="pending")]:
        url = reverse(f"admin:durable_agent_{row._meta.model_name}_change", args=[row.pk])
        assert client.get(url).status_code == 200, row
    for run in runs:
        assert report("show", run.pk)["state"] == run.state


@on_sqlite
def test_old_mails_are_found_once_they_are_indexed(migrated):
    with pytest.raises(Conflict, match="durable reindex"):
        erase_about("ada@example.com")
    indexed = report("reindex")
    assert (indexed["problems"], indexed["left"]) == ([], 0)
    mails = Operation.objects.filter(channel="email")
    assert set(Run.objects.about("ADA@example.com")) >= {one.run for one in mails} > set()
    assert erase_about("ada@example.com").erased


@on_sqlite
def test_an_old_sentence_is_shown_only_to_a_viewer_who_may_see_everything(migrated, configure):
    viewer = get_user_model().objects.create_user("vic", is_staff=True)
    viewer.user_permissions.add(Permission.objects.get(codename="view_run"))
    stored = {str(run.pk): run.detail or None for run in Run.objects.all()}

    def sentences(*user):
        return {run["id"]: run["detail"] for run in report("list", "--limit", 1000, *user)["runs"]}

    assert sentences() == sentences("--user", "ada") == stored
    general = sentences("--user", "vic")
    configure(VISIBLE=lambda user: ~Q(chain="hidden"))
    assert sentences("--user", "ada") == general
    by_reason = {(run.reason or run.state, general[str(run.pk)]) for run in Run.objects.all()}
    assert len(by_reason) == len(dict(by_reason))
    assert dict(by_reason)["failed"] == "It stopped at an error."
    assert {pk for pk in general if general[pk]} == {pk for pk in stored if stored[pk]}


@on_sqlite
def test_old_waits_stay_as_they_are_and_get_their_causes_when_they_next_stop(
    release, stored, migrated, durable, configure, monkeypatch
):
    configure(ALERT_EMAILS=["ops@example.com"])
    tables.move_times(timezone.now() - datetime.fromisoformat(stored["stopped_at"]))
    changed, skipped, waiting, lacking = (
        Run.objects.get(pk=stored["cases"]["InputChanged"]["run"]),
        Run.objects.get(pk=stored["cases"]["OperationSkipped"]["run"]),
        Run.objects.get(pk=stored["cases"]["CaughtErrors"]["run"]),
        Run.objects.get(reason="unknown_task"),
    )
    monkeypatch.delitem(app.tasks, "v0_1_0.newly_deployed")
    told = Notice.objects.filter(run__in=[changed, skipped]).values_list("key", flat=True)
    before = set(told.all())
    assert len(before) == 2

    faulty = import_module(f"{release.__name__}.tasks").FAULTY
    faulty.update(["InputChanged", "OperationSkipped"])  # The deploy is not undone.
    try:
        command("sweep")
        durable.advance(6)
        assert [Run.objects.get(pk=run.pk).cause for run in (changed, skipped)] == ["", ""]
        assert set(told.all()) == before
        for run in (changed, skipped):
            command("resume", run.pk)
        durable.drain()
    finally:
        faulty.clear()

    for run in (changed, skipped, lacking):
        now = Run.objects.get(pk=run.pk)
        assert (run.cause, now.cause, now.state) == ("", run.reason, run.state)
    assert report("show", waiting.pk)["awaited_event"] == "go"
    assert report("status")["unknown_tasks"] == [{"task": "v0_1_0.newly_deployed", "runs": 1}]


@pytest.mark.parametrize("database", [on("sqlite"), on("mariadb")], indirect=True)
def test_the_other_databases_read_verify_and_move_the_old_runs(stored, migrated, durable):
    """What differs between databases is the migration, and how they store the old rows."""
    rows_read_as_before(stored)
    assert report("verify")["problems"] == []
    tables.move_times(timezone.now() - datetime.fromisoformat(stored["stopped_at"]))
    check_stops_no_other_run(stored)
    old_wake_ups_move_the_queued_runs(stored)
    assert report("verify")["problems"] == []


@on_postgresql
def test_an_upgraded_site_finishes_every_run_and_repeats_no_call(
    release, stored, folder, migrated, durable, subtests
):
    with subtests.test("rows"):
        rows_read_as_before(stored)
    with subtests.test("receipts"):
        old_receipts_verify(folder)
    with subtests.test("ledger"):
        the_ledger_is_judged_as_before(stored, folder)

    # From here on it is the moment after the release stopped, whatever today's date is.
    tables.move_times(timezone.now() - datetime.fromisoformat(stored["stopped_at"]))
    with subtests.test("check"):
        check_stops_no_other_run(stored)
    with subtests.test("wake-ups"):
        old_wake_ups_move_the_queued_runs(stored)

    durable.advance(release.SECONDS_TO_RECOVER)
    sites = []
    for ref, case in cases_of(release).items():
        with subtests.test(ref):
            case.after(site := Upgraded(ref, stored, durable))
            sites.append(site)

    with subtests.test("the end"):
        for site in sites:
            site.has_called()
        unfinished = Run.objects.exclude(state__in=["completed", "failed", "rejected", "cancelled"])
        assert [(run.title, run.reason, run.detail) for run in unfinished] == []
    with subtests.test("receipts at the end"):
        old_and_new_receipts_form_one_history(folder)


def report(*arguments):
    return json.loads(command(*arguments, "--json"))


def rows_read_as_before(stored):
    runs = {str(run.pk): [run.state, run.reason] for run in Run.objects.all()}
    old_runs = stored["tables"]["durable_agent_run"]
    assert runs == {row["id"]: [row["state"], row["reason"]] for row in old_runs}
    for pk, result in stored["results"].items():
        assert repr(Run.objects.get(pk=pk).result) == result
    for pk, error in stored["errors"].items():
        assert str(Run.objects.get(pk=pk).error) == error
    assert {str(one.pk): one.digest for one in Approval.objects.all()} == stored["digests"]


def old_receipts_verify(folder):
    assert report("verify")["problems"] == []
    keys, lines = ["--keys", folder / "keys.pem"], (folder / "receipts.ndjson").read_text().split()
    found = report("verify", folder / "receipts.ndjson", *keys)
    assert found["ok"], found
    assert found["receipts"] == len(lines)

    runs = [
        json.loads(base64.b64decode(json.loads(line)["payload"]))["predicate"]["run"]
        for line in lines
    ]
    own, today = folder / "own.ndjson", folder / "today.json"
    for disclosure in sorted(folder.glob("disclosure-*.json")):
        operation = Operation.objects.get(pk=json.loads(disclosure.read_text())["operation"])
        # Only its own run's receipts, since all of them for each disclosure would take long.
        own.write_text("\n".join(compress(lines, (run == str(operation.run_id) for run in runs))))
        today.write_text(command("export", "disclosure", operation.pk))
        for file in (disclosure, today):
            found = report("verify", own, *keys, "--disclosure", file)
            assert found["disclosure"]["matches"], found


def the_ledger_is_judged_as_before(stored, folder):
    for source in ([folder / "ledger.ndjson"], []):
        operations = report("audit", *source)["operations"]
        assert {one["operationId"]: one["verdict"] for one in operations} == stored["verdicts"]


def check_stops_no_other_run(stored):
    stopped = report("check", "--limit", 1000)["runs"]
    assert [run for run in stopped if run["id"] not in stored["stopped_by_check"]] == []


def old_wake_ups_move_the_queued_runs(stored):
    """Nothing else works or sweeps here, so only the messages can have moved them."""
    queued = list(Run.objects.filter(state="queued").values_list("pk", flat=True))
    assert queued
    for message in stored["messages"]:
        args, kwargs, _ = json.loads(base64.b64decode(message["body"]))
        headers = message["headers"]
        app.tasks[headers["task"]].apply(args, kwargs, task_id=headers["id"], throw=True)
    assert list(Run.objects.filter(pk__in=queued, state="queued")) == []


def old_and_new_receipts_form_one_history(folder):
    assert report("verify")["problems"] == []
    (folder / "today.ndjson").write_text(today := command("export", "receipts"))
    assert set((folder / "receipts.ndjson").read_text().splitlines()) < set(today.splitlines())
    found = report("verify", folder / "today.ndjson", "--require-closed")
    assert found["ok"], found
