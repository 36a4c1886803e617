"""`erase_about` leaves nothing of one customer, touches no other, and claims only what it did."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from django.contrib.auth.models import Group
from django.core.exceptions import PermissionDenied
from django.core.files.storage import FileSystemStorage
from django.db import connection, transaction
from django.db.models import Q
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

import durable_agent
from durable_agent import StepTask, WorkflowTask, db, erase_about
from durable_agent.errors import DurableError, InvalidValue
from durable_agent.models import Activity, Channel, Identifier, Run
from durable_agent.models.identifiers import IdentifierKind
from durable_agent.retention import customers, pruning
from tests.admin.pages import Page
from tests.conftest import on_postgresql, on_sqlite
from tests.retention.conftest import ADA, BOB, LARGE, NEW_KEY, SECRET, traces, unerased
from tests.support import tenants
from tests.support.provider import provider
from tests.support.races import closing_connections, race
from tests.support.world import drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


def concern(run, text):
    """As when the run's send has this recipient."""
    Identifier.objects.bulk_create([Identifier.of(run.pk, IdentifierKind.RECIPIENT, text)])


def test_nothing_of_the_customer_is_left_and_all_of_another(busy_run, echo, files, heard, manage):
    ada = busy_run(about=ADA, title=f"For {SECRET}")
    ticket, bob = started(echo.s(SECRET), about=7), started(echo.s("bob's"), about=BOB)
    family = {ada.pk, *ada.children.values_list("pk", flat=True)}

    erasure = erase_about([ADA.upper(), 7])

    assert (set(erasure.erased), erasure.kept) == ({*family, ticket.pk}, {})
    assert (erasure.is_complete, traces(), files(), unerased()) == (True, set(), [], {bob})
    assert [(set(runs), about) for runs, about in heard] == [
        (family, ()),
        ({ticket.pk}, ()),
        (set(), (ADA.upper(), "7")),
    ]
    assert manage("verify").code == 0


@on_postgresql
def test_a_dry_run_changes_and_sends_nothing(echo, heard):
    done, queued = started(echo.s(1), about=ADA), durable_agent.start(echo.s(2), about=ADA)
    erasure = erase_about(ADA, dry_run=True)
    assert (erasure.erased, erasure.kept) == ([done.pk], {queued.pk: "unfinished"})
    assert (erasure.is_complete, heard, unerased()) == (False, [], {done, queued})


@on_postgresql
def test_the_site_forgets_the_customer_only_once_no_run_stays(echo, refund, heard):
    provider.after("refund", TimeoutError())
    doubted, done = started(refund.s(1), about=ADA), started(echo.s(1), about=ADA)
    durable_agent.cancel(doubted), drain()
    holder, sharer = started(refund.s(2), about=ADA), started(refund.s(2, 99))
    queued = durable_agent.start(echo.s(2), about=ADA)

    erasure = erase_about(ADA)

    assert erasure.kept == {doubted.pk: "unresolved", holder.pk: "shared", queued.pk: "unfinished"}
    assert (erasure.is_complete, erasure.related) == (False, [sharer.pk])
    assert heard == [([done.pk], ())]


@on_postgresql
def test_the_site_is_told_though_no_run_matches_and_pruning_tells_nothing(echo, heard, manage):
    started(echo.s(1), about=ADA)
    assert manage("prune", "--older-than", "0s").code == 0
    assert erase_about(f"Ada <{ADA}>").is_complete
    assert heard == [([], (ADA,))]


def test_a_child_leads_to_its_top_run(fan_out, task, manage):
    def top():
        return durable_agent.parallel([fan_out.s()])

    top = started(task(WorkflowTask, top).s(), about=BOB)
    concern(Run.objects.get(parent__parent=top), ADA)
    started(fan_out.s(), about=BOB)
    said = manage("erase", "--about", ADA, "--yes").words
    assert f"{top.pk} completed top with 2 child runs also about {BOB}" in said
    assert f"--about={BOB} (2 runs)" in said
    assert len(unerased()) == 2


@on_postgresql
def test_a_started_run_goes_too_but_an_origin_and_a_sharer_are_only_named(task, starter, refund):
    def nightly():
        for one in (ADA, BOB):
            durable_agent.start(starter.s(one), about=one)

    night, holder = started(task(StepTask, nightly).s()), started(refund.s(1))
    started(refund.s(1), about=ADA)
    erasure = erase_about(ADA)
    assert (len(erasure.erased), erasure.related) == (3, [night.pk, holder.pk])
    assert unerased() == {night, holder, *Run.objects.about(BOB)}


@on_postgresql
@pytest.mark.parametrize("error", [KeyError(ADA), SystemExit()], ids=["fails", "dies"])
@pytest.mark.parametrize("at", ["runs", "about"])
def test_a_failed_receiver_loses_nothing(echo, receive, caplog, error, at):
    run, errors = started(echo.s(1), about=ADA), [error]
    Group.objects.bulk_create([Group(name="runs"), Group(name="about")])

    @receive
    def forget(**given):
        Group.objects.filter(name__in=[name for name in given if given[name]]).delete()
        if given[at] and errors:
            raise errors.pop()

    with caplog.at_level(logging.DEBUG), pytest.raises((DurableError, SystemExit)) as raised:
        erase_about(ADA)
    assert SECRET not in f"{raised.value} {caplog.text}"
    assert (run in Run.objects.about(ADA)) == (at == "runs")

    assert erase_about(ADA).is_complete
    assert (unerased(), Group.objects.count()) == (set(), 0)


@on_postgresql
def test_a_failed_receiver_undoes_nothing_of_an_earlier_run_in_another_database(
    echo, receive, admin_client, monkeypatch
):
    first, second = (started(echo.s(n), about=ADA) for n in (1, 2))
    Group.objects.bulk_create([Group(name=str(run.pk)) for run in (first, second)])
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)

    @receive
    def forget(runs, **_):
        if runs == [second]:
            Group.objects.create(name=str(second.pk))  # The site's database refuses it.
        Group.objects.filter(name=str(first.pk)).delete()

    address = reverse("admin:durable_agent_run_erase_customer")
    *_, form = Page(admin_client.post(address, {"about": ADA}, follow=True)).forms.values()
    assert "raised IntegrityError" in Page(admin_client.post(address, form, follow=True)).text
    assert (unerased(), Group.objects.get().name) == ({second}, str(second.pk))


@on_postgresql
def test_a_receiver_gets_whole_runs_also_when_one_is_erased(echo, receive, admin_user):
    seen = []
    receive(lambda runs, about, user, **_: seen.append((runs[0].result, about, user)))
    durable_agent.erase(started(echo.s("text"), about=ADA), user=admin_user)
    assert seen == [("text", (), admin_user)]


@on_postgresql
def test_files_that_a_first_try_left_are_found_by_the_second(echo, files, monkeypatch):
    started(echo.s(LARGE), about=ADA)
    with monkeypatch.context() as patch:
        patch.setattr(FileSystemStorage, "delete", lambda *_: 1 / 0)
        with pytest.raises(DurableError, match="files are left"):
            erase_about(ADA)
    assert (erase_about(ADA).is_complete, files(), traces()) == (True, [], set())
    assert Activity.objects.filter(action="erase").count() == 1


@on_postgresql
def test_what_a_killed_prune_left_is_found(echo):
    run = started(echo.s(SECRET), about=ADA)
    pruning.close([run.pk], pruning.Terms(0, False))
    assert (erase_about(ADA).is_complete, traces()) == (True, set())


@on_postgresql
def test_it_completes_in_a_callers_transaction(echo, files):
    started(echo.s(LARGE), about=ADA)
    with transaction.atomic(db.connection().alias):
        assert erase_about(ADA).is_complete
    assert (files(), traces()) == ([], set())


@on_postgresql
def test_a_run_that_starts_while_the_site_forgets_undoes_that(echo, receive):
    late = []

    @receive
    def forget(**_):
        Channel.objects.create(name="stands for a change to the site's own table")
        with ThreadPoolExecutor() as threads:
            starting = partial(durable_agent.start, echo.s(1), about=ADA)
            late.append(threads.submit(closing_connections, starting).result())

    erasure = erase_about(ADA)
    assert (erasure.is_complete, erasure.kept) == (False, {late[0].pk: "unfinished"})
    assert not Channel.objects.exists()


@on_postgresql
def test_two_erasures_at_once_both_complete(echo):
    started(echo.s(1), about=ADA)
    both = race(*[lambda: erase_about(ADA)] * 2, after="UPDATE durable_agent_run plan_json")
    assert [one.result().is_complete for one in both] == [True, True]
    assert Activity.objects.filter(action="erase").count() == 1


@on_postgresql
def test_no_other_tenants_run_is_touched_or_named(echo, fan_out, settings, staff, receive, manage):
    settings.DURABLE_AGENT = {**settings.DURABLE_AGENT, "VISIBLE": tenants.visible}
    user, limits = staff("acme-dpo", "erase_run", "view_payload"), []
    receive(lambda about, user, labels, **_: about and limits.append((user, labels)))
    ours = started(echo.s(1), about=[ADA, "T-1"], labels={"tenant": "acme"})
    theirs = started(echo.s(1), about=[ADA, "T-1"], labels={"tenant": "zeta"})
    top = started(fan_out.s(), about=[ADA, "zeta's"], labels={"tenant": "zeta"})
    child = top.children.get()
    Run.objects.filter(pk=child.pk).update(labels={"tenant": "acme"})
    child.identifiers.all().delete(), concern(child, ADA)

    ran = manage("erase", "--about", ADA, "--user", "acme-dpo", "--yes", "--json")

    [kept] = json.loads(ran.out)["kept"]
    assert (kept["id"], kept["reason"]) == (str(child.pk), "hidden")
    assert unerased() == {theirs, top, child}
    assert json.loads(ran.out)["other_identifiers"] == {}
    assert not any(str(one) in ran.out for one in (theirs.pk, top.pk, "zeta"))
    assert fresh(ours).erased_at

    child.identifiers.all().delete()
    assert erase_about(ADA, user=user).is_complete
    assert erase_about(ADA, labels={"tenant": "none"}).erased == []
    assert limits == [(user, {"tenant": "acme"}), (None, {"tenant": "none"})]


@on_sqlite
@pytest.mark.parametrize(
    "visible",
    [
        Q(labels__tenant="zeta"),
        Q(labels__tenant__in=["acme"]),
        Q(labels__tenant="acme") | Q(labels__team="a"),
        Q(labels__tenant="acme") & Q(labels__tenant="zeta"),
        Q(labels__tenant="acme", chain="echo"),
        ~Q(labels__tenant="acme"),
    ],
)
def test_the_site_is_not_told_if_no_labels_limit_the_user(visible, configure, staff, heard, manage):
    configure(VISIBLE=lambda user: visible)
    staff("dpo", "erase_run", "view_payload")
    ran = manage("erase", "--about", ADA, "--label", "tenant=acme", "--user", "dpo", "--yes")
    assert (ran.code, heard, "somebody who sees every run" in ran.words) == (1, [], True)


@on_postgresql
def test_a_tenants_step_erases_within_that_tenant(echo, task):
    ours, theirs = (started(echo.s(1), about=ADA, labels={"tenant": one}) for one in (7, 8))

    def forget():
        return erase_about(ADA).is_complete

    assert started(task(StepTask, forget).s(), labels={"tenant": 7}).result is True
    assert (ours in unerased(), theirs in unerased()) == (False, True)


@on_postgresql
def test_it_finds_runs_from_before_and_after_encryption(echo, settings):
    started(echo.s(SECRET), about=ADA)
    settings.DURABLE_AGENT = {**settings.DURABLE_AGENT, "ENCRYPTION_KEYS": [NEW_KEY]}
    started(echo.s(SECRET), about=ADA)
    assert (len(erase_about(ADA).erased), unerased()) == (2, set())


@on_postgresql
def test_it_goes_through_every_page_with_no_query_for_each_run(echo, monkeypatch):
    def queries():
        with CaptureQueriesContext(db.connection()) as made:
            erase_about(ADA, dry_run=True)
        return len(made)

    started(echo.s(1), about=ADA)
    with_one = queries()
    for _ in range(4):
        started(echo.s(1), about=ADA)
    assert queries() == with_one > 0
    monkeypatch.setattr(customers, "PAGE", 2)
    assert (len(erase_about(ADA).erased), unerased()) == (5, set())


@on_sqlite
def test_bad_requests_are_refused(staff, heard, manage):
    for about in ("", " ", [], None):
        with pytest.raises(InvalidValue):
            erase_about(about)
    for name, held in [("a", "erase_run"), ("b", "view_payload")]:
        with pytest.raises(PermissionDenied, match="may not erase a customer"):
            erase_about(ADA, user=staff(name, held))
    for more in (["--yes", "--state", "failed"], ["--yes", "some-run"], []):
        assert manage("erase", "--about", ADA, *more).code == 2
    assert heard == []


@on_sqlite
def test_the_command_fails_while_something_stays(echo, manage, heard):
    done = [started(echo.s(one), about=ADA) for one in (1, 2)]
    queued = durable_agent.start(echo.s(3), about=ADA)
    command = ["erase", "--about", ADA]

    ran = manage(*command, "--dry-run")
    assert (ran.code, heard, "Would erase 2 runs." in ran.words) == (1, [], True)
    assert f"These runs stay {queued.pk} queued" in ran.words
    assert "It has not ended" in ran.words

    ran = manage(*command, "--yes", "--json", "--limit", "1")
    told = json.loads(ran.out)
    assert (ran.code, told["erased"], told["complete"]) == (1, 1, False)
    assert {one["id"]: one["reason"] for one in told["kept"]} == {
        str(queued.pk): "unfinished",
        str(done[1].pk): "unreached",
    }
    assert SECRET not in ran.err

    drain()
    ran = manage(*command, "--yes")
    assert (ran.code, "Erased 2 runs." in ran.words, traces()) == (0, True, set())
    assert "The site has cleared its own rows" in ran.words


@on_sqlite
def test_the_command_tells_of_a_failed_receiver_and_of_having_none(manage, receive):
    assert "no receiver is connected" in manage("erase", "--about", ADA, "--yes").words
    receive(lambda **_: {}[ADA])
    ran = manage("erase", "--about", ADA, "--yes")
    assert (ran.code, "raised KeyError" in ran.err, "still has" in ran.words) == (1, True, True)


@on_sqlite
def test_erasing_runs_by_id_or_label_says_that_the_customer_has_others(echo, manage, staff):
    first, *_ = (started(echo.s(n), about=ADA, labels={"n": n}) for n in range(4))
    staff("officer", "erase_run")
    said = manage("erase", str(first.pk)).words
    assert "3 other runs are about the same customer" in said
    assert f"durable erase --about={ADA} --dry-run" in said
    said = manage("erase", "--label", "n=1", "--yes", "--user", "officer").words
    assert ("2 other runs are" in said, ADA in said) == (True, False)
    assert json.loads(manage("erase", "--label", "n=2", "--yes", "--json").out)["other_runs"] == 1
    assert manage("erase", "--label", "n=3", "--yes").words == "Erased 1 run."
