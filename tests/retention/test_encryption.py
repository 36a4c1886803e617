"""Values are sealed at rest, keys rotate, and a missing key loses nothing."""

import pytest
from django.apps import apps
from django.db.models import Value
from django.test import Client

import durable_agent
from durable_agent import WorkflowTask
from durable_agent.codec import cipher
from durable_agent.errors import Unreadable
from durable_agent.models import Decision, Payload, Run, Step
from durable_agent.models.fields import PrivateText
from durable_agent.retention import rekeying
from durable_agent.runs import runner
from durable_agent.steps.call import Suspend
from durable_agent.store import claims
from tests.admin.pages import Visitor, list_url, url
from tests.conftest import on_postgresql
from tests.retention.conftest import LARGE, NEW_KEY, OLD_KEY, SECRET, traces
from tests.site.tasks import main_job
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def keys(configure):
    return lambda *secrets: configure(ENCRYPTION_KEYS=list(secrets))


def readable(files):
    derived = [*Run.objects.values_list("input_hash", "salt"), *Payload.objects.values_list("salt")]
    found = traces(*(one for row in derived for one in row), ours_only=True)
    return found | {file.name for file in files() if SECRET.encode() in file.read_bytes()}


@pytest.mark.parametrize("text", [SECRET, LARGE], ids=["small", "large"])
def test_no_table_or_file_shows_a_value(keys, busy_run, echo, files, manage, text):
    keys(NEW_KEY)
    run = busy_run(text)
    provider.before("echo", KeyError(SECRET))
    assert SECRET in started(echo.s(1)).detail
    assert (readable(files), rekeying.left(), bool(files())) == (set(), {}, text == LARGE)
    assert (run.result, provider.received["post"]) == (text, [f"{text}!"])
    assert manage("verify").code == 0


def test_it_is_turned_on_and_rotated_while_a_run_waits(
    keys, busy_run, files, manage, reviewer, monkeypatch
):
    monkeypatch.setattr(rekeying, "BATCH", 2)
    done, waiting = busy_run(), started(main_job(LARGE))
    keys(OLD_KEY)
    assert fresh(done).result == LARGE
    assert "Not encrypted" in manage("reencrypt", "--dry-run").out
    assert (manage("reencrypt").code, readable(files)) == (0, set())

    keys(NEW_KEY, OLD_KEY)
    before, ran = files(), manage("reencrypt", "--dry-run")
    assert (ran.code, "Keep key 2" in ran.out) == (1, True)
    assert "it can go" in manage("reencrypt").words
    keys(NEW_KEY)
    assert (files(), fresh(done).result) == (before, LARGE)
    assert Decision.objects.first().note == f"Not {SECRET}."
    assert (approved(waiting, reviewer).state, provider.count("draft")) == ("completed", 1)


@on_postgresql
def test_the_files_of_a_running_run_wait_for_the_next_time(keys, echo, files, manage):
    durable_agent.start(echo.s(LARGE))
    lease, before = claims.claim(), files()
    keys(NEW_KEY)
    assert (manage("reencrypt", "--json").json["left"], files()) == ({"unencrypted": 1}, before)
    runner.release(lease, Suspend(None))
    assert (manage("reencrypt").code, readable(files)) == (0, set())


@on_postgresql
@pytest.mark.parametrize("text", [SECRET, LARGE], ids=["small", "large"])
def test_a_missing_key_holds_a_run_and_loses_nothing(keys, files, manage, reviewer, text):
    keys(OLD_KEY)
    run, [lost] = started(main_job(text)), cipher.key_ids()
    approval = pending(run)
    durable_agent.approve(approval, user=reviewer, digest=approval.digest)
    keys(NEW_KEY)
    drain()
    assert (fresh(run).reason, lost in fresh(run).detail) == ("held", True)
    ran = manage("reencrypt")
    assert (ran.code, f"The key {lost} is missing" in ran.out) == (1, True)

    keys(NEW_KEY, OLD_KEY)
    advance(16)
    assert (fresh(run).state, provider.count("draft")) == ("completed", 1)
    assert [reply.body for reply in provider.received["deliver"]] == [f"Re: {text}"]


@on_postgresql
def test_a_step_under_a_missing_key_is_not_run_again(keys, task, echo):
    def agent():
        return [durable_agent.wait_for("one"), echo(1), durable_agent.wait_for("two")]

    keys(NEW_KEY, OLD_KEY)
    run = started(task(WorkflowTask, agent).s())
    keys(OLD_KEY, NEW_KEY)
    durable_agent.notify(run, "one")
    drain()
    keys(NEW_KEY)
    durable_agent.notify(run, "two")
    drain()
    assert (fresh(run).reason, provider.count("echo")) == ("held", 1)


@on_postgresql
def test_pages_show_plain_text_or_name_the_missing_key(keys, busy_run, echo, manage, admin_user):
    keys(OLD_KEY)
    run, root = busy_run(SECRET), Visitor(Client(), admin_user)
    provider.before("echo", KeyError(SECRET))
    failed, waiting = started(echo.s(1)), pending(started(main_job(SECRET)))
    rows = [run, failed, waiting, failed.steps.get(), *run.operations.exclude(kind="approval")]
    for expected in (SECRET, "which this process lacks"):
        for row in rows:
            page, listed = root.open(url(row)), root.open(list_url(type(row)))
            assert (page.status, listed.status, expected in page.text) == (200, 200, True), row
            assert cipher.PREFIX not in page.html + listed.html
        for one in (run, failed):
            assert expected in manage("show", str(one.id), "--json").out
        keys(NEW_KEY)


@on_postgresql
def test_a_changed_value_is_refused(keys, echo):
    keys(NEW_KEY)
    step, sealed = started(echo.s(1)).steps.get(), cipher.seal("2")
    Step.objects.update(result_json=Value(sealed[:-10] + sealed[-10:].swapcase()[::-1]))
    with pytest.raises(Unreadable, match="was changed"):
        _ = fresh(step).result


@on_postgresql
def test_a_note_that_looks_sealed_stays_text(keys, reviewer):
    keys(NEW_KEY)
    note = cipher.seal(SECRET)
    keys()
    durable_agent.reject(pending(started(main_job())), user=reviewer, note=note)
    keys(NEW_KEY)
    assert set(rekeying.left()) == {"unencrypted"}
    sum(rekeying.reencrypt())
    assert (Decision.objects.get().note, rekeying.left()) == (note, {})


@on_postgresql
def test_rotation_knows_every_table_with_a_private_column():
    models = apps.get_app_config("durable_agent").get_models()
    private = {m for m in models if any(isinstance(one, PrivateText) for one in m._meta.fields)}
    assert private == set(rekeying.TABLES)
