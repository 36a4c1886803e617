"""Who gets what from each URL and action, and what no request may change."""

import pytest
from django.contrib import admin
from django.contrib.auth.models import Permission
from django.http import QueryDict
from django.test import Client
from django.urls import reverse

import durable_agent
from durable_agent import SendTask
from durable_agent.models import Activity, Approval, Operation, Receipt, Run, Step
from durable_agent.testing import clock
from tests.admin import walking
from tests.admin.pages import MODELS, Page, app_index, everything_stored, list_url, url
from tests.admin.walking import PLANTED, Walk, gist
from tests.site.tasks import main_job
from tests.support import tenants
from tests.support.provider import provider
from tests.support.tenants import EVERY_PERMISSION, all_but
from tests.support.world import fresh, pending, started

pytestmark = [pytest.mark.slow, pytest.mark.django_db(transaction=True)]

ACTS = {
    "decide_approval": "approval_approve approval_reject approval_bulk approval_next "
    "approval:approve_selected",
    "resolve_operation": "operation_happened operation_resend operation_abandon operation_evidence "
    "operation_resend_many operation_abandon_many operation:happened operation:resend "
    "operation:abandon",
    "compensate_operation": "operation_compensate",
    "resume_run": "run_resume run_resume_many run:resume",
    "cancel_run": "run_cancel run_cancel_many run:cancel",
    "revise_run": "run_revise",
    "notify_run": "run_notify",
    "erase_run": "run_erase run_erase_customer",
    "set_budget": "run_budget",
    "pause_channel": "channel_pause channel_unpause",
}
NEEDS = {view: codename for codename, views in ACTS.items() for view in views.split()}
READS = {
    *(f"{name}_{view}" for name in walking.MODELS for view in ("changelist", "change")),
    *("run_export", "run_conversation", "activity_changelist", "channel_changelist"),
    "overview_changelist",
}
# These approvals have no file. tests/web/test_files.py has one, and says who gets it.
FILES = {"approval_file"}
NEVER = {f"{name}_{view}" for name in walking.MODELS for view in ("add", "delete")}
# By the first word of a view: the permissions that open it.
OPENED_BY = {
    "approval": "view_approval decide_approval",
    "operation": "view_operation resolve_operation compensate_operation",
    "run": "view_run resume_run revise_run cancel_run notify_run erase_run set_budget",
    "channel": "view_operation resolve_operation pause_channel",
    "receipt": "view_receipt",
    "step": "view_step",
    "activity": "view_activity",
}


@pytest.fixture
def acme(task, reviewer, configure):
    configure(VISIBLE=tenants.visible)
    walking.fill(task, "acme", reviewer)


@pytest.fixture
def walker(acme, staff, admin_user):
    """A client that is logged in as a new user, and all that they might ask about acme's rows."""

    def make(name, *codenames, every_row=False, **options):
        client, user = Client(**options), staff(name, *codenames)
        client.force_login(user)
        return client, list(Walk("acme", user, admin_user).requests(every_row=every_row))

    return make


def ids_of(tenant):
    runs = Run.objects.filter(labels__tenant=tenant)
    return [str(row.pk) for row in (*runs, *Operation.objects.filter(run__in=runs))]


def test_these_tests_know_every_url_action_and_permission(admin_user):
    ours = Permission.objects.filter(content_type__app_label="durable_agent")
    assert {*walking.patterns(), *walking.list_actions(admin_user)} == {
        *NEEDS,
        *READS,
        *FILES,
        *NEVER,
    }
    assert {one.codename for one in ours} == set(EVERY_PERMISSION)


def test_a_stranger_is_sent_to_the_login_page(client, walker):
    _, requests = walker("una")
    before = everything_stored()
    for request in requests:
        assert request.by(client).url.startswith(reverse("admin:login")), request
    assert everything_stored() == before


def test_staff_with_no_permission_get_nothing(walker):
    client, requests = walker("una", "view_payload")
    before = everything_stored()
    statuses = {(one.view, one.by(client).status_code) for one in requests}
    assert {pair for pair in statuses if pair[1] != 403} == {("index", 200), ("overview", 404)}
    assert everything_stored() == before


def test_each_action_needs_its_own_permission(walker):
    before = everything_stored()
    for codename in ACTS:
        client, requests = walker(codename, *all_but(codename))
        own = [one for one in requests if NEEDS.get(one.view) == codename]
        own = [one for one in own if one.method == "post" or ":" in one.view]
        for request in own:
            page = Page(request.by(client))
            # These answer with a page, which says that there is nothing for the user to do.
            is_told = ":" in request.view or request.view in ("approval_next", "approval_bulk")
            assert page.status == 403 or is_told, request
            assert not any({"shown", "item", "text"} & set(form) for form in page.forms.values())
        assert everything_stored() == before, codename
        offered = {
            form
            for one in requests
            if one.view in READS and not one.fields
            for form in Page(one.by(client)).forms
        }
        assert not offered & {one.address for one in own if one.view != "approval_next"}, codename


def test_one_permission_opens_its_own_pages_and_links_to_no_other(walker, staff, subtests):
    client, requests = walker("una")
    for codename in all_but("view_payload", "adopt_run"):
        with subtests.test(codename):
            client.force_login(staff(codename, codename))
            opens_only_its_own(client, requests, codename)


def opens_only_its_own(client, requests, codename):
    links = set()
    for request in requests:
        if (request.view in READS or request.view == "overview") and not request.fields:
            openers = OPENED_BY.get(request.view.partition("_")[0], codename).split()
            page = Page(request.by(client))
            assert page.status == (200 if codename in openers else 403), request
            assert codename in OPENED_BY["run"] or "acme:" not in page.html, request
            links |= {link for link in page.links if link.startswith(app_index())}
    assert [link for link in links if client.get(link).status_code != 200] == []


def test_another_tenant_is_told_the_same_whether_or_not_the_rows_exist(walker, task, reviewer):
    # Pages say how long rows have waited. In hours, that stays the same while this test runs.
    clock.shift(3 * 3600)
    walking.fill(task, "other", reviewer)
    clock.shift(3600)
    durable_agent.pause("acme-cards")
    client, requests = walker("other-olga", *EVERY_PERMISSION)
    theirs = Run.objects.filter(labels__tenant="acme")

    def answers():
        client.get(app_index())  # Which takes the messages that are left over.
        return [gist(request.by(client)) for request in requests]

    before, with_rows = everything_stored(), answers()
    assert everything_stored() == before
    for model in (Activity, Receipt):
        model.objects.filter(run_id__in=list(theirs.values_list("pk", flat=True))).delete()
    theirs.delete()
    durable_agent.unpause()

    for request, found, without in zip(requests, with_rows, answers(), strict=True):
        assert found == without, request
    assert any("other:waiting" in text for _, _, text in with_rows)


def test_a_business_key_that_two_tenants_share_names_neither_to_the_other(task, staff, configure):
    def pay(amount: int) -> str:
        return f"pay-{provider.call('pay')}"

    configure(VISIBLE=tenants.visible)
    paying = task(SendTask, pay, review=None, key=lambda amount: "invoice:1")
    provider.after("pay", TimeoutError())
    for tenant, amount in [("acme", 1), ("other", 1), ("other", 2)]:
        started(paying.s(amount), labels={"tenant": tenant})

    for own, hidden in [("acme", "other"), ("other", "acme")]:
        (client := Client()).force_login(staff(f"{own}-ada", *EVERY_PERMISSION))
        runs = Run.objects.filter(labels__tenant=own)
        rows = [*runs, *Step.objects.filter(run__in=runs), *Operation.objects.filter(run__in=runs)]
        pages = [*map(url, rows), *map(list_url, MODELS), *(url(run, "export") for run in runs)]
        for address in [app_index(), *pages]:
            page = Page(client.get(address))
            assert (page.status, [pk for pk in ids_of(hidden) if pk in page.html]) == (200, [])


def test_payloads_need_their_permission(walker):
    def leaks(client, requests):
        return {one.view for one in requests if PLANTED.encode() in one.by(client).content}

    client, requests = walker("ada", *EVERY_PERMISSION, every_row=True)
    for view in ("run_change", "run_export", "step_change", "approval_change"):
        assert any(leaks(client, [one]) for one in requests if one.view == view), view

    client, requests = walker("una", *all_but("view_payload", "decide_approval"), every_row=True)
    assert leaks(client, sorted(requests, key=lambda one: one.method)) == set()


def test_a_reviewer_sees_only_the_content_that_they_decide(walker):
    client, requests = walker("una", *all_but("view_payload"), every_row=True)
    reads = [one for one in requests if one.view in READS and not one.fields]
    shown = {one.view for one in reads if PLANTED.encode() in one.by(client).content}
    assert shown == {"approval_changelist", "approval_change"}


def test_a_get_changes_nothing_and_no_actions_address_ends_in_an_error(walker):
    client, requests = walker("ada", *EVERY_PERMISSION)
    before = everything_stored()
    for request in [one for one in requests if one.method == "get"]:
        expected = 403 if request.view in NEVER else 404 if request.view in FILES else 200
        is_button = request.view in NEEDS and ":" not in request.view
        query = {"utm_source": "mail", **({} if is_button else request.fields)}
        page = Page(client.get(request.address, query, follow=True))
        is_told = is_button and request.view not in ("operation_evidence", "run_erase_customer")
        assert (page.status, "Nothing was done" in page.text) == (expected, is_told), request
    assert everything_stored() == before


@pytest.mark.parametrize("is_signed_out", [False, True])
def test_a_form_from_an_earlier_session_leads_to_its_page_and_does_nothing(walker, is_signed_out):
    client, requests = walker("ada", *EVERY_PERMISSION, enforce_csrf_checks=True)
    before, sender = everything_stored(), Client() if is_signed_out else client
    for request in [one for one in requests if one.method == "post" and one.view in NEEDS]:
        stale = {**request.fields, "csrfmiddlewaretoken": "a" * 64}
        address = sender.post(request.address, stale).url
        if is_signed_out:
            address = QueryDict(address.partition("?")[2])["next"]
        page = Page(client.get(address, follow=True))
        assert (page.status, "Nothing was done" in page.text) == (200, True), request
        assert request.address.startswith(page.response.wsgi_request.path.removesuffix("change/"))
    assert everything_stored() == before


def test_every_post_needs_the_csrf_token(walker, settings):
    settings.MIDDLEWARE = [one for one in settings.MIDDLEWARE if "csrf" not in one]
    client, requests = walker("ada", *EVERY_PERMISSION, enforce_csrf_checks=True)
    before = everything_stored()
    assert {one.by(client).status_code for one in requests if one.method == "post"} == {403}
    for one in [one for one in requests if one.method == "post"]:
        planted = {**one.fields, "csrfmiddlewaretoken": "a" * 64, "note": "Planted."}
        answer = client.post(one.address, planted, headers={"Origin": "null"})
        assert (answer.status_code, b"Planted." in answer.content) == (403, False), one
    assert everything_stored() == before


def test_a_run_shows_only_the_parts_that_the_user_may_view(visitor, root, in_doubt):
    run, parts = in_doubt().run, ["/approval/", "/operation/", "/receipt/"]
    whole, limited = root.open(url(run)), visitor("view_run").open(url(run))
    assert [part in whole.html for part in parts] == [True] * 3
    assert [part in limited.html for part in parts] == [False] * 3


def test_a_superuser_cannot_add_change_or_delete_evidence(root, in_doubt, monkeypatch):
    monkeypatch.setitem(admin.site._actions, "dump", lambda *_: pytest.fail("It was called."))
    in_doubt()
    before = everything_stored()
    for model in MODELS:
        row = model.objects.last()
        add = reverse(f"admin:durable_agent_{model._meta.model_name}_add")
        assert root.open(add).status == root.post(add).status == 403
        assert root.open(url(row, "delete")).status == 403
        assert root.post(url(row, "delete"), post="yes").status == 403
        assert root.post(url(row), state="completed").status == 405
        for action in ("delete_selected", "dump"):
            listing = root.post(list_url(model), action=action, _selected_action=row.pk, post="yes")
            assert "delete_selected" not in listing.html
    assert everything_stored() == before


def test_a_user_who_started_and_approved_a_run_can_be_deleted(root, visitor):
    leaver = visitor("decide_approval")
    run = started(main_job(), by=leaver.user)
    approval = pending(run)
    leaver.do(approval, "approve")
    assert "by user1" in root.open(url(run)).text

    deleted = root.post(reverse("admin:auth_user_delete", args=[leaver.user.pk]), post="yes")

    assert deleted.status == 302
    assert "by a deleted user" in root.open(url(run)).text
    assert "user1 approve" in root.open(url(fresh(approval))).text


@pytest.mark.parametrize("pk", ["nonsense", "9" * 40, "00000000-0000-0000-0000-000000000000"])
def test_an_id_that_names_nothing_is_not_found(root, pk):
    for view, takes_id in walking.patterns().items():
        if view in FILES:
            assert (
                root.client.get(f"{list_url(Approval)}{pk}/files/1", follow=True).status_code == 404
            )
        elif takes_id and view not in NEVER:
            assert root.post(reverse(f"admin:durable_agent_{view}", args=[pk])).status == 404


@pytest.mark.parametrize(
    "query", [{"run__key__startswith": "t"}, {"content_json__regex": "("}, {"state": "\0"}]
)
def test_a_url_cannot_filter_by_what_the_list_does_not_offer(root, query):
    assert root.open(list_url(Approval), **query).status == 400
