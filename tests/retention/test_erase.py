"""After `erase` no value is left anywhere, and every promise still holds."""

import pytest
from django.core.files.storage import FileSystemStorage
from django.test import Client
from django_celery_results.backends import DatabaseBackend

import durable_agent
from durable_agent import Found
from durable_agent.celery.results import RunBackend
from durable_agent.errors import Conflict, DurableError, Unreadable
from durable_agent.models import Activity, Payload, Run
from tests.admin.pages import Visitor, list_url, url
from tests.conftest import on_postgresql
from tests.retention.conftest import LARGE, SECRET, traces
from tests.site import app
from tests.support.provider import provider
from tests.support.world import drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


def test_no_table_or_file_keeps_a_value_and_the_receipts_verify(
    busy_run, files, manage, offline, saved
):
    run = busy_run(key=f"ticket:{SECRET}")
    derived = [run.input_hash, run.salt, *Payload.objects.values_list("salt", flat=True)]
    assert len(traces()) >= 7
    assert files()
    receipts, ledger = manage("export", "receipts").out, manage("export", "ledger").out

    durable_agent.erase(run)

    assert (traces(*derived), files()) == (set(), [])
    assert manage("export", "receipts").out.splitlines()[1:-1] == receipts.splitlines()[1:-1]
    assert manage("export", "ledger").out == ledger
    assert manage("verify").code == 0
    assert (
        offline("verify", saved(receipts), "--keys", saved(manage("export", "keys").out)).code == 0
    )


@on_postgresql
def test_an_error_that_ended_a_run_goes_too(echo):
    provider.before("echo", KeyError(SECRET))
    run = started(echo.s(1))
    assert len(traces()) == 3
    durable_agent.erase(run)
    assert traces() == set()


@on_postgresql
def test_another_run_with_the_same_large_value_keeps_it(echo, files):
    erased, other = started(echo.s(LARGE)), started(echo.s(LARGE))
    durable_agent.erase(erased)
    assert fresh(other).result == LARGE


@on_postgresql
@pytest.mark.parametrize("removal", [["erase", "ticket"], ["prune", "--older-than", "0s"]])
def test_pages_and_commands_say_what_is_gone(busy_run, manage, admin_user, removal):
    run, root = busy_run(SECRET, key="ticket"), Visitor(Client(), admin_user)
    assert manage(*removal).code == 0
    run = fresh(run)
    calls = run.operations.exclude(kind="approval")
    for rows in (run.steps, calls, run.approvals, run.receipts, Run.objects):
        for row in rows.all():
            assert root.open(url(row)).status == 200
        assert root.open(list_url(rows.model)).status == 200
    assert {"erased", "pruned"} & set(root.open(url(run)).text.replace(".", " ").split())
    for command in (["show", "ticket"], ["show", "ticket", "--json"], ["list"], ["audit"]):
        assert manage(*command).code == 0
    disclosed = manage("export", "disclosure", str(run.operations.get(kind="send").pk))
    assert (disclosed.code, "erased" in disclosed.err) == (2, True)
    with pytest.raises(Unreadable, match="erased"):
        _ = run.result
    assert RunBackend(app).get_state(run.result_id) == "FAILURE"


@on_postgresql
def test_a_disclosure_needs_the_permission_to_see_payloads(refund, manage, staff):
    command = ["export", "disclosure", str(started(refund.s(1)).operations.get().pk), "--user"]
    staff("clerk", "view_operation"), staff("auditor", "view_operation", "view_payload")
    assert (manage(*command, "clerk").code, manage(*command, "auditor").code) == (2, 0)


@on_postgresql
def test_its_keys_still_hold(refund):
    run = started(refund.s(1), key="import:1")
    durable_agent.erase(run)
    assert started(refund.s(1), key="import:1") == run
    later = started(refund.s(1))
    assert (later.reason, "erased or pruned" in later.detail) == ("key_conflict", True)
    durable_agent.resume(later)
    drain()
    assert (fresh(later).reason, provider.count("refund")) == ("key_conflict", 1)


@on_postgresql
def test_it_is_refused_while_something_needs_the_values(fan_out, echo, refund):
    def refused(run, because):
        with pytest.raises(Conflict, match=because):
            durable_agent.erase(run)
        assert not Run.objects.exclude(erased_at=None).exists()

    refused(durable_agent.start(echo.s(1)), "has not ended")
    refused(started(fan_out.s()).children.get(), "is a child")

    provider.after("refund", TimeoutError())
    doubted = started(refund.s(1))
    durable_agent.cancel(doubted)
    refused(doubted, "not reported")
    drain()
    refused(doubted, "unknown or disputed")

    holder, sharer = started(refund.s(2)), started(refund.s(2, 99))
    refused(holder, f"the run {sharer.id} shares")


@on_postgresql
def test_an_erased_run_cannot_go_on(echo, files):
    provider.before("echo", KeyError())
    durable_agent.erase(run := started(echo.s(1)))
    for go_on in (durable_agent.resume, lambda run: durable_agent.revise(run, input=LARGE)):
        with pytest.raises(Conflict, match="erased"):
            go_on(fresh(run))
    assert durable_agent.notify(run, "late", LARGE) is False
    assert (fresh(run).state, files()) == ("failed", [])


@on_postgresql
def test_late_evidence_counts_and_brings_no_value_back(refund, files, manage):
    durable_agent.erase(run := started(refund.s(1)))
    operation = durable_agent.observe(run.operations.get().pk, Found("refund-2", LARGE))
    assert (operation.dispute, traces(), files()) == ("duplicate", set(), [])
    assert manage("verify").code == 0


@on_postgresql
def test_the_key_of_a_run_that_a_step_started_confirms_no_guess(starter):
    origin = started(starter.s(SECRET))
    made = Run.objects.get(origin_id=origin.id)
    assert made.input_hash[:64] not in made.key


@on_postgresql
def test_an_outage_says_what_is_left_and_a_second_try_finishes(echo, files, monkeypatch, manage):
    def away(*_):
        raise ConnectionError

    run = started(echo.s(LARGE))
    with monkeypatch.context() as patch:
        patch.setattr(DatabaseBackend, "_forget", away)
        with pytest.raises(DurableError, match="Nothing was erased"):
            durable_agent.erase(run)
    assert fresh(run).result == LARGE
    with monkeypatch.context() as patch:
        patch.setattr(FileSystemStorage, "delete", away)
        ran = manage("erase", str(run.id))
    assert (ran.code, "files are left" in ran.err) == (2, True)
    assert (manage("erase", str(run.id)).code, traces(), files()) == (0, set(), [])


@on_postgresql
def test_the_verb_erases_by_label_for_a_user_who_may(echo, manage, staff):
    ada, bob = (started(echo.s(name), labels={"customer": name}) for name in ("ada", "bob"))
    staff("clerk", "view_run"), staff("officer", "view_run", "erase_run")
    command = ["erase", "--label", "customer=ada", "--yes", "--user"]
    assert manage(*command, "clerk").code == 2
    assert manage(*command, "officer", "--dry-run").code == 0
    assert fresh(ada).result == "ada"
    assert manage(*command, "officer").words == "Erased 1 run."
    assert (fresh(bob).result, fresh(ada).erased_at is None) == ("bob", False)
    assert Activity.objects.values_list("action", "username").get() == ("erase", "officer")


@on_postgresql
def test_a_dry_run_foresees_what_the_verb_refuses(echo, manage):
    started(echo.s("a"), labels={"customer": "ada"})
    queued = durable_agent.start(echo.s("b"), labels={"customer": "ada"})
    command = ["erase", "--label", "customer=ada"]
    said = manage(*command, "--dry-run").words
    assert "Would erase 1 run." in said
    assert f"{queued.pk} would be refused: The run {queued.pk} cannot be erased yet" in said
    assert "Erased 1 run." in manage(*command, "--yes").words
